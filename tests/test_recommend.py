"""What "works" means, as `recommend` shows it."""

import json
import re

import pytest

from product import ROOT, made_up, recorded, whole_case
from qfsdp_matrix.analysis import works
from qfsdp_matrix.planning.matrix import Matrix
from qfsdp_matrix.planning.settings import Selection
from qfsdp_matrix.results import files, ids
from recorded_code import snippet_problems


def case(recipe, setup="fsdp2/before/base", backend="mine"):
    return f"{backend}/{recipe}/{setup}/w2"


@pytest.fixture
def recommend(cli, tmp_path):
    def call(cells, purpose, *flags, code=0):
        results = made_up(tmp_path / "r.json", cells)
        return cli("recommend", "--for", purpose, *flags, "--results", results, code=code)

    return call


def test_savers_with_no_red_check_come_first_and_then_bytes_and_error_decide(recommend):
    best_first = {
        "small": {"share": 0.2},
        "exact": {"error": 0.01},
        "coarse": {"error": 0.1},
        "fake": {"share": 1},
        "loses_scales": {"share": 0.1, "checkpoint": "wrong"},
    }
    cells = whole_case(case("broken"), share=0.05, training_loop="wrong")
    cells |= whole_case(case("float_lora", backend="control"), share=1)
    cells |= whole_case(case("learns"), trainable=True)
    for recipe, facts in reversed(best_first.items()):
        cells |= whole_case(case(recipe), **facts)
    found = json.loads(recommend(cells, "lora", "--format", "json"))
    assert [each["case"] for each in found] == list(map(case, best_first))
    assert found[4]["warnings"] == ["wrong with no error in checkpoint"]
    assert "so it saves none" in recommend(cells, "lora", "--all").partition("mine/fake")[2]
    assert case("learns") in recommend(cells, "training", "--all")
    assert case("broken") in recommend(cells, "inference", "--all")


def test_a_fault_in_another_scenario_or_world_size_is_not_dropped(recommend):
    cells = whole_case(case("a")) | whole_case(
        case("a", "fsdp2/before/mixed_fp16"), forward="wrong"
    )
    cells |= whole_case(case("a", "fsdp2/before/shardable"))
    cells |= whole_case(case("b")) | {"mine/b/fsdp2/before/base/w4/forward": "error"}
    found = json.loads(recommend(cells, "lora", "--format", "json"))
    assert {each["case"]: each["warnings"] for each in found} == {
        case("a"): ["wrong with no error under mixed_fp16"],
        case("a", "fsdp2/before/shardable"): [],
    }


@pytest.mark.parametrize("status", ["untested", None])
def test_a_check_that_did_not_run_is_not_a_no(recommend, status):
    printed = recommend(whole_case(case("a"), training_loop=status), "lora", code=1)
    assert printed.startswith("Not established")


def test_if_nothing_works_the_nearest_still_saves_memory(recommend):
    cells = whole_case(case("a", "fsdp1/before/base"), forward="error")
    cells |= whole_case(case("fake"), share=1) | whole_case(case("real", backend="other"))
    printed = recommend(cells, "lora", "--backend", "mine", "--fsdp", "fsdp1", code=1)
    assert printed.startswith("Nothing works")
    assert "All of this works for other real, under FSDP2" in " ".join(printed.split())
    empty = recommend(cells, "training", "--format", "json", code=1)
    assert empty.startswith("[]")


def test_a_mistyped_name_is_bad_usage_and_one_that_did_not_run_is_not(recommend):
    cells = whole_case(case("a"))
    assert "bitsandbytes" in recommend(cells, "lora", "--backend", "bitsandbites", code=2)
    assert "Not established" in recommend(cells, "lora", "--backend", "torchao", code=1)


def test_qlora_on_fsdp2_gets_shardable_with_a_whole_script(cli):
    asked = "recommend", "--for", "LoRA", "--backend", "bnb", "--fsdp", "FSDP2"
    verdict, _, script = cli(*asked).partition("```python")
    for part in ("with fix", "of float's bytes", "CPU only", "bitsandbytes 0.50.2"):
        assert part in verdict
    assert not re.search(r"\b(cells?|case|w2|base)\b|\w/\w", verdict)
    for part in ("pip install", "Trainer(", "save_pretrained(", "# added"):
        assert part in script
    assert "fully_shard(" in cli(*asked, "--plain-torch")
    assert "load_in_8bit=True" in cli(*asked, "--like", "8 bit")
    assert "no format that we test" in cli(*asked, "--like", "AQLM", code=2)
    [first, *_] = json.loads(cli(*asked, "--format", "json"))
    assert first["script"] in script
    assert "fully_shard(" in first["code"]


