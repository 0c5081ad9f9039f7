"""diffusers' GGUF layers, whose scales lie among the bytes of the weight itself."""

from typing import Any

from ..objects import is_a
from .default import Backend


class Gguf(Backend):
    def claims(self, layer: Any) -> bool:
        return is_a(layer, "diffusers", "GGUFLinear")
