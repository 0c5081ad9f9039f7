"""What a rank writes down: names, sizes and digests, and nothing from which a weight could be had.

A field that format 1 lacks has a default.
"""

from dataclasses import dataclass, field
from typing import Any

FORMAT = 2


@dataclass
class Some:
    count: int = 0
    examples: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, names: list[str]) -> "Some":
        return cls(len(names), names[:2])


@dataclass
class Comparison:
    """Of one quantized layer with its copy from before sharding."""

    layer: str
    digest: str = ""
    """Of the copy."""
    difference: float | None = None
    """Of the outputs, relative to the copy's."""
    obstacle: str | None = "it did not run in the watched steps"


@dataclass
class Model:
    bytes: dict[str, int]
    """`Inventory.sizes` has the keys."""
    ways: int
    whole: Some
    floats: Some
    parallel: bool
    fsdp: int | None
    packages: list[str]
    first_peer: int
    """Equal on the ranks that have the same part of the model, and other data."""
    traced: bool
    digests: dict[str, str]
    """Of the whole tensors that the forward reads, and that should be the same on all peers."""
    lost: list[str]
    maybe_lost: list[str]
    cast: list[str]
    rewritten: list[str]
    not_compared: list[str]
    trainable: int
    moved: int
    left_out: list[str]
    unread_digests: dict[str, str] = field(default_factory=dict)
    float8_cast: bool = False
    not_finite: list[str] = field(default_factory=list)
    batches: list[str] = field(default_factory=list)
    """Digests of the first training forwards' inputs."""
    comparisons: list[Comparison] = field(default_factory=list)
    grown: Some = field(default_factory=Some)
    """Quantized layers that take far more bytes than before sharding."""
    from_quantized_files: bool = False
    blocks_in_one_unit: int = 0
    can_be_prepared: bool = False
    """Whether it has frozen quantized layers from before sharding, which are not prepared."""
    trains_quantized: bool = False


@dataclass
class Storage:
    """The job's saves and loads."""

    by_accelerate: bool = False
    base_saved: bool = False
    empty_saves: int = 0
    shards_written: list[str] = field(default_factory=list)
    shard_files: list[str] = field(default_factory=list)
    """Digests of their paths."""
    restored: int = 0
    dropped: list[str] = field(default_factory=list)
    """Trained parameters that a loaded state dict had, and that did not get its values."""
    optimizer_restored: bool | None = None


@dataclass
class Rank:
    rank: int
    world: int
    format: int = FORMAT
    time: float = 0.0
    steps: int = 0
    done: bool = False
    optimizer: bool = False
    """Whether one has stepped, or is about to."""
    never_stepped: bool = False
    learning_rates: list[float] = field(default_factory=list)
    strays: int = 0
    """Parameters of an optimizer that are in no model."""
    under_fix: bool = False
    fault: str | None = None
    models: list[Model] = field(default_factory=list)
    storage: Storage = field(default_factory=Storage)

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Rank":
        """Raises TypeError or KeyError for anything else than a record."""
        # Format 1 watched no save, and took every job to save its base model.
        storage = Storage(**data.get("storage", {"base_saved": True}))
        parsed: dict[str, Any] = {"models": list(map(_model, data["models"])), "storage": storage}
        return cls(**data | parsed)


def _model(data: dict[str, Any]) -> Model:
    parsed = dict(data)
    parsed["comparisons"] = [Comparison(**each) for each in data.get("comparisons", ())]
    for key in data.keys() & {"whole", "floats", "grown"}:
        parsed[key] = Some(**data[key])
    return Model(**parsed)
