"""The table never says more than the cells show."""

import random
from collections import Counter
from itertools import product

import pytest

from product import recorded, whole_case
from qfsdp_matrix.analysis import questions, words
from qfsdp_matrix.analysis.advice import Adviser
from qfsdp_matrix.analysis.table import COLUMNS, SetUp, Table, worst
from qfsdp_matrix.results.cells import Cell, Claims, Results

RECIPES = ["mine/int8", "mine/nf4", "other/int8"]
SCENARIOS = ["base", "hsdp", "tied", "hsdp+tied", "accelerate", "accelerate+hsdp", "shardable"]
USES = {"": "", "train": "backward", "resume": "resume", "save": "state_dict", "serve": "inference"}
BEST_FIRST = ["works", "depends", "fails", "not_tested"]


def results_of(cases):
    cells = [Cell(id=name, **cell) for case in cases for name, cell in case.items()]
    claims = {cell.recipe_id: Claims(trainable=False, saves_memory=True) for cell in cells}
    environment = {"device": "cpu", "packages": {}}
    return Results(complete=True, environment=environment, run={"recipes": claims}, cells=cells)


def random_results(dice):
    """Mostly passes, so that a yes is often in reach."""
    cases = []
    for recipe, fsdp, scenario in product(RECIPES, ("fsdp1", "fsdp2"), SCENARIOS):
        check = dice.choice([check for own in COLUMNS.values() for check in own[:3]])
        status = dice.choice(["pass"] * 12 + ["wrong", "error", "hang", "untested", None])
        if dice.random() < 0.8:
            cases.append(whole_case(f"{recipe}/{fsdp}/before/{scenario}/w2", **{check: status}))
    return results_of(cases)


def false_greens(seed):
    """Asks at random, and holds each yes to the cells themselves. Also counts the verdicts."""
    dice, found, verdicts = random.Random(seed), [], Counter()
    results = random_results(dice)
    table, spellings = Table(results), words.spellings([results])
    status = {cell.id: cell.status for cell in results.cells}
    for _ in range(60):
        name, fsdp = (
            dice.choice(["int8", "nf4", "mine", "other"]),
            dice.choice(["", "fsdp1", "fsdp2"]),
        )
        way, use = dice.choice(["", "accelerate", "plain torch"]), dice.choice(list(USES))
        options = dice.sample(["hsdp", "tied", "compile"], dice.choice([0, 0, 1, 2]))
        text = " ".join([name, fsdp, way, use, *options])
        verdict, unsure = (
            questions.reply(questions.understand(typed, spellings), table).verdict
            for typed in (text, f"{text} zorp")
        )
        verdicts[verdict] += 1
        assert unsure != "works" and BEST_FIRST.index(unsure) >= BEST_FIRST.index(verdict), text
        recipes = [recipe for recipe in RECIPES if name in recipe.split("/")]
        for recipe, version in product(recipes, [fsdp] if fsdp else ["fsdp1", "fsdp2"]):
            start = f"{recipe}/{version}/before/"
            ways = [[]] if way != "accelerate" else []
            ran = any(cell.startswith(f"{start}accelerate") for cell in status)
            ways += [["accelerate"]] if way == "accelerate" or (ran and not way) else []
            for names in ways if verdict == "works" else ():
                case = f"{start}{'+'.join(sorted(names + options)) or 'base'}/w2/"
                red = [
                    c
                    for c in status
                    if c.startswith(case) and status[c] in ("wrong", "error", "hang")
                ]
                needed = [
                    "forward",
                    "memory",
                    *([USES[use]] if use else filter(None, USES.values())),
                ]
                found += red + [case + c for c in needed if status.get(case + c) != "pass"]
    return found, verdicts


def test_no_filter_gives_works_while_a_row_that_fits_is_red_or_not_run():
    verdicts = Counter()
    for seed in range(25):
        found, own = false_greens(seed)
        assert found == [], seed
        verdicts += own
    assert min(verdicts[verdict] for verdict in BEST_FIRST) > 50


def test_that_property_fails_if_an_option_is_passed_over(monkeypatch):
    values = questions.Question.values
    monkeypatch.setattr(
        questions.Question, "values", lambda q, kind: [] if kind == "option" else values(q, kind)
    )
    assert false_greens(0)[0]


@pytest.fixture(scope="module")
def table():
    return Table(recorded("full.json"))


def test_each_piece_of_advice_is_a_case_that_passed_in_that_scenario_or_a_wider_one(table):
    adviser, given = Adviser(table), 0
    status = {cell.id: cell.status for cell in table.results.cells}
    for setup in (setup for own in table.setups.values() for setup in own):
        for advice in adviser.of(table.row(setup)):
            case, given = advice.evidence.case, given + 1
            checks = {check for column in advice.columns for check in COLUMNS[column]} - {"export"}
            assert {status.get(case.cell(check)) for check in checks} == {"pass"}, advice.text
            assert {setup.way, *setup.options} - {"plain", "after"} <= {*case.scenarios}
            assert ("fix" in advice.text) == ("shardable" in case.scenarios)
            assert not advice.evidence.gpu_fault
            if f"{case.backend}/{case.recipe}" != setup.recipe:
                meant, there = table.results.run.recipes[setup.recipe], advice.evidence.claims
                assert there.trainable == meant.trainable
                assert there.saves_memory >= meant.saves_memory
                assert not advice.evidence.silent
    assert given > 1000


def test_every_green_mark_has_a_cell_that_passed_and_every_red_one_a_reason(table):
    rows = [table.row(setup) for own in table.setups.values() for setup in own]
    marks = [mark for row in rows for mark in (*row.marks.values(), *row.fixed.values())]
    assert {mark.cell.status for mark in marks if mark.works} == {"pass"}
    assert all(mark.why for mark in marks if mark.is_red)


@pytest.mark.parametrize(
    ("scenario", "status", "mark"),
    [
        ("hsdp+shardable+tied", "pass", "works"),
        ("hsdp+shardable+tied", "error", "not run"),
        ("shardable", "pass", "not run"),
        ("shardable", "error", "raises"),
        ("accelerate+hsdp+shardable", "pass", "not run"),
    ],
)
def test_only_a_pass_with_as_many_options_or_more_speaks_for_fix(scenario, status, mark):
    case = whole_case(f"mine/int8/fsdp2/before/{scenario}/w2", forward=status)
    row = Table(results_of([case])).row(SetUp("mine/int8", "fsdp2", options=frozenset({"hsdp"})))
    assert worst(row.fixed).word == mark


def test_a_model_that_only_wastes_memory_still_trains(table):
    row = table.row(SetUp("bitsandbytes/nf4", "fsdp2", "accelerate"))
    assert (row.marks["shards"].word, row.marks["trains"].word) == ("not sharded", "works")


def test_a_row_names_the_options_under_which_it_gets_worse(table):
    said = table.worse_with(table.row(SetUp("bitsandbytes/qlora", "fsdp1")))
    assert "Wrong numbers with float16 mixed precision." in said
