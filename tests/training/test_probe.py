import pytest
import torch
from torch import nn
from toy_models import Wrapped, make_linear_problem

from toughen import Threat
from toughen.methods import ATSS
from toughen.training.probe import run_probe

THREAT = Threat("linf", 0.1)


def test_probe_misleading_first_gradient_raises_ratio():
    model, x, y = make_linear_problem((20,), classes=2)
    assert run_probe(
        model, x, y, ATSS(THREAT), runs_attacks=True
    ).loss_increase_ratio == pytest.approx(1, abs=0.01)

    def reverse_gradient_at_input(point):
        at_input = (point == x).all(1, keepdim=True)
        return torch.where(at_input, 2 * point.detach() - point, point)

    probe = run_probe(
        Wrapped(model, reverse_gradient_at_input), x, y, ATSS(THREAT), runs_attacks=True
    )
    assert probe.loss_increase_ratio > 2 and probe.strong_accuracy < probe.weak_accuracy


def test_probe_constant_labels_is_not_constant_prediction():
    model, x, y = make_linear_problem((20,), classes=2)
    nn.init.zeros_(model[1].weight)
    assert run_probe(model, x, y, ATSS(THREAT), runs_attacks=False).is_constant
    assert not run_probe(model, x, y * 0, ATSS(THREAT), runs_attacks=False).is_constant
