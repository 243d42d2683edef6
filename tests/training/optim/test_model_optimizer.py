import pytest
import torch
from torch import nn

from toughen.runtime.network import ExecutionOptions
from toughen.settings.loading import load_recipe
from toughen.training.optim.model_optimizer import ModelOptimizer


@pytest.mark.parametrize("restarts", [False, True])
def test_optimizer_first_step_overflows_momentum_is_zero(restarts):
    recipe, model = load_recipe("default", {"optimizer.name": "sgd"}), nn.Linear(64, 64)
    options, device = ExecutionOptions("float16"), torch.device("cpu")
    optimizer = ModelOptimizer(model, recipe.optimizer, options, batch_size=1, device=device)
    if restarts:
        optimizer.restart_from(model.state_dict())
    torch.use_deterministic_algorithms(True)  # fills uninitialized memory with NaN
    try:
        optimizer.minimize(model.weight.sum() * torch.inf)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not optimizer.state_dict()["optimizer/weight/momentum_buffer"].any()