@pytest.mark.parametrize(("typed", "name"), [("NVIDIA", "modelopt"), ("ao", "torchao")])
def test_a_library_may_have_another_name(cli, typed, name):
    assert cli("recommend", "--for", "lora", "--backend", typed).startswith(f"Best: {name} ")


@pytest.mark.parametrize(
    ("asked", "part"),
    [
        (("--like", "gpt-oss"), "Trainer("),
        (("--backend", "compressed_tensors", "--like", "w4a16"), "shardable.from_pretrained("),
        (("--like", "load_in_8bit", "--scenario", "diffusers"), "WanTransformer3DModel"),
        (("--like", "GGUF"), "from_single_file("),
    ],
)
def test_a_format_that_one_library_loads_gets_that_librarys_code(cli, asked, part):
    assert part in cli("recommend", "--for", "lora", *asked).partition("```python")[2]


def test_inference_gets_inference_code(cli):
    printed = cli("recommend", "--for", "inference", "--backend", "bitsandbytes")
    assert "generate(" in printed
    assert "Trainer" not in printed


def test_if_all_are_silently_wrong_the_fault_is_the_headline(recommend):
    cells = whole_case(case("bad"), share=0.1, checkpoint="wrong", resume="wrong")
    cells |= whole_case(case("less_bad"), checkpoint="wrong")
    first = recommend(cells, "lora").splitlines()[0]
    assert first.startswith("Silently wrong")
    assert "less bad" in first


def test_an_emulated_pass_says_so(cli):
    found = json.loads(cli("recommend", "--for=training", "--backend=torchao", "--format=json"))
    [float8] = [e for e in found if e["case"] == case("float8_training", backend="torchao")]
    assert any("emulated" in text for text in float8["warnings"])


def test_every_recorded_set_up_that_works_has_its_code():
    run = recorded("full.json")
    working = [a for a in works.assess(run).values() if any(map(a.works_for, works.PURPOSES))]
    assert {each.case.id for each in working} == run.snippets.keys()


def test_lines_name_the_layers_that_all_linear_would_miss():
    lines = Matrix(Selection()).snippet(ids.parse("gptq/int4/fsdp2/before/trainer/w2/forward")[0])
    assert 'target_modules=["q_proj"' in lines


def test_no_lines_look_for_a_class_of_ours_in_a_users_model():
    snippets = recorded("full.json").snippets
    assert [case for case, code in snippets.items() if "\nclass " in code] == []


def test_pasted_lines_run_and_ones_that_quantize_nothing_are_caught():
    good, bad = (case("qlora", f"fsdp{n}/before/shardable", "bitsandbytes") for n in (2, 1))
    matrix = Matrix(Selection())
    snippets = {name: matrix.snippet(ids.parse(f"{name}/forward")[0]) for name in (good, bad)}
    lines = snippets[bad].replace("isinstance(model, nn.Linear)", "False").split("\n")
    spoilt = "\n".join(line for line in lines if "prepare_" not in line)
    problems = snippet_problems("bitsandbytes", {good: snippets[good], bad: spoilt})
    assert problems[good] == ""
    assert "not quantized" in problems[bad]


def test_lines_for_an_adapter_from_elsewhere_call_it_and_run():
    locator, name = (
        f"{ROOT}/examples/rounding_adapter.py:Rounding",
        case("int8", backend="rounding"),
    )
    code = Matrix(Selection(adapters=(locator,))).snippet(ids.parse(f"{name}/forward")[0])
    assert "# `adapter` is an instance of your adapter." in code
    assert snippet_problems(locator, {name: code}) == {name: ""}
    idle = code.replace("model = adapter.quantize_before_shard", "print")
    assert "not quantized" in snippet_problems(locator, {name: idle})[name]


@pytest.mark.parametrize(
    ("export", "saving"), [(None, "pass"), ("untested", "pass"), ("wrong", "wrong")]
)
def test_export_counts_towards_saving_where_it_ran(tmp_path, export, saving):
    run = files.load(made_up(tmp_path / "run.json", whole_case(case("a"), export=export)))
    [assessment] = works.assess(run).values()
    assert assessment.answers["saving"].status == saving
