"""The op cells as checks: each op on a recipe's weight, against the dequantized weight."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import dispatch, models, tensors, torch_private
from .check import Check
from .checks import CHECKS
from .data import derive_seed
from .models import linear
from .ops import DISPATCH, OPS, Op, evaluate
from .setups import Setup
from .verdict import Verdict, distance, tolerance

_GUIDE = "docs/tensor-subclass.md, in qfsdp-matrix, says what each is for"
_EXPERTS = (4, 64, models.WIDTH)
# What a weight must pass on one layer, once it has every op that FSDP2 dispatches.
_IN_USE = [CHECKS[name] for name in ("forward", "backward", "state_dict", "checkpoint")]


class Sample(NamedTuple):
    model: nn.Module
    weight: Tensor
    values: Tensor | None
    """What the weight stands for or, if it is opaque, its bytes."""
    opaque: bool
    scales: dict[str, Tensor]


class Attempt(NamedTuple):
    text: str
    call: str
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


def stored_weight(model: nn.Module) -> Tensor:
    """The parameter itself: some layers compute `.weight` when it is read."""
    stored = dict(model.named_parameters()) | dict(model.named_buffers())
    return stored.get("0.weight", max(stored.values(), key=Tensor.numel))


def one_layer(shape: tuple[int, ...], trainable: bool) -> nn.Module:
    layer = linear(shape[-1], torch.Size(shape[:-1]).numel(), bias=False)
    layer.weight = nn.Parameter(layer.weight.detach().view(shape), trainable)
    return nn.Sequential(layer)


def _sample(setup: Setup, shape: tuple[int, ...], index: int) -> Sample:
    torch.manual_seed(derive_seed(setup.seed, index))

    def calibrate(model: nn.Module) -> None:
        if len(shape) == 2:  # a Linear cannot run a stack of experts
            with torch.no_grad():
                model(_batch(setup, shape[-1]))

    model = one_layer(shape, setup.recipe.trainable).to(setup.process.device, setup.float_dtype)
    quantized = setup.quantize(model, calibrate)
    weight = stored_weight(quantized)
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
            result = evaluate(attempt.call, weight, attempt.v.weight)
        except Exception as error:
            error.add_note(f"in {text}")
            raise
    if attempt.w.values is None or attempt.v.values is None:
        verdict.untested("the adapter has no `dequantize` for this weight to compare with")
        return
    wanted = evaluate(attempt.call, attempt.w.values, attempt.v.values)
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
            got, wanted = (sample.model(_batch(setup, models.WIDTH)) for sample in (w, v))
        verdict.compare(cause, f"the output after {text}", got, wanted, setup.output_tolerance)
    elif not op.whole:
        if w.scales:
            verdict.untested(f"{text} keeps the bytes, and nothing tells if the scales fit them")
    elif not tensors.same_leaves(tensors.attached(piece), (v if op.overwrites else w).scales):
        verdict.wrong(cause, f"{text} has the right bytes, and other scales")


def shapes(op: Op, recipe: Any) -> list[tuple[int, ...]]:
    return [(op.rows, models.WIDTH), *([_EXPERTS] if recipe.experts else [])]


def _attempts(op: Op, setup: Setup) -> list[Attempt]:
    attempts = []
    for shape in shapes(op, setup.recipe):
        for call in op.calls:
            with setup.under_test("reference", shared=True):
                w, v = _sample(setup, shape, 0), _sample(setup, shape, 1)
            attempts.append(Attempt(f"{call} on a {len(shape)}-D weight", call, w, v))
    return attempts


def _verify_each(op: Op, setup: Setup, attempts: list[Attempt], verdict: Verdict) -> None:
    """One spelling that fails hides no other, from the reader or from the gate."""
    raised, working = [], []
    verdict.metrics["needed_by"] = op.needed_by or "no part of FSDP"
    for attempt in attempts:
        own = Verdict()
        try:
            _verify(setup, op, attempt, own)
        except Exception as error:
            raised.append(error)
            if op.ranks > 1:  # the ranks may be out of step
                break
        else:
            working += [attempt.text] if own.status in ("pass", "untested") else []
        finally:
            verdict.add(own)
    if len(working) < len(attempts):
        verdict.metrics["failing_calls"] = [a.text for a in attempts if a.text not in working]
    if raised:
        raise raised[0]


def _applies(weights: tuple[str, ...], recipe: Any) -> bool:
    has_no_weight_class = (
        recipe.fused_experts or recipe.embeddings or recipe.published or recipe.stack
    )
    return recipe.weight in weights and not has_no_weight_class


def _op_check(op: Op) -> Check:
    return Check(
        partial(_attempts, op),
        partial(_verify_each, op),
        launches=lambda world_size: (op.ranks,),
        grouped=op.ranks > 1,
        applies=partial(_applies, ("tensor", "packed")),
        version=op.version,
    )


def on_one_layer(setup: Setup) -> Setup:
    return replace(setup, model=models.SINGLE_LINEAR).with_sharding(fsdp="fsdp2")


def _expect_dispatch(setup: Setup) -> list[Any]:
    return [check.expect(on_one_layer(setup).for_reference(check.gradients)) for check in _IN_USE]


def _verify_dispatch(setup: Setup, expected: list[Any], verdict: Verdict) -> None:
    def make(shape: tuple[int, ...]) -> Tensor:
        with setup.under_test():
            return _sample(setup, shape, 0).weight

    needed, missing = dispatch.replay(make, setup.process.device, setup.process.folder)
    verdict.metrics |= {"needed": needed, "missing": missing}
    if missing:
        verdict.error(f"the weight lacks what FSDP2 needs: {', '.join(missing)}\n{_GUIDE}")
        return
    for check, wanted in zip(_IN_USE, expected, strict=True):
        check.verify(on_one_layer(setup), wanted, own := Verdict())
        verdict.add(own)


OP_CHECKS = {name: _op_check(op) for name, op in OPS.items()}
OP_CHECKS[DISPATCH] = Check(
    _expect_dispatch,
    _verify_dispatch,
    launches=lambda world_size: (2,),
    applies=partial(_applies, ("tensor",)),
    version=2,
)
