"""The lines that set a case up in a user's own program."""

import inspect
import json
from pathlib import Path

from qfsdp_matrix import Adapter, Recipe, shardable
from qfsdp_matrix.suite import Case

from ..kit.scenarios import recompute, scale_by_stage
from .printing import global_names, spelled
from .steps import NAMES, Steps

_THE_USERS = {
    "name": "is the checkpoint's name or folder",
    "model": "is your float model, in {dtype}, on this rank's device",
    "blocks": 'lists the names of its blocks, such as "model.layers.0"',
    "calibrate": "takes a model, and runs a few batches through it",
    "dataset": "has your examples",
    "device": "is this rank's torch.device",
}
_IMPORTED = {
    "accelerate": ("Accelerator", "FullyShardedDataParallelPlugin", "PartialState"),
    "diffusers.training_utils": ("cast_training_params",),
    "transformers": ("AutoModelForCausalLM", "Trainer", "TrainingArguments"),
}


def snippet(case: Case, adapter: Adapter, recipe: Recipe) -> str:
    steps = Steps(case, adapter, recipe)
    lines = [] if steps.calls else _make_adapter(steps, adapter)
    is_loaded = bool(steps.framework) or "diffusers" in case.scenarios
    if steps.framework:
        lines += [*_load(steps), *_prepare(steps)]
    else:
        lines += _with_diffusers(steps) if is_loaded else _by_hand(steps)
    if recipe.trainable and (after := steps.after_step()):
        lines += ["# After each optimizer.step():", *after]
    code = "\n".join(lines)
    steps.take(NAMES, code)
    free = [*global_names(code), *([] if is_loaded else ["model"])]
    steps.imports |= {(m, name) for m, names in _IMPORTED.items() for name in names if name in free}
    steps.imports |= {(module, "") for module in ("diffusers", "peft") if module in free}
    key = "".join(f"# `{name}` {text}.\n" for name, text in _THE_USERS.items() if name in free)
    head = "\n\n".join(filter(None, [steps.import_lines(), steps.constant_line().rstrip()]))
    return (
        "\n\n\n".join([head, *steps.definitions, key.format(dtype=steps.recipe.dtype) + code])
        + "\n"
    )


def _make_adapter(steps: Steps, adapter: Adapter) -> list[str]:
    module, kind = inspect.getmodule(adapter), type(adapter)
    home = kind.__module__ if module and module.__package__ else Path(inspect.getfile(kind)).stem
    steps.imports.add((home, kind.__name__))
    chosen = f'next(each for each in adapter.recipes if each.name == "{steps.recipe.name}")'
    return [f"adapter = {kind.__name__}()", f"recipe = {chosen}"]


def _before_sharding(steps: Steps) -> list[str]:
    real = [step for step in steps.setup.after_loading if step is not scale_by_stage]
    is_enabled_earlier = steps.recipe.published and steps.framework
    enables = steps.setup.sharding.under_fix and not is_enabled_earlier
    return steps.each([*real, shardable.enable] if enables else real)


def _by_hand(steps: Steps) -> list[str]:
    sharding, trains = steps.setup.sharding, steps.recipe.trainable
    lines = [] if trains else ["model.requires_grad_(False)"]
    if "tp" in (sharding.mesh_names or ()):
        lines.insert(0, "# The plan splits layers named `up` and `down`: put in your own names.")
    if sharding.order == "before":
        lines += steps.quantize()
        if sharding.rank0_load:
            lines.append("# Call init_process_group only here, so that rank 0 has quantized alone.")
    if not trains:
        warning = (
            " Any nn.Linear in them may be quantized too." if sharding.order == "after" else ""
        )
        lines.append(f"# For LoRA, add the adapters here.{warning}")
    lines += [*_before_sharding(steps), *steps.shard()]
    if sharding.order == "after":
        lines += steps.quantize(sharded=True)
    if trains:
        lines.append(f"optimizer = {steps.optimizer('AdamW', 'model.parameters()', 'lr=1e-5')}")
    return lines


