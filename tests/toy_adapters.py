"""A sound adapter, and variants of it with one fault each.

The recipe rounds each weight to a grid, and scales each layer's output by a calibrated gain.
Most faults appear only under a process group, so that the reference stays right.
"""

import copy
import ctypes
import getpass
import os
import subprocess
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves, tree_map_only

from qfsdp_matrix import Adapter, Recipe, Unsupported

FAULTS = {}


def fault(**claims):
    def register(function):
        options = {"trainable": True, "saves_memory": False} | claims
        FAULTS[function.__name__] = Recipe(function.__name__, **options), function
        return function

    return register


def layers(model):
    return [module for module in model.modules() if isinstance(module, nn.Linear)]


def sharded():
    return dist.is_initialized()


def on_rank(rank):
    return sharded() and dist.get_rank() == rank


def quantize(model, calibrate, agree=True):
    peaks = {layer: torch.zeros(()) for layer in layers(model)}

    def observe(layer, inputs, output):
        peaks[layer] = torch.maximum(peaks[layer], output.abs().max())

    hooks = [layer.register_forward_hook(observe) for layer in peaks]
    calibrate(model)
    for hook, (layer, peak) in zip(hooks, peaks.items(), strict=True):
        hook.remove()
        if agree and sharded():
            dist.all_reduce(peak, dist.ReduceOp.MAX)
        layer.register_buffer("gain", peak**0.1)
        layer.register_forward_hook(lambda layer, inputs, output: output * layer.gain)
        with torch.no_grad():
            layer.weight.copy_((layer.weight * 256).round() / 256)
    return model


def then(model, calibrate, when, change):
    """The sound recipe, with a change to the last layer's output."""
    quantize(model, calibrate)
    if when:
        layers(model)[-1].register_forward_hook(lambda layer, inputs, output: change(layer, output))
    return model


def gradient_times(factor, tensor):
    return tensor.detach() + (tensor - tensor.detach()) * factor


@fault()
def sound(model, calibrate):
    return quantize(model, calibrate)


@fault(trainable=False)
def sound_frozen(model, calibrate):
    return quantize(model, calibrate)


@fault()
def dropped(model, calibrate):
    return model if sharded() else quantize(model, calibrate)


@fault()
def never_quantizes(model, calibrate):
    return model


@fault()
def own_scales(model, calibrate):
    return quantize(model, calibrate, agree=False)


@fault()
def slightly_off(model, calibrate):
    return then(model, calibrate, sharded(), lambda layer, output: output * 1.001)


@fault()
def not_finite(model, calibrate):
    return then(model, calibrate, on_rank(1), lambda layer, output: output * torch.nan)


@fault()
def third_call(model, calibrate):
    calls = []

    def change(layer, output):
        calls.append(layer.training)
        return output * 1.01 if calls.count(False) == 3 else output

    return then(model, calibrate, on_rank(1), change)


@fault()
def gradient_on_one_rank(model, calibrate):
    return then(model, calibrate, on_rank(1), lambda layer, output: gradient_times(1.001, output))


@fault()
def input_gradient(model, calibrate):
    quantize(model, calibrate)
    if on_rank(1):
        model.register_forward_pre_hook(lambda model, inputs: gradient_times(1.001, inputs[0]))
    return model


@fault()
def freezes_a_bias(model, calibrate):
    layers(model)[0].bias.requires_grad_(not sharded())
    return quantize(model, calibrate)


@fault()
def stale_after_a_step(model, calibrate):
    calls = []

    def change(layer, output):
        calls.append(None)
        return gradient_times(1.002 if len(calls) > 1 else 1, output)

    return then(model, calibrate, sharded(), change)


@fault()
def skips_adamw(model, calibrate):
    return quantize(model, calibrate)  # see Toy.optimizer


@fault(trainable=False)
def frozen_weight_drifts(model, calibrate):
    quantize(model, calibrate)
    # Unused, so that only the test of frozen weights can see it.
    model.spare = nn.Parameter(torch.ones(8), requires_grad=False)

    def drift(*_):
        model.spare.detach().add_(1)

    if sharded():
        register_optimizer_step_post_hook(drift)
    return model


