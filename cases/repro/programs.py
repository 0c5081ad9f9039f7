"""The parts of a script that differ by case: its model, its batches, and the lines that fail."""

import ast
import textwrap
from collections.abc import Iterator
from typing import Any

from ..kit import models, ops
from ..kit.lora import add_lora
from ..kit.op_checks import one_layer, shapes, stored_weight
from ..kit.setups import needs
from . import faults
from .printing import global_names, indent, source_of
from .steps import NAMES, Steps

_JOIN = 'dist.init_process_group(init_method=f"file://{folder}/{size}", rank=rank, world_size=size)'
_UNSHARDED = {"unsharded": "build()", "floats": "build(quantized=False)"}


def _function(signature: str, lines: list[str]) -> str:
    return "\n".join([f"def {signature}:", *indent(lines)])


def _source(steps: Steps) -> str:
    """Whose batches a rank runs."""
    ranks = list(range(2 * steps.setup.world_size))  # `reshard` doubles them
    sources = [steps.setup.source_of(rank) for rank in ranks]
    return "rank" if sources == ranks else f"{sources}[rank]"


def check_lines(steps: Steps, fault: Any, seed: int, grouped: bool) -> Iterator[str]:
    """Binds the names that the fault asks for."""
    setup, wanted = steps.setup, needs(fault)
    yield from (f"{name} = {code}" for name, code in _UNSHARDED.items() if name in wanted)
    if grouped:
        yield _JOIN
    # Under a policy that the unsharded model lacks, only a NaN or another form is surely a fault.
    is_unlike = setup.param_dtype and "unsharded" in wanted
    allowed = "torch.inf" if is_unlike else f"{setup.output_tolerance:.2g}"
    given = {"x": f"batch({_source(steps)})", "allowed": allowed}
    given["wanted"] = (
        "dict(unsharded.named_parameters())" if is_unlike else "unsharded.state_dict()"
    )
    if not steps.case.is_op:
        given |= {"model": "build()", "other": f"build({seed + 1})"}
    yield from (f"{name} = {given[name]}" for name in wanted if name in given)


def body(steps: Steps, fault: Any) -> str:
    source = source_of(fault)
    first = ast.parse(source).body[0].body[0]  # type: ignore[attr-defined]
    code = textwrap.dedent("\n".join(source.splitlines()[first.lineno - 1 :]))
    steps.take(vars(faults), code)
    return code


def for_each_call(steps: Steps, op: ops.Op, message: str, code: str) -> list[str]:
    """Only the call and the shape that the cell's message names, if it does."""
    calls = [call for call in op.calls if f"{call} on a" in message] or op.calls
    every = shapes(op, steps.recipe)
    named = [shape for shape in every if f"on a {len(shape)}-D" in message]
    functions = [f"lambda w, v: {call}," for call in calls]
    steps.take(vars(ops), "\n".join(functions))
    weights = ", ".join(steps.call(stored_weight, name) for name in ("model", "other"))
    each = ["model, other = build(shape), build(shape)", f"w, v = {weights}", code]
    loop = [f"for shape in {named or every}:", *indent(each)]
    return [
        "torch.set_grad_enabled(False)",
        "for call in [",
        *indent(functions),
        "]:",
        *indent(loop),
    ]


def build(steps: Steps, fault: Any, seed: int, sharded: bool) -> str:
    setup, sharding, wanted = steps.setup, steps.setup.sharding, {*needs(fault)}
    to_device = f"model.to(device, {setup.float_dtype})"
    if steps.case.is_op:
        made = steps.call(one_layer, "shape", str(steps.recipe.trainable))
        return _function(
            "build(shape)", [f"model = {made}", to_device, *steps.quantize(), "return model"]
        )
    blocks = ", ".join(map(steps.value, models.block_names(setup.model.build())))
    lines = ["torch.manual_seed(seed)", f"model = {steps.call(setup.model.build)}"]
    if not setup.recipe.trainable:
        lines.append(f"model = {steps.call(add_lora, 'model.requires_grad_(False)')}")
    elif not steps.recipe.trainable:
        # A flat parameter is all frozen or all trainable.
        norm = ".norm.requires_grad_()" if blocks and not sharding.adapters_apart else ""
        lines.append(f"model.requires_grad_(False){norm}")
    is_after, in_float = sharded and sharding.order == "after", wanted & {"floats", "build"}
    quantize, shard = steps.quantize(is_after), []
    if quantize and in_float:
        quantize = ["if quantized:", *indent(quantize)]
    if sharded:
        shard = [f"blocks = [{blocks}]", *steps.shard(), *steps.each(sharding.after_sharding)]
        if wanted & _UNSHARDED.keys():
            shard = ["if dist.is_initialized():", *indent(shard)]
    shard = [*steps.each(setup.after_loading), *shard]
    lines += [
        to_device,
        *([*shard, *quantize] if is_after else [*quantize, *shard]),
        "return model",
    ]
    return _function(f"build(seed={seed}{', quantized=True' if in_float else ''})", lines)


def with_helpers(steps: Steps, fault: Any, check: str, build: str) -> list[str]:
    """The definitions that the two pieces of code call, and then `build`."""
    pieces = [check, build]
    for code in pieces:  # it grows, since a helper may call another
        steps.take(NAMES, code)
        helpers = (_helper(steps, fault, name) for name in global_names(code))
        pieces += [each for each in helpers if each and each not in pieces]
    return [*pieces[2:], build]


def _helper(steps: Steps, fault: Any, name: str) -> str | None:
    setup = steps.setup
    has_floats = setup.model.sample is not models.tokens
    if name == "batch":
        drawn = steps.call(setup.model.sample, "torch.Generator().manual_seed(rank + 1)", "rank")
        is_cast = setup.sharding.order == "after" and not _UNSHARDED.keys() & needs(fault)
        dtype = setup.dtype if is_cast else setup.float_dtype
        moved = f"x.to(device, {dtype}).requires_grad_()" if has_floats else "x.to(device)"
        return _function("batch(rank)", [f"x = {drawn}", f"return {moved}"])
    if name == "calibrate":
        ranks = f"[dist.get_rank()] if dist.is_initialized() else range({setup.world_size})"
        x = f"batch({_source(steps)})"
        each = [
            f"x = {x}",
            f"model(x.tanh() if {_source(steps)} % 2 else x)  # the ranks' data differ",
        ]
        lines = [f"for rank in {ranks}:", *indent(each if has_floats else [f"model({x})"])]
        if (setup.sharding.fsdp, setup.sharding.order) == ("fsdp2", "after"):
            lines += ["if isinstance(model, fsdp.FSDPModule):", "    model.reshard()"]
        return "@torch.no_grad()\n" + _function("calibrate(model)", lines)
    if name in ("sgd", "adamw"):
        made = steps.optimizer("SGD" if name == "sgd" else "AdamW", "trainable", "lr=3e-3")
        trainable = "trainable = [p for p in model.parameters() if p.requires_grad]"
        return _function(f"{name}(model)", [trainable, f"return {made}"])
    if name == "step":
        lines = ["torch.manual_seed(0)", body(steps, faults.backward), "optimizer.step()"]
        return _function(
            "step(model, optimizer, x)", [*lines, *steps.after_step(), "optimizer.zero_grad()"]
        )
    if name == "values" and steps.calls:
        return _function("values(weight)", [f"return weight.{steps.calls.dequantize}()"])
    return None
