"""One attack on one batch: queries the model at its candidates and verifies its successes."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from toughen.attacks.base import Attack, AttackState, LossFunction
from toughen.errors import InputError
from toughen.evaluation.target_model import GradientSource, QueryResult, TargetModel
from toughen.evaluation.verifier import Verifier
from toughen.runtime.rng import fork_seeded_rng
from toughen.threat import Threat, broadcast_per_sample, flatten_samples

# An unprojected iterate within this multiple of eps may enter the eps-ball soon, so it too needs
# float32 near the decision boundary.
_MAX_FLOAT32_EPS_SCALE = 1.1


@dataclass
class BatchAttackResult:
    """The outcome for each row that an attack started with."""

    correctness: Tensor  # 0 after a success; between 0 and 1 only for a randomized model
    max_loss: Tensor
    min_margin: Tensor
    perturbation_norm: Tensor  # of the adversarial example, or 0
    has_zero_gradient: Tensor  # at the first step
    has_nonfinite_gradient: Tensor  # at any step
    examples: Tensor  # only for the successful rows, in order

    @classmethod
    def from_shards(cls, shards: Sequence[Self], row_indices: Tensor) -> Self:
        """Merge `shards`, whose concatenated rows have the original positions `row_indices`."""
        columns = {
            name: torch.cat([vars(shard)[name] for shard in shards]) for name in vars(shards[0])
        }
        examples = columns.pop("examples")
        if len(examples):
            examples = examples[row_indices[columns["correctness"] == 0].argsort()]
        order = row_indices.argsort()
        return cls(examples=examples, **{name: column[order] for name, column in columns.items()})


class _Candidates(NamedTuple):
    """Each row's point with the smallest margin since the last verification."""

    x_adv: Tensor
    margins: Tensor


