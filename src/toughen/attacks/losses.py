"""Per-sample losses that attacks maximize. Each takes logits, labels and target classes."""

from typing import Literal

import torch
from torch import Tensor

from toughen.attacks.base import LossFunction

LossName = Literal["ce", "margin", "dlr", "targeted-margin", "targeted-dlr"]


def _gather_logits(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def _subtract_true_logit(logits: Tensor, y: Tensor) -> Tensor:
    """Return each logit minus that of the true class, whose own entry is -inf."""
    return (logits - _gather_logits(logits, y)[:, None]).scatter(1, y[:, None], -torch.inf)


def compute_log_odds(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    """Return the log-odds of a wrong class: a form of cross-entropy that cannot saturate.

    Cross-entropy is the softplus of this loss, so both rank inputs equally and their gradients
    have the same direction. This gradient does not underflow when the model is confident.
    """
    return _subtract_true_logit(logits, y).logsumexp(1)


def compute_margin(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    """Return the largest wrong logit minus the true logit: the Carlini-Wagner (CW) loss."""
    return _subtract_true_logit(logits, y).amax(1)


def compute_targeted_margin(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    """Return the target logit minus the true logit."""
    return _gather_logits(logits, target) - _gather_logits(logits, y)


def compute_dlr(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    """Return the difference of logits ratio (Croce and Hein, 2020); the margin under 3 classes."""
    if logits.shape[1] < 3:
        return compute_margin(logits, y, target)
    top = logits.topk(3).values
    return compute_margin(logits, y, target) / (top[:, 0] - top[:, 2] + 1e-12)


def compute_targeted_dlr(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    """Return the targeted difference of logits ratio; the targeted margin under 4 classes."""
    if logits.shape[1] < 4:
        return compute_targeted_margin(logits, y, target)
    top = logits.topk(4).values
    margin = compute_targeted_margin(logits, y, target)
    return margin / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)


LOSSES: dict[LossName, LossFunction] = {
    "ce": compute_log_odds,
    "margin": compute_margin,
    "dlr": compute_dlr,
    "targeted-margin": compute_targeted_margin,
    "targeted-dlr": compute_targeted_dlr,
}
