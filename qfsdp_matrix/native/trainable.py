"""The layers that `quantize_` must not freeze, because they were put there to be trained."""

import warnings

from torch import Tensor, nn


def peft_adapters(model: nn.Module) -> set[nn.Module]:
    """Every module inside an adapter of any of peft's methods, or inside its `modules_to_save`.

    They are found by where they are, since an inactive adapter is as frozen as its base.
    """
    found: set[nn.Module] = set()
    for module in model.modules():
        names = getattr(module, "adapter_layer_names", ())
        for name, child in module.named_children():
            # Prompt learning has no layer to list its encoder, which hangs on the PeftModel.
            if name in names or (name == "prompt_encoder" and hasattr(module, "peft_config")):
                found.update(child.modules())
    return found


def to_spare(model: nn.Module, weights: dict[str, Tensor]) -> list[str]:
    """Those of `weights` to leave in float: all that a partly frozen model has left to train.

    Adapters from elsewhere look like any other layer. Only the freezing around them shows that
    someone chose them, so this warns whichever way it decides.
    """
    names = [name for name, weight in weights.items() if weight.requires_grad]
    training = [param for param in model.parameters() if param.requires_grad]
    if not names or all(param.requires_grad for param in model.parameters()):
        return []
    if len(training) == len(names):
        warnings.warn(
            f"quantize_ leaves {len(names)} weights in float, such as {names[0]}, because the rest "
            "of the model is frozen and nothing would be left to train. Pass a filter_fn to choose "
            "the layers yourself.",
            stacklevel=3,
        )
        return names
    if len(names) < len(weights):
        warnings.warn(
            f"quantize_ freezes {len(names)} trainable weights of a partly frozen model, such as "
            f"{names[0]}. To go on training them, pass "
            "filter_fn=lambda layer, name: not layer.weight.requires_grad.",
            stacklevel=3,
        )
    return []
