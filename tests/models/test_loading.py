import pytest
import torch
from torch import nn
from toy_models import Wrapped

import toughen
from toughen import InputError
from toughen.models.loading import count_classes, instantiate_model


class TwoArguments(nn.Module):
    def forward(self, x, other):
        return x + other


class ExtraState(nn.Linear):
    def get_extra_state(self):
        return {"version": 1}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (TwoArguments(), "must accept one tensor.*'other'"),
        (Wrapped(nn.Linear(4, 2), torch.Tensor.half), "mixes dtypes"),
        (Wrapped(nn.Conv1d(2, 2, 1), torch.Tensor.double), "mixes dtypes"),
        (Wrapped(nn.Linear(4, 2), lambda x: {}["image"]), "raises KeyError"),
        (nn.Linear(5, 2), r"inputs of shape \(2, 4\)"),
    ],
)
def test_count_classes_failing_forward_names_cause(model, message):
    with pytest.raises(InputError, match=message):
        count_classes(model, torch.rand(2, 4))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ExtraState(4, 2), "get_extra_state"),
        (nn.Linear(4, 2, device="meta"), "meta device"),
        (lambda width: nn.Linear(4, width), "needs only num_classes"),
    ],
)
def test_instantiate_model_unusable_model_names_cause(model, message):
    with pytest.raises(InputError, match=message):
        instantiate_model(model, (4,), 2)


def test_load_factory_of_lazy_layers_returns_trained_model():
    def build_model(num_classes):
        return nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(num_classes))

    x, y = torch.rand(40, 4), torch.arange(40) % 2
    run = toughen.train(build_model(2), (x, y), toughen.Threat(eps=0.01), epochs=1, progress=False)
    assert toughen.load(run.path, build_model)(x).equal(run.model(x))
