"""What a user writes for a case, out of the calls that the case made. It is never run here.

Each `print` becomes a comment.
"""

from typing import Any

from ..kit import building
from ..kit.setups import Setup


def by_hand(setup: Setup, model: Any, blocks: list[str], calibrate: Any) -> Any:
    if not setup.library.trainable:
        model.requires_grad_(False)
    if setup.order == "before":
        model = setup.library.quantize(model, calibrate)
        if setup.rank0_load:
            print("Call init_process_group only here, so that rank 0 has quantized on its own.")
    if not setup.library.trainable:
        if setup.order == "before":
            print("For LoRA, add the adapters here.")
        else:
            print("For LoRA, add the adapters here. Any nn.Linear in them may be quantized too.")
    setup.after_loading(model)
    if setup.order == "before":
        setup.after_quantizing(model)
    model = building.wrap_and_shard(setup, model, blocks, setup.rank0_load)
    if setup.order == "after":
        model = setup.library.quantize_sharded(model, calibrate)
    if setup.library.trainable:
        optimizer = setup.library.optimizer("AdamW")(model.parameters(), lr=1e-5)
        print("After each optimizer.step():")
        setup.library.after_step(model)
        return model, optimizer
    return model
