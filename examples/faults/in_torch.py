"""torch's own silent fault, with no quantization."""

from ranks import Join, fsdp1, main, net
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module


def fsdp1_thaws_parallel_weights(join: Join) -> str:
    join()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = parallelize_module(net().requires_grad_(False), mesh["tp"], {"0": ColwiseParallel()})
    model = fsdp1(model, device_mesh=mesh["dp"])
    thawed = [name for name, p in model.module.named_parameters() if p.requires_grad]
    return f"all were frozen; now trainable: {thawed}"


if __name__ == "__main__":
    main({fsdp1_thaws_parallel_weights: 4})
