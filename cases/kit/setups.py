"""A set-up: everything that one rank needs to build a case's models. The defaults are `base`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from . import models
from .subjects import Subject
from .verdict import tolerance

if TYPE_CHECKING:
    from qfsdp_matrix import Adapter, Recipe


class HarnessFault(Exception):
    """Ours, even if it is raised inside `under_test`."""


class UnderTest(Protocol):
    """Marks the code inside as the library's or FSDP's, so that its exceptions are not ours.

    `stage` names it, and `shared` says that every check goes through it alike.
    """

    def __call__(
        self, stage: str | None = None, shared: bool = False
    ) -> AbstractContextManager[None]: ...


Step = Callable[..., Any]
"""A top-level function in plain torch, or a `partial` of one. Cells run it, and scripts print it.

It asks for what it needs by its parameters' names: `model`, `mesh`, `device`, `dtype` and `stage`,
and also `blocks` (their names) before sharding, and `forward` (runs a batch) after it. A keyword of
the `partial` that is itself a step stands for what that returns.
"""

Assignment = tuple[str, Step]
"""A name, and the step that gives its value. Later steps may ask for it.

A script has the step's body in its place. So its only `return` is its last statement, and the
keywords of its `partial` are `**options`, which it passes on in a call of one line.
"""


def needs(step: Step) -> list[str]:
    parameters = inspect.signature(step).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]


Load = Callable[[nn.Module, Callable[[nn.Module], nn.Module] | None, int], nn.Module]
"""Takes the float model, the way to quantize it if that comes now, and a seed for any adapters."""


@dataclass(frozen=True)
class Process:
    """Which rank this is, and where it runs. No reference's value may depend on it."""

    rank: int = 0
    launch: int = 0
    """Counts a check's launches, of which `reshard` has several."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    folder: Path = Path()
    """Shared by the ranks, and by the case's launches."""
    under_test: UnderTest = lambda stage=None, shared=False: nullcontext()
    loaded: list[nn.Module] = field(default_factory=list)
    """See `building.load_on_rank0`."""


def mesh_of_all(device: torch.device) -> DeviceMesh:
    return dist.init_device_mesh(device.type, (dist.get_world_size(),))


def mesh_of_pairs(device: torch.device, **options: Any) -> DeviceMesh:
    shape = dist.get_world_size() // 2, 2
    return dist.init_device_mesh(device.type, shape, **options)


