"""Takes the words that people use for the names that cell ids have."""

import re
from collections.abc import Iterable
from functools import cache

# For each name in an id, what else people call it. A key is a regular expression.
_ALSO = {
    "bitsandbytes": "bnb",
    "torchao": "ao",
    "modelopt": "nvidia nvidiamodelopt modeloptimizer",
    "quanto": "optimum optimumquanto",
    "accelerate": "transformers huggingface hf peft trainer",
    "fsdp2": "fullyshard",
    "fsdp1": "fullyshardeddataparallel",
    r"fsdp\d": "fsdp",
    "qlora": "nf4",
    r".*(int4|nf4|fp4|intx|w4a8).*|qlora|qat": "4bit",
    r".*(int8|fp8|float8).*": "8bit",
    r".*float8.*": "fp8",
    r".*fp8.*": "float8",
    "int8_outliers": "llmint8",
    "mixed_bf16": "bf16 bfloat16",
    "mixed_fp16": "fp16 float16",
}
FILLERS = {"with", "on", "under", "and", "in", "for", "the", "a"}


def _plain(word: str) -> str:
    return re.sub(r"[\W_]", "", word.lower())


def typed(text: str) -> list[str]:
    text = re.sub(r"(?i)\b(\d) (?=bit)|\b(fsdp) (?=\d)", r"\1\2", text)
    return [word for word in map(_plain, re.split(r"[\s/,+]+", text)) if word not in {"", *FILLERS}]


@cache
def for_name(name: str) -> frozenset[str]:
    """Every word that stands for one name in an id: itself, its parts and its other names."""
    also = (words for pattern, words in _ALSO.items() if re.fullmatch(pattern, name))
    return frozenset(map(_plain, [name, *name.split("_"), *" ".join(also).split()]))


def _for_names(names: str) -> frozenset[str]:
    return frozenset().union(*map(for_name, re.split("[/+]", names)))


def select(text: str, cell_ids: Iterable[str]) -> list[str]:
    """The ids for which every word stands. A recipe's whole name means that recipe alone."""
    words = typed(text)
    found = [i for i in cell_ids if words and _for_names(i).issuperset(words)]
    return [i for i in found if _plain(i.split("/")[1]) in words] or found