def _with_diffusers(steps: Steps) -> list[str]:
    from ..stacks import wan

    arguments = ["name", f"torch_dtype={steps.setup.float_dtype}"]
    lines = []
    if steps.calls and (config := steps.calls.quantization_config):
        lines.append(f"config = {steps.call(wan.for_diffusers, steps.call(config))}")
        arguments.append("quantization_config=config")
    lines += [
        f"model = {spelled('diffusers.AutoModel.from_pretrained', arguments)}",
        *(steps.quantize() if steps.recipe.stack else []),
        "model.to(device).requires_grad_(False).train()",
        f"model.add_adapter(peft.LoraConfig(target_modules={json.dumps(wan.TARGETS)}))",
    ]
    if steps.recipe.stack:
        lines.append("# peft may give the adapters the dtype of the weights, even float8.")
        lines.append(f"cast_training_params(model, {steps.setup.float_dtype})")
    return [*lines, *_before_sharding(steps), *steps.shard()]


def _load(steps: Steps) -> list[str]:
    setup, calls, lines = steps.setup, steps.calls, []
    arguments = ["name", f"dtype={setup.float_dtype}"]
    config = calls.quantization_config if calls else setup.config()
    if steps.recipe.published and setup.sharding.under_fix:
        lines.append(f"{steps.step(shardable.enable)}  # first, so that the weights stay packed")
    if config is not None or steps.recipe.published:
        lines.append("device = PartialState().device  # or every rank would load onto one GPU")
        arguments.append('device_map={"": device}')
        if not setup.prequantized:
            made = steps.call(config) if calls else "adapter.quantization_config(recipe)"
            lines.append(f"config = {made}")
            arguments.append("quantization_config=config")
    lines.append(f"model = {spelled('AutoModelForCausalLM.from_pretrained', arguments)}")
    if (config is None or steps.recipe.fused_experts) and (quantize := steps.quantize()):
        lines += ["whole, model = model, model.base_model  # the head stays float", *quantize]
        lines += ["setattr(whole, whole.base_model_prefix, model)", "model = whole"]
    if not steps.recipe.trainable:
        targets = '"all-linear"'
        if setup.fused_experts:
            lines.append('# "all-linear" would adapt the experts too, which raises under FSDP1.')
            targets = '["q_proj", "k_proj", "v_proj", "o_proj"]'
        dora = ", use_dora=True" if setup.dora else ""
        lines.append(f"adapters = peft.LoraConfig(target_modules={targets}{dora})")
        option = "" if steps.recipe.published else ", autocast_adapter_dtype=False"
        lines.append(f"model = peft.get_peft_model(model, adapters{option})")
    return [*lines, "model.train()", *_before_sharding(steps)]


def _prepare(steps: Steps) -> list[str]:
    sharding, mixed = steps.setup.sharding, steps.setup.param_dtype is not None
    first = sharding.fsdp == "fsdp1"
    options: dict[str, object] = {
        "activation_checkpointing": recompute in sharding.before_sharding,
        "cpu_ram_efficient_loading": sharding.rank0_load,
    }
    if first:
        options["use_orig_params"] = sharding.options.get("use_orig_params", True)
    if steps.framework == "trainer":
        options |= {"sync_module_states": sharding.rank0_load} if first else {}
        config = [f"version={1 if first else 2}", *(f"{k}={v}" for k, v in options.items())]
        return [
            f"fsdp_config = {spelled('dict', config)}",
            'sharding = "full_shard auto_wrap"',
            f"arguments = TrainingArguments(fsdp=sharding, fsdp_config=fsdp_config, bf16={mixed})",
            "trainer = Trainer(model, arguments, train_dataset=dataset)",
            "trainer.train()",
        ]
    options["auto_wrap_policy"] = '"transformer_based_wrap"'
    if first and not steps.recipe.trainable:
        options["auto_wrap_policy"] = "peft.utils.other.fsdp_auto_wrap_policy(model)"
    config = [f"fsdp_version={1 if first else 2}", *(f"{k}={v}" for k, v in options.items())]
    precision = "bf16" if mixed else "no"
    prepared = "optimizer" if first else "model, optimizer"
    return [
        f"plugin = {spelled('FullyShardedDataParallelPlugin', config)}",
        f'accelerator = Accelerator(fsdp_plugin=plugin, mixed_precision="{precision}")',
        *(["model = accelerator.prepare(model)"] if first else []),
        "trainable = [p for p in model.parameters() if p.requires_grad]",
        f"optimizer = {steps.optimizer('AdamW', 'trainable', 'lr=1e-5')}",
        f"{prepared} = accelerator.prepare({prepared})",
    ]
