"""What the checks share: the job as they see it, and a verdict with its advice."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from ..record import Model, Rank, Some

Status = Literal["pass", "n/a", "warn", "unknown", "fail"]
FIX = "Run the job as: qfsdp-matrix fix -- YOUR COMMAND"


@dataclass
class Verdict:
    status: Status
    reason: str
    tensors: list[str] | None = None
    count: int | None = None
    ranks: list[int] | None = None
    effect: str | None = None
    cure: str | None = None
    finding: str | None = None
    """A recorded cell with the same fault."""
    figures: dict[str, int] = field(default_factory=dict)

    def advised(self, effect: str, cure: str, finding: str | None = None) -> Self:
        return replace(self, effect=effect, cure=cure, finding=finding)


def naming(status: Status, text: str, found: Iterable[tuple[int, list[str]]]) -> Verdict | None:
    """`found` has each rank's names. In `text`, {} stands for how many tensors they are."""
    by_rank = [(rank, names) for rank, names in found if names]
    if not by_rank:
        return None
    names = list(dict.fromkeys(name for _, names in by_rank for name in names))
    reason = text.format(f"{len(names)} tensor{'s' * (len(names) > 1)}")
    return Verdict(status, reason, names[:2], len(names), sorted({rank for rank, _ in by_rank}))


class Job:
    """The ranks that have seen a model."""

    def __init__(self, ranks: list[Rank], is_running: bool) -> None:
        self.is_running = is_running
        """Then one rank may have written down a save or a load that another is still at."""
        self.ranks, self.first = ranks, ranks[0]
        self.models = judged(self.first)
        self.fsdp = next((model.fsdp for model in self.models if model.fsdp), None)
        self.packages = sorted({name for model in self.models for name in model.packages})

    def each_model(self) -> Iterator[tuple[int, int, Model]]:
        """With its rank, and its place among that rank's."""
        for rank in self.ranks:
            for index, model in enumerate(judged(rank)):
                yield rank.rank, index, model

    def listed(self, names: Callable[[Model], list[str]]) -> list[tuple[int, list[str]]]:
        return [(rank, names(model)) for rank, _, model in self.each_model()]

    def sizes(self) -> list[tuple[Model, Counter[str]]]:
        """Each model of the first rank, and its sizes on an average rank."""
        totals: list[Counter[str]] = [Counter() for _ in self.models]
        for _, index, model in self.each_model():
            if index < len(totals):
                totals[index].update(model.bytes)
        means = [Counter({key: n // len(self.ranks) for key, n in t.items()}) for t in totals]
        return list(zip(self.models, means, strict=True))

    def everywhere(self, status: Status, reason: str, some: Some | None = None) -> Verdict:
        names, count = (some.examples, some.count) if some else (None, None)
        return Verdict(status, reason, names, count, [rank.rank for rank in self.ranks])

    def fix_or(self, otherwise: str) -> str:
        """`fix` prepares frozen layers that were quantized before FSDP got them."""
        helps = self.fsdp and any(model.can_be_prepared for model in self.models)
        return FIX if helps and not self.first.under_fix else otherwise

    def fix_for_adapters_or(self, otherwise: str) -> str:
        """`fix` mends how accelerate and `Trainer` save and load peft's adapters."""
        helps = self.first.storage.by_accelerate and "peft" in self.packages
        return FIX if helps and not self.first.under_fix else otherwise

    def finding(self, cells: dict[tuple[str, int | None], str]) -> str | None:
        """`cells` are by library, and by FSDP version or None."""
        keys = [(package, fsdp) for package in self.packages for fsdp in (self.fsdp, None)]
        return next((cells[key] for key in keys if key in cells), None)


def judged(rank: Rank) -> list[Model]:
    """A model that is left whole beside a sharded one, such as a teacher, is left so on purpose."""
    largest = max(rank.models, key=lambda model: model.bytes.get("model", 0))
    return [model for model in rank.models if model.parallel] or [largest]
