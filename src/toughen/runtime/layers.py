"""Lookup of layers in a model."""

from collections.abc import Callable

from torch import nn


def find_last_layer(
    model: nn.Module, matches: Callable[[nn.Module], bool]
) -> tuple[str, nn.Module] | None:
    """Find the last registered submodule of a kind, such as the linear layer that gives the logits.

    Args:
        model: The module to search, which is itself a candidate.
        matches: Returns whether a submodule is of the kind.

    Returns:
        The submodule's qualified name and the submodule, or None if none matches.
    """
    for name, layer in reversed(list(model.named_modules())):
        if matches(layer):
            return name, layer
    return None