@dataclass(frozen=True)
class Sharding:
    """How the model under test is sharded. See `Setup.for_reference` for what a reference sees."""

    fsdp: str | None = "fsdp2"
    """None leaves FSDP out, to see whether an error needs it."""
    order: str = "before"
    mesh_names: tuple[str, str] | None = None
    """Of a 2-D mesh, whose second dimension is a pair of ranks."""
    reordered: bool = False
    """Outputs are summed in another order than the reference's."""
    rank0_load: bool = False
    after_quantizing: tuple[Step, ...] = ()
    before_sharding: tuple[Step, ...] = ()
    """Each returns the model."""
    shard: "Callable[[Setup, Subject], None] | None" = None
    """Shards a subject in place of the kit's own calls, and gives it the stack's `Driver`."""
    after_sharding: tuple[Step, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keyword arguments for this generation of FSDP. They may be steps."""
    float_options: Mapping[str, Any] = field(default_factory=dict)
    """Further ones, for the float model that `memory` compares with."""
    adapters_apart: bool = False
    """Whether LoRA's layers are units of their own, beside the blocks."""
    under_fix: bool = False

    @property
    def make_mesh(self) -> Step:
        names = self.mesh_names
        return partial(mesh_of_pairs, mesh_dim_names=names) if names else mesh_of_all


@dataclass(frozen=True)
class Setup:
    """The fields after `sharding` are read for the reference and the sharded model alike."""

    adapter: "Adapter"
    recipe: "Recipe"
    process: Process = field(default_factory=Process)
    sharding: Sharding = field(default_factory=Sharding)
    world_size: int = 2
    """The case's. A check's later launches may have other sizes."""
    seed: int = 0
    for_fsdp1: bool = False
    """The model is quantized with the adapter's call for FSDP1."""
    torch_optimizers: bool = False
    """In place of the adapter's, to see what those change."""
    model: models.Blueprint = models.BASE
    source_of: Callable[[int], int] = lambda rank: rank
    """Whose batches a rank runs."""
    param_dtype: torch.dtype | None = None
    load: Load | None = None
    """Quantizes the model and adds adapters, in place of the kit's own calls."""
    after_loading: tuple[Step, ...] = ()
    stage: int = 0
    """Of a pipeline. Each stage's ranks have a model and a reference of their own."""
    prequantized: bool = False
    dora: bool = False
    fused_experts: bool = False
    from_checkpoint: Callable[[nn.Module], nn.Module] | None = None
    """For a user's model that was saved quantized: gives it, in place of its float stand-in."""
    adjust_reference: Callable[[nn.Module], None] = lambda model: None
    stand_in: bool = False
    """The reference is to be a float model, since the quantized one raised."""
    rounding: float = 0.0
    """See `building.rounding`."""

    def with_sharding(self, **changes: Any) -> "Setup":
        return replace(self, sharding=replace(self.sharding, **changes))

    def run(self, step: Step, **given: Any) -> Any:
        """What is not `given` comes from this set-up."""
        arguments = [given[name] if name in given else getattr(self, name) for name in needs(step)]
        keywords = getattr(step, "keywords", {})
        made = {name: self.run(each, **given) for name, each in keywords.items() if callable(each)}
        return step(*arguments, **made)

    def assign(self, assignments: Iterable[Assignment], **given: Any) -> dict[str, Any]:
        for name, step in assignments:
            given[name] = self.run(step, **given)
        return given

    def for_reference(self, gradients: bool) -> "Setup":
        """Without `sharding`, but for the two facts that a reference imitates.

        FSDP2 sums gradients in its own order, and a model that is quantized after sharding
        calibrates under its mixed-precision policy.
        """
        like_fsdp2 = gradients and self.sharding.fsdp == "fsdp2"
        order = self.sharding.order if self.param_dtype else "before"
        return replace(self, sharding=Sharding("fsdp2" if like_fsdp2 else None, order))

    def quantize(self, model: nn.Module, calibrate: Any, sharded: bool = False) -> nn.Module:
        call = self.adapter.quantize_before_shard
        if sharded and self.sharding.fsdp:
            call = self.adapter.quantize_after_shard
        elif self.for_fsdp1:
            call = self.adapter.quantize_for_fsdp1
        if not isinstance(made := call(model, self.recipe, calibrate), nn.Module):
            raise TypeError(f"the adapter must return the model, and it returned {made!r}")
        return made

    def config(self) -> Any:
        return self.adapter.quantization_config(self.recipe)

    @property
    def can_be_saved(self) -> bool:
        """Whether transformers has a format for the model."""
        return self.recipe.published or not self.recipe.quantizes or self.config() is not None

    def optimizer(self, kind: str) -> Any:
        if self.torch_optimizers:
            return getattr(torch.optim, kind)
        return self.adapter.optimizer(kind, self.recipe)

    @property
    def under_test(self) -> UnderTest:
        return self.process.under_test

    @property
    def device(self) -> torch.device:
        return self.process.device

    @property
    def float_dtype(self) -> torch.dtype:
        """Of the model that the adapter is given."""
        return getattr(torch, self.recipe.dtype)  # type: ignore[no-any-return]

    @property
    def source(self) -> int:
        return self.source_of(self.process.rank)

    @property
    def sources(self) -> list[int]:
        return sorted({self.source_of(rank) for rank in range(self.world_size)})

    @property
    def dtype(self) -> torch.dtype:
        """The one that the sharded model computes in."""
        return self.param_dtype or self.float_dtype

    @property
    def is_float32(self) -> bool:
        return {self.dtype, self.float_dtype} == {torch.float32} and not self.model.foreign

    @property
    def output_tolerance(self) -> float:
        return max(tolerance(self.dtype, self.sharding.reordered), 1.5 * self.rounding)

    @property
    def gradient_tolerance(self) -> float:
        usual = max(tolerance(dtype, reordered=True) for dtype in (self.dtype, self.float_dtype))
        many = max(1, self.world_size / 16) ** 0.5  # each rank's term is rounded into the sum
        return max(usual * float(many), 2.5 * self.rounding)

    @cached_property
    def mesh(self) -> DeviceMesh:
        return self.run(self.sharding.make_mesh)  # type: ignore[no-any-return]

    def rounded(self, weight: torch.Tensor) -> torch.Tensor:
        """Exact in both dtypes, so it cannot matter whether a library casts or quantizes first."""
        return weight.to(self.dtype).to(self.float_dtype)
