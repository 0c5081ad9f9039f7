"""Faults that hide from a single step on a fresh model, each beside a sound twin.

The recipe stores int8 codes as a frozen parameter, with a scale for each row. Unlike most of
`toy_adapters`, these faults are there with or without FSDP, so the reference cannot be leaned on.
"""

import re
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from qfsdp_matrix import Adapter, Recipe

LAYERS = {}
KEPT = []


def recipe(**claims):
    def register(cls):
        name = re.sub("(?<=.)(?=[A-Z])", "_", cls.__name__).lower()
        LAYERS[name] = Recipe(name, **claims), cls
        return cls

    return register


@recipe()
class Sound(nn.Module):
    def __init__(self, linear):
        super().__init__()
        weight = linear.weight.detach()
        scale = weight.abs().amax(1, keepdim=True) / 127
        self.weight = nn.Parameter(self.encode(weight / scale).to(torch.int8), False)
        self.scale, self.bias = nn.Parameter(scale, False), linear.bias

    def encode(self, scaled):
        return scaled.round()

    def scales(self):
        return self.scale

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype) * self.scales(), self.bias)


@recipe()
class PassesNoGradient(Sound):
    def forward(self, x):
        return super().forward((x * 64).round() / 64)


@recipe()
class MirrorsItsGradient(Sound):
    def forward(self, x):
        mirrored = x.flip(-1)
        return super().forward(x.detach() + (mirrored - mirrored.detach()))


@recipe()
class CachesItsScale(Sound):
    def scales(self):
        return vars(self).setdefault("cached", self.scale.detach().clone())


@recipe()
class DrawsUnsavedState(Sound):
    saved = False

    def __init__(self, linear):
        super().__init__(linear)
        self.register_buffer("dither", 1 + torch.rand(()) / 10, persistent=self.saved)

    def scales(self):
        return self.scale * self.dither


@recipe()
class DrawsSavedState(DrawsUnsavedState):
    saved = True


@recipe()
class SpoiltByEval(Sound):
    def scales(self):
        self.spoilt = getattr(self, "spoilt", False) or not self.training
        return self.scale * (1.3 if self.spoilt and self.training else 1)


@recipe()
class StaleInEval(Sound):
    """It merges its adapter on the first pass in eval mode, and never again."""

    @staticmethod
    def finish(model):
        def stale(lora, inputs, output):
            if not lora.training:
                merged = vars(lora).setdefault("merged", (lora.b @ lora.a).detach())
                return inputs[0] @ merged.T

        model.head.lora.register_forward_hook(stale)


@recipe()
class OverwritesAGradient(Sound):
    @staticmethod
    def finish(model):
        def forget(lora, inputs):
            lora.b.grad = None  # the gathered one, where gradients add up under no-sync

        model.head.lora.register_forward_pre_hook(forget)


@recipe()
class StopsAtTheFifthStep(Sound):
    """See Hidden.optimizer."""


@recipe()
class MixesUpItsBlocks(Sound):
    """Once sharded, it caches scales by a layer's name in its unit. That takes two like blocks."""

    @staticmethod
    def finish(model):
        cache = {}

        def cached(name, layer):
            return cache.setdefault(re.sub(r"\d", "", name), layer.scale.clone())

        for name, layer in model.named_modules():
            if isinstance(layer, Sound) and dist.is_initialized():
                layer.scales = partial(cached, name, layer)


@recipe(dtype="bfloat16")
class InflatesItsGradients(Sound):
    """Clipping scales them back, so of the training loop's comparisons only the norm's sees it."""

    @staticmethod
    def finish(model):
        def inflate(model, inputs, output):
            if output.requires_grad and dist.is_initialized():
                output.register_hook(lambda gradient: gradient * 1.04)

        model.register_forward_hook(inflate)


@recipe()
class FloatInAClosure(Sound):
    def __init__(self, linear):
        super().__init__(linear)
        weight = linear.weight.detach().clone()
        self.original = lambda: weight


@recipe()
class FloatInAGlobal(Sound):
    def __init__(self, linear):
        super().__init__(linear)
        KEPT.append(linear.weight.detach().clone())


@recipe()
class Scrambles(Sound):
    def encode(self, scaled):
        order = torch.randperm(scaled.shape[1], generator=torch.Generator().manual_seed(0))
        return scaled.round()[:, order]


@recipe()
class OneBit(Sound):
    def encode(self, scaled):
        return scaled.sign() * 36


@recipe(saves_memory=False)
class HeadOnly(Sound):
    only = "head"


@recipe()
class OffUnderAPolicy(Sound):
    def forward(self, x):
        mixed = dist.is_initialized() and x.dtype == torch.bfloat16
        return super().forward(x) * (1.008 if mixed and len(self.weight) == 128 else 1)


@recipe()
class CannotLoad(Sound):
    def _load_from_state_dict(self, *_):
        raise RuntimeError("the codes cannot be loaded")


@recipe()
class CannotLoadShards(Sound):
    def _load_from_state_dict(self, *arguments):
        if hasattr(self.weight, "placements"):
            raise RuntimeError("the codes cannot be loaded")
        super()._load_from_state_dict(*arguments)


class Packed(nn.Parameter):
    """Bytes with their scales attached."""

    def __new__(cls, codes, scale, careful):
        self = super().__new__(cls, codes, False)
        self.scale, self.careful = scale, careful
        return self

    def copy_(self, other):
        if self.careful:
            self.scale = other.scale.clone()
        return super().copy_(other)

    def clone(self):
        return Packed(self.data.clone(), self.scale * (1 if self.careful else 2), self.careful)


@recipe(weight="packed")
class Packs(Sound):
    careful = True

    def __init__(self, linear):
        super().__init__(linear)
        self.weight = Packed(self.weight.data, self.scale.data, self.careful)
        del self.scale

    def scales(self):
        return self.weight.scale


@recipe(weight="packed")
class PacksCarelessly(Packs):
    careful = False


@recipe()
class SkipsOddShapes(Sound):
    multiple = 16


@recipe(trainable=True, quantizes=False, weight="float", optimizer_state=True)
class KeepsFloatMoments(Sound):
    only = "no layer"


class Hidden(Adapter):
    name = "hidden"
    recipes = tuple(claims for claims, _ in LAYERS.values())

    def quantize_before_shard(self, model, recipe, calibrate):
        kind = LAYERS[recipe.name][1]
        for name, layer in list(model.named_modules()):
            if isinstance(layer, nn.Linear) and getattr(kind, "only", "") in name:
                fits = layer.in_features % getattr(kind, "multiple", 1) == 0
                model.set_submodule(name, kind(layer) if fits else layer)
        getattr(kind, "finish", lambda model: None)(model)
        return model

    quantize_after_shard = quantize_before_shard

    def optimizer(self, kind, recipe):
        usual = super().optimizer(kind, recipe)

        class Stopping(usual):
            steps = 0

            def step(self):
                self.steps += 1
                if self.steps < 5 or not (dist.is_initialized() and dist.get_rank() == 1):
                    super().step()

        return Stopping if recipe.name == "stops_at_the_fifth_step" else usual
