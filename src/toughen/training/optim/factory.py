"""Builds the optimizers that a recipe names."""

from typing import Any

import torch
from torch import Tensor, nn

from toughen.runtime.network import ExecutionOptions
from toughen.settings.recipe import OptimizerSettings
from toughen.training.optim.muon import Muon

ADAM_BETA2 = 0.99


def build_optimizers(
    model: nn.Module, settings: OptimizerSettings, options: ExecutionOptions
) -> list[torch.optim.Optimizer]:
    """Return SGD or AdamW, and Muon if it is named. Each has one parameter group."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    conv_weights = _find_dense_conv_weights(model) if settings.name.startswith("muon") else set()
    muon_parameters = [parameter for parameter in trainable if parameter in conv_weights]
    others = [parameter for parameter in trainable if parameter not in conv_weights]
    optimizers: list[torch.optim.Optimizer] = []
    arguments: dict[str, Any] = {
        "lr": settings.lr,
        "weight_decay": settings.weight_decay,
        # Fused kernels reject complex weights, and foreach kernels a learning rate in a tensor.
        "fused": not any(parameter.is_complex() for parameter in others),
        "foreach": False,
    }
    if others and settings.name.endswith("adamw"):
        betas = (settings.momentum, ADAM_BETA2)
        optimizers.append(
            torch.optim.AdamW(others, betas=betas, capturable=options.capture, **arguments)
        )
    elif others:
        optimizers.append(torch.optim.SGD(others, momentum=settings.momentum, **arguments))
    if muon_parameters:
        muon = Muon(
            muon_parameters,
            lr=settings.muon_lr,
            momentum=settings.muon_momentum,
            weight_decay=settings.muon_weight_decay,
            dtype=torch.bfloat16 if options.precision == "bfloat16" else torch.float32,
        )
        optimizers.append(muon)
    return optimizers


def _find_dense_conv_weights(model: nn.Module) -> set[Tensor]:
    """A grouped convolution's weight holds unrelated filters, so Muon does not apply to it."""
    return {
        weight
        for layer in model.modules()
        if isinstance(layer, nn.modules.conv._ConvNd) and layer.groups == 1
        for weight in layer.parameters()
        if weight.ndim > 2 and not weight.is_complex()
    }