class VerifyingOracle:
    """Implements `ModelOracle` for a single call of `run_attack`.

    Args:
        threat: The allowed perturbations.
        model: Provides losses and gradients.
        verifier: Decides whether a candidate is misclassified.
        gradient_source: The function that is differentiated.
        force_float32: Whether to disable the model's low-precision mode.
        verification_interval: The queries between verifications, each of which tests every row's
            best candidate since the last one. The other queries read no value from the device.
    """

    def __init__(
        self,
        threat: Threat,
        model: TargetModel,
        verifier: Verifier,
        gradient_source: GradientSource,
        force_float32: bool,
        verification_interval: int,
    ) -> None:
        self.threat, self._model, self._verifier = threat, model, verifier
        self._gradient_source: GradientSource = gradient_source
        self._uses_low_precision = model.has_low_precision and not force_float32
        self._is_randomized = model.eot_sample_count > 1
        # A sample that is correct on average may still be misclassified in some passes, and one
        # that a proxy classifies correctly may be misclassified by the model.
        self._verifies_worst = self._is_randomized or gradient_source == "proxy"
        self._has_computed_gradient = False
        self._has_allowed_candidate = False
        # Where the margin only estimates the outcome, each verification is another chance.
        self._verification_interval = 1 if self._verifies_worst else verification_interval
        self._defers_verification, self._query_count = self._verification_interval > 1, 0
        self._pending: _Candidates | None = None

    def run_attack(
        self, attack: Attack, sample_indices: Tensor, x: Tensor, y: Tensor, target: Tensor
    ) -> BatchAttackResult:
        """Run `attack` on one batch.

        Args:
            attack: The attack.
            sample_indices: Each row's sample. A success removes all rows of that sample.
            x: The clean inputs. They are overwritten.
            y: The labels.
            target: The target classes.

        Returns:
            The outcome of each row, on the CPU.

        Raises:
            InputError: `attack` evaluated no candidate, or none within the threat.
        """
        row_count, device = len(y), x.device
        result = self._result = BatchAttackResult(
            correctness=torch.ones(row_count, device=device),
            max_loss=torch.full((row_count,), -torch.inf, device=device),
            min_margin=torch.full((row_count,), torch.inf, device=device),
            perturbation_norm=torch.zeros(row_count, device=device),
            has_zero_gradient=torch.zeros(row_count, dtype=torch.bool, device=device),
            has_nonfinite_gradient=torch.zeros(row_count, dtype=torch.bool, device=device),
            examples=torch.empty_like(x),
        )
        state = AttackState(x=x, y=y.clone(), target=target.clone())
        state.sample_index = sample_indices.clone()
        state.result_index = torch.arange(row_count, device=device)
        state.needs_float32 = torch.zeros(row_count, dtype=torch.bool, device=device)
        self._float32_rows = state.result_index[:0]  # follows `needs_float32` at each verification
        if self._verifies_worst:
            state.x_worst = x.clone()
        attack.run(self, state)
        self._check_candidates_evaluated(attack)
        self._verify_pending(state)
        if self._verifies_worst and len(state):
            row_indices = torch.arange(len(state), device=device)
            self._verify(state, row_indices, state.x_worst, record_fraction=True)
        result.examples = result.examples[result.correctness == 0]
        return BatchAttackResult(**{name: values.cpu() for name, values in vars(result).items()})

    def evaluate_candidates(
        self,
        state: AttackState,
        loss_function: LossFunction,
        *,
        compute_gradient: bool = True,
        is_projected: bool = True,
    ) -> bool:
        """See `ModelOracle.evaluate_candidates`."""
        state.x_adv = self.threat.restore_fixed(state.x_adv, state.x)
        self._query_count += 1
        if not self._has_allowed_candidate:
            is_allowed = self.threat.contains(state.x_adv, state.x)
            self._has_allowed_candidate = not is_projected or bool(is_allowed.any())
        norms = None if is_projected else self.threat.compute_norm(state.x_adv - state.x)
        # A gradient-free attack can distinguish progress from noise only if the noise is fixed.
        is_gradient_free = not (compute_gradient or self._has_computed_gradient)
        fixes_noise = self._is_randomized and is_gradient_free
        with fork_seeded_rng(state.x.device, "the same draws") if fixes_noise else nullcontext():
            state.loss, state.margin, gradient = self._query(
                state, loss_function, compute_gradient, norms
            )
        if gradient is not None:
            state.gradient = self.threat.zero_fixed(gradient, state.x)
            self._sanitize_gradient(state)
        losses, margins = state.loss, state.margin
        if norms is not None:
            is_outside = norms > self.threat.eps
            losses = losses.masked_fill(is_outside, -torch.inf)
            margins = margins.masked_fill(is_outside, torch.inf)
        self._record_extremes(state, losses, margins)
        self._add_pending(state, margins)
        if self._is_verification_due:
            self._verify_pending(state)
        return len(state) > 0

    @property
    def _is_verification_due(self) -> bool:
        return self._query_count % self._verification_interval == 0

    def _check_candidates_evaluated(self, attack: Attack) -> None:
        """Otherwise every sample would count as robust, although none was tested."""
        name = type(attack).__name__
        if not self._query_count:
            raise InputError(
                f"{name}.run never called oracle.evaluate_candidates, so it tested no input; set "
                "state.x_adv and call oracle.evaluate_candidates(state, loss_function)"
            )
        if not self._has_allowed_candidate:
            raise InputError(
                f"no candidate of {name} was within {self.threat}; set state.x_adv to "
                "oracle.threat.project(x_adv, state.x)"
            )

    def _query(
        self,
        state: AttackState,
        loss_function: LossFunction,
        compute_gradient: bool,
        norms: Tensor | None,
    ) -> QueryResult:
        """Query in low precision, except for rows that have been near the decision boundary."""
        query = partial(
            self._model.query,
            loss_function=loss_function,
            compute_gradient=compute_gradient,
            gradient_source=self._gradient_source,
        )
        if not self._uses_low_precision or len(self._float32_rows) == len(state):
            return query(state.x_adv, state.y, state.target)
        result = query(state.x_adv, state.y, state.target, low_precision=True)
        tolerance = self._model.margin_tolerance
        is_uncertain = ~(result.margin > tolerance)
        if norms is None:
            is_uncertain &= result.margin > -tolerance
        else:
            is_uncertain &= norms <= _MAX_FLOAT32_EPS_SCALE * self.threat.eps
        state.needs_float32 |= is_uncertain
        if self._is_verification_due:
            self._float32_rows = state.needs_float32.nonzero()[:, 0]
        if len(row_indices := self._float32_rows):
            float32_result = query(
                state.x_adv[row_indices], state.y[row_indices], state.target[row_indices]
            )
            for values, float32_values in zip(result, float32_result, strict=True):
                if values is not None and float32_values is not None:
                    values[row_indices] = float32_values
        return result

    def _sanitize_gradient(self, state: AttackState) -> None:
        """Flag zero and non-finite gradients, and replace non-finite values with zeros."""
        if self._defers_verification or not state.gradient.sum().isfinite():
            is_finite = flatten_samples(state.gradient).isfinite().all(1)
            self._result.has_nonfinite_gradient[state.result_index] |= ~is_finite
            state.gradient.nan_to_num_(0, 0, 0)
        if not self._has_computed_gradient:
            self._has_computed_gradient = True
            is_zero = flatten_samples(state.gradient).abs().amax(1) == 0
            self._result.has_zero_gradient[state.result_index] = is_zero

    def _record_extremes(self, state: AttackState, losses: Tensor, margins: Tensor) -> None:
        result, indices = self._result, state.result_index
        if self._verifies_worst:
            is_lower = broadcast_per_sample(margins < result.min_margin[indices], state.x)
            state.x_worst = torch.where(is_lower, state.x_adv, state.x_worst)
        result.max_loss[indices] = torch.fmax(result.max_loss[indices], losses)
        result.min_margin[indices] = torch.fmin(result.min_margin[indices], margins)

    def _add_pending(self, state: AttackState, margins: Tensor) -> None:
        if not self._defers_verification:
            self._pending = _Candidates(state.x_adv, margins)
            return
        # A point outside the threat must not displace an allowed one. A NaN output is an error.
        is_allowed = self.threat.contains(state.x_adv, state.x)
        margins = margins.nan_to_num(-torch.inf).masked_fill(~is_allowed, torch.inf)
        if self._uses_low_precision:  # a row near the boundary may not be in `_float32_rows` yet
            margins -= self._model.margin_tolerance
        best = self._pending or _Candidates(state.x, torch.full_like(margins, torch.inf))
        is_lower = broadcast_per_sample(margins < best.margins, state.x)
        x_adv = torch.where(is_lower, state.x_adv, best.x_adv)
        self._pending = _Candidates(x_adv, best.margins.minimum(margins))

    def _verify_pending(self, state: AttackState) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            return
        row_indices = (~(pending.margins > 0)).nonzero()[:, 0]  # unlike `<=`, this includes NaN
        if len(row_indices):
            self._verify(state, row_indices, pending.x_adv[row_indices])

    def _verify(
        self, state: AttackState, row_indices: Tensor, x_adv: Tensor, record_fraction: bool = False
    ) -> None:
        """Record the candidates that are allowed and misclassified, and remove their samples."""
        result, x, indices = self._result, state.x[row_indices], state.result_index[row_indices]
        correctness = self._verifier.measure_correctness(x_adv, state.y[row_indices])
        correctness.masked_fill_(~self.threat.contains(x_adv, x), 1)
        if record_fraction:
            result.correctness[indices] = correctness
        positions = (correctness < 0.5).nonzero()[:, 0]
        if not len(positions):
            return
        successes, examples = indices[positions], x_adv[positions]
        result.correctness.index_fill_(0, successes, 0)
        result.examples[successes] = examples
        result.perturbation_norm[successes] = self.threat.compute_norm(examples - x[positions])
        finished_samples = state.sample_index[row_indices[positions]]
        state.remove_rows(torch.isin(state.sample_index, finished_samples))
        self._float32_rows = state.needs_float32.nonzero()[:, 0]
