"""The check on the unmodified model that alone decides whether a sample is correct."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from toughen.evaluation.batching import Batcher, PassCounter
from toughen.runtime.network import extract_logits


@dataclass(frozen=True)
class Verifier:
    """Calls the user's model, which `open_context` has set to eval mode and IEEE float32."""

    model: Callable[[Tensor], Any]
    batcher: Batcher
    pass_counter: PassCounter
    eot_sample_count: int = 1  # forward passes for each input; over 1 for a randomized model

    def compute_outputs(self, x: Tensor) -> Tensor:
        """Return the model's outputs for `x` from one forward pass, in float32."""

        def forward(batch: Tensor) -> tuple[Tensor]:
            # Some models normalize their input in place, so they receive a copy.
            return (extract_logits(self.model(batch.clone())).float(),)

        with torch.no_grad():
            [outputs] = self.batcher.map(forward, x)
        self.pass_counter.forward += len(x)
        return outputs

    def measure_correctness(self, x: Tensor, y: Tensor) -> Tensor:
        """Return each sample's fraction of correct passes: 0 or 1 for a deterministic model."""
        results = [is_correct(self.compute_outputs(x), y) for _ in range(self.eot_sample_count)]
        return torch.stack(results).float().mean(0)


def is_correct(outputs: Tensor, y: Tensor) -> Tensor:
    """Return whether each row of `outputs` is largest at its label and contains no NaN."""
    return (outputs.argmax(1) == y) & ~outputs.isnan().any(1)
