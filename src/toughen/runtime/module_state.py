"""Context managers that change a model temporarily."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from torch import Tensor, nn

_RECURRENT_TYPES = (nn.RNN, nn.GRU, nn.LSTM)


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode for the block.

    Each submodule's own mode is restored afterward, since some may be in eval mode deliberately.
    """
    # Frozen TorchScript has no modes, and an exported graph has its mode built in.
    modes = [(module, module.training) for module in model.modules() if hasattr(module, "training")]
    if modes:
        with suppress(NotImplementedError):
            model.eval()
    # cuDNN RNNs have no backward pass in eval mode. Training mode without dropout is equivalent.
    dropouts = {
        layer: layer.dropout for layer in model.modules() if type(layer) in _RECURRENT_TYPES
    }
    for layer in dropouts:
        layer.training, layer.dropout = True, 0.0  # type: ignore[assignment]
    try:
        yield
    finally:
        for layer, dropout in dropouts.items():
            layer.dropout = dropout
        for module, training in modes:
            module.training = training


@contextmanager
def no_weight_grad(model: nn.Module) -> Iterator[None]:
    """Clear `requires_grad` on the parameters of `model` for the block.

    A compiled backward pass would otherwise compute weight gradients even if none is requested.
    """
    trainable_parameters = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trainable_parameters:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in trainable_parameters:
            weight.requires_grad_(True)


@contextmanager
def preserve_buffers(model: nn.Module) -> Iterator[None]:
    """Discard the block's changes to the buffers of `model`, such as BatchNorm statistics."""
    originals = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    for module, name, buffer in originals:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in originals:
            setattr(module, name, buffer)


@contextmanager
def perturb_weights(perturbations: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Add perturbations to weights for the block.

    They are subtracted afterward, so an optimizer step inside the block is kept.

    Args:
        perturbations: Maps each weight to the tensor to add to it.
    """
    for weight, perturbation in perturbations.items():
        weight.detach().add_(perturbation)
    try:
        yield
    finally:
        for weight, perturbation in perturbations.items():
            weight.detach().sub_(perturbation)
