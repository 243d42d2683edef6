import pytest
import torch
from torch import nn

from toughen.settings.loading import load_recipe
from toughen.settings.recipe import ScheduleSettings
from toughen.training.optim.schedules import compute_eps_scale, compute_lr_scale


@pytest.mark.parametrize("recipe", ["fgsm-rs-paper", "liet-paper"])
def test_lr_scale_paper_recipe_matches_pytorch_scheduler(recipe):
    settings, steps = load_recipe(recipe, {}), 10_000
    peak_lr, schedulers = settings.optimizer.lr, torch.optim.lr_scheduler
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], peak_lr, 0.9)
    if recipe == "liet-paper":
        reference = schedulers.OneCycleLR(optimizer, peak_lr, steps)
    else:
        reference = schedulers.CyclicLR(optimizer, 0, peak_lr, steps // 2)
    for step in range(steps - 1):
        [group], lr_scale = (
            optimizer.param_groups,
            compute_lr_scale(settings.schedule, step / steps),
        )
        momentum = settings.optimizer.momentum - lr_scale * settings.schedule.momentum_dip
        assert (
            abs(peak_lr * lr_scale - group["lr"]) < 1e-4
            and abs(momentum - group["momentum"]) < 5e-3
        )
        optimizer.step()
        reference.step()


def test_schedules_at_known_fractions_have_expected_scales():
    linear = ScheduleSettings("linear", warmup=0.2, eps_ramp=0.5)
    assert [
        compute_lr_scale(linear, fraction) for fraction in (0, 0.1, 0.2, 0.6, 1)
    ] == pytest.approx([0, 0.5, 1, 0.5, 0])
    steps = [compute_lr_scale(ScheduleSettings("steps"), fraction) for fraction in (0, 0.5, 0.8)]
    assert steps == pytest.approx([1, 0.1, 0.01])
    assert [compute_eps_scale(linear, fraction) for fraction in (0, 0.25, 0.9)] == [0, 0.5, 1]
