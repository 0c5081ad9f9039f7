"""The op cells as checks: each op on a recipe's weight, against the dequantized weight."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import dispatch, models, tensors, torch_private
from .check import Check
from .data import derive_seed
from .ops import DISPATCH, OPS, Op
from .setups import Setup
from .verdict import Verdict, distance, tolerance

MATRIX = (models.HIDDEN, models.WIDTH)
EXPERTS = (4, 64, models.WIDTH)


class Sample(NamedTuple):
    model: nn.Module
    weight: Tensor
    values: Tensor | None
    """What the weight stands for or, if it is opaque, its bytes."""
    opaque: bool
    scales: dict[str, Tensor]


class Attempt(NamedTuple):
    text: str
    call: Any
    w: Sample
    v: Sample


def _metadata(weight: Tensor) -> set[str]:
    """The public attributes that are set. A back-reference to the layer is no metadata."""
    return {
        name
        for name, value in vars(weight).items()
        if not (name.startswith("_") or value is None or isinstance(value, nn.Module))
    }


def _kind(tensor: Tensor) -> type:
    return Tensor if type(tensor) is nn.Parameter else type(tensor)


def _batch(setup: Setup, width: int) -> Tensor:
    batch = torch.randn(models.TOKENS, width, generator=torch.Generator().manual_seed(setup.seed))
    return batch.to(setup.process.device, setup.float_dtype)


def _sample(setup: Setup, shape: tuple[int, ...], index: int) -> Sample:
    torch.manual_seed(derive_seed(setup.seed, index))
    dtype = setup.float_dtype
    layer = models.linear(shape[-1], torch.Size(shape[:-1]).numel(), bias=False)
    layer.weight = nn.Parameter(layer.weight.detach().view(shape), setup.recipe.trainable)

    def calibrate(model: nn.Module) -> None:
        if len(shape) == 2:  # a Linear cannot run a stack of experts
            with torch.no_grad():
                model(_batch(setup, shape[-1]))

    model = nn.Sequential(layer).to(setup.process.device, dtype)
    quantized = setup.quantize(model, calibrate)
    # The parameter itself: some layers compute `.weight` when it is read.
    parameters = dict(quantized.named_parameters()) | dict(quantized.named_buffers())
    weight = parameters.get("0.weight")
    if weight is None:
        weight = max(parameters.values(), key=lambda tensor: tensor.numel())
    values = _values(setup, weight)
    coded = setup.recipe.weight == "packed" or not weight.is_floating_point()
    opaque = coded and values is not None and values.dtype == weight.dtype
    opaque = opaque and not tensors.is_wrapper(weight)
    return Sample(quantized, weight, values, opaque, tensors.attached(weight) if opaque else {})


def _values(setup: Setup, weight: Tensor) -> Tensor | None:
    values = tensors.master(weight)
    if values is None or not (tensors.is_wrapper(weight) or setup.recipe.weight == "packed"):
        values = tensors.values(weight, setup.adapter.dequantize)
    return None if values is None else values.clone()


def _verify(setup: Setup, op: Op, attempt: Attempt, verdict: Verdict) -> None:
    weight, text = attempt.w.weight, attempt.text
    kind, metadata = _kind(weight), _metadata(weight)
    with setup.under_test(), torch.no_grad():
        try:
            result = attempt.call(weight, attempt.v.weight)
        except Exception as error:
            error.add_note(f"in {text}")
            raise
    if attempt.w.values is None or attempt.v.values is None:
        verdict.untested("the adapter has no `dequantize` for this weight to compare with")
        return
    wanted = attempt.call(attempt.w.values, attempt.v.values)
    if isinstance(wanted, bool):
        if result != wanted:
            verdict.wrong("an op gives another answer", f"{text} is {result}, not {wanted}")
        return
    pieces, targets = ([r] if isinstance(r, Tensor) else list(r) for r in (result, wanted))
    if len(pieces) != len(targets):
        detail = f"{text} gives {len(pieces)} pieces, not {len(targets)}"
        verdict.wrong("an op gives another shape", detail)
    for piece, target in zip(pieces, targets, strict=False):
        piece = torch_private.awaited(piece)
        if _kind(piece) is not kind:
            detail = f"{text} gives a {_kind(piece).__name__}, not a {kind.__name__}"
            verdict.wrong("an op drops the quantized type", detail)
        elif lost := sorted(metadata - _metadata(piece)):
            verdict.wrong("an op drops the metadata", f"{text} loses {', '.join(lost)}")
        elif piece.shape != target.shape:
            detail = f"{text} has shape {list(piece.shape)}, not {list(target.shape)}"
            verdict.wrong("an op gives another shape", detail)
        elif piece.device != target.device:
            verdict.wrong("an op gives another device", f"{text} is on {piece.device.type}")
        elif op.keeps != "shape":
            _compare(setup, op, attempt, piece, target, verdict)
            if attempt.w.opaque and op.keeps != "zeros":
                _compare_scales(setup, op, attempt, piece, verdict)


def _compare(
    setup: Setup, op: Op, attempt: Attempt, piece: Tensor, target: Tensor, verdict: Verdict
) -> None:
    cause, text, source = "an op changes the values", attempt.text, attempt.w.values
    with setup.under_test():
        values = _values(setup, piece)
    assert values is not None and source is not None
    cast = op.keeps == "rounded" and target.dtype != source.dtype
    if cast and setup.recipe.weight == "packed":
        if not tensors.same_bits(values, source):
            verdict.wrong("an op casts packed bytes", f"{text} turns them into {values.dtype}")
    elif cast:
        if piece.dtype != target.dtype:
            verdict.wrong("an op ignores the dtype", f"{text} is still {piece.dtype}")
        allowed = max(tolerance(dtype, reordered=True) for dtype in (target.dtype, source.dtype))
        verdict.compare(cause, text, values, target, allowed)
    elif op.keeps == "zeros":
        if values.shape != target.shape or values.double().ne(0).any():
            verdict.wrong(cause, f"{text} does not hold zeros")
    elif not tensors.same_bits(values, target):
        gap = distance(values, target)
        verdict.wrong(cause, f"{text} is off by {gap:.2g} (relative L2), and must keep the bits")


def _compare_scales(
    setup: Setup, op: Op, attempt: Attempt, piece: Tensor, verdict: Verdict
) -> None:
    """Equal bytes mean equal values only under equal scales."""
    cause, text, (w, v) = "an op leaves the scales behind", attempt.text, attempt[2:]
    if op.overwrites and not setup.recipe.experts:
        # Some libraries keep the scales in the layer, so only its output can tell.
        with setup.under_test(), torch.no_grad():
            got, wanted = (sample.model(_batch(setup, MATRIX[-1])) for sample in (w, v))
        verdict.compare(cause, f"the output after {text}", got, wanted, setup.output_tolerance)
    elif not op.whole:
        if w.scales:
            verdict.untested(f"{text} keeps the bytes, and nothing tells if the scales fit them")
    elif not tensors.same_leaves(tensors.attached(piece), (v if op.overwrites else w).scales):
        verdict.wrong(cause, f"{text} has the right bytes, and other scales")


def _attempts(calls: dict[str, Any], setup: Setup) -> list[Attempt]:
    attempts = []
    for shape in (MATRIX, EXPERTS) if setup.recipe.experts else (MATRIX,):
        for text, call in calls.items():
            with setup.under_test("reference", shared=True):
                w, v = _sample(setup, shape, 0), _sample(setup, shape, 1)
            attempts.append(Attempt(f"{text} on a {len(shape)}-D weight", call, w, v))
    return attempts


def _check(calls: dict[str, Any], verify: Any, ranks: int, weights: tuple[str, ...]) -> Check:
    return Check(
        partial(_attempts, calls),
        verify,
        launches=lambda world_size: (ranks,),
        grouped=ranks > 1,
        applies=lambda recipe: recipe.weight in weights and not recipe.fused_experts,
    )


def op_check(op: Op) -> Check:
    def verify(setup: Setup, attempts: list[Attempt], verdict: Verdict) -> None:
        """One spelling that raises must not hide another that is silently wrong."""
        raised = []
        for attempt in attempts:
            try:
                _verify(setup, op, attempt, verdict)
            except Exception as error:
                raised.append(error)
                if op.ranks > 1:  # the ranks may be out of step
                    break
        if raised:
            raise raised[0]

    return _check(op.calls, verify, op.ranks, weights=("tensor", "packed"))


def _dispatch(setup: Setup, attempts: list[Attempt], verdict: Verdict) -> None:
    def make(shape: tuple[int, ...], index: int) -> Tensor:
        with setup.under_test():
            return _sample(setup, shape, index).weight

    dispatch.try_fsdp2_ops(make, partial(_values, setup), setup.process.device, verdict)


DISPATCH_CHECK = _check({DISPATCH: None}, _dispatch, ranks=2, weights=("tensor",))
OP_CHECKS = {name: op_check(op) for name, op in OPS.items()} | {DISPATCH: DISPATCH_CHECK}
