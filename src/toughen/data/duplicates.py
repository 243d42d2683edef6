"""Grouping near-duplicate samples in nearly linear time.

Each sample is reduced to a signature of 256 small integers. Locality-sensitive hashing proposes
pairs, and a pair is near-duplicate if its signatures correlate. Sums are over integers, so the
groups do not depend on the order in which the hardware adds.
"""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from toughen.data.digests import hash_samples
from toughen.data.signatures import SIGNATURE_LENGTH, mirror_signatures
from toughen.data.splits import Split

_MIN_CORRELATION = 0.993  # at 0.99, 3% of MNIST's test digits match a training digit
_HASH_BITS = 256
_MAX_DIFFERING_BITS = 32
_NEIGHBOR_COUNT = 4
_ROWS_PER_CHUNK = 8192
_MAX_SMALL_GROUP_SIZE = 10
_MAX_GROUP_FRACTION = 0.8  # of a class; the remainder must supply its test and validation samples


def find_duplicate_groups(splits: Sequence[Split]) -> Tensor:
    """Group the samples that are copies or near-duplicates of each other.

    A group that contains most samples of several classes is reduced to its exact copies. That
    similarity reveals no label: it is a common background, as with parts under a fixed camera.

    Args:
        splits: Splits with inputs of one shape.

    Returns:
        For each sample of the concatenated splits, the lowest index in its group.
    """
    labels = torch.cat([split.labels.cpu() for split in splits]).numpy()
    signatures = np.concatenate([split.signatures for split in splits])
    has_signature = signatures.any(1)
    groups = _find_components(len(labels), _find_similar_pairs(signatures, has_signature))
    is_background = _count_dominated_classes(groups, labels, min_fraction=0.5) > 1
    return _regroup_exact_copies(splits, groups, ~has_signature | is_background)


def find_holdout_groups(split: Split) -> Tensor:
    """Group the samples that must stay on one side of a held-out split.

    These are the near-duplicate groups, except that a group that contains almost all of a class is
    reduced to its exact copies, so that the class can be both trained and evaluated on.
    `exclude_training_samples` reports the resulting overlap and marks the result unreliable.

    Args:
        split: The samples to divide.

    Returns:
        For each sample, the lowest index in its group.
    """
    groups, labels = find_duplicate_groups([split]).numpy(), split.labels.cpu().numpy()
    is_dominant = _count_dominated_classes(groups, labels, min_fraction=_MAX_GROUP_FRACTION) > 0
    return _regroup_exact_copies([split], groups, is_dominant)


def _compute_hashes(signatures: np.ndarray) -> np.ndarray:
    """Return the signs of random projections, which are equal for an image and its mirror."""
    # NumPy's generators may change between releases; SHAKE does not.
    stream = hashlib.shake_128(b"projections").digest(_HASH_BITS * SIGNATURE_LENGTH // 8)
    signs = 2 * np.unpackbits(np.frombuffer(stream, np.uint8)).astype(np.float32) - 1
    directions = signs.reshape(_HASH_BITS, SIGNATURE_LENGTH)
    directions = directions + mirror_signatures(directions)
    chunks = np.split(signatures, range(_ROWS_PER_CHUNK, len(signatures), _ROWS_PER_CHUNK))
    bits = [np.packbits(chunk.astype(np.float32) @ directions.T > 0, axis=1) for chunk in chunks]
    return np.concatenate(bits)


def _propose_pairs(hashes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield pairs (i, j) with similar hashes, encoded as `i * len(hashes) + j` with i < j."""
    words = np.ascontiguousarray(hashes.view(np.uint64).T)
    for shift in range(0, hashes.shape[1], 2):
        columns = np.arange(shift, shift + 8) % hashes.shape[1]
        keys = np.ascontiguousarray(hashes[:, columns]).view(">u8")[:, 0]
        order = keys.astype(np.uint64).argsort(stable=True)
        ordered = words.take(order, axis=1)
        for offset in range(1, _NEIGHBOR_COUNT + 1):
            differing = np.bitwise_count(ordered[:, offset:] ^ ordered[:, :-offset])
            match_positions = np.flatnonzero(
                differing.sum(0, dtype=np.uint16) <= _MAX_DIFFERING_BITS
            )
            left, right = order[match_positions], order[match_positions + offset]
            yield np.minimum(left, right) * len(hashes) + np.maximum(left, right)


def _find_similar_pairs(signatures: np.ndarray, has_signature: np.ndarray) -> np.ndarray:
    """Return the near-duplicate pairs of indices, with shape (pairs, 2)."""
    indices = np.flatnonzero(has_signature)
    if len(indices) < 2:
        return np.empty((0, 2), np.int64)
    encoded = np.unique(np.concatenate(list(_propose_pairs(_compute_hashes(signatures)[indices]))))
    candidates = indices[np.stack(np.divmod(encoded, len(indices)), axis=1)]
    similar = []
    for pairs in np.split(candidates, range(_ROWS_PER_CHUNK, len(candidates), _ROWS_PER_CHUNK)):
        left, right = signatures[pairs.T].astype(np.float32)
        product = np.maximum(np.vecdot(left, right), np.vecdot(left, mirror_signatures(right)))
        norms = np.sqrt(np.vecdot(left, left) * np.vecdot(right, right))
        similar.append(pairs[product >= _MIN_CORRELATION * norms])
    return np.concatenate(similar)


def _find_components(node_count: int, pairs: np.ndarray) -> np.ndarray:
    """Return the lowest index in each node's connected component, by vectorized union-find."""
    roots = np.arange(node_count)
    while len(pairs := pairs[roots[pairs[:, 0]] != roots[pairs[:, 1]]]):
        np.minimum.at(roots, roots[pairs].max(1), roots[pairs].min(1))
        while not np.array_equal(roots[roots], roots):
            roots = roots[roots]
    return roots


def _count_dominated_classes(
    groups: np.ndarray, labels: np.ndarray, min_fraction: float
) -> np.ndarray:
    """For each sample, count the classes of which its group contains over `min_fraction`."""
    _, classes, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    pair_keys, sizes = np.unique(groups * len(class_sizes) + classes, return_counts=True)
    pair_groups, pair_classes = np.divmod(pair_keys, len(class_sizes))
    is_dominant = sizes > np.maximum(
        min_fraction * class_sizes[pair_classes], _MAX_SMALL_GROUP_SIZE
    )
    return np.bincount(pair_groups[is_dominant], minlength=len(groups))[groups]


def _regroup_exact_copies(splits: Sequence[Split], groups: np.ndarray, mask: np.ndarray) -> Tensor:
    """Replace the groups of the masked samples with groups of equal samples, in place."""
    indices = np.flatnonzero(mask)
    if len(indices):
        digests = _compute_value_digests(splits, indices)
        _, first, inverse = np.unique(digests, return_index=True, return_inverse=True)
        groups[indices] = indices[first][inverse]
    return torch.from_numpy(groups)


def _compute_value_digests(splits: Sequence[Split], indices: np.ndarray) -> np.ndarray:
    digests, start = [], 0
    for split in splits:
        if len(split_indices := indices[(start <= indices) & (indices < start + len(split))]):
            digests.append(hash_samples(split, torch.from_numpy(split_indices - start))[:, 0])
        start += len(split)
    return np.concatenate(digests)
