"""Every op on a weight gives what it gives on the dequantized weight, or raises."""

import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from qfsdp_matrix.native import codec, quantize_, torch_private

RECIPES = [("int8", False), ("fp8", False), ("int8", True), ("fp8", True)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def quantized(values, kind="int8", training=False):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(values.clone())
    quantize_(layer, kind, training=training)
    return layer.weight


def floats(shape, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    magnitudes = 10 ** torch.empty(*shape[:-1], 1).uniform_(-3, 1, generator=generator)
    return (torch.randn(shape, generator=generator) * magnitudes).to(dtype)


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


OPS = {
    "split": lambda w: w.split(3)[-1],
    "split_sizes": lambda w: torch.split(w, [1, w.size(0) - 1])[0],
    "chunk": lambda w: torch.chunk(w, 3)[0],
    "chunk_columns": lambda w: w.chunk(2, -1)[-1],
    "to_device": lambda w: w.to(device="cpu", copy=True),
    "clone": torch.clone,
    "contiguous": lambda w: w.contiguous(),
    "detach": torch.detach,
    "view": lambda w: w.view(w.shape),
    "flat_and_back": lambda w: w.view(-1).clone().view(w.shape),
    "flat": lambda w: w.reshape(-1),
    "slice": lambda w: w[1:],
    "slice_step": lambda w: w[::2],
    "slice_columns": lambda w: w[..., 1:4],
    "narrow": lambda w: torch.narrow(w, 0, 0, 1),
    "select": lambda w: w[-1],
    "unbind": lambda w: w.unbind()[0],
    "index": lambda w: w[torch.tensor([0, -1, 0])],
    "index_matrix": lambda w: w[torch.tensor([[0], [-1]])],
    "index_columns": lambda w: w[..., torch.tensor([-1, 0])],
    "index_select": lambda w: w.index_select(0, torch.tensor([0, 0])),
    "as_strided": lambda w: w.as_strided(w.shape, w.stride()),
    "new_zeros": lambda w: w.new_zeros(3, *w.shape[1:]),
    "copy_": lambda w: w.new_empty(w.shape).copy_(w),
    "empty_like": lambda w: torch.empty_like(w).copy_(w),
    "cat_rows": lambda w: torch.cat([w, w[:1]]),
    "cat_columns": lambda w: torch.cat([w, w], -1),
    "stack": lambda w: torch.stack([w, w], 1),
    "pad": lambda w: nn.functional.pad(w, (1, 2, 0, 1)),
    "transpose": lambda w: w.transpose(-1, -2),
    "permute": lambda w: w.movedim(0, -1),
    "merge": lambda w: w.reshape(-1, w.size(-1)),
    "unflatten": lambda w: w.unflatten(0, (2, -1)),
    "squeeze": lambda w: w.unsqueeze(1).unsqueeze(-1).squeeze(1),
    "expand": lambda w: w.expand(2, *w.shape),
    "deepcopy": copy.deepcopy,
    "save_load": saved_and_loaded,
}


@pytest.mark.parametrize("shape", [(8, 6), (4, 5, 6)], ids=["2d", "3d"])
@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_ops_keep_the_type_and_the_values(recipe, shape):
    weight = quantized(floats(shape), *recipe).detach()
    for name, op in OPS.items():
        result = op(weight)
        assert type(result) is type(weight), name
        assert torch.equal(result.dequantize(), op(weight.dequantize())), name
    assert not weight.is_pinned()


@seeded
@given(
    st.sampled_from(RECIPES),
    st.sampled_from(DTYPES),
    st.lists(st.integers(1, 6), min_size=2, max_size=3),
    st.lists(st.sampled_from(sorted(OPS)), min_size=2, max_size=6),
)
def test_op_sequences_are_exact_or_refused(recipe, dtype, shape, names):
    weight = quantized(floats(shape, dtype=dtype), *recipe).detach()
    expected = weight.dequantize()
    for name in names:
        try:
            after = OPS[name](expected)
        except (RuntimeError, IndexError):
            continue  # not an op for this shape
        try:
            result = OPS[name](weight)
        except NotImplementedError as error:
            assert "not supported" in str(error)
            continue
        except RuntimeError as error:
            # The two may be laid out differently in memory, which only a view can tell.
            assert "view size is not compatible" in str(error)
            continue
        assert type(result) is type(weight)
        assert torch.equal(result.dequantize(), after)
        weight, expected = result, after


@seeded
@given(
    st.sampled_from(["int8", "fp8"]),
    st.sampled_from(DTYPES),
    st.sampled_from(DTYPES),
    st.integers(0, 2**16),
)
def test_quantizing_a_dequantized_weight_gives_the_same_bits(kind, dtype, cast, seed):
    weight = quantized(floats((16, 33), seed, dtype), kind).to(cast)
    again = quantized(weight.dequantize(), kind)
    assert torch.equal(again.dequantize(), weight.dequantize())


@pytest.mark.parametrize(("kind", "bound"), [("int8", 0.5 / 127), ("fp8", 16 / 448)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_rounding_error_is_half_a_step_even_on_extreme_rows(kind, bound, dtype):
    values = floats((6, 300), dtype=dtype)
    values[0] = 0
    values[1, 0] = min(torch.finfo(dtype).max, 1e38)
    values[2] = -values[2].abs()
    result = quantized(values, kind).dequantize().double()
    peaks = values.double().abs().amax(1, keepdim=True)
    assert (
        (result - values.double()).abs() <= peaks * (bound + torch.finfo(dtype).eps) * 1.01
    ).all()


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_a_peak_that_rounds_down_the_most_still_gets_the_largest_code(kind):
    peaks = torch.tensor([[1 + 2**-8], [-1 - 2**-8], [torch.finfo(torch.float32).max]])
    codes, _ = codec.encode(peaks, kind)
    numbers = codec.decode(codes, torch.ones(1), kind, torch.float32).flatten()
    assert (numbers / codec.LARGEST_CODE[kind]).tolist() == [1, -1, 1]


def test_every_fp8_code_widens_as_torch_does():
    codes = torch.arange(-128, 128).to(torch.int8)
    for dtype in DTYPES:
        expected = codes.view(torch.float8_e4m3fn).to(dtype)
        numbers = ~expected.isnan()
        widened, factor = codec.widen(codes, torch.ones(1), "fp8", dtype)
        assert torch.equal((widened * factor).to(dtype)[numbers], expected[numbers])


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_cast_copy_and_cat_between_weights(recipe):
    first, second = (quantized(floats((4, 6), seed), *recipe).detach() for seed in (0, 1))
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        cast = first.to(device="cpu", dtype=dtype)
        assert type(cast) is type(first)
        assert torch.equal(cast.dequantize(), first.dequantize().to(dtype))
    expected = torch.cat([first.dequantize(), second.dequantize()])
    assert torch.equal(torch.cat([first, second]).dequantize(), expected)
    twin = first.clone()
    twin[1:3].copy_(second[:2])
    assert torch.equal(twin.dequantize(), expected[[0, 4, 5, 3]])
    assert torch.equal(first.dequantize(), expected[:4])


def test_inexact_ops_raise_and_change_nothing():
    weight, other = (quantized(floats((4, 6), seed)) for seed in (0, 1))
    before = weight.dequantize()
    for op in (
        lambda: weight + 1,
        lambda: weight.mul_(2),
        lambda: weight.sum(),
        lambda: weight[:, 0],
        lambda: weight.view(-1)[:5],
        lambda: weight.as_strided((4, 3), (6, 2)),
        lambda: weight.to(torch.int32),
        lambda: torch.cat([weight, other], 1),
        lambda: torch.cat([weight, before]),
        lambda: weight[:, :3].copy_(other[:, :3]),
        lambda: weight[:, :3].copy_(before[:, :3]),
        lambda: weight.copy_(quantized(before, "fp8")),
        lambda: weight.copy_(quantized(floats((6, 4))).t()),
        lambda: weight @ other.t(),
    ):
        with pytest.raises(NotImplementedError, match="not supported"):
            op()
    with pytest.raises(ValueError, match="NaN"):
        weight.copy_(torch.full((4, 6), torch.inf))
    assert torch.equal(weight.dequantize(), before)


@seeded
@given(
    st.sampled_from(RECIPES),
    st.sampled_from(DTYPES),
    st.sampled_from([(), (0,), (1,), (5,), (20,), (2, 3), (2, 3, 2)]),
    st.sampled_from([(1, 1), (7, 10), (6, 32), (33, 64)]),
    st.booleans(),
)
def test_linear_and_its_gradients(recipe, dtype, batch, shape, contiguous):
    values = floats(shape, dtype=dtype)
    weight = quantized(values, *recipe)
    plain = quantized(values, recipe[0]).dequantize().requires_grad_(recipe[1])
    x = torch.randn(shape[1], *batch, generator=torch.Generator().manual_seed(1)).to(dtype)
    x = x.movedim(0, -1).contiguous() if contiguous else x.movedim(0, -1)
    inputs = x.requires_grad_(), torch.ones(shape[0], dtype=dtype, requires_grad=True)
    results = []
    for w in (weight, plain):
        y = nn.functional.linear(inputs[0], w, inputs[1])
        results.append([y, *torch.autograd.grad(y.sum(), [*inputs, w] if recipe[1] else inputs)])
    for actual, expected in zip(*results, strict=True):
        assert type(actual) is torch.Tensor
        assert actual.shape == expected.shape
        assert (actual - expected).float().norm() <= 4 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("kind", ["int8", "fp8"])
@pytest.mark.parametrize("fast", [False, True])
def test_bfloat16_products_with_and_without_a_fast_kernel(kind, fast, monkeypatch):
    monkeypatch.setattr(torch_private, "FAST_CPU_BFLOAT16", fast)
    weight = quantized(floats((33, 64), dtype=torch.bfloat16), kind)
    for width, orient in ((64, torch.t), (33, torch.detach)):
        x = floats((20, width), 1, torch.bfloat16)
        actual, expected = x @ orient(weight), x.float() @ orient(weight.dequantize().float())
        assert actual.dtype == torch.bfloat16
        assert (actual - expected).norm() <= torch.finfo(torch.bfloat16).eps * expected.norm()


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_products_with_experts_and_with_a_weight_of_several_blocks(recipe):
    for shape in ((3, 5, 8), (1100, 1000)):
        values = floats(shape)
        weight, plain = quantized(values, *recipe), quantized(values, recipe[0]).dequantize()
        x, y = floats((*shape[:-2], 4, shape[-1]), 1), floats((*shape[:-2], 4, shape[-2]), 2)
        for product in (lambda w: x @ w.mT, lambda w: y @ w, lambda w: w @ x.mT):  # noqa: B023
            assert (product(weight) - product(plain)).norm() <= 1e-5 * product(plain).norm()
