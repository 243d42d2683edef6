"""Finds, resizes and fits the head of a classifier: the layer that outputs its logits."""

import inspect
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from toughen.errors import InputError
from toughen.models.pretrained import Pretrained
from toughen.runtime.layers import find_last_layer
from toughen.runtime.rng import fork_seeded_rng

_L2_PENALTY = 1e-2
_MAX_LBFGS_ITERATIONS = 100

Head = nn.Linear | nn.Conv2d


def find_head(model: nn.Module, output_count: int | None = None) -> tuple[str, Head] | None:
    """Find the last registered linear or 2D convolutional layer of `model`.

    Args:
        model: The classifier.
        output_count: If set, only layers with this many outputs are considered.

    Returns:
        The layer's qualified name and the layer, or None if there is no such layer.
    """

    def is_candidate(layer: nn.Module) -> bool:
        return isinstance(layer, Head) and output_count in (None, len(layer.weight))

    return cast(tuple[str, Head] | None, find_last_layer(model, is_candidate))


def find_parallel_heads(model: nn.Module, head: Head) -> dict[str, Head]:
    """Return, by name, `head` and every head whose logits are averaged with it.

    Distilled DeiT, for example, has two.
    """
    layers: list[nn.Module] = [head]
    for network in model.modules():
        if head in (classifier_layers := _get_timm_classifier_layers(network)):
            layers = classifier_layers
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer in layers and isinstance(layer, Head) and len(layer.weight) == len(head.weight)
    }


def resize_classifier(model: nn.Module, head: Head, num_classes: int) -> Head:
    """Give `head` and its parallel heads `num_classes` outputs and zero weights, in place.

    Returns:
        The layer that now has the name of `head`.
    """
    heads = find_parallel_heads(model, head)
    # A timm network built by the user may have a custom classifier, which a reset would discard.
    for module in model.modules():
        if isinstance(module, Pretrained) and head in _get_timm_classifier_layers(module.network):
            _reset_timm_classifier(module.network, num_classes, len(heads), head.weight.device)
            break
    new_heads: dict[Head, Any] = {old: model.get_submodule(name) for name, old in heads.items()}
    for new_head in new_heads.values():
        resize_head(new_head, num_classes)
    return new_heads[head]


def resize_head(head: Head, num_classes: int) -> None:
    """Give `head` `num_classes` outputs and zero weights, in place."""
    head.weight = nn.Parameter(head.weight.new_zeros(num_classes, *head.weight.shape[1:]))
    if head.bias is not None:
        head.bias = nn.Parameter(head.bias.new_zeros(num_classes))
    setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", num_classes)


def replace_head(model: nn.Module, output_count: int, num_classes: int) -> Head:
    """Resize the head of `model` from `output_count` to `num_classes` outputs, and zero it.

    Returns:
        The resized head.

    Raises:
        InputError: If no layer has `output_count` outputs.
    """
    named_head = find_head(model, output_count)
    if named_head is None:
        raise InputError(
            f"the model has {output_count} outputs and the data {num_classes} classes, but no "
            f"linear layer has {output_count} outputs; build the model with {num_classes}"
        )
    _, head = named_head
    return resize_classifier(model, head, num_classes)


def fit_head(model: nn.Module, head: Head, batches: list[tuple[Tensor, Tensor]]) -> None:
    """Fit `head` and its parallel heads by logistic regression on the frozen features.

    The gradients of a randomly initialized head would distort pretrained features.

    Args:
        model: The classifier, in eval mode.
        head: Its head, whose weights are overwritten.
        batches: Pairs of inputs and labels, on the model's device.
    """
    for parallel_head in find_parallel_heads(model, head).values():
        _fit_single_head(model, parallel_head, batches)


def _get_timm_classifier_layers(network: Any) -> list[nn.Module]:
    if not (hasattr(network, "get_classifier") and hasattr(network, "reset_classifier")):
        return []
    classifier = network.get_classifier()
    parts = classifier if isinstance(classifier, tuple) else (classifier,)
    return [layer for part in parts if part is not None for layer in part.modules()]


def _reset_timm_classifier(
    network: Any, num_classes: int, head_count: int, device: torch.device
) -> None:
    old_state = network.state_dict()
    options = {}
    if "distillation" in inspect.signature(network.reset_classifier).parameters:
        options["distillation"] = head_count > 1  # RepViT drops its second head by default
    with fork_seeded_rng(device):
        network.reset_classifier(num_classes, **options)
    # Some classifiers begin with a normalization layer, whose statistics remain valid.
    shapes = {name: value.shape for name, value in network.state_dict().items()}
    retained_state = {
        name: value for name, value in old_state.items() if shapes.get(name) == value.shape
    }
    network.load_state_dict(retained_state, strict=False)


def _fit_single_head(model: nn.Module, head: Head, batches: list[tuple[Tensor, Tensor]]) -> None:
    feature_batches: list[Tensor] = []

    def record_features(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        values = inputs[0].float()
        if isinstance(head, nn.Conv2d):
            values = values.movedim(1, -1)
        feature_batches.append(values.reshape(len(values), -1, values.shape[-1]).mean(1))

    with head.register_forward_pre_hook(record_features), torch.no_grad():
        for x, _ in batches:
            model(x)
    y = torch.cat([labels for _, labels in batches])
    has_one_vector_per_sample = sum(map(len, feature_batches)) == len(y)
    if not has_one_vector_per_sample or head.weight[0].numel() != feature_batches[0].shape[1]:
        head.reset_parameters()  # the recorded features do not determine the logits
        return
    with torch.autocast(y.device.type, enabled=False), torch.enable_grad():
        weight, bias = _fit_logistic_regression(
            torch.cat(feature_batches), y, len(head.weight), head.bias is not None
        )
    head.weight.detach().copy_(weight.view_as(head.weight))
    if head.bias is not None:
        head.bias.detach().copy_(bias)


def _fit_logistic_regression(
    features: Tensor, y: Tensor, num_classes: int, has_bias: bool
) -> tuple[Tensor, Tensor]:
    mean = features.mean(0) if has_bias else features.new_zeros(features.shape[1])
    scale = (features - mean).square().mean().sqrt().clamp_min(1e-6)
    standardized = (features - mean) / scale
    weight = standardized.new_zeros(num_classes, standardized.shape[1], requires_grad=True)
    bias = standardized.new_zeros(num_classes, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=_MAX_LBFGS_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(F.linear(standardized, weight, bias if has_bias else None), y)
        loss = loss + _L2_PENALTY * (weight.square().sum() + bias.square().sum())
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return weight.detach() / scale, (bias - weight @ mean / scale).detach()
