"""Auto-PGD (Croce and Hein, 2020): PGD with momentum and an adaptive step size."""

from dataclasses import dataclass

import torch

from toughen.attacks.apgd_l1 import run_l1_apgd
from toughen.attacks.base import AttackState, GradientAscent, ModelOracle
from toughen.attacks.losses import LOSSES, LossName
from toughen.settings import PositiveInt
from toughen.threat import L1, L2, Linf, broadcast_per_sample

_NEW_STEP_WEIGHT = 0.75  # alpha in the paper
_MIN_INCREASE_FRACTION = 0.75  # rho in the paper


def compute_checkpoints(steps: int) -> dict[int, int]:
    """Map each iteration after which the step size is adapted to the length of its window."""
    window, decrement, min_window = (max(1, steps * percent // 100) for percent in (22, 3, 6))
    windows, end = {}, window
    while end <= steps:
        windows[end] = window
        window = max(window - decrement, min_window)
        end += window
    return windows


@dataclass(frozen=True)
class APGD(GradientAscent):
    """Auto-PGD, which halves a sample's step size whenever its loss stops increasing.

    Under L1 it is L1-APGD, with sparse steps and radii that fall from three times eps.

    Args:
        steps: The number of gradient steps.
        loss: The name of the loss to maximize.
    """

    steps: PositiveInt = 100
    loss: LossName = "ce"

    supported_norms = (Linf, L2, L1)

    def run(self, oracle: ModelOracle, state: AttackState) -> None:
        threat, loss_function = oracle.threat, LOSSES[self.loss]
        if isinstance(threat.geometry, L1):
            run_l1_apgd(oracle, state, loss_function, self.steps)
            return
        windows = compute_checkpoints(self.steps)
        state.x_adv = threat.clamp(state.x + threat.eps * threat.sample_direction(state.x), state.x)
        if not oracle.evaluate_candidates(state, loss_function):
            return
        state.x_previous = state.x_adv
        state.x_best, state.best_gradient = state.x_adv.clone(), state.gradient.clone()
        state.best_loss, state.checkpoint_loss = state.loss.clone(), state.loss.clone()
        state.step_size = torch.full_like(state.loss, 2 * threat.eps)
        state.increase_count = torch.zeros_like(state.y)
        state.was_halved = torch.ones_like(state.y, dtype=torch.bool)

        for iteration in range(1, self.steps + 1):
            step_size = broadcast_per_sample(state.step_size, state.x)
            x_next = torch.addcmul(state.x_adv, step_size, threat.compute_direction(state.gradient))
            x_next = threat.project(x_next, state.x)
            if iteration > 1:
                x_momentum = state.x_previous.lerp_(state.x_adv, 2)
                x_next = threat.project(x_momentum.lerp_(x_next, _NEW_STEP_WEIGHT), state.x)
            state.x_previous, state.x_adv, state.previous_loss = state.x_adv, x_next, state.loss
            if iteration == self.steps:
                oracle.evaluate_candidates(state, loss_function, compute_gradient=False)
                return
            if not oracle.evaluate_candidates(state, loss_function):
                return
            state.increase_count += state.loss > state.previous_loss
            state.update_best()
            if iteration in windows:
                _halve_stalled_step_sizes(state, windows[iteration])


def _halve_stalled_step_sizes(state: AttackState, window: int) -> None:
    is_oscillating = state.increase_count <= _MIN_INCREASE_FRACTION * window
    has_plateaued = ~state.was_halved & (state.best_loss <= state.checkpoint_loss)
    state.was_halved = is_stalled = is_oscillating | has_plateaued
    state.step_size = torch.where(is_stalled, state.step_size / 2, state.step_size)
    state.return_to_best(is_stalled)
    state.checkpoint_loss = state.best_loss.clone()
    state.increase_count.zero_()
