"""Metrics of a training method's own perturbation. They are not robust accuracies."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from toughen.data import Split
from toughen.data.splits import to_input_units
from toughen.evaluation.context import get_device
from toughen.evaluation.precision import use_ieee_float32
from toughen.methods import StatelessMethod
from toughen.methods.objectives import compute_logits
from toughen.runtime.module_state import eval_mode
from toughen.runtime.rng import fork_seeded_rng
from toughen.threat import flatten_samples


def compute_perturbed_inputs(
    model: nn.Module, x: Tensor, y: Tensor, methods: Mapping[str, StatelessMethod]
) -> dict[str, Tensor]:
    """Return the batch `x` as each of `methods` perturbs it, under the same keys."""
    with eval_mode(model), use_ieee_float32(), fork_seeded_rng(x.device, "perturbations"):
        return {label: method.perturb(model, x, y) for label, method in methods.items()}


def measure_perturbations(
    model: nn.Module, split: Split, method: StatelessMethod, small_loss: float, batch_size: int
) -> dict[str, float]:
    """Measure the model on `split`, perturbed by `method`.

    Args:
        model: The model, which is measured in eval mode.
        split: The samples.
        method: Computes the perturbations.
        small_loss: The cross-entropy below which a sample counts toward `small_loss_share`.
        batch_size: The largest number of samples that are perturbed together.

    Returns:
        `accuracy`, `small_loss_share`, and the `mean_change` and `largest_change` of input values.
    """
    device, batch_metrics = get_device(model), []
    batch_count = math.ceil(len(split) / batch_size)
    with eval_mode(model), use_ieee_float32(), fork_seeded_rng(device, "perturbations"):
        for indices in torch.arange(len(split)).tensor_split(batch_count):
            batch = split[indices].to(device)
            x, y = to_input_units(batch.inputs, method.threat.bounds), batch.labels
            x_adv = method.perturb(model, x, y)
            with torch.no_grad():
                logits, changes = compute_logits(model, x_adv), flatten_samples(x_adv - x).abs()
            has_small_loss = F.cross_entropy(logits, y, reduction="none") < small_loss
            metrics = [logits.argmax(1) == y, has_small_loss, changes.mean(1), changes.amax(1)]
            batch_metrics.append(torch.stack(metrics).cpu())
    is_correct, has_small_loss, mean_changes, max_changes = torch.cat(batch_metrics, 1).double()
    return {
        "accuracy": float(is_correct.mean()),
        "small_loss_share": float(has_small_loss.mean()),
        "mean_change": float(mean_changes.mean()),
        "largest_change": float(max_changes.max()),
    }
