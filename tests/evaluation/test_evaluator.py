from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from threat_helpers import THREATS, sample_inputs
from torch import nn
from toy_models import compute_exact_margins, make_linear_problem

import toughen
from toughen import Threat, attacks, evaluate

THREAT = Threat("linf", 0.1)


SHAPE_LISTS = st.lists(st.integers(1, 5), min_size=1, max_size=4)


ATTACKS = [
    attacks.PGD(steps=3),
    attacks.APGD(steps=5),
    attacks.FAB(steps=4),
    attacks.Square(queries=9),
]


def test_evaluate_with_limit_uses_seeded_random_subset():
    model, x, y = make_linear_problem((10,), classes=4, samples=200)
    data = (x[y.argsort()], y.sort().values)
    a, b, c = (evaluate(model, data, THREAT, attacks="fgsm", limit=40, seed=s) for s in (1, 1, 2))
    assert torch.equal(a.indices, b.indices) and not torch.equal(a.indices, c.indices)
    assert (a.samples, a.available, len(a.per_class)) == (40, 200, 4)


@pytest.mark.parametrize("bounds", [(-1, 1), (0, 255), ("-inf", "inf")])
@pytest.mark.parametrize("attacks", ["fast", "fab-t"])
def test_evaluate_with_other_bounds_matches_closed_form(bounds, attacks):
    model, x, y = make_linear_problem((20,), classes=3)
    threat = Threat("linf", 0.05, bounds)
    result = evaluate(model, (x, y), threat, attacks=attacks)
    assert torch.equal(result.robust, compute_exact_margins(model, x, y, threat) > 0)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_evaluate_in_any_autograd_context_gives_same_result_and_keeps_rng_state(
    robust_model, evaluation_batch, context
):
    expected = evaluate(robust_model, evaluation_batch, THREAT, attacks="pgd-5", keep_examples=True)
    state = torch.manual_seed(5).get_state()
    with context():
        result = evaluate(
            robust_model, evaluation_batch, THREAT, attacks="pgd-5", keep_examples=True
        )
    assert torch.equal(result.examples, expected.examples)
    assert torch.equal(torch.get_rng_state(), state)


@given(
    THREATS,
    SHAPE_LISTS,
    st.sampled_from(ATTACKS),
    st.sampled_from(["float16", "float32", "float64", "uint8"]),
)
def test_evaluate_with_any_threat_and_dtype_returns_valid_examples(threat, shape, attack, dtype):
    x = sample_inputs(threat, (6, *shape))
    stored_x = x.to(getattr(torch, dtype))
    if dtype == "uint8":
        threat = Threat(threat.norm, threat.eps, (0, 255))
    x = stored_x.float()
    model = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 3)).eval()
    y = model(x).argmax(1)
    options = {"keep_examples": True, "allow_chance": True, "progress": False}
    with patch("toughen.api.evaluation.check_units"):  # it rejects a small eps on 8-bit inputs
        result = toughen.evaluate(model, (stored_x, y), threat, attacks=attack, **options)
    examples, order = result.examples.double(), torch.inf if threat.norm == "linf" else 2
    rounding = 1e-5 * max(1, float(x.abs().max()))
    assert (examples - x).flatten(1).norm(order, dim=1).max() <= threat.eps + rounding
    assert threat.bounds[0] <= examples.min() <= examples.max() <= threat.bounds[1]
    assert torch.equal(model(result.examples).argmax(1) == y, result.robust)
