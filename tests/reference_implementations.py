"""Building blocks for float64 reference implementations of methods and remedies."""

from copy import deepcopy

import torch
from torch import nn
from torch.nn import functional as F

from toughen import Threat
from toughen.methods.batch import Batch

EPS, NUM_CLASSES, SAMPLE_COUNT = 8 / 255, 4, 12
THREAT = Threat("linf", EPS)


def make_problem():
    """Return a model with BatchNorm, which exposes a wrong mode, and a batch at the bounds."""
    model = nn.Sequential(
        nn.Conv2d(2, 3, 3),
        nn.BatchNorm2d(3),
        nn.Softplus(),
        nn.Flatten(),
        nn.Linear(48, NUM_CLASSES),
    )
    x = (torch.rand(SAMPLE_COUNT, 2, 6, 6, dtype=torch.float64) * 1.2 - 0.1).clamp(0, 1)
    return model.double(), x, torch.arange(SAMPLE_COUNT) % NUM_CLASSES


def make_batch(x, y, **fields):
    return Batch(x, y, torch.arange(len(x)), len(x), NUM_CLASSES, **fields)


def sample_uniform(x, radius):
    return radius * torch.empty_like(x).uniform_(-1, 1)


def clip_to_bounds(x, delta):
    return (x + delta).clamp(0, 1) - x


def clip_to_ball(delta, eps=EPS):
    return delta.clamp(-eps, eps)


def compute_input_gradient(loss_at, point):
    point = point.detach().requires_grad_()
    return torch.autograd.grad(loss_at(point), point)[0]


def compute_ce_gradient(model, point, y):
    return compute_input_gradient(lambda u: F.cross_entropy(model(u), y), point)


def compute_pgd_delta(model, x, y, eps=EPS, steps=10, step=None, delta=None):
    delta = clip_to_bounds(x, sample_uniform(x, eps)) if delta is None else delta
    for _ in range(steps):
        delta = clip_to_bounds(
            x,
            clip_to_ball(
                delta + (step or eps / 4) * compute_ce_gradient(model, x + delta, y).sign(), eps
            ),
        )
    return delta


def compute_kl(p, q):
    return (p * (p / q).log()).sum(1)


def assert_same_training(model, run_actual, run_reference):
    """Each yields losses from its own copy of `model`; SGD must give the same weights."""
    results = []
    for updates in (run_actual, run_reference):
        copy, losses = deepcopy(model), []
        optimizer = torch.optim.SGD(copy.parameters(), lr=0.1, weight_decay=0.1)
        torch.manual_seed(1)
        for loss in updates(copy):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        results.append((losses, copy.state_dict()))
    assert results[0][0]
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-10)
