"""HQQ: an `HQQLinear` is made from each Linear."""

from torch import nn

from qfsdp_matrix import Adapter, Calibrate, Recipe, Unsupported


class Hqq(Adapter):
    name = "hqq"
    packages = ("hqq",)
    modules = ("hqq.core.quantize",)
    on_request = True
    recipes = tuple(Recipe(name, weight="packed") for name in ("int8", "int4"))

    def quantize_before_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

        if isinstance(model, nn.Linear):
            # HQQ provides view_as_float for FSDP, which then takes the codes for float weights.
            bits = int(recipe.name.removeprefix("int"))
            config = BaseQuantizeConfig(nbits=bits, group_size=64, view_as_float=True)
            dtype, device = model.weight.dtype, str(model.weight.device)
            layer: nn.Module = HQQLinear(model, config, compute_dtype=dtype, device=device)
            return layer
        for name, child in model.named_children():
            setattr(model, name, self.quantize_before_shard(child, recipe, calibrate))
        return model

    def quantize_after_shard(
        self, model: nn.Module, recipe: Recipe, calibrate: Calibrate
    ) -> nn.Module:
        raise Unsupported("HQQ documents no way to quantize a sharded model")
