"""`explain`, on questions as people type them."""

import csv
import re
import shlex

import pytest

from product import ROOT, made_up, recorded, whole_case
from qfsdp_matrix.analysis import words
from qfsdp_matrix.analysis.questions import understand

QUESTIONS = list(csv.DictReader((ROOT / "tests/data/questions.csv").read_text().splitlines()))
OUR_WORDS = r"\b(cells?|cases?|before|after|w2|base|recipes?)\b|\w/\w+/\w"


def lines_of(printed):
    """The text beside each label. The first of a label is kept."""
    joined = re.sub(r"\n {10,}", " ", printed)
    return dict(reversed(re.findall(r"^  ([A-Z][\w ]+): +(.*)", joined, re.MULTILINE)))


@pytest.mark.parametrize("row", QUESTIONS, ids=lambda row: row["question"])
def test_a_question_gets_a_plain_answer_on_one_screen(cli, row):
    printed = cli("explain", row["question"], code=int(row["exit"]))
    assert printed.startswith("Understood as: ")
    assert row["must_say"] in printed
    assert ("Loading:" in printed) == (row["exit"] == "0")
    assert len(printed.splitlines()) <= 36
    assert not re.search(OUR_WORDS, re.sub(r"https://\S+", "", printed))


@pytest.mark.parametrize(
    ("question", "answers"),
    [
        ("8bit LoRA FSDP1", {"Training": "no", "Why": "refuses integer", "What to do": "are yes"}),
        ("QLoRA FSDP offload", {"Training": "^yes$", "Saving": "^silently wrong$"}),
        ("axolotl qlora fsdp2", {"Loading": "^silently wrong$", "Note": "itself was not run"}),
        ("float8 all-gather", {"Training": "^yes$", "Why": "outlives a load"}),
        ("resume load_in_4bit", {"Saving": "silently wrong", "Saving adapters": "^yes$"}),
        ("nf4 with bf16 storage", {"Loading": "^silently wrong$", "Why": "On GPUs"}),
        ("nf4 DoRA", {"Training": "^silently wrong$", "What to do": "are yes.$"}),
        ("fp4 Trainer", {"Training": "^not tested with Trainer"}),
        ("QLoRA with 8-bit Adam", {"Note": "does not cover it"}),
        ("nf4 shardable", {"Saving": "^yes$"}),
        ("serve torchao W8A8", {"Serving": "^no$"}),
        ("modelopt AWQ", {"Loading": "^silently wrong$", "What to do": "same batches"}),
        ("torchao int8 quantize after sharding", {"Loading": "^no$", "Saving": "wrong"}),
    ],
)
def test_the_verdict_is_for_what_was_asked(cli, question, answers):
    said = lines_of(cli("explain", question))
    assert [key for key, text in answers.items() if not re.search(text, said[key])] == [], said


def test_each_library_with_the_format_is_answered_for(cli):
    printed = cli("explain", "fp8 LoRA")
    assert all(name in printed for name in ("torchao", "modelopt", "quanto", "native"))


@pytest.mark.parametrize(
    "question",
    [
        "AWQ QLoRA",
        "Llama-3-8B-GPTQ 4bit",
        "GGUF",
        "compressed-tensors W8A8",
        "Zorp LoRA",
        "bnb fp8",
    ],
)
def test_what_we_do_not_test_gets_no_other_formats_verdict(cli, question):
    printed = cli("explain", question, code=1)
    assert "not tested" in printed
    assert "audit" in printed
    assert "Loading" not in printed


@pytest.mark.parametrize(
    "spellings",
    [
        ("bnb/nf4", "BitsAndBytes NF4", "nf4, with bits-and-bytes?"),
        ("8bit FSDP1", "8-bit fsdp 1", "8 bits, FullyShardedDataParallel"),
        ("nf4", "nf4 without offload", "Flux.1-dev nf4"),
    ],
)
def test_spellings_mean_the_same(spellings):
    asked = [understand(text, [recorded("full.json")]) for text in spellings]
    meanings = {(*q.recipes, *q.values("fsdp"), *q.values("scenario")) for q in asked}
    assert len(meanings) == 1


def test_the_command_that_it_gives_prints_code_for_that_format(cli):
    command = lines_of(cli("explain", "load_in_8bit FSDP1"))["For the code"]
    printed = cli(*shlex.split(command)[1:])
    assert "load_in_8bit=True" in printed
    assert "for_fsdp1=True" in printed


def test_all_has_the_evidence_and_a_long_question_is_refused(cli):
    assert "rerun:" in cli("explain", "bnb fp4", "--all")
    assert "--error" in cli("explain", "nf4 " * 300, code=2)


def test_scenarios_that_ran_apart_are_not_one_yes(cli, tmp_path):
    cells = whole_case("mine/int8/fsdp2/before/hsdp/w2")
    cells |= whole_case("mine/int8/fsdp2/before/cpu_offload/w2", backward="wrong")
    printed = cli("explain", "int8 HSDP offload", "--results", made_up(tmp_path / "r", cells))
    assert lines_of(printed)["Training"] == "yes with HSDP; silently wrong with CPU offload"
    assert "not run together" in printed


def test_every_word_of_the_table_means_something_that_ran():
    run = recorded("full.json")
    recipes = words.recipes_of([run])
    known = words.spellings([run]).values()
    assert [w.say for w in known if not any(re.search(w.recipes, name) for name in recipes)] == []
