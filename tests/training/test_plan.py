import pytest
import torch
from torch import nn

from toughen.data import DatasetSplits, load_data
from toughen.settings.loading import RecipeRequest
from toughen.training.plan import plan_training


@pytest.mark.parametrize(("overrides", "validation_count"), [({}, 10), ({"minutes": 1e-12}, 1)])
def test_plan_training_validation_and_training_samples_partition_data(overrides, validation_count):
    x, y = torch.arange(200.0).view(-1, 1) / 200, torch.arange(200) % 2
    request = RecipeRequest("default", {"threat.eps": 0.1} | overrides)
    plan = plan_training(request, load_data((x, y)), nn.Linear(1, 2))
    all_inputs = torch.cat([x[plan.train_indices], plan.validation.inputs])
    assert len(plan.validation) == validation_count
    assert torch.equal(all_inputs.sort(0).values, x)


@pytest.mark.parametrize(("train_samples", "batch_size"), [(None, 256), (2000, 128)])
def test_plan_training_wide_model_batch_size_follows_train_samples(train_samples, batch_size):
    data = load_data((torch.rand(10_000, 3, 8, 8), torch.arange(10_000) % 2))
    request = RecipeRequest(
        None, {"model": "compact-64", "epochs": 30, "train_samples": train_samples}
    )
    assert plan_training(request, data).recipe.batch_size == batch_size


@pytest.mark.parametrize(
    ("class_count", "min_flops", "expected_ramp"), [(3, 0, 0.75), (10, 0, 0.4), (3, 1e9, 0.4)]
)
def test_plan_training_delays_eps_only_for_large_model_with_new_head(
    robust_model, sample, monkeypatch, class_count, min_flops, expected_ramp
):
    monkeypatch.setattr("toughen.training.resolve.MAX_SMALL_MODEL_FLOPS", min_flops)
    train = sample.train[(sample.train.labels < class_count).nonzero()[:200, 0]]
    data = DatasetSplits("other", train, None, ("a", "b", "c") if class_count == 3 else None)
    request = RecipeRequest(None, {"model": "toy_models:TinyNet", "threat.eps": 0.1})
    schedule = plan_training(request, data, robust_model).recipe.schedule
    assert schedule.eps_ramp == expected_ramp
    assert schedule.eps_ramp * schedule.eps_delay == (0.25 if expected_ramp == 0.75 else 0)
