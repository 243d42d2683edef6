"""Reducing each sample to 256 small integers that correlate between near-duplicates."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

THUMBNAIL_SIZE = 16
SIGNATURE_LENGTH = THUMBNAIL_SIZE**2
# Distinct samples with fewer values than these correlate by chance.
_MIN_IMAGE_SIZE = 8
_MIN_SEQUENCE_LENGTH = 1024


def compute_signatures(inputs: Tensor) -> np.ndarray:
    """Compute a signature for each sample.

    Args:
        inputs: A batch of samples on the CPU.

    Returns:
        An int8 array of shape (samples, 256). Each row has zero mean, and is all zero for a sample
        that is constant or too small.
    """
    sample_count, length = len(inputs), inputs[0].numel()
    if inputs.ndim >= 4 and min(inputs.shape[-2:]) >= _MIN_IMAGE_SIZE:
        planes = inputs.flatten(1, -3)
        if planes.dtype != torch.uint8:
            planes = planes.float()
        grayscale = torch.from_numpy(planes.numpy().sum(1, dtype=np.float32))
        values = F.adaptive_avg_pool2d(grayscale, THUMBNAIL_SIZE).flatten(1)
    elif length >= _MIN_SEQUENCE_LENGTH:
        # Averaging neighbors would cancel a waveform. Adding its segments preserves correlation.
        padded = F.pad(inputs.flatten(1).float(), (0, -length % SIGNATURE_LENGTH))
        values = torch.from_numpy(padded.view(sample_count, -1, SIGNATURE_LENGTH).numpy().sum(1))
    else:
        return np.zeros((sample_count, SIGNATURE_LENGTH), np.int8)
    low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    levels = values.sub_(low).mul_(127 / (high - low)).nan_to_num_(0, 0, 0).round_()
    return levels.sub_(levels.mean(1, keepdim=True).round_()).to(torch.int8).numpy()


def mirror_signatures(signatures: np.ndarray) -> np.ndarray:
    """Return the signatures of the horizontally flipped samples."""
    thumbnails = signatures.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    return thumbnails[:, :, ::-1].reshape(signatures.shape)
