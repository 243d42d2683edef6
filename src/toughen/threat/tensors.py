"""Per-sample operations on batches of any rank. The first axis is the batch axis."""

import torch
from torch import Tensor

from toughen.errors import InputError
from toughen.settings.feature_values import FeatureValues


def broadcast_per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Reshape `values`, one for each sample, to broadcast against the batch `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def flatten_samples(batch: Tensor) -> Tensor:
    """Return `batch` as a matrix with one row for each sample."""
    return batch.flatten(1) if batch.ndim > 1 else batch[:, None]


def copy_rows(destination: Tensor, source: Tensor, mask: Tensor) -> None:
    """Copy the rows of `source` where `mask` is true. Both batches must be finite.

    `lerp` is exact at weights 0 and 1. Indexing would synchronize with a GPU, and `where` is not
    vectorized on a CPU.
    """
    destination.lerp_(source, broadcast_per_sample(mask.to(source.dtype), source))


def convert_to_tensor(values: FeatureValues, like: Tensor, name: str) -> Tensor:
    """Return `values` on the device and in the dtype of the batch `like`. Do not modify it.

    Only the first call copies. Later ones are safe inside a CUDA graph, which needs the tensor to
    live for as long as `values` does.

    Raises:
        InputError: `values`, the setting `name`, does not broadcast to one sample of `like`.
    """
    shape, sample_shape = values.shape, tuple(like.shape[1:])
    lengths = zip(reversed(shape), reversed(sample_shape), strict=False)
    if len(shape) > len(sample_shape) or any(own not in (1, other) for own, other in lengths):
        raise InputError(
            f"the threat's {name} has shape {shape}, which does not broadcast to a sample of "
            f"shape {sample_shape}; pass one value for each feature, or axes of length 1"
        )
    key = (like.device, like.dtype)
    if key not in values.cache:
        with torch.inference_mode(False):  # autograd cannot save an inference tensor
            values.cache[key] = torch.tensor(values.to_numpy()).to(*key)
    return values.cache[key]


def compute_unpadded_lengths(batch: Tensor) -> Tensor:
    """Return each sample's length along the last axis, excluding trailing zeros."""
    positions = torch.arange(1, batch.shape[-1] + 1, device=batch.device, dtype=torch.float32)
    return flatten_samples(batch.detach().abs().sign_().float().mul_(positions)).amax(1).long()
