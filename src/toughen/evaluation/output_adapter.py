"""Conversion of a model's outputs to logits of moderate scale, on which attacks work best."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from toughen.evaluation.batching import Batcher
from toughen.runtime.network import extract_logits

Network = Callable[[Tensor], Any]

# Logits whose spread is outside these limits are scaled to `_RESCALED_SPREAD`.
_MIN_SPREAD, _MAX_SPREAD = 0.05, 20.0
_RESCALED_SPREAD = 5.0


@dataclass(frozen=True)
class OutputAdapter:
    """Recovers logits if the model `returns_probabilities`, and multiplies them by `scale`.

    It converts outputs only. `ModuleAdapter`, which uses it, is the `TargetModel`.
    """

    returns_probabilities: bool = False
    scale: float = 1.0

    @classmethod
    def from_network(cls, network: Network, x: Tensor, batcher: Batcher) -> Self:
        """Create the adapter that suits the outputs of `network` for the inputs `x`."""
        logits = cls().compute_batched_logits(network, x, batcher)
        returns_probabilities = are_probabilities(logits)
        if returns_probabilities:
            logits = cls(returns_probabilities=True).compute_batched_logits(network, x, batcher)
        spread = compute_logit_spread(logits)
        is_moderate = spread == 0 or _MIN_SPREAD <= spread <= _MAX_SPREAD
        return cls(returns_probabilities, scale=1.0 if is_moderate else _RESCALED_SPREAD / spread)

    def compute_batched_logits(self, network: Network, x: Tensor, batcher: Batcher) -> Tensor:
        """Return `compute_logits` for any number of samples."""
        return batcher.map(lambda batch: (self.compute_logits(network, batch),), x)[0]

    def compute_logits(self, network: Network, x: Tensor) -> Tensor:
        """Call `network` on one batch, and return finite float32 logits."""
        x = x.clone()  # some models normalize their input in place
        if self.returns_probabilities:
            with _SoftmaxRecorder() as softmax:
                outputs = extract_logits(network(x))
            # A saturated softmax has zero gradient, so prefer its input to its logarithm.
            is_softmax = outputs is softmax.output
            logits = softmax.input if is_softmax else outputs.float().clamp_min(1e-37).log()
        else:
            logits = extract_logits(network(x))
        logits = logits.float()
        # A class that is masked with -inf would make the losses NaN.
        return (logits * self.scale if self.scale != 1 else logits).clamp_min(-1e30)


def are_probabilities(outputs: Tensor) -> bool:
    """Return whether every row of `outputs` is non-negative and sums to 1."""
    return bool(outputs.min() >= 0 and (outputs.sum(1) - 1).abs().max() < 1e-3)


def compute_logit_spread(logits: Tensor) -> float:
    """Return the median over samples of the largest logit minus the median logit."""
    spreads = logits.amax(1).double() - logits.median(1).values
    return float(spreads.median())


class _SoftmaxRecorder(TorchFunctionMode):
    """Records the input and the output of the last softmax call."""

    input: Tensor
    output: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (F.softmax, torch.softmax, Tensor.softmax) and args:
            self.input, self.output = args[0], result
        return result
