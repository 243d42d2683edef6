"""The default on a GPU with no budget: a published recipe with a known result."""

import math
from dataclasses import replace

import torch

from toughen.settings.loading import RecipeRequest
from toughen.threat import Linf
from toughen.training.facts import DatasetFacts

RECIPE_NAME = "liet-paper"  # 50.0% under AutoAttack on CIFAR-10 in its authors' benchmark
# Its ResNet-18 has no downsampling stem, and it was not designed for small datasets.
IMAGE_SIZE_RANGE = (32, 64)
MIN_TRAIN_COUNT = 10_000
# The published result does not hold for other values of these.
_TRAINING_KEYS = (
    *("method", "remedy", "epochs", "steps", "minutes", "batch_size"),
    *("optimizer", "schedule", "augment", "loss", "extra_data"),
)


def apply_published_default(
    request: RecipeRequest, dataset: DatasetFacts, device: torch.device
) -> RecipeRequest:
    """Select the published recipe, with the guard, if the user left all of training open.

    Args:
        request: The user's recipe and overrides, for a model that is trained from scratch.
        dataset: The training data.
        device: The training device.

    Returns:
        `request` itself unless `device` is a GPU and `dataset` resembles CIFAR-10.
    """
    if device.type != "cuda" or request.source is not None or not _resembles_cifar(dataset):
        return request
    if request.load().model != "auto" or any(map(request.is_explicit, _TRAINING_KEYS)):
        return request
    defaults = {"guard.enabled": True, "validation.every": "auto"}
    overrides = {key: value for key, value in defaults.items() if not request.is_explicit(key)}
    return replace(request, source=RECIPE_NAME).with_overrides(overrides | {"model": "resnet18"})


def _resembles_cifar(dataset: DatasetFacts) -> bool:
    threat, (channel_count, *sides) = dataset.threat, dataset.info.shape
    min_size, max_size = IMAGE_SIZE_RANGE
    is_small_rgb = (
        channel_count == 3 and len(sides) == 2 and min_size <= min(sides) <= max(sides) <= max_size
    )
    is_plain_linf = (
        isinstance(threat.geometry, Linf)
        and threat.allows_augmentation
        and all(map(math.isfinite, threat.bounds))
    )
    return is_small_rgb and is_plain_linf and dataset.train_count >= MIN_TRAIN_COUNT
