"""bitsandbytes' silent faults."""

from typing import Any

import bitsandbytes as bnb
import torch
import torch.distributed.checkpoint as dcp
from ranks import Join, batch, fsdp1, fsdp2, gap, main, net
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy


def nf4(seed: int = 0, storage: torch.dtype = torch.uint8) -> Any:
    model = net(seed)
    for index in (0, 2):
        old = model[index]
        old.weight.data *= 1 + seed
        model[index] = bnb.nn.Linear4bit(
            old.in_features, old.out_features, quant_type="nf4", quant_storage=storage
        )
        model[index].load_state_dict(old.state_dict())
    model = model.to(torch.bfloat16) if storage == torch.bfloat16 else model
    return model.to("cpu").requires_grad_(False)


def checkpoint_loses_scales(join: Join) -> str:
    keys = len(nf4().state_dict())
    join()
    saved, other = fsdp2(nf4(0)), fsdp2(nf4(1))
    dcp.save(get_model_state_dict(saved), checkpoint_id="checkpoint")
    dcp.load(state := get_model_state_dict(other), checkpoint_id="checkpoint")
    loaded = set_model_state_dict(other, state)
    error = gap(other(batch()), saved(batch()))
    return f"{len(state)} of {keys} keys saved; {loaded}; the output is off by {error}"


def flat_parameters_lose_scales(join: Join) -> str:
    keys = len(nf4(storage=torch.bfloat16).state_dict())
    join()
    model = fsdp1(nf4(storage=torch.bfloat16), use_orig_params=False)
    return f"{len(model.state_dict())} of {keys} keys in the state dict"


@torch.no_grad()
def eval_breaks_after_one_call(join: Join) -> str:
    x = batch().bfloat16()
    expected = nf4(storage=torch.bfloat16).eval()(x)
    join()
    models = {shard.__name__: shard(nf4(storage=torch.bfloat16)).eval() for shard in (fsdp1, fsdp2)}
    errors = {name: [gap(model(x), expected) for _ in range(3)] for name, model in models.items()}
    return f"errors of three calls: {errors}"


def policy_casts_packed_bytes(join: Join) -> str:
    x = batch().half()
    expected = nf4(storage=torch.bfloat16)(x)
    join()
    one = fsdp1(nf4(storage=torch.bfloat16), mixed_precision=MixedPrecision(torch.float16))
    two = fsdp2(nf4(storage=torch.bfloat16), mp_policy=MixedPrecisionPolicy(torch.float16))
    return f"off by {gap(one(x), expected)} in FSDP1 and {gap(two(x), expected)} in FSDP2"


def ops_drop_the_quantization(join: Join) -> str:
    target, source = nf4(0)[0], nf4(1)[0]
    target.load_state_dict({"bias": source.bias}, strict=False)
    target.weight.copy_(source.weight)
    weight = nf4()[0].weight
    int8 = bnb.nn.Int8Params(torch.randn(8, 8), requires_grad=False).to("cpu")
    return (
        f"copy_() is off by {gap(target(batch()), source(batch()))};"
        f" clone() gives a {type(weight.clone()).__name__};"
        f" to(bfloat16) turns {weight.dtype} bytes into {weight.to(torch.bfloat16).dtype};"
        f" int8's scales after to(bfloat16): {int8.to(torch.bfloat16).SCB}"
    )


if __name__ == "__main__":
    main(
        {
            checkpoint_loses_scales: 2,
            flat_parameters_lose_scales: 2,
            eval_breaks_after_one_call: 2,
            policy_casts_packed_bytes: 2,
            ops_drop_the_quantization: 1,
        }
    )
