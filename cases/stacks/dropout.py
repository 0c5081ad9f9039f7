"""Turns dropout off in a model that the kit did not build."""

from torch import nn

_RATES = ("dropout", "dropout_prob", "layerdrop", "jitter_noise")


def without_dropout(model: nn.Module) -> nn.Module:
    """In training mode, but with no random masks, which the reference could not repeat."""
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Dropout3d):
            module.p = 0.0
        for name, value in vars(module).items():
            if name.endswith(_RATES) and isinstance(value, float):
                setattr(module, name, 0.0)
    return model.train()
