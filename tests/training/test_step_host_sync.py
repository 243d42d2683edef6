from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from toy_models import TinyNet

from toughen.methods import METHODS
from toughen.settings.loading import RecipeRequest
from toughen.storage.run_directory import RunDirectory
from toughen.training.plan import plan_training
from toughen.training.session import TrainingSession


class ForbidHostSync(TorchDispatchMode):
    """Fails on the operations that make the host wait for a GPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.index.Tensor:
            synchronizes = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            tags = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
            synchronizes = any(tag in func.tags for tag in tags)
        assert not synchronizes, f"{func} synchronizes with the host"
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("method", METHODS)
def test_training_step_any_method_does_not_synchronize_with_host(sample, method):
    plan = plan_training(RecipeRequest("default", {"method": method}), sample, TinyNet())
    session = TrainingSession(plan, RunDirectory("unused"), start_time=0)
    session.progress.step = 200  # past every warm-up
    with ForbidHostSync():
        session.step.run(torch.arange(8), session.budget.next_step_fraction)
        with pytest.raises(AssertionError, match="synchronizes with the host"):
            session.step.epoch_loss.item()


def test_graphed_step_with_tensor_scalars_matches_eager_step(sample, monkeypatch):
    """Runs on a CPU the code that a CUDA graph captures, where eps and the progress are tensors."""
    captures = []
    monkeypatch.setattr(
        "toughen.training.graphed_step.CudaGraphRunner",
        lambda update, device: captures.append(update) or update,
    )
    settings = {f"augment.{name}": 0.5 for name in ("affine", "color_jitter", "erase", "cutmix")}
    settings |= {"loss.consistency": 4, "loss.teacher_weight": 0.5, "loss.consistency_warmup": 0.5}
    settings |= {"threat.eps": 1 / 8, "schedule.eps_ramp": 0.5, "steps": 4}
    model, states = TinyNet(), []
    for capture in (False, True):
        plan = plan_training(RecipeRequest("default", settings), sample, model)
        plan = replace(plan, execution=replace(plan.execution, capture=capture))
        session = TrainingSession(plan, RunDirectory("unused"), start_time=0)
        for indices in torch.arange(32).split(8):
            with ForbidHostSync():
                session.step.run(indices, session.budget.next_step_fraction)
            session.progress.step += 1
        states.append(session.step.optimizer.state_dict())
    assert len(captures) == 1
    torch.testing.assert_close(*states)
