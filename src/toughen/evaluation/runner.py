"""Runs attacks, in batches, on the samples that are still robust."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from toughen.attacks import Attack
from toughen.errors import InputError
from toughen.evaluation.accumulator import ResultAccumulator
from toughen.evaluation.batching import compute_even_batch_size
from toughen.evaluation.context import EvaluationContext
from toughen.evaluation.executor import BatchExecutor
from toughen.evaluation.oracle import VerifyingOracle
from toughen.evaluation.proxies import Proxy
from toughen.evaluation.samples import predict_clean
from toughen.evaluation.target_model import GradientSource
from toughen.parallel import process_group
from toughen.threat import Threat

# Receives the stage name, the finished rows, all rows, and the robust accuracy so far.
ProgressCallback = Callable[[str, int, int, float], None]

_MIN_PROXY_AGREEMENT = 0.9  # on the samples that the model classifies correctly
_MIN_SAMPLES_UNDER_DEADLINE = 20
_MAX_STAGE_TIME_FRACTION = 0.6  # of the time until the deadline


@dataclass(frozen=True)
class StageResult:
    """The outcome of one attack. Rows that were skipped have infinite values."""

    max_loss: Tensor  # for each row
    min_margin: Tensor
    success_count: int  # samples that are no longer robust


@dataclass(frozen=True)
class AttackRunner:
    """Runs attacks under `threat`, and adds their outcomes to `results`."""

    executor: BatchExecutor
    threat: Threat
    results: ResultAccumulator
    progress: ProgressCallback | None = None
    deadline: float | None = None  # a value of `time.monotonic`
    # Set by `with_proxy`.
    proxy_name: str | None = None
    proxy_context: EvaluationContext | None = None

    @property
    def context(self) -> EvaluationContext:
        """The evaluation's inputs, with any proxy in place of the model."""
        return self.proxy_context or self.executor.context

    def with_proxy(self, proxy: Proxy) -> Self:
        """Return a runner that attacks `proxy`, and reports all stages under the proxy's name."""
        context = self.executor.context
        verifier = replace(context.verifier, eot_sample_count=1)  # only the margins are used
        clean = predict_clean(context.samples, verifier, proxy.model, context.clean.num_classes)
        proxy_context = replace(context, model=proxy.model, clean=clean)
        return replace(self, proxy_name=proxy.name, proxy_context=proxy_context)

    def with_progress_prefix(self, prefix: str) -> Self:
        """Return a runner that adds `prefix` to the stage names that `progress` receives."""
        if (progress := self.progress) is None:
            return self
        return replace(self, progress=lambda stage, *values: progress(prefix + stage, *values))

    def run(
        self,
        stage: str,
        attack: Attack,
        *,
        gradient_source: GradientSource = "model",
        force_float32: bool = False,
    ) -> StageResult:
        """Call `run_on_pairs` with every robust sample, and every target of a targeted attack."""
        indices = self.results.is_robust.nonzero()[:, 0]
        targets = self.context.clean.targets[indices]
        if not attack.targeted:
            targets = targets[:, :1]
        # The most likely targets come first, because a success skips the sample's other targets.
        return self.run_on_pairs(
            stage,
            attack,
            indices.repeat(targets.shape[1]),
            targets.T.flatten(),
            gradient_source=gradient_source,
            force_float32=force_float32,
        )

    def run_on_pairs(
        self,
        stage: str,
        attack: Attack,
        indices: Tensor,
        targets: Tensor,
        *,
        gradient_source: GradientSource = "model",
        force_float32: bool = False,
    ) -> StageResult:
        """Attack (sample, target class) pairs, skipping samples that are no longer robust.

        Args:
            stage: The name under which the accuracy after this attack is reported.
            attack: The attack.
            indices: Each pair's position in `context.samples`.
            targets: Each pair's target class.
            gradient_source: The function that is differentiated.
            force_float32: Whether to disable the model's low-precision mode.

        Returns:
            The extremes that each pair reached, and the number of successes.

        Raises:
            InputError: `attack` does not support the threat's norm or the model.
        """
        context, results = self.context, self.results
        if self.proxy_name is not None:
            stage, gradient_source = self.proxy_name, "proxy"
        self._check_supported(attack, gradient_source)
        self._limit_samples_to_deadline(attack.cost * int(results.is_robust[indices].sum()))
        initial_robust_count = int(results.is_robust.sum())
        max_loss = torch.full((len(indices),), -torch.inf)
        min_margin = torch.full((len(indices),), torch.inf)
        pending = torch.arange(len(indices))
        while len(pending := pending[results.is_robust[indices[pending]]]):
            if self.progress:
                self.progress(stage, len(indices) - len(pending), len(indices), results.accuracy)
            batch_size = compute_even_batch_size(len(pending), context.attack_batch_size)
            row_indices, pending = pending[:batch_size], pending[batch_size:]
            oracle = VerifyingOracle(
                self.threat,
                context.model,
                context.verifier,
                gradient_source,
                force_float32,
                context.verification_interval,
            )
            batch = self.executor.run_or_load_batch(
                oracle,
                attack,
                indices[row_indices],
                targets[row_indices],
                results.examples is not None,
            )
            results.add_batch(indices[row_indices], batch, gradient_source)
            max_loss[row_indices], min_margin[row_indices] = batch.max_loss, batch.min_margin
        if self.proxy_name is not None:
            self._record_proxy_successes(self.proxy_name, indices[min_margin < 0])
        results.finish_stage(stage)
        success_count = initial_robust_count - int(results.is_robust.sum())
        return StageResult(max_loss=max_loss, min_margin=min_margin, success_count=success_count)

    def _record_proxy_successes(self, name: str, indices: Tensor) -> None:
        """Record the successes on a proxy, if it agrees with the model on clean inputs."""
        clean = self.context.clean  # has the model's correctness and the proxy's margins
        is_proxy_correct = clean.target_margins[:, 0] > 0
        if is_proxy_correct[clean.correctness >= 0.5].float().mean() >= _MIN_PROXY_AGREEMENT:
            self.results.add_proxy_successes(name, indices[is_proxy_correct[indices]])

    def _check_supported(self, attack: Attack, gradient_source: GradientSource) -> None:
        attack.check_norm(self.threat)
        needs_model_gradients = attack.requires_gradients and gradient_source == "model"
        if needs_model_gradients and not self.context.model.supports_gradients:
            raise InputError(
                f"{type(attack).__name__} requires gradients, which the model does not provide; "
                "use the attacks fast, square, zoo, rays or boundary"
            )

    def _limit_samples_to_deadline(self, pass_count: int) -> None:
        """Evaluate fewer samples if `pass_count` passes take too long. Attacks are not weakened."""
        seconds_per_pass = self.executor.seconds_per_pass
        if self.deadline is None or seconds_per_pass is None or pass_count == 0:
            return
        available_seconds = (self.deadline - time.monotonic()) * _MAX_STAGE_TIME_FRACTION
        fraction = available_seconds / (pass_count * seconds_per_pass)
        sample_count = self.results.sample_count
        max_sample_count = max(int(sample_count * fraction), _MIN_SAMPLES_UNDER_DEADLINE)
        self.results.sample_count = process_group.broadcast_object(
            min(sample_count, max_sample_count)
        )
