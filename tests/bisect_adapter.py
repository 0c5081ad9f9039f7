"""An adapter for `qfsdp-toy`, whose releases test_bisect.py makes."""

from qfsdp_matrix import Adapter, Recipe, Unsupported


class Versioned(Adapter):
    name = "versioned"
    packages = ("qfsdp-toy",)
    recipes = (Recipe("float", trainable=True, saves_memory=False, quantizes=False),)

    def quantize_before_shard(self, model, recipe, calibrate):
        import qfsdp_toy

        if qfsdp_toy.REFUSAL:
            raise Unsupported(qfsdp_toy.REFUSAL)
        return model

    quantize_after_shard = quantize_before_shard
