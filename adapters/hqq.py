"""HQQ: an `HQQLinear` is made from each Linear."""
# mypy: no-warn-return-any

from functools import partial

from torch import nn

from qfsdp_matrix.adapter import BuiltIn, Calls, Recipe, Unsupported


def swap_linears(model: nn.Module, bits: int) -> nn.Module:
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    if isinstance(model, nn.Linear):
        # HQQ provides view_as_float for FSDP, which then takes the codes for float weights.
        config = BaseQuantizeConfig(nbits=bits, group_size=64, view_as_float=True)
        dtype, device = model.weight.dtype, str(model.weight.device)
        return HQQLinear(model, config, compute_dtype=dtype, device=device)
    for name, child in model.named_children():
        setattr(model, name, swap_linears(child, bits))
    return model


def quantize_after_shard(model: nn.Module) -> nn.Module:
    raise Unsupported("HQQ documents no way to quantize a sharded model")


class Hqq(BuiltIn):
    name = "hqq"
    packages = ("hqq",)
    modules = ("hqq.core.quantize",)
    on_request = True
    recipes = tuple(Recipe(name, weight="packed") for name in ("int8", "int4"))

    def calls(self, recipe: Recipe) -> Calls:
        bits = int(recipe.name.removeprefix("int"))
        return Calls(partial(swap_linears, bits=bits), after_shard=quantize_after_shard)
