"""The report: a line for each check, and for a failure what it leads to and what to do."""

import textwrap
from typing import Any, NamedTuple


class Advice(NamedTuple):
    effect: str
    cure: str
    findings: dict[tuple[str, int | None], str]
    """A recorded cell with the same fault, by a library or a word of the reason, and by FSDP."""


_PREPARE = "Call qfsdp_matrix.shardable.prepare_(model) before sharding"
ADVICE = {
    "sharded": Advice(
        "More ranks will not make this model fit.",
        f"{_PREPARE}, and check that the launcher uses FSDP.",
        {
            ("bitsandbytes", 2): "bitsandbytes/nf4/fsdp2/before/accelerate/w2/memory",
            ("torchao", 1): "torchao/float8_all_gather/fsdp1/before/base/w2/memory",
            ("optimum", None): "quanto/int8/fsdp2/before/base/w2/memory",
        },
    ),
    "quantized": Advice(
        "The model takes far more memory than a quantized one should.",
        "For fused experts, use qfsdp_matrix.shardable.from_pretrained(quantize_experts=True).",
        {},
    ),
    "intact": Advice(
        "These layers compute with other weights than yours.",
        f"{_PREPARE}. Under FSDP1, store the codes in the policy's param_dtype.",
        {
            ("bitsandbytes", None): "bitsandbytes/qlora/fsdp2/before/mixed_fp16/w2/forward",
            ("NaN", None): "bitsandbytes/qlora/fsdp2/before/cuda_copies/w2/forward",
        },
    ),
    "ranks_agree": Advice(
        "Each rank runs another model, and a checkpoint will hold only one of them.",
        "Load and calibrate alike on every rank, and add all layers before sharding.",
        {("modelopt", None): "modelopt/int4_awq/fsdp2/before/base/w2/forward"},
    ),
    "learns": Advice(
        "These steps train nothing, or only a part of what they should.",
        "Build the optimizer after sharding and quantizing, and check requires_grad then.",
        {("modelopt", 2): "modelopt/int4_compressed/fsdp2/after/base/w2/backward"},
    ),
    "saved": Advice(
        "A checkpoint of the whole model will load without its scales, and say nothing.",
        f"{_PREPARE}, or save only the adapters.",
        {
            ("bitsandbytes", 2): "bitsandbytes/nf4/fsdp2/before/base/w2/checkpoint",
            ("optimum", 2): "quanto/int8/fsdp2/before/base/w2/state_dict",
        },
    ),
}


def advise(audit: dict[str, Any]) -> None:
    """Add to each failed check what it leads to, its cure and its finding."""
    for name, check in audit["checks"].items():
        if check["status"] == "fail":
            effect, cure, findings = ADVICE[name]
            signs = ["NaN"] * ("NaN" in check["reason"]) + audit["packages"]
            keys = [(sign, fsdp) for sign in signs for fsdp in (audit["fsdp"], None)]
            finding = next((findings[key] for key in keys if key in findings), None)
            check |= {"effect": effect, "cure": cure, "finding": finding}


def report(audit: dict[str, Any]) -> str:
    statuses = [check["status"] for check in audit["checks"].values()]
    counts = [f"{statuses.count(s)} {s}" for s in ("fail", "unknown", "pass") if s in statuses]
    watched = f"steps watched: {audit['steps']}, ranks: {audit['ranks']}"
    lines = [f"qfsdp-matrix audit: {', '.join(counts)} ({watched})"]
    for name, check in audit["checks"].items():
        status = "FAIL" if check["status"] == "fail" else check["status"]
        lines += _wrapped(f"  {status:<8}{name:<12}", check["reason"])
        if check["status"] == "fail":
            lines += _wrapped("    where:", _where(check))
            lines += _wrapped("    so:", check["effect"])
            lines += _wrapped("    cure:", check["cure"])
            if check["finding"]:
                lines.append(f"{'    known:':<22}qfsdp-matrix explain {check['finding']}")
    return "\n".join(lines)


def _where(check: dict[str, Any]) -> str:
    ranks, names = check["ranks"], check.get("tensors", [])[:1]
    on = f"on rank{'s' * (len(ranks) > 1)} {_and_more([str(r) for r in ranks[:2]], len(ranks))}"
    return f"{_and_more(names, check['count'])}, {on}" if names else on


def _and_more(shown: list[str], count: int) -> str:
    return ", ".join(shown) + (f" and {count - len(shown)} more" if count > len(shown) else "")


def _wrapped(label: str, text: str) -> list[str]:
    return textwrap.wrap(
        text,
        110,
        initial_indent=label.ljust(22),
        subsequent_indent=" " * 22,
        break_long_words=False,
        break_on_hyphens=False,
    )
