import math
from statistics import mean, stdev

import pytest
import torch
from toy_models import make_linear_problem

from toughen import Threat
from toughen.methods import ATSS

THREAT = Threat("linf", 8 / 255)


def compute_reference_step_sizes(noise, signs, alpha0=10 / 255, beta=0.04):
    """Equations 8 to 13, in Python's float64."""
    pairs = list(zip(noise.flatten(1).tolist(), signs.flatten(1).tolist(), strict=True))
    d = [math.dist(eta, v) for eta, v in pairs]
    c = [
        sum(a * b for a, b in zip(eta, v, strict=True)) / (math.hypot(*eta) * math.hypot(*v))
        for eta, v in pairs
    ]
    s = [
        -(di - mean(d)) / stdev(d) + (ci - mean(c)) / stdev(c) for di, ci in zip(d, c, strict=True)
    ]
    return torch.tensor([(1 - beta * si) * alpha0 for si in s], dtype=torch.float64)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-4)])
def test_atss_step_sizes_random_noise_match_equations(dtype, tolerance):
    noise = torch.rand(16, 3, 32, 32, dtype=dtype) * 2 - 1
    signs = torch.randn_like(noise).sign()
    sizes = ATSS(THREAT).compute_step_sizes(noise, signs).double()
    torch.testing.assert_close(
        sizes, compute_reference_step_sizes(noise, signs), rtol=tolerance, atol=0
    )


@pytest.mark.parametrize("count", [1, 7, 128])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_atss_step_sizes_zero_variance_equal_mean_step(count, dtype):
    noise = (torch.rand(1, 300, dtype=dtype) * 2 - 1).repeat(count, 1)
    signs = torch.randn(1, 300, dtype=dtype).sign().repeat(count, 1)
    expected = torch.full((count,), 10 / 255, dtype=dtype)
    torch.testing.assert_close(ATSS(THREAT).compute_step_sizes(noise, signs), expected)


def test_atss_perturb_without_clamp_matches_equations():
    model, x, y = make_linear_problem((3, 4, 4), classes=5)
    model, x = model.double(), x.double()
    torch.manual_seed(1)
    actual = ATSS(THREAT, clamp=False).perturb(model, x, y)
    torch.manual_seed(1)
    noise = torch.empty_like(x).uniform_(-1, 1)
    noisy = (x + 8 / 255 * noise).requires_grad_()
    [gradient] = torch.autograd.grad(torch.nn.functional.cross_entropy(model(noisy), y), noisy)
    expected = (
        noisy
        + compute_reference_step_sizes(noise, gradient.sign()).view(-1, 1, 1, 1) * gradient.sign()
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)


def test_atss_step_sizes_zero_gradient_are_finite():
    sizes = ATSS(THREAT).compute_step_sizes(torch.rand(4, 30), torch.zeros(4, 30))
    assert sizes.isfinite().all()


def test_atss_step_sizes_single_terms_sum_to_both():
    noise, signs = torch.rand(9, 50) * 2 - 1, torch.randn(9, 50).sign()
    both, cosine, distance = (
        ATSS(THREAT, terms=terms).compute_step_sizes(noise, signs) - 10 / 255
        for terms in ("both", "cosine", "distance")
    )
    torch.testing.assert_close(cosine + distance, both)
    assert [float(term.std()) for term in (cosine, distance)] == pytest.approx(
        [0.4 / 255] * 2, 1e-4
    )