@fault()
def breaks_the_tie(model, calibrate):
    quantize(model, calibrate)
    if sharded():
        model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    return model


@fault(trainable=False)
def weight_as_buffer(model, calibrate):
    for layer in layers(quantize(model, calibrate)):
        weight = layer.weight.detach()
        del layer.weight
        layer.register_buffer("weight", weight)
    return model


@fault()
def gathers_a_weight(model, calibrate):
    quantize(model, calibrate)
    if sharded():
        model.head = copy.copy(head := model.head)
        model.head._parameters = {
            name: nn.Parameter(p.detach().full_tensor()) for name, p in head.named_parameters()
        }
    return model


@fault(saves_memory=True)
def saves_nothing(model, calibrate):
    return quantize(model, calibrate)


@fault()
def caches_a_copy(model, calibrate):
    def change(layer, output):
        layer.cache = {"weight": layer.weight.detach().clone()}

    return then(model, calibrate, sharded(), change)


@fault()
def omits_scales(model, calibrate):
    for layer in layers(quantize(model, calibrate)):
        layer.register_buffer("gain", layer.gain, persistent=not sharded())
    return model


@fault()
def alters_the_state_dict(model, calibrate):
    def alter(layer, state, prefix, metadata):
        state[prefix + "gain"] = state[prefix + "gain"] * 1.001

    if on_rank(1):
        layers(model)[0].register_state_dict_post_hook(alter)
    return quantize(model, calibrate)


@fault()
def never_saves_scales(model, calibrate):
    for layer in layers(quantize(model, calibrate)):
        layer.register_buffer("gain", layer.gain, persistent=False)
    return model


@fault()
def bound_to_its_world_size(model, calibrate):
    ranks = dist.get_world_size() if sharded() else 2
    layers(model)[-1].register_buffer("ranks", torch.tensor(float(ranks)))
    return then(model, calibrate, True, lambda layer, y: y * (layer.ranks / ranks).clamp(max=1))


