"""Replays an attack's passes through the model as CUDA graphs."""

from collections import Counter
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from toughen.errors import InputError
from toughen.runtime.cuda_graph import CudaGraphRunner

Outputs = tuple[Tensor, ...]

# A capture costs several passes, so it waits until a kind of pass has been repeated.
EAGER_CALL_COUNT = 3
# `CudaGraphRunner` warms up and captures first. The next call replays on inputs that it never saw.
CHECKED_CALL_NUMBER = EAGER_CALL_COUNT + 3
_MAX_RELATIVE_ERROR = 0.02  # cuDNN's gradients vary between calls, most of all in bfloat16


class GraphedPasses:
    """Holds one graph for each kind of pass and batch size.

    If a pass cannot be captured, or its replay differs from eager execution, all later passes are
    eager. A wrong gradient would overstate robustness.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._runners: dict[Hashable, CudaGraphRunner[Outputs]] = {}
        self._call_counts: Counter[Hashable] = Counter()
        self.is_enabled = True

    def run(self, key: Hashable, function: Callable[..., Outputs], *batch: Tensor) -> Outputs:
        """Return `function(*batch)`. Calls with equal `key` must pass equivalent functions."""
        key = (key, len(batch[0]))
        self._call_counts[key] += 1
        call_number = self._call_counts[key]
        if not self.is_enabled or call_number <= EAGER_CALL_COUNT:
            return function(*batch)
        if key not in self._runners:
            first = next(iter(self._runners.values()), None)
            self._runners[key] = CudaGraphRunner(function, self._device, shares_with=first)
        try:
            outputs = tuple(output.clone() for output in self._runners[key](*batch))
            if call_number != CHECKED_CALL_NUMBER or _are_close(outputs, function(*batch)):
                return outputs
        except InputError:
            pass
        self.is_enabled = False
        self._runners.clear()
        return function(*batch)


def _are_close(outputs: Outputs, expected: Outputs) -> bool:
    return all(
        (actual - reference).norm() <= _MAX_RELATIVE_ERROR * reference.norm()
        for actual, reference in zip(outputs, expected, strict=True)
    )
