"""The least that shows each kind of fault. A script holds the body of one of these functions.

A cell that raises gets the one that has its check's name. A wrong cell gets the one that asserts
its cause, of those that begin so. Each asks for what it needs by its parameters' names.
"""

import gc
import os
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states

from ..kit.checks.forward import IDENTICAL
from ..kit.checks.memory import COPIES, SAVING, TABLES
from ..kit.torch_private import clean_name, tree_leaves


def gap(got: Any, wanted: Any) -> float:
    return float((got.double() - wanted.double()).detach().norm() / wanted.detach().double().norm())


def parts(tensor: Any) -> list[Any]:
    tensor = getattr(tensor, "_local_tensor", tensor)
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor.as_subclass(torch.Tensor)] if torch.is_tensor(tensor) else []
    return [p for name in tensor.__tensor_flatten__()[0] for p in parts(getattr(tensor, name))]


def bytes_alive() -> int:
    gc.collect()
    tensors = [t for t in gc.get_objects() if issubclass(type(t), torch.Tensor)]
    storages = [t.untyped_storage() for t in tensors if not hasattr(t, "__tensor_flatten__")]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def forward(model: Any, x: Any) -> None:
    model(x)


def forward_is_quantized(floats: Any, model: Any, x: Any) -> None:
    assert gap(model(x), floats(x)) > IDENTICAL, "the model is not quantized"


def forward_matches(unsharded: Any, model: Any, x: Any, batch: Any, allowed: float) -> None:
    output = model(batch(-1)).detach()
    dist.broadcast(on_rank_0 := output.clone(), 0)
    assert not gap(output, on_rank_0) > allowed, "the ranks disagree on a shared input"
    off = gap(model(x), unsharded(x))
    assert off <= allowed, f"the output differs from the reference: by {off:.2g} (relative L2)"


def inference(model: Any, x: Any) -> None:
    with torch.no_grad():
        for _ in range(3):
            model.eval()(x)


def backward(model: Any, x: Any) -> None:
    model(x).square().mean().backward()
    for name, p in model.named_parameters():
        fits = p.grad is None or p.grad.numel() == p.detach().numel()
        assert fits, f"a weight is not sharded: the gradient of {name} is a shard"


def backward_trains_the_same(unsharded: Any, model: Any, x: Any) -> None:
    model(x)
    got = {clean_name(name) for name, p in model.named_parameters() if p.requires_grad}
    wanted = {name for name, p in unsharded.named_parameters() if p.requires_grad}
    assert got == wanted, f"other parameters are trainable: {sorted(got ^ wanted)} differ"


def optimizer(model: Any, x: Any, sgd: Any, adamw: Any, step: Any) -> None:
    for optimizer in (sgd(model), adamw(model)):
        step(model, optimizer, x)
        step(model, optimizer, x)


def optimizer_keeps_the_tie(model: Any) -> None:
    assert model.embed.weight is model.head.weight, "a tie is broken, without FSDP too"


def training_loop(model: Any, x: Any, sgd: Any, step: Any) -> None:
    step(model, optimizer := sgd(model), x)
    with getattr(model, "no_sync", nullcontext)():
        model(x).square().mean().backward()
    step(model, optimizer, x)


def training_loop_matches(
    unsharded: Any, model: Any, batch: Any, sgd: Any, step: Any, allowed: float
) -> None:
    x, start = batch(-1), unsharded(batch(-1)).detach()
    step(unsharded, sgd(unsharded), x)
    step(model, sgd(model), x)
    off = gap(model(x) - start, unsharded(x) - start)
    assert off <= allowed, f"an update differs from the reference: by {off:.2g} in the output"


def memory(model: Any, x: Any) -> None:
    with torch.no_grad():
        model(x)


def memory_is_sharded(unsharded: Any, model: Any, size: int) -> None:
    whole = {name: sum(t.nbytes for t in parts(p)) for name, p in unsharded.named_parameters()}
    for name, p in model.named_parameters():
        held: list[Any] = [None] * size
        dist.all_gather_object(held, sum(t.nbytes for t in parts(p)))
        limit = COPIES * max(whole.get(clean_name(name), sum(held)), TABLES)
        assert sum(held) <= limit, f"a weight is not sharded: the ranks hold {held} bytes of {name}"


def memory_is_saved(build: Any) -> None:
    kept, held = [], []
    for quantized in (True, False):
        before = bytes_alive()
        kept.append(build(quantized=quantized))
        held.append(bytes_alive() - before)
    assert held[0] <= (1 - SAVING) * held[1], f"quantizing saves no memory: {held} bytes"


def state_memory(model: Any, x: Any, adamw: Any, step: Any) -> None:
    held = []
    for optimizer in (adamw(model), torch.optim.AdamW(model.parameters())):
        step(model, optimizer, x)
        held.append(sum(t.nbytes for each in tree_leaves(optimizer.state) for t in parts(each)))
    assert held[0] <= (1 - SAVING) * held[1], f"quantizing saves no memory: {held} bytes of state"


