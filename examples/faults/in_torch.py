"""torch's own silent faults, with no quantization."""

from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import Join, batch, fsdp1, gap, main, net
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def fsdp1_thaws_parallel_weights(join: Join) -> str:
    join()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = parallelize_module(net().requires_grad_(False), mesh["tp"], {"0": ColwiseParallel()})
    model = fsdp1(model, device_mesh=mesh["dp"])
    thawed = [name for name, p in model.module.named_parameters() if p.requires_grad]
    return f"all were frozen; now trainable: {thawed}"


def fsdp1_loses_parallel_moments(join: Join) -> str:
    def stepped(seed: int) -> tuple[Any, Any]:
        parallelize_module(model := net(seed), mesh["tp"], styles)
        model = fsdp1(model, device_mesh=mesh["dp"])
        optimizer = torch.optim.AdamW(model.parameters())
        model(batch(seed)).square().sum().backward()
        optimizer.step()
        return model, optimizer

    join()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    styles = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    saved, other = stepped(0), stepped(1)
    dcp.save(get_optimizer_state_dict(*saved), checkpoint_id="checkpoint")
    dcp.load(state := get_optimizer_state_dict(*other), checkpoint_id="checkpoint")
    set_optimizer_state_dict(*other, state)
    moments = (torch.cat([s["exp_avg"] for s in o.state.values()]) for _, o in (other, saved))
    gaps = [""] * 4
    dist.all_gather_object(gaps, gap(*moments))
    return f"the ranks' loaded moments are off by {gaps}"


if __name__ == "__main__":
    main({fsdp1_thaws_parallel_weights: 4, fsdp1_loses_parallel_moments: 4})
