"""Choosing between channels-first and channels-last inputs for a model."""

from copy import deepcopy
from dataclasses import replace

import torch
from torch import nn

from toughen.data.splits import DatasetSplits, Split
from toughen.runtime.rng import fork_seeded_rng


def match_channel_order(data: DatasetSplits, model: nn.Module) -> DatasetSplits:
    """Undo the transposition of channels-last arrays if the model requires it.

    Args:
        data: The loaded dataset.
        model: The model that will receive the inputs. It is not modified.

    Returns:
        `data`, with the channels last if it was stored so and `model` accepts only that order.
    """
    if not data.is_transposed:
        return data
    channels, height, width = data.shape
    if _accepts_shape(model, (channels, height, width)):
        return data
    if not _accepts_shape(model, (height, width, channels)):
        return data
    restored = {name: _move_channels_last(split) for name, split in data.splits.items()}
    extra_tests = {name: _move_channels_last(split) for name, split in data.extra_tests.items()}
    return replace(data, is_transposed=False, extra_tests=extra_tests, **restored)  # type: ignore[arg-type]


def _move_channels_last(split: Split) -> Split:
    return replace(split, inputs=split.inputs.permute(0, 2, 3, 1).contiguous())


def _accepts_shape(model: nn.Module, shape: tuple[int, ...]) -> bool:
    device = next(model.parameters(), torch.empty(0)).device
    try:
        with torch.no_grad(), fork_seeded_rng(device, "layout"):
            # A copy, since a forward pass initializes lazy modules and may update buffers.
            deepcopy(model).eval()(torch.zeros(2, *shape, dtype=torch.float32, device=device))
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return False
    return True
