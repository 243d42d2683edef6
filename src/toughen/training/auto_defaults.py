"""The rules that select and adapt a built-in recipe and an epoch count. All are pure."""

import math
from typing import Any

import torch

from toughen.models.registry import ModelScale
from toughen.settings.loading import load_recipe
from toughen.settings.recipe import Recipe
from toughen.training.facts import DatasetFacts, ModelFacts

# Large batches leave too few steps in a short run or on a small dataset, and too little memory with
# large images.
MIN_STEPS_PER_EPOCH = 40
MAX_BATCH_PIXEL_COUNT = 512 * 64 * 64
MIN_STEP_COUNT = 1100
BATCH_SIZE_MULTIPLE = 32
COLOR_JITTER = 0.3
# Up to this width, a network underfits, and larger shifts from the first epoch cost accuracy.
MAX_SMALL_CROP_WIDTH = 64
# The weight decay of the recipe `compact` is for this many samples. A tenth of them needs more.
LARGE_DATASET_SAMPLE_COUNT = 50_000
SMALL_DATASET_MUON_WEIGHT_DECAY = 0.12
# Its augmentation warm-up is for this ratio. With more samples, a network overfits later, and
# augmentation before that costs both clean and robust accuracy.
WARMUP_SAMPLES_PER_WIDTH = 5000 / 32

# The fine-tuning learning rate, as a fraction of the weights' root mean square.
FINE_TUNING_LR_FRACTION = 0.02
LAYER_NORM_FINE_TUNING_LR_FRACTION = 0.003
# For a large model with a new head, eps is 0 until 25% of the run and reaches its target at 75%
# (Ngnawé et al., 2026). A small model loses robust accuracy with this schedule.
DELAYED_EPS_SCHEDULE = {"schedule.eps_ramp": 0.75, "schedule.eps_delay": 1 / 3}

# Without a budget, a run has at least this many epochs and, on a small dataset, steps.
MIN_DEFAULT_EPOCHS = {"cpu": 3, "cuda": 30}
MIN_DEFAULT_STEPS = {"cpu": 250, "cuda": 3000}
MAX_SMALL_MODEL_FLOPS = 50e6
MIN_SMALL_MODEL_EPOCHS = 6
MAX_DEFAULT_EPOCHS = 100


def select_recipe(model: ModelFacts) -> str:
    """Return the name of the built-in recipe for `model`."""
    if model.is_trained:
        return "fine-tune"
    if model.has_sequence_layers:
        return "sequence"
    return "default" if model.spec is None else model.spec.recipe


def scale_compact_recipe(
    recipe: Recipe, dataset: DatasetFacts, scale: ModelScale
) -> dict[str, Any]:
    """Adapt the recipe `compact` to the data, and to the model, which follows from the budget.

    The values move geometrically toward `compact-wide` as the batch size rises to that recipe's.
    The weight decay rises as the sample count falls from 50,000 to 5,000.

    Returns:
        Values by dotted key.
    """
    info = dataset.info.limit_train_size(recipe.train_samples)
    narrow, wide = load_recipe("compact", {}), load_recipe("compact-wide", {})
    batch_size = min(
        scale.max_batch_size,
        info.train_count / MIN_STEPS_PER_EPOCH,
        info.train_count * (recipe.epochs or math.inf) / MIN_STEP_COUNT,
        MAX_BATCH_PIXEL_COUNT / math.prod(info.shape[1:]),
    )
    batch_size = BATCH_SIZE_MULTIPLE * round(batch_size / BATCH_SIZE_MULTIPLE)
    batch_size = min(max(batch_size, narrow.batch_size), wide.batch_size)
    position = math.log(batch_size / narrow.batch_size, wide.batch_size / narrow.batch_size)
    muon_lr = _interpolate_geometrically(narrow.optimizer.muon_lr, wide.optimizer.muon_lr, position)
    small_data_weight = min(max(math.log10(LARGE_DATASET_SAMPLE_COUNT / info.train_count), 0), 1)
    weight_decay = _interpolate_geometrically(
        narrow.optimizer.muon_weight_decay, SMALL_DATASET_MUON_WEIGHT_DECAY, small_data_weight
    )
    decay_rate = (1 - position) * (1 - small_data_weight) / narrow.schedule.muon_decay_steps
    warmup_scale = max(1, info.train_count / scale.width / WARMUP_SAMPLES_PER_WIDTH)
    is_wide = position > 0.5 and scale.width > MAX_SMALL_CROP_WIDTH
    return {
        "batch_size": batch_size,
        "optimizer.muon_lr": round(muon_lr, 3),
        "optimizer.muon_weight_decay": round(weight_decay, 3),
        "schedule.muon_decay_steps": round(1 / decay_rate) if decay_rate else 0,
        "augment.initial_crop": (wide if is_wide else narrow).augment.initial_crop,
        "augment.warmup_epochs": round(narrow.augment.warmup_epochs * warmup_scale, 1),
        # In unknown data, brightness or saturation may determine the label.
        "augment.color_jitter": COLOR_JITTER if dataset.is_flip_invariant else 0.0,
    }


def compute_fine_tuning_lr(model: ModelFacts) -> float:
    """Return a learning rate in proportion to the weights, rounded to two digits.

    Adam's step size ignores the scale of the weights, which differs tenfold between checkpoints.
    """
    # It also moves every weight equally far, so the largest raw feature limits a safe step.
    scale = model.weight_rms / max(1.0, model.weight_rms * model.max_feature_rms)
    fraction = (
        LAYER_NORM_FINE_TUNING_LR_FRACTION if model.has_layer_norm else FINE_TUNING_LR_FRACTION
    )
    return float(f"{fraction * scale:.2g}")


def compute_default_epochs(flops: int, steps_per_epoch: int, device: torch.device) -> int:
    """Return the epoch count of a run with no budget. `flops` is one sample's forward pass."""
    epochs = MIN_DEFAULT_EPOCHS[device.type]
    if flops < MAX_SMALL_MODEL_FLOPS:
        epochs = max(epochs, MIN_SMALL_MODEL_EPOCHS)
    epochs = max(epochs, math.ceil(MIN_DEFAULT_STEPS[device.type] / steps_per_epoch))
    return min(epochs, MAX_DEFAULT_EPOCHS)


def _interpolate_geometrically(start: float, end: float, fraction: float) -> float:
    return start * (end / start) ** fraction
