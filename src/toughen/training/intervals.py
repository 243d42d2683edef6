"""The default intervals between the guard's probes and between validations."""

import math

import torch

from toughen.runtime.network import estimate_minutes

MIN_PROBE_INTERVAL_STEPS = 5
MAX_PROBE_INTERVAL_STEPS = {"cpu": 50, "cuda": 200}
MIN_PROBE_COUNT = 12
MAX_VALIDATION_TIME_FRACTION = 0.05
# A run limited by epochs or steps may spend this long on validation even if that is a larger
# fraction, so that a run of seconds still has curves.
NEGLIGIBLE_VALIDATION_MINUTES = 1.5 / 60
# On a GPU, launching kernels and writing the checkpoint take this long for any model.
MIN_VALIDATION_MINUTES = {"cpu": 0, "cuda": 0.75 / 60}
MIN_STEP_MINUTES = {"cpu": 0.003 / 60, "cuda": 0.001 / 60}


def compute_probe_interval(step_count: float, device: torch.device) -> int:
    """Return the steps between probes. `step_count` is infinite for a budget in minutes."""
    # A rollback discards the steps since the last snapshot, so a short run probes more often.
    interval = min(MAX_PROBE_INTERVAL_STEPS[device.type], step_count / MIN_PROBE_COUNT)
    return int(max(MIN_PROBE_INTERVAL_STEPS, interval))


def compute_validation_interval(
    *,
    step_count: float,
    steps_per_epoch: int,
    step_flops: float,
    validation_flops: float,
    device: torch.device,
) -> int:
    """Compute the default of `validation.every`.

    Args:
        step_count: The length of the run; infinite for a budget in minutes.
        steps_per_epoch: The number of batches in an epoch.
        step_flops: The cost of one step on one rank.
        validation_flops: The cost of one validation.
        device: The training device.

    Returns:
        The smallest number of epochs between validations that keeps them within their time limit.
    """
    step_minutes = max(estimate_minutes(step_flops, device), MIN_STEP_MINUTES[device.type])
    minutes = max(estimate_minutes(validation_flops, device), MIN_VALIDATION_MINUTES[device.type])
    allowed_minutes_per_step = max(
        step_minutes * MAX_VALIDATION_TIME_FRACTION / (1 - MAX_VALIDATION_TIME_FRACTION),
        NEGLIGIBLE_VALIDATION_MINUTES / step_count,
    )
    return max(1, math.ceil(minutes / (allowed_minutes_per_step * steps_per_epoch)))
