"""The parts of a script that differ by case: its model, its batches, and the lines that fail."""

from typing import Any

from ..kit import models, ops
from ..kit.lora import add_lora
from ..kit.op_checks import one_layer, shapes, stored_weight
from ..kit.setups import needs
from .printing import indent
from .steps import Steps

_JOIN = 'dist.init_process_group(init_method=f"file://{folder}/{size}", rank=rank, world_size=size)'
_UNSHARDED = {"unsharded": "build()", "floats": "build(quantized=False)"}


def on_a_weight(steps: Steps, fault: Any, op: ops.Op, message: str) -> list[str]:
    """Only the call and the shape that the cell's message names, if it does."""
    calls = [call for call in op.calls if f"{call} on a" in message] or op.calls
    every = shapes(op, steps.recipe)
    named = [shape for shape in every if f"on a {len(shape)}-D" in message] or every
    functions = [f"lambda w, v: {call}," for call in calls]
    steps.take(vars(ops), "\n".join(functions))
    layer = steps.call(one_layer, "shape", str(steps.recipe.trainable))
    made = f"model = {layer}.to(device, {steps.setup.float_dtype})"
    steps.define("build(shape)", made, *steps.quantize(), "return model")
    has_scales = steps.recipe.weight == "tensor" and steps.recipe.saves_memory
    read = f"{steps.calls.dequantize}()" if steps.calls and has_scales else "data"
    steps.define("values(weight)", f"return weight.{read}")
    weights = ", ".join(steps.call(stored_weight, name) for name in ("model", "other"))
    each = ["model, other = build(shape), build(shape)", f"w, v = {weights}", steps.body(fault)]
    loop = ["for call in [", *indent(*functions), "]:", f"    for shape in {named}:"]
    lines = ["torch.set_grad_enabled(False)", *loop, *indent(*indent(*each))]
    return [_JOIN, *lines, "dist.barrier()"] if op.ranks > 1 else lines


def on_a_model(steps: Steps, fault: Any, seed: int, sharded: bool) -> list[str]:
    """Binds the names that the fault asks for, and then runs it."""
    _define_build(steps, needs(fault), seed, sharded)
    # Under a policy that the unsharded model lacks, only a NaN or another form is surely a fault.
    is_unlike = steps.setup.param_dtype and "unsharded" in needs(fault)
    given = {
        "model": "build()",
        "other": f"build({seed + 1})",
        "x": "batch(rank)",
        "allowed": "torch.inf" if is_unlike else f"{steps.setup.output_tolerance:.2g}",
        "wanted": "dict(unsharded.named_parameters())" if is_unlike else "unsharded.state_dict()",
    }
    first = [f"{name} = {_UNSHARDED[name]}" for name in needs(fault) if name in _UNSHARDED]
    lines = [*(f"{n} = {given[n]}" for n in needs(fault) if n in given), steps.body(fault)]
    return [*first, _JOIN, *lines, "dist.barrier()"] if sharded else [*first, *lines]


def _define_build(steps: Steps, wanted: list[str], seed: int, sharded: bool) -> None:
    setup, sharding = steps.setup, steps.setup.sharding
    blocks = models.block_names(setup.model.build())
    lines = ["torch.manual_seed(seed)", f"model = {steps.call(setup.model.build)}"]
    if not setup.recipe.trainable:
        lines.append(f"model = {steps.call(add_lora, 'model.requires_grad_(False)')}")
    elif not steps.recipe.trainable:
        # A flat parameter is all frozen or all trainable.
        has_a_norm = blocks and sharding.options.get("use_orig_params", True)
        lines.append(f"model.requires_grad_(False){'.norm.requires_grad_()' if has_a_norm else ''}")
    lines.append(f"model.to(device, {setup.float_dtype})")
    is_after, in_float = sharded and sharding.order == "after", {"floats", "build"} & {*wanted}
    quantize = steps.quantize(is_after)
    if quantize and in_float:
        quantize = ["if quantized:", *indent(*quantize)]
    shard = [f"blocks = {steps.value(blocks)}", *steps.shard()]
    shard += steps.each(sharding.after_sharding)
    if _UNSHARDED.keys() & wanted:
        shard = ["if dist.is_initialized():", *indent(*shard)]
    shard = [*steps.each(setup.after_loading), *(shard if sharded else [])]
    lines += [*shard, *quantize] if is_after else [*quantize, *shard]
    option = ", quantized=True" if in_float else ""
    steps.define(f"build(seed={seed}{option})", *lines, "return model")


def define_helpers(steps: Steps, fault: Any) -> None:
    setup, ranks = steps.setup, list(range(2 * steps.setup.world_size))  # `reshard` doubles them
    sources = [setup.source_of(rank) for rank in ranks]
    source = "rank" if sources == ranks else f"{sources}[rank]"
    is_cast = setup.sharding.order == "after" and not _UNSHARDED.keys() & needs(fault)
    moved = f"x.to(device, {setup.dtype if is_cast else setup.float_dtype}).requires_grad_()"
    run = f"model(batch(rank).tanh() if {source} % 2 else batch(rank))  # the ranks' data differ"
    if setup.model.sample is models.tokens:
        moved, run = "x.to(device)", "model(batch(rank))"
    drawn = steps.call(setup.model.sample, f"torch.Generator().manual_seed({source} + 1)", source)
    steps.define("batch(rank)", f"x = {drawn}", f"return {moved}")
    own = f"[dist.get_rank()] if dist.is_initialized() else range({setup.world_size})"
    lines = [f"for rank in {own}:", "    with torch.no_grad():", f"        {run}"]
    steps.define("calibrate(model)", *lines, 'if hasattr(model, "reshard"):', "    model.reshard()")
    for kind in ("SGD", "AdamW"):
        steps.define(f"{kind.lower()}(model)", *steps.optimizer(kind, "3e-3", "return "))
    lines = ["torch.manual_seed(0)", "model(x).square().mean().backward()", "optimizer.step()"]
    steps.define("step(model, optimizer, x)", *lines, *steps.after_step(), "optimizer.zero_grad()")
