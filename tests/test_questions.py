"""`explain`, on questions as people type them."""

import csv
import json
import re
import shlex

import pytest

from product import ROOT, made_up, recorded, whole_case
from qfsdp_matrix.analysis import questions, words
from qfsdp_matrix.analysis.table import Table
from qfsdp_matrix.report.answers import rows

QUESTIONS = list(csv.DictReader((ROOT / "tests/data/questions.csv").read_text().splitlines()))
OUR_WORDS = r"\b(cells?|cases?|w2|recipes?|codes|cures?)\b|\w/\w+/\w"
PUBLISHED = {
    "Qwen/Qwen3-8B-FP8": "transformers/fp8/fsdp2/before/base",
    "gpt-oss-20b LoRA": "transformers/mxfp4/fsdp2/before/base",
    "Llama-3.1-8B-quantized.w4a16": "compressed_tensors/w4a16/fsdp2/before/base",
    "Llama-3-8B-GPTQ 4bit": "gptqmodel/int4/fsdp2/before/base",
    "AWQ LoRA": "autoawq/int4/fsdp2/before/base",
    "Wan nf4": "bitsandbytes/nf4/fsdp2/before/diffusers",
}


@pytest.fixture(scope="module")
def ask():
    run = recorded("full.json")
    table, spellings = Table(run), words.spellings([run])

    def call(text):
        reply = questions.reply(questions.understand(text, spellings), table)
        return rows.as_json(reply, table) | {"text": rows.answer(reply, table, every_row=False)}

    return call


@pytest.mark.parametrize("row", QUESTIONS, ids=lambda row: row["question"])
def test_a_question_gets_a_plain_answer(ask, row):
    answer = ask(row["question"])
    assert str(int(answer["verdict"] == "not_tested")) in row["exit"].split("|")
    assert answer["verdict"] != "works"
    assert row["must_say"] in " ".join(answer["text"].split())
    assert len(answer["text"].splitlines()) <= 60
    assert not re.search(OUR_WORDS, re.sub(r"https://\S+", "", answer["text"]))


@pytest.mark.parametrize(
    ("question", "row", "marks"),
    [
        ("nf4 FSDPStrategy", "bitsandbytes/nf4 fsdp1 plain", {"trains": "raises"}),
        ("8bit LoRA FSDP1", "bitsandbytes/int8 fsdp1 plain", {"trains": "raises"}),
        ("QLoRA FSDP offload", "bitsandbytes/nf4 fsdp2 plain", {"trains": "works"}),
        ("qlora cpu offload", "bitsandbytes/nf4 fsdp2 accelerate", {"shards": "not sharded"}),
        ("qlora cpu offload", "bitsandbytes/nf4 fsdp2 accelerate", {"trains": "not run"}),
        ("float8 all-gather", "torchao/float8_all_gather fsdp2 plain", {"saves": "works"}),
        ("resume load_in_4bit", "bitsandbytes/nf4 fsdp2 plain", {"resumes": "wrong checkpoint"}),
        ("resume load_in_4bit", "bitsandbytes/nf4 fsdp2 accelerate", {"adapters": "works"}),
        ("resume load_in_4bit", "bitsandbytes/nf4 fsdp2 trainer", {"adapters": "raises"}),
        ("nf4 bf16 storage", "bitsandbytes/qlora fsdp2 trainer", {"trains": "wrong numbers"}),
        (
            "QLoRA fp16 accelerate",
            "bitsandbytes/qlora fsdp1 accelerate",
            {"trains": "wrong numbers"},
        ),
        ("fp4 Trainer", "bitsandbytes/fp4 fsdp2 trainer", {"trains": "not run"}),
        ("modelopt AWQ", "modelopt/int4_awq fsdp2 plain", {"shards": "wrong numbers"}),
        ("Int8Tensor, quantize after", "torchao/int8_dynamic fsdp2 plain", {"shards": "raises"}),
    ],
)
def test_the_marks_are_for_what_was_asked(ask, question, row, marks):
    [found] = [r for r in ask(question)["rows"] if row == "{recipe} {fsdp} {way}".format(**r)]
    assert marks.items() <= found["marks"].items()


def test_every_library_and_fsdp_version_that_fits_is_shown_the_worst_first(ask):
    found = ask("fp8 LoRA")["rows"]
    assert {row["recipe"].split("/")[0] for row in found} == {
        "torchao",
        "modelopt",
        "quanto",
        "native",
        "transformers",
        "compressed_tensors",
        "diffusers",
    }
    assert {row["fsdp"] for row in found} == {"fsdp1", "fsdp2"}
    assert found[0]["marks"]["shards"] == "not sharded"


