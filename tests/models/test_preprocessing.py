import pytest
import torch
from torch import nn

from toughen.models.preprocessing import Preprocessing


@pytest.mark.parametrize(("shape", "axis"), [((3, 2, 2), 1), ((2, 2, 3), 3), ((3,), 1)])
def test_wrap_model_with_value_per_channel_normalizes_each_channel(shape, axis):
    model = Preprocessing(mean=[0, 2, 4], std=2, input_scale=10).wrap_model(nn.Identity(), shape)
    outputs = model(torch.ones(1, *shape)).movedim(axis, -1).reshape(-1, 3)
    assert outputs.unique(dim=0).tolist() == [[5, 4, 3]]
