"""Hashes that identify a sample by its content."""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from toughen.data.splits import Split


def hash_samples(split: Split, indices: Tensor | None = None) -> np.ndarray:
    """Hash each sample's content.

    Args:
        split: The samples.
        indices: The samples to hash. By default, all.

    Returns:
        An int64 array with a row for each sample. The first column is the hash of its values.
        Floating-point inputs have another, in which half-precision images hash like their uint8
        originals. Samples that were decoded from files also have the hash of the file.
    """
    chunks = [
        _hash_chunk(chunk.cpu().flatten(1).contiguous()) for chunk in split.iterate_chunks(indices)
    ]
    columns = [np.concatenate(chunks)]
    if split.file_hashes is not None:
        file_hashes = split.file_hashes if indices is None else split.file_hashes[indices]
        columns.append(file_hashes.numpy())
    return np.column_stack(columns)


def _hash_chunk(samples: Tensor) -> np.ndarray:
    digests = _hash_arrays(_convert_to_canonical_form(samples))
    if samples.dtype == torch.uint8:
        return digests[:, None]
    # Stored digests and fingerprints depend on the first column, so it cannot change.
    values = samples.float()
    levels = (255 * values).round_().clamp_(0, 255)
    was_rounded = torch.zeros(len(samples), dtype=torch.bool)
    for dtype in (torch.float16, torch.bfloat16):
        was_rounded |= ((levels / 255).to(dtype) == values).all(1)
    original_digests = digests.copy()
    original_digests[was_rounded.numpy()] = _hash_arrays(levels[was_rounded].byte().numpy())
    return np.column_stack([digests, original_digests])


def _hash_arrays(arrays: Iterable[np.ndarray]) -> np.ndarray:
    digests = bytearray().join(hashlib.sha256(array.data).digest()[:8] for array in arrays)
    return np.frombuffer(digests, np.int64)


def _convert_to_canonical_form(samples: Tensor) -> list[np.ndarray]:
    """Convert images that were divided by 255 back to uint8, so that they hash equally."""
    if samples.dtype == torch.uint8:
        return list(samples.numpy())
    values = samples.float()
    levels = (255 * values).round_().clamp_(0, 255)
    was_scaled = ((255 * values - levels).abs_().amax(1) < 1e-3).tolist()
    forms = zip(was_scaled, levels.byte().numpy(), values.numpy(), strict=True)
    return [eight_bits if scaled else exact for scaled, eight_bits, exact in forms]
