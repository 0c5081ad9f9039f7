"""Small formats that `shardable` has never heard of, one for each way of holding a weight."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


def encode(weight):
    scale = weight.detach().abs().amax(1, keepdim=True) / 127
    return (weight.detach() / scale).round().to(torch.int8), scale


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


class Homemade(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.store(*encode(linear.weight))
        self.bias = linear.bias

    def forward(self, x):
        return functional.linear(x, self.decode().to(x.dtype), self.bias)


class Buffers(Homemade):
    def store(self, codes, scale):
        self.register_buffer("codes", codes)
        self.register_buffer("scale", scale)

    def decode(self):
        return self.codes * self.scale


class Parameters(Buffers):
    """Column-major codes, and a scale of another dtype than the bias."""

    def store(self, codes, scale):
        self.codes, self.scale = frozen(codes.T.contiguous().T), frozen(scale.half())


@dataclass(slots=True)
class Scales:
    rows: torch.Tensor
    first_row: torch.Tensor


class Codes(nn.Parameter):
    pass


class Attributes(Homemade):
    """The scale hangs on the parameter, beside a view of it, and is saved as extra state."""

    def store(self, codes, scale):
        self.weight = Codes(codes, requires_grad=False)
        self.weight.scales = Scales(scale, scale[0])

    def decode(self):
        assert type(self.weight) is Codes
        assert self.weight.scales.first_row.data_ptr() == self.weight.scales.rows.data_ptr()
        return self.weight * self.weight.scales.rows

    def get_extra_state(self):
        return {"inverse": self.weight.scales.rows.neg()}

    def set_extra_state(self, state):
        rows = state["inverse"].neg()
        self.weight.scales = Scales(rows, rows[0])


class Wrapper(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scale)
        if func is torch.ops.aten.copy_.default:
            args[0].codes.copy_(args[1].codes)
            args[0].scale.copy_(args[1].scale)
            return args[0]
        raise NotImplementedError(func)


class Subclass(Homemade):
    def store(self, codes, scale):
        self.weight = frozen(Wrapper(codes, scale))

    def decode(self):
        return self.weight.codes * self.weight.scale


class _AsksTheLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        return x @ layer.decode().T

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.layer.decode(), None


class ReadsInBackward(Buffers):
    """Keeps the layer for its backward, and not the tensors."""

    def forward(self, x):
        return _AsksTheLayer.apply(x, self) + self.bias


FORMATS = {
    kind.__name__: kind for kind in (Buffers, Parameters, Attributes, Subclass, ReadsInBackward)
}
