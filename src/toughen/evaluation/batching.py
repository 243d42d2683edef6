"""Model calls in batches that fit in memory, and a counter of forward and backward passes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from toughen.runtime.flops import ModelCost
from toughen.runtime.hardware import is_out_of_memory

# On a CPU, batches that nearly fit in the cache are fastest. On a GPU, the largest ones are.
_MAX_ACTIVATIONS_PER_BATCH = {"cpu": 2**25, "cuda": 2**29}
_MAX_BATCH_SIZE = {"cpu": 512, "cuda": 4096}
_FIXED_SIZE_RATIO, _MIN_FIXED_SIZE = 4, 16


def select_batch_size(cost: ModelCost, device: torch.device) -> int:
    """Return the default batch size of a model with this `cost` on `device`."""
    batch_size = _MAX_ACTIVATIONS_PER_BATCH[device.type] // cost.activations
    return max(1, min(batch_size, _MAX_BATCH_SIZE[device.type]))


def compute_even_batch_size(row_count: int, max_batch_size: int) -> int:
    """Return the size that divides `row_count` rows evenly into the fewest batches.

    A last batch of a few rows would cost almost as much as a full one.
    """
    batch_count = math.ceil(row_count / max_batch_size)
    return math.ceil(row_count / batch_count)


def select_fixed_batch_size(row_count: int, max_batch_size: int) -> int:
    """Return the largest of a few fixed sizes that `row_count` rows fill by more than half."""
    size = max_batch_size
    while size >= 2 * row_count and size // _FIXED_SIZE_RATIO >= _MIN_FIXED_SIZE:
        size //= _FIXED_SIZE_RATIO
    return size


@dataclass
class PassCounter:
    """The numbers of single-sample passes through the model."""

    forward: int = 0
    backward: int = 0

    @property
    def total(self) -> int:
        """Forward plus backward passes."""
        return self.forward + self.backward


@dataclass
class Batcher:
    """Splits rows into batches. `batch_size` is halved permanently when memory runs out.

    Attributes:
        batch_size: The most rows in one call.
        accepts_single_samples: If False, a single row is passed twice.
        uses_fixed_sizes: Whether batches are padded to a few sizes. On a GPU, each new shape
            needs new cuDNN plans and a new CUDA graph.
    """

    batch_size: int
    accepts_single_samples: bool = True
    uses_fixed_sizes: bool = False

    def map(self, function: Callable[..., tuple[Tensor, ...]], *columns: Tensor) -> list[Tensor]:
        """Apply `function` to batches of rows of `columns`, and concatenate each of its outputs."""
        select_size = select_fixed_batch_size if self.uses_fixed_sizes else compute_even_batch_size
        row_count, start, results = len(columns[0]), 0, []
        while start < row_count:
            size = select_size(row_count - start, self.batch_size)
            padded_size = size if self.accepts_single_samples else max(size, 2)
            try:
                batch = [_pad_rows(column[start : start + size], padded_size) for column in columns]
                unpadded_size = min(size, row_count - start)
                results.append([values[:unpadded_size] for values in function(*batch)])
                start += size
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                self.batch_size = size // 2
        if len(results) == 1:
            return list(results[0])
        return [torch.cat(parts) for parts in zip(*results, strict=True)]


def _pad_rows(rows: Tensor, size: int) -> Tensor:
    """Repeat the last row, which unlike zeros is a valid input."""
    if len(rows) == size:
        return rows
    return torch.cat([rows, rows[-1:].expand(size - len(rows), *rows.shape[1:])])
