import pytest
import torch

from toughen import Threat
from toughen.attacks import APGD
from toughen.attacks.apgd import compute_checkpoints
from toughen.attacks.base import AttackState
from toughen.attacks.losses import compute_margin


class RecordingOracle:
    """Records every iterate of an attack, and never removes a row."""

    def __init__(self, model, threat):
        self.model, self.threat, self.points = model, threat, []

    def evaluate_candidates(self, state, loss, **options):
        point = state.x_adv.clone().requires_grad_()
        values = loss(logits := self.model(point), state.y, state.target)
        [state.gradient] = torch.autograd.grad(values.sum(), point)
        state.loss, state.margin = (
            values.detach(),
            -compute_margin(logits.detach(), state.y, state.y),
        )
        self.points.append(point.detach())
        return True


def test_compute_checkpoints_for_100_steps_matches_paper():
    assert list(compute_checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 1.0)])
def test_apgd_from_same_start_matches_pyautoattack_trajectory(
    robust_model, evaluation_batch, norm, eps
):
    from pyautoattack.autopgd_base import APGDAttack

    model, (x, y) = robust_model.double(), evaluation_batch
    x, y, reference = x[:8].double(), y[:8], []
    oracle = RecordingOracle(model, Threat(norm, eps))
    APGD(50).run(oracle, AttackState(x=x, y=y, target=y))
    baseline = APGDAttack(model, n_iter=50, norm=norm.capitalize(), eps=eps, device="cpu")
    baseline.init_hyperparam(x)
    model.register_forward_pre_hook(lambda _, inputs: reference.append(inputs[0].detach().clone()))
    baseline.attack_single_run(x, y, x_init=oracle.points[0])
    same = (torch.stack(reference) - torch.stack(oracle.points)).transpose(0, 1).flatten(1).abs()
    # The baseline keeps float32 losses and compares the first with 0, so a path may diverge.
    assert (same.amax(1) < 1e-6).sum() >= 5
