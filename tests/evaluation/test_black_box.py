import pytest
import torch
from defense_wrappers import convert_to_one_hot, reverse_margin
from toy_models import Wrapped, compute_exact_margins, make_linear_problem

from toughen import InputError, Threat, evaluate
from toughen.attacks import ZOO, Boundary

THREAT = Threat("linf", 0.06)


def create_black_box(model, output, after):
    black_box = Wrapped(model, torch.detach, lambda z: after(z).detach())
    black_box.black_box_output = output
    return black_box


@pytest.mark.parametrize(
    ("output", "after", "uses_scores"),
    [
        ("scores", lambda z: z.softmax(1), True),
        ("scores", lambda z: reverse_margin(z, period=100.0), False),
        ("labels", convert_to_one_hot, False),
    ],
)
def test_fast_on_black_box_is_nearly_exact_within_query_limit(output, after, uses_scores):
    model, x, y = make_linear_problem((12,), 3)
    expected = (compute_exact_margins(model, x, y, THREAT) > 0).sum()
    batch_sizes = []
    model.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    result = evaluate(create_black_box(model, output, after), (x, y), THREAT, query_limit=500)
    assert result.robust.sum() <= expected + 1
    assert sum(batch_sizes) <= 500 * result.samples
    assert ("zoo" in result.accuracy_after) == uses_scores
    assert result.reliable == uses_scores and result.model_access == output
    assert "black-box result" in " ".join(result.warnings)


@pytest.mark.parametrize(
    ("degrade", "expected"),
    [
        (lambda margins: margins, True),
        (lambda margins: margins.round(decimals=1), False),
        (lambda margins: margins + 0.05 * (1e5 * margins).sin(), False),
    ],
)
def test_mark_smooth_samples_rejects_rounded_and_noisy_margins(degrade, expected):
    x = torch.rand(20, 12, generator=torch.Generator().manual_seed(0))
    weights = torch.linspace(-0.15, 0.5, 12).relu()  # three features have no effect
    is_smooth = ZOO().mark_smooth_samples(THREAT, x, lambda points: degrade(points @ weights))
    assert (is_smooth == expected).all()


def test_fast_on_rounded_scores_runs_label_only_attacks():
    model, x, y = make_linear_problem((192,), 3)
    threat = Threat("linf", 0.015)
    rounded, labels = (
        evaluate(create_black_box(model, *case), (x, y), threat, query_limit=500, limit=20)
        for case in (
            ("scores", lambda z: z.softmax(1).round(decimals=2)),
            ("labels", convert_to_one_hot),
        )
    )
    assert list(rounded.accuracy_after) == list(labels.accuracy_after)
    assert rounded.robust.sum() <= labels.robust.sum() + 1 < labels.clean.sum()
    assert "rounded, saturated or noisy" in " ".join(rounded.warnings)


@pytest.mark.parametrize("attack", [ZOO(100), Boundary(400)])
def test_estimation_attack_with_scale_per_feature_is_nearly_exact(attack):
    model, x, y = make_linear_problem((12,), 2)
    scale = torch.tensor([0.0, 0.0, 1.0, 4.0]).repeat(3)
    signed_weights = (model[1].weight[1] - model[1].weight[0]) * (2 * y[:, None] - 1)
    worst = (x - 0.06 * scale * signed_weights.sign()).clamp(0, 1)
    expected = (model(worst).argmax(1) == y).sum()
    result = evaluate(model, (x, y), Threat("linf", 0.06, scale=scale), attacks=attack)
    assert expected <= result.robust.sum() <= expected + 1 < len(y)


def test_fast_on_black_box_with_few_queries_is_unreliable():
    model, x, y = make_linear_problem((12,), 3)
    result = evaluate(
        create_black_box(model, "scores", torch.clone), (x, y), THREAT, query_limit=60
    )
    assert not result.reliable and "query_limit 60 is too low" in " ".join(result.warnings)


def test_gradient_attack_on_black_box_raises_input_error():
    model, x, y = make_linear_problem((12,), 3)
    with pytest.raises(InputError, match="requires gradients"):
        evaluate(create_black_box(model, "scores", torch.clone), (x, y), THREAT, attacks="pgd-10")


def test_fast_on_black_box_without_any_success_is_unreliable():
    model, x, y = make_linear_problem((12,), 3)
    black_box = create_black_box(model, "scores", lambda z: z)
    result = evaluate(black_box, (x, y), Threat(eps=1e-4), limit=5, query_limit=500)
    assert result.robust_accuracy == 1 and not result.reliable
    assert "no black-box attack succeeded" in " ".join(result.warnings)


@pytest.mark.parametrize(("rough_fraction", "expected"), [(0.01, True), (0.2, False)])
def test_fast_on_scores_is_reliable_unless_many_samples_fall_back_to_labels(
    monkeypatch, rough_fraction, expected
):
    model, x, y = make_linear_problem((12,), 3, samples=100)
    is_robust = compute_exact_margins(model, x, y, THREAT) > 0
    rough_x = x[is_robust][: int(rough_fraction * len(y))]
    assert len(rough_x)
    monkeypatch.setattr(
        ZOO, "mark_smooth_samples", lambda _, threat, x, __: (x[:, None] != rough_x).any(2).all(1)
    )
    black_box = create_black_box(model, "scores", torch.clone)
    assert evaluate(black_box, (x, y), THREAT, query_limit=500).reliable == expected