def state_dict(unsharded: Any, model: Any) -> None:
    got = states.get_model_state_dict(model, options=states.StateDictOptions(full_state_dict=True))
    missing = unsharded.state_dict().keys() - got.keys()
    assert not missing, f"the state dict lacks entries: {sorted(missing)}"


def state_dict_matches(unsharded: Any, wanted: Any, model: Any, allowed: float) -> None:
    got = states.get_model_state_dict(model, options=states.StateDictOptions(full_state_dict=True))
    for key, entry in sorted(wanted.items()):
        both = parts(got.get(key, entry)), parts(entry)
        ours, theirs = ([(t.dtype, t.shape) for t in each] for each in both)
        if len(ours) == 1 and hasattr(entry, "__tensor_flatten__"):
            assert ours == theirs, f"the state dict holds another kind of tensor: {key}"
        alike = ours == theirs and not any(off > allowed for off in map(gap, *both))
        assert alike, f"the state dict holds other values: in {key}"


def checkpoint(model: Any, other: Any, x: Any, folder: str, allowed: float) -> None:
    dcp.save(states.get_model_state_dict(model), checkpoint_id=folder)
    dcp.load(state := states.get_model_state_dict(other), checkpoint_id=folder)
    states.set_model_state_dict(other, state)
    assert gap(other(x), model(x)) <= allowed, "the checkpoint does not restore the model"


def reshard(model: Any, x: Any, folder: str) -> None:
    if os.path.exists(f"{folder}/.metadata"):
        dcp.load(state := states.get_model_state_dict(model), checkpoint_id=folder)
        states.set_model_state_dict(model, state)
    else:
        dcp.save(states.get_model_state_dict(model), checkpoint_id=folder)
    model(x)


def resume(
    model: Any, other: Any, x: Any, folder: str, adamw: Any, step: Any, allowed: float
) -> None:
    step(model, saved := adamw(model), x)
    step(other, loaded := adamw(other), x)
    dcp.save(dict(enumerate(states.get_state_dict(model, saved))), checkpoint_id=folder)
    state: Any = dict(enumerate(states.get_state_dict(other, loaded)))
    planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)
    dcp.load(state, checkpoint_id=folder, planner=planner)
    states.set_state_dict(other, loaded, model_state_dict=state[0], optim_state_dict=state[1])
    step(model, saved, x)
    step(other, loaded, x)
    assert gap(other(x), model(x)) <= allowed, "the resumed run goes another way"


def adapter_resume_is_finite(model: Any, x: Any, adamw: Any, step: Any) -> None:
    step(model, adamw(model), x)
    assert model(x).isfinite().all(), "the reference is not finite: a step gives NaN or Inf"


def fsdp2_dispatch(unsharded: Any, model: Any, x: Any, folder: str) -> None:
    model(x).square().mean().backward()
    states.get_model_state_dict(model, options=states.StateDictOptions(full_state_dict=True))
    dcp.save(state := states.get_model_state_dict(model), checkpoint_id=folder)
    dcp.load(state, checkpoint_id=folder)
    dcp.load(unsharded.state_dict(), checkpoint_id=folder)  # as at another world size
    for weight in unsharded.parameters():
        if hasattr(weight, "__tensor_flatten__"):
            assert hasattr(weight, "fsdp_pre_all_gather"), "the weight has no all-gather hooks"


def op(call: Any, w: Any, v: Any, values: Any) -> None:
    for piece in tree_leaves(call(w, v)):
        kept = type(piece) is type(w) or type(w) is torch.nn.Parameter or type(piece) is bool
        assert kept, f"an op drops the quantized type: it gives a {type(piece)}"
        if type(piece) is type(w):
            values(piece)


def op_matches(call: Any, w: Any, v: Any, values: Any) -> None:
    wanted = tree_leaves(call(values(w), values(v)))
    for piece, target in zip(tree_leaves(call(w, v)), wanted, strict=True):
        assert piece.shape == target.shape, f"an op gives another shape: {piece.shape}"
        assert piece.dtype == target.dtype, f"an op ignores the dtype: it gives {piece.dtype}"
        is_cast = target.dtype != w.dtype  # which may round
        same = is_cast or torch.allclose(values(piece), target, rtol=0, atol=0, equal_nan=True)
        assert same, "an op changes the values"


def op_keeps_the_bytes(call: Any, w: Any, v: Any) -> None:
    assert call(w, v).dtype == w.dtype, "an op casts packed bytes"


def op_takes_the_scales(call: Any, w: Any, v: Any, model: Any, other: Any, batch: Any) -> None:
    call(w, v)
    assert torch.equal(model(batch(0)), other(batch(0))), "an op leaves the scales behind"