@pytest.mark.parametrize(
    ("more", "verdict"),
    [("", "works"), ("zorp", "depends"), ("then vLLM", "depends"), ("DeepSpeed", "not_tested")],
)
def test_a_word_that_we_did_not_run_is_named_and_takes_the_yes_away(ask, more, verdict):
    answer = ask(f"modelopt fp8_per_channel FSDP2 {more}")
    assert answer["verdict"] == verdict
    assert more.split(" ")[-1] in answer["text"]


@pytest.mark.parametrize(
    "question",
    [
        *("AQLM", "llama.cpp Q4_K_M", "Zorp LoRA", "bnb fp8", "Unsloth 4bit"),
    ],
)
def test_what_no_row_is_of_gets_no_other_formats_verdict(ask, question):
    answer = ask(question)
    assert (answer["verdict"], answer["rows"]) == ("not_tested", [])
    assert "qfsdp-matrix audit" in answer["text"]


@pytest.mark.parametrize(
    ("question", "recipes"),
    [
        ("gpt-oss-20b LoRA", {"transformers/mxfp4"}),
        ("w4a16", {"compressed_tensors/w4a16"}),
        ("Llama-3-8B-GPTQ 4bit", {"gptq/int4"}),
        ("int4 AWQ", {"awq/int4"}),
        ("Wan GGUF", {"diffusers/gguf_q8_0"}),
        ("layerwise casting", {"diffusers/layerwise_fp8"}),
    ],
)
def test_a_published_format_gets_only_its_own_rows(ask, question, recipes):
    assert {row["recipe"] for row in ask(question)["rows"]} == recipes


@pytest.mark.parametrize("question", PUBLISHED)
def test_a_published_format_has_its_rows_once_a_run_has_them(cli, tmp_path, question):
    cells = whole_case(f"{PUBLISHED[question]}/w2", forward="wrong")
    cells |= whole_case("torchao/float8_training/fsdp2/before/base/w2")
    results = made_up(tmp_path / "r", cells)
    answer = json.loads(cli("explain", question, "FSDP2", "--format=json", "--results", results))
    assert answer["verdict"] == "fails"
    assert [row["cells"]["shards"] for row in answer["rows"]] == [
        f"{PUBLISHED[question]}/w2/forward"
    ]


@pytest.mark.parametrize(
    "spellings",
    [
        ("bnb/nf4", "BitsAndBytes NF4", "nf4, with bits-and-bytes?"),
        ("8bit FSDP1", "8-bit fsdp 1", "8 bits, FullyShardedDataParallel"),
        ("nf4", "nf4 without offload", "nf4 fsdp_offload_params: false", "Llama-3-70B nf4"),
    ],
)
def test_spellings_mean_the_same(ask, spellings):
    first, *others = (ask(text)["rows"] for text in spellings)
    assert first and all(other == first for other in others)


def test_the_command_that_it_gives_prints_code_for_that_format(cli):
    command = re.search("For code: +(.*)", cli("explain", "load_in_8bit FSDP1"))[1]
    printed = cli(*shlex.split(command)[1:])
    assert "load_in_8bit=True" in printed
    assert '"version": 1' in printed


def test_all_has_the_evidence_and_exits_follow_the_verdict(cli):
    assert "rerun:" in cli("explain", "bnb fp4", "--all")
    answer = json.loads(cli("explain", "AQLM zorp", "--format", "json", code=1))
    assert (answer["verdict"], answer["not_understood"]) == ("not_tested", ["zorp"])
    assert "--error" in cli("explain", "nf4 " * 300, code=2)
    assert "not for --error" in cli("explain", "--error", "-", "--format", "json", code=2)


def test_every_word_for_a_format_means_one_that_ran_or_a_published_one():
    run = recorded("full.json")
    recipes = [*run.run.recipes, *("/".join(case.split("/")[:2]) for case in PUBLISHED.values())]
    known = words.spellings([run]).values()
    assert [w.say for w in known if not any(re.search(w.recipes, name) for name in recipes)] == []


def test_a_format_that_ran_but_for_saving_is_not_called_untested(ask):
    assert ask("Qwen3-8B-FP8 FSDP2")["verdict"] == "depends"
    assert ask("Qwen3-8B-FP8 FSDP2 saving")["verdict"] == "not_tested"
