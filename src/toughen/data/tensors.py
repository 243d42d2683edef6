"""Validating samples that are passed as a pair of arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from toughen.data.splits import Split
from toughen.errors import InputError, summarize_error


def build_split(inputs: Any, labels: Any) -> Split:
    """Validate a batch of inputs and their labels.

    Args:
        inputs: A tensor, array or nested list shaped (samples, ...).
        labels: A class index or a one-hot row for each input.

    Returns:
        The inputs with int64 class indices.

    Raises:
        InputError: If either is not numeric, or has the wrong shape, dtype or values.
    """
    if isinstance(labels, list | tuple):
        labels = [y.squeeze().tolist() if isinstance(y, Tensor | np.ndarray) else y for y in labels]
    x = _convert_to_tensor(inputs, "the data is not numeric", "pass tensors")
    y = _convert_to_tensor(labels, "the labels are not numeric", "pass class indices").cpu()
    if x.ndim < 2 or x.numel() == 0:
        raise InputError(f"inputs have shape {tuple(x.shape)}; pass a batch, shaped (samples, ...)")
    if x.dtype != torch.uint8 and not x.is_floating_point():
        raise InputError(f"inputs have type {x.dtype}; convert them to float32 or uint8")
    if y.ndim == 2 and y.shape[1] > 1 and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all():
        y = y.long().argmax(1)  # one-hot
    if y.shape != (len(x),):
        raise InputError(
            f"{len(x)} inputs came with labels of shape {tuple(y.shape)}; "
            "pass one class index for each input, or a one-hot row "
            "(soft and multi-label targets are not supported)"
        )
    if (is_invalid := (y < 0) | (y != y.long())).any():
        index = int(is_invalid.nonzero()[0])
        raise InputError(
            f"label {y[index].item()} is out of range at sample {index}; remove samples with a "
            "missing label, and number classes 0, 1, 2, ..."
        )
    return Split(x, y.long())


def _convert_to_tensor(values: Any, cause: str, fix: str) -> Tensor:
    # PyTorch cannot view a big-endian array, or one with negative strides as after `[::-1]`.
    if isinstance(values, np.ndarray):
        values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    try:
        return torch.as_tensor(values).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{cause} ({summarize_error(error)}); {fix}") from None
