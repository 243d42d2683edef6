import math

import pytest
import torch
from reference_implementations import (
    EPS,
    NUM_CLASSES,
    THREAT,
    assert_same_training,
    clip_to_bounds,
    compute_kl,
    make_batch,
    make_problem,
    sample_uniform,
)
from torch.nn import functional as F

from toughen import InputError
from toughen.methods import ATSS, FGSM, METHODS, NFGSM
from toughen.methods.objectives import add_loss_terms, compute_js_divergence
from toughen.settings.recipe import LossSettings

REFERENCE_DIVERGENCES = {
    "mse": lambda a, b: (a - b).square().mean(),
    "kl": lambda a, b: compute_kl(a.softmax(1), b.softmax(1)).mean(),
    "js": lambda a, b: sum(
        compute_kl(logits.softmax(1), (a.softmax(1) + b.softmax(1)) / 2).mean() / 2
        for logits in (a, b)
    ),
}


@pytest.mark.parametrize("divergence", REFERENCE_DIVERGENCES)
def test_consistency_objective_single_step_attack_matches_reference(divergence):
    model, x, y = make_problem()
    method = NFGSM(THREAT, label_smoothing=0.1)
    settings = LossSettings(clean_weight=0.25, consistency=6, divergence=divergence)
    batch = make_batch(x, y, progress=0.2, objective=add_loss_terms(method.objective, settings))

    def run_reference(model):
        x_start = (x + clip_to_bounds(x, sample_uniform(x, 2 * EPS))).requires_grad_()
        start = model(x_start)
        [gradient] = torch.autograd.grad(F.cross_entropy(start, y), x_start, retain_graph=True)
        adversarial = model((x_start.detach() + EPS * gradient.sign()).clamp(0, 1))
        start_loss, loss = (
            F.cross_entropy(z, y, label_smoothing=0.1) for z in (start, adversarial)
        )
        penalty = REFERENCE_DIVERGENCES[divergence](start, adversarial)
        yield 0.25 * start_loss + 0.75 * loss + 6 * (0.2 / 0.4) * penalty

    assert_same_training(model, lambda model: method.updates(model, batch), run_reference)


def test_consistency_objective_atss_runs_two_forward_passes():
    (model, x, y), method, calls = make_problem(), ATSS(THREAT), []
    model.register_forward_hook(lambda *_: calls.append(1))
    objective = add_loss_terms(method.objective, LossSettings(consistency=1))
    list(method.updates(model, make_batch(x, y, objective=objective)))
    assert (len(calls), method.count_passes(objective)) == (2, 7)


@pytest.mark.parametrize("name", METHODS)
def test_updates_any_method_uses_batch_objective_and_soft_targets(name):
    (model, x, y), method = make_problem(), METHODS[name](THREAT)

    def compute_first_loss(**fields):
        torch.manual_seed(0)
        return next(method.updates(model.eval(), make_batch(x, y, progress=1, **fields))).item()

    one_hot, baseline = F.one_hot(y, NUM_CLASSES).double(), compute_first_loss()
    assert compute_first_loss(soft_targets=one_hot) == pytest.approx(baseline, abs=1e-12)
    assert compute_first_loss(soft_targets=one_hot.roll(1, 1)) != pytest.approx(baseline)
    settings = LossSettings(clean_weight=1)
    clean_loss = compute_first_loss(objective=add_loss_terms(method.objective, settings))
    assert clean_loss <= baseline + 1e-12
    assert name in ("natural", "free") or clean_loss != pytest.approx(baseline)


def test_js_divergence_disjoint_predictions_is_log_2():
    logits = 100 * torch.eye(2)
    assert compute_js_divergence(logits, logits.flip(0)).tolist() == pytest.approx(
        [math.log(2)] * 2
    )


def test_updates_subclass_overriding_loss_raises_input_error():
    class CustomLoss(FGSM):
        def loss(self, model, x, y):
            return model(x).sum()

    model, x, y = make_problem()
    with pytest.raises(InputError, match="CustomLoss overrides loss"):
        next(CustomLoss(THREAT).updates(model, make_batch(x, y)))
