"""The lines that set a case up in a user's own program."""

from collections.abc import Iterable

from qfsdp_matrix import Adapter, Recipe, shardable
from qfsdp_matrix.suite import Case

from ..kit.setups import Assignment, needs
from .steps import STACKS, Steps

_THE_USERS = {
    "name": "is the checkpoint's name or folder",
    "model": "is your float model, in {0.dtype}, on this rank's device",
    "blocks": 'lists the names of its blocks, such as "model.layers.0"',
    "calibrate": "takes a model, and runs a few batches through it",
    "dataset": "has your examples",
    "device": "is this rank's torch.device",
    "adapter": "is an instance of your adapter",
    "recipe": "is its recipe {0.name}",
}


def snippet(case: Case, adapter: Adapter, recipe: Recipe) -> str:
    steps, stack = Steps(case, adapter, recipe), STACKS.intersection(case.scenarios)
    steps.names["shardable"] = shardable
    lines = ["shardable.enable()"] if steps.setup.sharding.under_fix else []
    write = _with_diffusers if "diffusers" in stack else _with_transformers if stack else _by_hand
    lines += write(steps)
    if recipe.trainable and (after := steps.after_step()):
        lines += ["# After each optimizer.step():", *after]
    code = "\n".join(lines)
    free = [*steps.used(code), *([] if stack else ["model"])]
    key = "".join(f"# `{name}` {text}.\n" for name, text in _THE_USERS.items() if name in free)
    return steps.program(f"{key.format(steps.recipe)}{code}\n", given=_THE_USERS)


def _by_hand(steps: Steps) -> list[str]:
    sharding, trains = steps.setup.sharding, steps.recipe.trainable
    lines = [] if trains else ["model.requires_grad_(False)"]
    if sharding.order == "before":
        lines += steps.quantize()
        if sharding.rank0_load:
            lines.append("# Call init_process_group only here, so that rank 0 has quantized alone.")
    if not trains:
        lines.append("# For LoRA, add the adapters here.")
        if sharding.order == "after":
            lines.append("# Any nn.Linear in them may be quantized too.")
    lines += [*steps.each(steps.setup.after_loading), *steps.shard()]
    if sharding.order == "after":
        lines += steps.quantize(sharded=True)
    return [*lines, *steps.optimizer("AdamW", "1e-5")] if trains else lines


def _loaded(steps: Steps, architecture: str, assignments: Iterable[Assignment]) -> list[str]:
    steps.define("apply_recipe(model)", *steps.quantize(), "return model")
    useful = (a for a in assignments if steps.quantize() or "apply_recipe" not in needs(a[1]))
    lines = [f"architecture = {architecture}", *steps.assign(useful)]
    if any("quantization_config" in line for line in lines):
        lines.insert(0, f"config = {steps.config()}")
    return [*lines, "model.train()", *steps.each(steps.setup.after_loading)]


def _with_diffusers(steps: Steps) -> list[str]:
    from ..stacks import wan

    return [*_loaded(steps, "diffusers.AutoModel", wan.assignments(steps.setup)), *steps.shard()]


def _with_transformers(steps: Steps) -> list[str]:
    from ..stacks import accelerated, pretrained, reloading, trainer

    setup = steps.setup
    placement = {"device_map": reloading.all_on} if setup.recipe.published or setup.config() else {}
    # "all-linear" misses GPTQ's and AWQ's layers, and on fused experts it raises under FSDP1.
    by_name = setup.fused_experts or setup.recipe.published
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"] if by_name else "all-linear"
    loading = [*pretrained.loading(setup, **placement), *pretrained.adapting(setup, targets)]
    lines = ["device = accelerate.PartialState().device"] if placement else []
    lines += _loaded(steps, "transformers.AutoModelForCausalLM", loading)
    if "trainer" in steps.case.scenarios:
        made = "trainer = transformers.Trainer(model, arguments, train_dataset=dataset)"
        return [*lines, *steps.assign(trainer.assignments(setup)), made, "trainer.train()"]
    lines += steps.assign(accelerated.assignments(setup))
    optimizer = steps.optimizer("AdamW", "1e-5")
    if steps.case.fsdp == "fsdp2":
        return [*lines, *optimizer, "model, optimizer = accelerator.prepare(model, optimizer)"]
    lines.append("model = accelerator.prepare(model)")
    return [*lines, *optimizer, "optimizer = accelerator.prepare(optimizer)"]
