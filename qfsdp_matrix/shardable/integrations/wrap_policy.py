"""`wrap_policy`: FSDP1 units that each hold one kind of parameter."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from ..core.carrier import Carrier
from ..objects import is_a

_CONTAINERS = (nn.ParameterList, nn.ParameterDict)


class _Kind(NamedTuple):
    trained: bool
    dtype: torch.dtype


def wrap_policy(
    model: nn.Module, blocks: Iterable[type[nn.Module] | nn.Module]
) -> Callable[[nn.Module, bool, int], bool]:
    """An `auto_wrap_policy` for FSDP1 and a prepared `model`.

    Each of `blocks`, given as modules or their classes, becomes a unit. So does each module whose
    parameters differ from the rest of its unit's in dtype or in being trained.
    """
    wanted = list(blocks)
    units: set[nn.Module] = set()
    for block in wanted:
        matches = [m for m in model.modules() if m is block or _is_instance(m, block)]
        if not matches:
            name = block.__name__ if isinstance(block, type) else f"given {type(block).__name__}"
            raise ValueError(f"The model has no {name} to wrap. Pass its blocks, or their classes.")
        units.update(matches)
    kinds = {module: _kind(path, module) for path, module in model.named_modules()}
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    tied = {module for module in kinds if any(uses[id(p)] > 1 for p in _own(module))}
    given = frozenset(units)

    def divide(module: nn.Module, kind: _Kind | None) -> None:
        if module is model or module in given or kinds[module] not in (None, kind):
            if module in tied and module is not model and module not in given:
                raise NotImplementedError(
                    "Tied parameters of several dtypes, or both frozen and trained, are not "
                    "supported in one FSDP1 unit. Cast them to one dtype, or use fully_shard."
                )
            units.add(module)
            # A tie cannot span units, so tied parameters stay and the others move out.
            inside = [m for m in members(module, given) if kinds[m]]
            votes = Counter(kinds[m] for m in [m for m in inside if m in tied] or inside)
            frozen = Counter({k: n for k, n in votes.items() if k and not k.trained}) or votes
            kind = kinds[module] or (frozen.most_common(1)[0][0] if votes else None)
        for child in module.children():
            # peft reads these adapters without calling them, so they must stay in this unit.
            if not is_a(module, "peft", "ParamWrapper") or child is module.base_layer:
                divide(child, kind)

    divide(model, None)

    def policy(module: nn.Module, recurse: bool, nonwrapped_numel: int) -> bool:
        return recurse or module in units

    return policy


def members(unit: nn.Module, units: Container[nn.Module]) -> Iterator[nn.Module]:
    """The modules of `unit` that lie in no other unit."""
    yield unit
    for child in unit.children():
        if child not in units:
            yield from members(child, units)


def _is_instance(module: nn.Module, block: object) -> bool:
    return isinstance(block, type) and isinstance(module, block)


def _own(module: nn.Module) -> list[nn.Parameter]:
    """Containers are never called, so they cannot be units, and count with their parent."""
    if isinstance(module, _CONTAINERS):
        return []
    held = [p for c in module.children() if isinstance(c, _CONTAINERS) for p in c.parameters()]
    return [*module.parameters(recurse=False), *held]


def _kind(path: str, module: nn.Module) -> _Kind | None:
    parameters = _own(module)
    if isinstance(module, Carrier) and not parameters[0].is_floating_point():
        return None  # FSDP1's constructor will give it its neighbours' dtype
    dtypes = {parameter.dtype for parameter in parameters}
    if any(not dtype.is_floating_point for dtype in dtypes):
        raise NotImplementedError(
            f"The integer parameter of {path or 'the model'} is not supported by FSDP1. Call "
            "shardable.prepare_(model) first, if it is quantized."
        )
    if len(dtypes) > 1:
        raise NotImplementedError(
            f"Parameters of several dtypes in {path or 'the model'} are not supported by FSDP1. "
            "Cast them to one dtype, or use fully_shard."
        )
    return _Kind(any(p.requires_grad for p in parameters), dtypes.pop()) if dtypes else None
