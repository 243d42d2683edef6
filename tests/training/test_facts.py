import pytest
import torch
from torch import nn

from toughen.training.auto_defaults import FINE_TUNING_LR_FRACTION, compute_fine_tuning_lr
from toughen.training.facts import ModelFacts


@pytest.mark.parametrize(("largest_feature", "expected"), [(0.1, 4), (500, 1 / 500)])
def test_model_facts_large_raw_feature_limits_fine_tuning_lr(largest_feature, expected):
    model = nn.Linear(2, 2).eval()
    nn.init.constant_(model.weight, 4)
    x = torch.tensor([[0.01, largest_feature]] * 3)
    facts = ModelFacts.from_model("linear", model, x, is_trained=True)
    assert compute_fine_tuning_lr(facts) == pytest.approx(FINE_TUNING_LR_FRACTION * expected)
