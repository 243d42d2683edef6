"""`evaluate` ignores the model's mode, and leaves its state unchanged."""

from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
from toy_models import Wrapped, make_linear_problem

from toughen import Threat, evaluate

THREAT = Threat("linf", 0.1)


def describe_state(model):
    modes = [(type(layer), layer.training) for layer in model.modules()]
    parameters = [(p.requires_grad, p.grad, p.stride()) for p in model.parameters()]
    return modes, parameters


def test_evaluate_model_in_training_mode_matches_eval_mode(robust_model, evaluation_batch):
    expected = evaluate(robust_model.eval(), evaluation_batch, THREAT)
    initial_weights = deepcopy(robust_model.train().state_dict())
    result = evaluate(robust_model, evaluation_batch, THREAT)
    assert torch.equal(result.robust, expected.robust)
    assert any("training mode" in warning for warning in result.warnings)
    torch.testing.assert_close(robust_model.state_dict(), initial_weights, rtol=0, atol=0)


@pytest.mark.parametrize("raises", [False, True])
def test_evaluate_on_return_or_error_restores_model_state(robust_model, evaluation_batch, raises):
    def count_calls(x):
        model.call_count += 1
        if raises and model.call_count > 8:
            raise ZeroDivisionError
        return x

    model = Wrapped(robust_model.train(), count_calls)
    model.register_buffer("call_count", torch.zeros(()))
    robust_model.features[1].eval().requires_grad_(False)
    initial_state = describe_state(model)
    with pytest.raises(ZeroDivisionError) if raises else nullcontext():
        evaluate(model, evaluation_batch, THREAT, attacks="pgd-5")
    assert describe_state(model) == initial_state
    assert model.call_count == 0


def test_evaluate_exported_program_has_no_training_mode_warning():
    model, x, y = make_linear_problem((4,), classes=2)
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(model.eval(), (x,), dynamic_shapes=shapes).module()
    result = evaluate(exported, (x, y), Threat("linf", 0.01), attacks="fgsm")
    assert not any("training mode" in warning for warning in result.warnings)
