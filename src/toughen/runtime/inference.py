"""Optimizes a private copy of a model for many passes with fixed weights."""

from torch import Tensor, nn

from toughen.runtime.batch_norm_folding import fold_batch_norm
from toughen.runtime.copying import copy_model
from toughen.runtime.network import ExecutionOptions, OptimizedModel, should_use_channels_last
from toughen.runtime.optimization import optimize_model


def optimize_for_inference(model: nn.Module, x: Tensor, precision: str) -> OptimizedModel:
    """Return a frozen copy of `model` with BatchNorm folded and faster layers substituted.

    The caller must verify that the copy computes the same logits.

    Args:
        model: A model in eval mode, which is not changed.
        x: An example batch, on the model's device.
        precision: The autocast dtype of the copy.
    """
    copy = copy_model(model)
    fold_batch_norm(copy, x)
    copy.requires_grad_(False)
    channels_last = should_use_channels_last(copy, x, precision)
    options = ExecutionOptions(precision=precision, channels_last=channels_last)
    return OptimizedModel(optimize_model(copy, options), options)
