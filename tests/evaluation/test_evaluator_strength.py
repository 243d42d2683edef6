"""`evaluate` does not overestimate the robustness of models that weaken gradient attacks."""

import pytest
import torch
from toy_models import Wrapped, compute_exact_margins, make_linear_problem

from toughen import Threat, evaluate
from toughen.runtime.hardware import has_fast_bfloat16

THREAT = Threat("linf", 0.1)


@pytest.fixture(scope="module")
def baseline_result(trained_run, evaluation_batch):
    return evaluate(trained_run.model, evaluation_batch, THREAT)


def has_warning(result, text):
    return any(text in warning for warning in result.warnings)


def test_evaluate_ensembles_are_as_strong_as_pyautoattack(
    robust_model, evaluation_batch, baseline_result
):
    from pyautoattack import AutoAttack

    x, y = (values[:30] for values in evaluation_batch)
    x_adv, _ = AutoAttack(robust_model, eps=0.1, seed=0).run_standard_evaluation(x, y)
    is_misclassified = robust_model(x_adv).argmax(1) != y
    result = evaluate(robust_model, (x, y), THREAT, attacks="autoattack")
    assert list(result.accuracy_after) == ["apgd-ce", "apgd-t", "fab-t", "square", "audit"]
    # The full budgets: 100 gradients for APGD-CE, and for each of 9 targets of APGD-T and FAB-T.
    assert result.backward_passes >= 1900 * result.robust.sum() > 0
    assert result.forward_passes >= 7800 * result.robust.sum()
    assert not (result.robust & is_misclassified).any()
    assert not (baseline_result.robust[:30] & is_misclassified).any()


@pytest.mark.skipif(not has_fast_bfloat16(torch.device("cpu")), reason="no native bfloat16")
def test_evaluate_bfloat16_search_matches_float32(robust_model, sample, monkeypatch):
    monkeypatch.setattr("toughen.evaluation.context.MIN_FLOPS_FOR_LOW_PRECISION", 0)
    monkeypatch.setattr("toughen.evaluation.module_adapter._MIN_GRADIENT_SIMILARITY", 0.9)
    result = evaluate(robust_model, "sample", attacks="apgd-ce,cw-20", keep_examples=True)
    expected = evaluate(robust_model, "sample", attacks="apgd-ce,cw-20", precision="float32")
    assert (result.search_precision, expected.search_precision) == ("bfloat16", "float32")
    assert result.robust.sum() <= expected.robust.sum() + 1
    assert torch.equal(robust_model(result.examples).argmax(1) == sample.test.labels, result.robust)


@pytest.mark.parametrize("transform", [lambda z: z * 1e8, lambda z: z * 1e-8, lambda z: z + 1e4])
# One step of cross-entropy depends slightly on the scale to which the logits are normalized.
@pytest.mark.parametrize(("attacks", "tolerance"), [("fast", 0), ("fgsm", 2)])
def test_evaluate_extreme_logits_do_not_raise_robust_accuracy(
    robust_model, evaluation_batch, transform, attacks, tolerance
):
    expected = evaluate(robust_model, evaluation_batch, THREAT, attacks=attacks)
    model = Wrapped(robust_model, after=transform)
    result = evaluate(model, evaluation_batch, THREAT, attacks=attacks)
    assert result.robust.sum() <= expected.robust.sum() + tolerance


@pytest.mark.usefixtures("short_square")
def test_evaluate_non_finite_gradients_warns_and_uses_black_box_attack():
    model, x, y = make_linear_problem((12,), 2)
    nan_gradient_model = Wrapped(model, lambda x: x + (x * 0).sqrt())
    result = evaluate(nan_gradient_model, (x, y), THREAT, attacks="pgd-10")
    assert has_warning(result, "not finite")
    assert not result.reliable
    assert torch.equal(result.robust, compute_exact_margins(model, x, y, THREAT) > 0)


@pytest.mark.parametrize(
    "transform",
    [lambda z: z.softmax(1), lambda z: (z * 500).softmax(1), lambda z: z.log_softmax(1).exp()],
)
def test_evaluate_probability_outputs_match_logits_and_warn(
    robust_model, evaluation_batch, baseline_result, transform
):
    result = evaluate(Wrapped(robust_model, after=transform), evaluation_batch, THREAT)
    assert torch.equal(result.robust, baseline_result.robust)
    assert has_warning(result, "probabilities")


def test_evaluate_randomized_model_does_not_exceed_expected_accuracy():
    model, x, y = make_linear_problem((12,), 2, 100)
    threat, noise_std = Threat("linf", 0.05), 0.05
    randomized_model = Wrapped(model, lambda x: x + noise_std * torch.randn_like(x))
    result = evaluate(randomized_model, (x, y), threat)
    margin_std = noise_std * (model[1].weight[0] - model[1].weight[1]).norm().item()
    expected = torch.special.ndtr(compute_exact_margins(model, x, y, threat) / margin_std).mean()
    assert has_warning(result, "randomized")
    assert expected - 0.15 < result.robust_accuracy <= expected + 0.01


def test_evaluate_randomized_model_gives_no_credit_to_unattacked_samples():
    model, x, y = make_linear_problem((12,), 4, 60)
    noisy_model = Wrapped(model, after=lambda logits: logits + 3 * torch.randn_like(logits))
    threat = Threat("linf", 0.45)
    assert (compute_exact_margins(model, x, y, threat) < -3).all()
    result = evaluate(noisy_model, (x, y), threat, attacks="pgd-10", allow_chance=True)
    assert not result.clean.all() and result.robust_accuracy == 0


@pytest.mark.parametrize(
    "quantize", [lambda x: (x * 255).round() / 255, lambda x: (x * 255).byte() / 255]
)
@pytest.mark.usefixtures("short_square")
def test_evaluate_input_quantization_is_detected_and_bypassed(
    robust_model, evaluation_batch, baseline_result, quantize
):
    model = Wrapped(robust_model, quantize)
    batch = tuple(values[:30] for values in evaluation_batch)
    result = evaluate(model, batch, THREAT, attacks="pgd-10")
    assert has_warning(result, "gradient was zero")
    assert not result.reliable
    assert result.accuracy_after["square"] < result.accuracy_after["pgd-10"]
    bpda_result = evaluate(model, batch, THREAT, attacks="fgsm", surrogate=robust_model)
    robust_count = bpda_result.accuracy_after["surrogate-backward"] * 30
    assert robust_count <= baseline_result.robust[:30].sum() + 1
