"""compressed-tensors."""

from typing import Any

from ..objects import is_a
from .default import Backend


class CompressedTensors(Backend):
    def claims(self, layer: Any) -> bool:
        return is_a(vars(layer).get("quantization_status"), "compressed_tensors")

    def why_not_ready(self, layer: Any) -> str | None:
        return (
            "compressed-tensors decompresses it at the model's first forward. Load it with "
            "run_compressed=False and shard it as a float model, or quantize that with "
            "bitsandbytes or torchao"
        )
