import pytest
import torch
from torch import nn

import toughen
from toughen.errors import JobError
from toughen.training.step import TrainingStep


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setattr("toughen.reports.curves.draw_curves", lambda directory: None)


def train_linear(settings, **options):
    x, y = torch.rand(200, 4), torch.arange(200) % 2
    threat = toughen.Threat(eps=0.1)
    return toughen.train(nn.Linear(4, 2), (x, y), threat, epochs=1, settings=settings, **options)


@pytest.mark.parametrize(("threshold", "expected"), [(0, 0), (100, 1)])
def test_small_loss_share_explicit_threshold_is_used(threshold, expected):
    assert train_linear({"small_loss": threshold}).history[-1]["small_loss_share"] == expected


def test_train_pgd_accuracy_on_validation_samples_equals_validation(monkeypatch):
    def return_clean_inputs(self, model, x, y):
        return x

    # The training method's PGD is disabled, so only the validation attack gives equal results.
    monkeypatch.setattr("toughen.methods.PGD.perturb", return_clean_inputs)
    monkeypatch.setattr(
        "toughen.training.plan.TrainingPlan.train_eval_subset",
        property(lambda plan: plan.validation),
    )
    epoch = train_linear({"validation.size": 100}).history[-1]
    assert epoch["train_pgd_accuracy"] == epoch["pgd_accuracy"] < epoch["clean_accuracy"]


@pytest.mark.parametrize(
    ("settings", "recipe", "expected"),
    [
        ({}, None, 32),
        ({}, "default", 32),
        ({"batch_size": 128}, None, 128),
        ({}, "compact-wide", 190),
    ],
)
def test_batch_size_insufficient_memory_is_reduced_unless_explicit(
    settings, recipe, expected, monkeypatch
):
    # A sample has 6 activations of 4 bytes, and a quarter of the memory is usable.
    monkeypatch.setattr("toughen.training.memory.get_memory_limit", lambda device: 4 * 24 * 40)
    assert train_linear(settings, recipe=recipe).record["recipe"]["batch_size"] == expected


def test_train_out_of_memory_error_names_batch_size(monkeypatch):
    def fail_allocation(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TrainingStep, "run", fail_allocation)
    with pytest.raises(JobError, match="batch_size=64"):
        train_linear({"batch_size": 64})
