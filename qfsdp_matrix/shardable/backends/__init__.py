"""All that `shardable` knows of quantization libraries. Each is told by its classes' names."""

from torch import nn

from .bitsandbytes import Bitsandbytes, disable_repacking_
from .default import Backend
from .fp8 import Fp8
from .gguf import Gguf
from .hqq import Hqq
from .layerwise_casting import LayerwiseCasting
from .modelopt import Modelopt
from .packed_experts import PackedExperts
from .torchao import Torchao

__all__ = ["INCIDENTAL", "Backend", "disable_repacking_", "is_known", "of"]

_KNOWN = (
    Bitsandbytes(),
    Fp8(),
    Gguf(),
    Hqq(),
    Modelopt(),
    PackedExperts(),
    Torchao(),
    LayerwiseCasting(),
)
_DEFAULT = Backend()

INCIDENTAL = frozenset(name for backend in (*_KNOWN, _DEFAULT) for name in backend.incidental)


def of(layer: nn.Module) -> Backend:
    """For a layer that holds its own tensors, as it does before it is prepared."""
    return next((backend for backend in _KNOWN if backend.claims(layer)), _DEFAULT)


def is_known(layer: nn.Module) -> bool:
    return of(layer) is not _DEFAULT
