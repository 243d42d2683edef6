"""The `TargetModel` of an `nn.Module`, with optimized copies where they match the original."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from toughen.attacks.base import LossFunction
from toughen.attacks.losses import LOSSES, compute_log_odds, compute_margin
from toughen.errors import InputError, summarize_error
from toughen.evaluation.batching import Batcher, PassCounter
from toughen.evaluation.graphed_passes import GraphedPasses
from toughen.evaluation.output_adapter import Network, OutputAdapter, compute_logit_spread
from toughen.evaluation.target_model import GradientSource, QueryResult
from toughen.parallel import process_group
from toughen.runtime.hardware import is_out_of_memory
from toughen.runtime.inference import optimize_for_inference
from toughen.threat import flatten_samples

# The largest margin error of an optimized copy, as a fraction of the logit spread.
_MAX_RELATIVE_ERROR = {"float32": 1e-3, "bfloat16": 0.05}
_MIN_GRADIENT_SIMILARITY = 0.97
_TOLERANCE_PER_MEASURED_ERROR = 2.0


@dataclass(frozen=True)
class ModuleAdapter:
    """Implements `TargetModel` with autograd."""

    float32_model: Network
    output_adapter: OutputAdapter
    batcher: Batcher
    pass_counter: PassCounter
    eot_sample_count: int = 1
    surrogate: Callable[[Tensor], Tensor] | None = None
    bfloat16_model: Network | None = None
    margin_tolerance: float = 0.0
    # False only for a black box. A module that detaches its input yields zero gradients instead.
    supports_gradients: bool = True
    graphs: GraphedPasses | None = None  # only for optimized copies on a GPU

    @property
    def has_low_precision(self) -> bool:
        return self.bfloat16_model is not None

    def compute_logits(self, x: Tensor, outputs: Tensor | None = None) -> Tensor:
        if outputs is not None and not self.supports_gradients:  # each call is a query
            return self.output_adapter.compute_logits(lambda _: outputs, x)
        if outputs is None or self.output_adapter.returns_probabilities:
            return self.output_adapter.compute_batched_logits(self.float32_model, x, self.batcher)
        return outputs * self.output_adapter.scale

    def query(
        self,
        x: Tensor,
        y: Tensor,
        target: Tensor,
        loss_function: LossFunction,
        *,
        compute_gradient: bool,
        gradient_source: GradientSource = "model",
        low_precision: bool = False,
    ) -> QueryResult:
        network = self.float32_model
        if low_precision and self.bfloat16_model is not None:
            network = self.bfloat16_model
        run_pass = partial(
            self._run_pass, network, loss_function, compute_gradient, gradient_source
        )
        # A custom loss may depend on Python state, which a graph would freeze.
        if self.graphs and gradient_source == "model" and loss_function in LOSSES.values():
            key = (network, loss_function, compute_gradient)
            run_pass = partial(self.graphs.run, key, run_pass)
        try:
            totals = self.batcher.map(run_pass, x, y, target)
        except RuntimeError as error:
            if not compute_gradient or is_out_of_memory(error):
                raise
            raise InputError(
                f"the model fails when a gradient is taken ({summarize_error(error)}); "
                "detach the input before any step that cannot be differentiated"
            ) from error
        if self.eot_sample_count > 1:
            for _ in range(self.eot_sample_count - 1):
                results = self.batcher.map(run_pass, x, y, target)
                for total, values in zip(totals, results, strict=True):
                    total += values
            totals = [total / self.eot_sample_count for total in totals]
        self.pass_counter.forward += self.eot_sample_count * len(x)
        if compute_gradient:
            self.pass_counter.backward += self.eot_sample_count * len(x)
        return QueryResult(*totals)

    def describe_adaptations(self) -> list[str]:
        warnings, scale = [], self.output_adapter.scale
        if self.output_adapter.returns_probabilities:
            warnings.append("the model returns probabilities; the attacks used their logits")
        if scale != 1:
            size = "large" if scale < 1 else "small"
            warnings.append(f"the logits are very {size}; the attacks scaled them by {scale:.2g}")
        return warnings

    def with_optimized_copies(
        self, model: nn.Module, x: Tensor, y: Tensor, *, allow_bfloat16: bool
    ) -> Self:
        """Return an adapter that uses inference copies of `model` where they agree with it.

        Every rank must call this, since all ranks must make the same choice of precision.

        Args:
            model: The module that this adapter wraps.
            x: The inputs on which the margins and gradients of each copy are compared.
            y: Their labels.
            allow_bfloat16: Whether to try a bfloat16 copy as well as a float32 one.
        """
        logit_spread = compute_logit_spread(self.compute_logits(x))
        expected_margins, expected_gradient = self._probe(model, x, y)

        def create_verified_copy(precision: str) -> tuple[Network | None, float]:
            try:
                copy = optimize_for_inference(model, x[:2], precision)
                margins, gradient = self._probe(copy, x, y)
            except Exception:  # copying a custom model can raise any exception
                return None, 0.0
            error = float((margins - expected_margins).abs().max())
            similarity = F.cosine_similarity(gradient, expected_gradient, eps=1e-100).mean()
            max_error = _MAX_RELATIVE_ERROR[precision] * logit_spread
            if error <= max_error and similarity >= _MIN_GRADIENT_SIMILARITY:
                return copy, error
            return None, 0.0

        float32_model, _ = create_verified_copy("float32")
        bfloat16_model, error = create_verified_copy("bfloat16") if allow_bfloat16 else (None, 0.0)
        # The choice of later attacks depends on these two values.
        if any(process_group.all_gather_object(bfloat16_model is None)):
            bfloat16_model = None
        max_error = max(process_group.all_gather_object(error))
        return replace(
            self,
            float32_model=model if float32_model is None else float32_model,
            bfloat16_model=bfloat16_model,
            margin_tolerance=_TOLERANCE_PER_MEASURED_ERROR * max_error,
            graphs=GraphedPasses(x.device) if x.is_cuda and float32_model is not None else None,
        )

    def _probe(self, network: Network, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        adapter = replace(self, float32_model=network)
        result = adapter.query(x, y, y, compute_log_odds, compute_gradient=True)
        assert result.gradient is not None
        return result.margin, flatten_samples(result.gradient).double()

    def _run_pass(
        self,
        network: Network,
        loss_function: LossFunction,
        compute_gradient: bool,
        gradient_source: GradientSource,
        x: Tensor,
        y: Tensor,
        target: Tensor,
    ) -> tuple[Tensor, ...]:
        x = x.detach().requires_grad_(compute_gradient)
        with torch.set_grad_enabled(compute_gradient):
            if gradient_source == "model" or self.surrogate is None:
                loss_logits = logits = self.output_adapter.compute_logits(network, x)
            else:
                logits = self.output_adapter.compute_logits(network, x.detach()).detach()
                loss_logits = self.surrogate(x)
                if gradient_source == "bpda":
                    loss_logits = logits + (loss_logits - loss_logits.detach())
            losses = loss_function(loss_logits, y, target)
            total_loss = losses.sum()
        losses = losses.detach()
        if loss_function is compute_margin and loss_logits is logits:
            margins = -losses
        else:
            margins = -compute_margin(logits.detach(), y, target)
        if not compute_gradient:
            return losses, margins
        if not total_loss.requires_grad:
            return losses, margins, torch.zeros_like(x)
        (gradient,) = torch.autograd.grad(total_loss, x, materialize_grads=True)
        return losses, margins, gradient.contiguous()