class Wrapped(torch.Tensor):
    """A tensor subclass with one faulty op."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, flaw, scale=1.0):
        self = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype
        )
        self.inner, self.flaw, self.scale = inner, flaw, torch.tensor(scale)
        return self

    def dequantize(self):
        return self.inner * self.scale if self.flaw == "drops_its_scale" else self.inner

    def chunk(self, *arguments):
        if self.flaw == "chunk_is_wrong_then_raises":
            raise NotImplementedError("no method")
        return super().chunk(*arguments)

    def __tensor_flatten__(self):
        return ["inner", "scale"] if self.flaw == "drops_its_scale" else ["inner"], self.flaw

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        flaw = next(t for t in tree_leaves(args) if isinstance(t, cls)).flaw
        name = op.overloadpacket.__name__
        if flaw == "lacks_ops" and name in ("split", "as_strided"):
            raise NotImplementedError(f"no {op}")
        result = op(*tree_map_only(cls, lambda t: t.inner, args), **kwargs or {})
        if name in ("mm", "addmm") or (flaw, name) == ("to_dequantizes", "_to_copy"):
            return result
        if (flaw, name) == ("drops_a_copy", "copy_"):
            args[0].inner.zero_()
        if flaw in ("split_flips_a_bit", "chunk_is_wrong_then_raises") and name == "split":
            result = [piece.nextafter(piece + 1) for piece in result]
        return tree_map_only(torch.Tensor, lambda t: cls(t, flaw), result)


class Gathered(Wrapped):
    """With all else that FSDP2 needs."""

    @staticmethod
    def __tensor_unflatten__(parts, flaw, *_):
        return Gathered(parts["inner"], flaw)

    def fsdp_pre_all_gather(self, mesh):
        return (self.inner,), None

    def fsdp_post_all_gather(self, outputs, *_, out=None):
        return None if out is not None else (Gathered(outputs[0], self.flaw), outputs)


torch.serialization.add_safe_globals([Gathered])


def wrapping(flaw):
    def recipe(model, calibrate):
        kind, [layer] = Wrapped if flaw == "lacks_hooks" else Gathered, layers(model)
        rounded = (layer.weight.detach() * 256).round() / 256
        layer.weight = nn.Parameter(kind(rounded, flaw), False)
        layer.weight.scale = torch.tensor(2.0)
        return model

    recipe.__name__ = flaw
    return fault()(recipe)


for flaw in (
    "lacks_ops",
    "lacks_hooks",
    "to_dequantizes",
    "split_flips_a_bit",
    "chunk_is_wrong_then_raises",
    "drops_a_copy",
    "drops_its_scale",
    "wraps_soundly",
):
    wrapping(flaw)


def explode(*_):
    raise ValueError(f"<b>boom</b> in {Path.home()}/secret/file.py, denied to {getpass.getuser()}")


@fault()
def raises(model, calibrate):
    return then(model, calibrate, on_rank(1), explode)


@fault()
def raises_unlike_on_each_rank(model, calibrate):
    if sharded():
        raise (KeyError, IndexError)[dist.get_rank()]("one of two")
    return model


@fault()
def raises_without_fsdp(model, calibrate):
    explode()


@fault()
def needs_the_real_policy(model, calibrate):
    return then(model, calibrate, not sharded(), explode)


@fault()
def raises_in_backward_under_the_real_policy(model, calibrate):
    def change(layer, output):
        output.register_hook(explode) if sharded() else explode()

    return then(model, calibrate, True, change)


@fault(trainable=False)
def off_where_the_platform_is_wrong(model, calibrate):
    return then(model, calibrate, sharded(), lambda layer, output: gradient_times(1.01, output))


@fault(trainable=False)
def has_only_torchs_fault(model, calibrate):
    return model


@fault()
def raises_in_eval(model, calibrate):
    return then(model, calibrate, on_rank(1), lambda layer, y: y if layer.training else explode())


@fault()
def segfaults(model, calibrate):
    if on_rank(1):
        ctypes.string_at(0)
    return quantize(model, calibrate)


@fault()
def exits(model, calibrate):
    return then(model, calibrate, on_rank(0), lambda *_: os._exit(3))


@fault()
def hangs(model, calibrate):
    if on_rank(1):
        child = subprocess.Popen(["sleep", "600"])
        if marker := os.environ.get("TOY_HANGING"):
            Path(marker).write_text(str(child.pid))
        time.sleep(600)
    return quantize(model, calibrate)


@fault()
def hangs_if_watched(model, calibrate):
    return (hangs if "TOY_HANGING" in os.environ else quantize)(model, calibrate)


@fault()
def refuses(model, calibrate):
    if sharded():
        raise Unsupported("not under FSDP")
    return quantize(model, calibrate)


@fault()
def returns_nothing(model, calibrate):
    quantize(model, calibrate)


@fault()
def runs_out_of_memory(model, calibrate):
    torch.empty(2**50)


@fault()
def sends_float8(model, calibrate):
    if sharded():
        dist.broadcast(torch.zeros(2, dtype=torch.float8_e4m3fn), 0)
    return quantize(model, calibrate)


@fault()
def patches_torch(model, calibrate):
    """It would make every later case in the process wrong."""
    if sharded():
        gelu = nn.functional.gelu
        nn.functional.gelu = lambda x: gelu(x) * (1.1 if sharded() else 1)
    return quantize(model, calibrate)


@fault(packages=("no-such-distribution",))
def needs_a_package(model, calibrate):
    explode()


class Toy(Adapter):
    name = "toy"
    recipes = tuple(recipe for recipe, _ in FAULTS.values())

    def quantize_before_shard(self, model, recipe, calibrate):
        return FAULTS[recipe.name][1](model, calibrate)

    quantize_after_shard = quantize_before_shard

    def optimizer(self, kind, recipe):
        if (recipe.name, kind) == ("skips_adamw", "AdamW") and on_rank(1):
            return lambda parameters, **options: torch.optim.SGD(parameters, lr=0)
        return super().optimizer(kind, recipe)


class Unimportable(Toy):
    name = "unimportable"
    recipes = Toy.recipes[:1]
    modules = ("no_such_module",)


class Absent(Unimportable):
    name = "absent"
    packages = ("no-such-distribution",)
