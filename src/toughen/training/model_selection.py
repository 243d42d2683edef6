"""Selects the architecture for `model="auto"` from the data and the budget."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from toughen import models
from toughen.data.sizes import DatasetInfo
from toughen.runtime.flops import measure_model_cost
from toughen.settings.recipe import Recipe
from toughen.training.facts import DatasetFacts, HardwareFacts

# The throughput of a whole run of a candidate, relative to a single convolution's. In float32 the
# convolutions are slow, so they take a larger part of a step.
BFLOAT16_THROUGHPUT_FRACTION = 0.35
FLOAT32_THROUGHPUT_FRACTION = 0.55
# Imports, loading the data and shutting down take about this much of a budget in minutes.
OVERHEAD_SECONDS = 8


@dataclass(frozen=True)
class ModelCandidates:
    """The architectures for color images.

    Attributes:
        defaults: The model of a run with no budget, by device type.
        min_sample_counts: The samples that a run must process for each model to be selected, in
            order of budget. The first model is selected if no count is reached.
    """

    defaults: Mapping[str, str]
    min_sample_counts: Mapping[str, int]


CANDIDATES = ModelCandidates(
    defaults={"cpu": "compact-48", "cuda": "deep-32"},
    min_sample_counts={
        "compact-24": 0,
        "compact-32": 100_000,
        "compact-48": 230_000,
        "compact-64": 410_000,
        "deep-32": 600_000,
        "deep-48": 900_000,
        "deep-64": 1_500_000,
        "deep-96": 3_000_000,
        "deep-128": 4_000_000,
    },
)


def select_model(
    recipe: Recipe,
    dataset: DatasetFacts,
    hardware: HardwareFacts,
    passes: int,
    candidates: ModelCandidates,
) -> str:
    """Select the largest candidate that the budget can train.

    Args:
        recipe: Supplies the budget, the batch size and `train_samples`.
        dataset: The training data.
        hardware: Has `conv_throughput` if the budget is in minutes.
        passes: The cost of training on one sample, in forward passes.
        candidates: The choices for color images.

    Returns:
        A key of `models.ARCHITECTURES`.
    """
    info, device_type = dataset.info, hardware.device.type
    if dataset.kind in ("audio", "video"):
        return {"audio": "speech-gru", "video": "video-gru"}[dataset.kind]
    if len(info.shape) == 1:
        return "mlp"
    if info.shape[:1] == (1,):
        # At the large eps of grayscale datasets, a compact network with its recipe masks gradients.
        return "narrow" if device_type == "cpu" and not recipe.has_budget else "small"
    if not recipe.has_budget or len(info.shape) != 3:
        return candidates.defaults[device_type]

    is_float32 = hardware.is_conv_float32
    fraction = FLOAT32_THROUGHPUT_FRACTION if is_float32 else BFLOAT16_THROUGHPUT_FRACTION

    def count_processed_samples(name: str) -> float:
        if recipe.minutes:
            seconds = 60 * recipe.minutes - OVERHEAD_SECONDS
            flops = seconds * fraction * hardware.conv_throughput
            return flops / (passes * _count_flops(name, info))
        train_count = info.limit_train_size(recipe.train_samples).train_count
        return recipe.count_steps(train_count) * recipe.batch_size

    selected, *larger = candidates.min_sample_counts
    for name in larger:
        if count_processed_samples(name) < candidates.min_sample_counts[name]:
            break
        selected = name
    return selected


def _count_flops(name: str, info: DatasetInfo) -> int:
    with torch.device("meta"):
        model = models.get_spec(name).builder(info.shape[0], info.num_classes).eval()
        return measure_model_cost(model, torch.empty(1, *info.shape)).flops
