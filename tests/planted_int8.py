"""torchao's `Int8Tensor`, made to shard as its maintainers might, and three ways to get that wrong.

Each adapter replaces the built-in one, so its cells are those of torchao's own `pr` profile.
"""

import torch
from torch.nn import functional as F

from qfsdp_adapters.torchao import Torchao
from qfsdp_matrix.native.torch_private import exempt_from_shape_check

aten = torch.ops.aten


def inner(weight):
    return weight.qdata, weight.scale, weight.zero_point


def like(weight, codes, scale, zero_point):
    return type(weight)(codes, scale, weight.block_size, weight.dtype, zero_point)


class Shards(Torchao):
    recipes = tuple(r for r in Torchao.recipes if r.name in ("int8_weight_only", "int8_per_group"))

    def preload(self, device):
        from torchao.quantization import Int8Tensor

        def each(op, change):
            Int8Tensor.implements(op)(lambda op, types, args, kwargs: change(*args))

        def new_zeros(w, shape):
            return like(w, *(t.new_zeros(shape[0], t.shape[1]) for t in inner(w)))

        each(aten.split.Tensor, lambda w, rows, dim=0: self.split(w, rows))
        each(aten.new_zeros.default, new_zeros)
        each(aten.view.default, lambda w, shape: like(w, w.qdata.view(shape), *inner(w)[1:]))
        each(aten.as_strided.default, lambda w, *_: like(w, *inner(w)))
        each(aten.slice.Tensor, self.slice)
        Int8Tensor.fsdp_pre_all_gather = lambda w, mesh, size, stride, module, policy: (
            self.to_gather(w, -(-size[0] // mesh.size())),
            size[0],
        )
        Int8Tensor.fsdp_post_all_gather = lambda w, *args, out=None: self.gathered(w, *args, out)

    def split(self, w, rows):
        return [like(w, *part) for part in zip(*(t.split(rows) for t in inner(w)), strict=True)]

    def slice(self, w, dim, start, end, step=1):
        if dim == 0:
            return like(w, *(t[start:end] for t in inner(w)))
        width = w.block_size[1]
        groups = slice(start // width, -(-end // width))
        part = like(w, w.qdata[:, start:end], w.scale[:, groups], w.zero_point[:, groups])
        part.block_size = [1, min(width, part.shape[1])]
        return part

    def to_gather(self, w, rows):
        padded = (F.pad(t, (0, 0, 0, rows - len(t))) for t in inner(w))
        return tuple(map(exempt_from_shape_check, padded))

    def gathered(self, w, outputs, rows, dtype, out):
        return None if out is not None else (like(w, *(t[:rows] for t in outputs)), outputs)


class DoesNotPad(Shards):
    def to_gather(self, w, rows):
        return super().to_gather(w, len(w.qdata))


class GathersFloats(Shards):
    def to_gather(self, w, rows):
        return super().to_gather(like(w, w.qdata.float(), *inner(w)[1:]), rows)


class CannotSliceBlocks(Shards):
    def slice(self, w, *arguments):
        if w.block_size[1] < w.shape[1]:
            raise NotImplementedError("slicing a weight with several blocks in a row")
        return super().slice(w, *arguments)


class Misfit(Shards):
    def quantize_before_shard(self, model, recipe, calibrate):
        from torchao.no_longer_there import quantize_

        return quantize_(model)
