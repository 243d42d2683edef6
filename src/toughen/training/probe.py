"""The guard's probe: a fast measurement of a model in training on a few validation samples."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from toughen.attacks.losses import compute_log_odds, compute_margin
from toughen.methods import FGSM, PGD, Method, StatelessMethod
from toughen.methods.objectives import compute_logits
from toughen.runtime.module_state import eval_mode

MIN_STRONG_ATTACK_STEPS = 6
STRONG_ATTACK_PATH_LENGTH = 2.4  # the sum of its step sizes, as a multiple of eps
# Predictions are constant if one class has this fraction, and far fewer labels are of one class.
CONSTANT_FRACTION, MIN_LABEL_FRACTION_GAP = 0.9, 0.2
MAX_CLEAN_LOSS = 100.0


@dataclass(frozen=True)
class ProbeResult:
    """What a probe measured.

    Attributes:
        is_finite: Whether all logits are finite.
        is_constant: Whether nearly all inputs get one class, though they belong to several.
        loss_increase_ratio: The loss increase under a longer attack, over that under one as long
            as the method's. It is near 1 while the loss is nearly linear, and it rises before
            catastrophic overfitting shows in accuracy.
        weak_accuracy: Accuracy under the shorter attack.
        strong_accuracy: Accuracy under both.
        has_diverged: Whether the weights are finite, but too large to recover from.
    """

    is_finite: bool
    is_constant: bool
    loss_increase_ratio: float = 1.0
    weak_accuracy: float = 0.0
    strong_accuracy: float = 0.0
    has_diverged: bool = False


def run_probe(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    method: Method,
    runs_attacks: bool,
    batch_size: int | None = None,
) -> ProbeResult:
    """Measure `model` on `x`, in batches of about `batch_size` samples."""
    batch_count = max(1, len(x) // (batch_size or len(x)))
    batches = list(zip(x.tensor_split(batch_count), y.tensor_split(batch_count), strict=True))

    def compute_attacked_logits(attack: StatelessMethod) -> Tensor:
        return torch.cat([compute_logits(model, attack.perturb(model, *b)) for b in batches])

    with eval_mode(model), torch.no_grad():
        logits = torch.cat([compute_logits(model, inputs) for inputs, _ in batches])
        is_finite = bool(logits.isfinite().all())
        is_constant = (
            _compute_majority_fraction(logits.argmax(1))
            >= CONSTANT_FRACTION
            > _compute_majority_fraction(y) + MIN_LABEL_FRACTION_GAP
        )
        has_diverged = bool(F.cross_entropy(logits, y) > MAX_CLEAN_LOSS)
        if not (runs_attacks and is_finite):
            return ProbeResult(is_finite, is_constant, has_diverged=has_diverged)
        weak_logits, strong_logits = map(compute_attacked_logits, _build_attacks(method))
    clean_loss, weak_loss, strong_loss = (
        compute_log_odds(each, y, y) for each in (logits, weak_logits, strong_logits)
    )
    weak_increase = float((weak_loss - clean_loss).mean())
    strong_increase = float((torch.maximum(strong_loss, weak_loss) - clean_loss).mean())
    ratio = 1.0
    # With a zero gradient the weak attack does not move, and a longer attack would not help.
    if weak_increase != 0 and strong_increase > 0:
        ratio = strong_increase / max(weak_increase, strong_increase / 100)
    is_robust_to_weak = compute_margin(weak_logits, y, y) < 0
    is_robust_to_both = is_robust_to_weak & (compute_margin(strong_logits, y, y) < 0)
    return ProbeResult(
        is_finite=True,
        is_constant=is_constant,
        loss_increase_ratio=ratio,
        weak_accuracy=float(is_robust_to_weak.float().mean()),
        strong_accuracy=float(is_robust_to_both.float().mean()),
        has_diverged=has_diverged,
    )


def _compute_majority_fraction(classes: Tensor) -> float:
    return float(classes.bincount().max()) / len(classes)


def _build_attacks(method: Method) -> tuple[StatelessMethod, StatelessMethod]:
    """Return an attack as long as the method's, and a longer one."""
    threat, steps = method.threat, max(MIN_STRONG_ATTACK_STEPS, 2 * method.attack_steps)
    strong = PGD(threat, steps=steps, step=STRONG_ATTACK_PATH_LENGTH / steps)
    if isinstance(method, PGD):
        return PGD(threat, steps=method.steps, step=method.step), strong
    return FGSM(threat), strong
