"""Decoding a `FileManifest` into `DatasetSplits`."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from toughen.data.cache import DecodedSamples, build_decoder, load_decoded_cache, map_samples
from toughen.data.decoders import Decoder
from toughen.data.duplicates import find_holdout_groups
from toughen.data.holdout import select_test_mask, shuffle_by_name
from toughen.data.manifest import FileManifest, sort_class_names
from toughen.data.split_names import assign_roles
from toughen.data.splits import DatasetSplits, LoadOptions, Split
from toughen.errors import InputError
from toughen.storage.files import compute_fingerprint


def build_splits(manifest: FileManifest, options: LoadOptions) -> DatasetSplits:
    """Decode the manifest's files, and create a test split if the source has none.

    Args:
        manifest: The files, with their labels and splits.
        options: How to decode the files and create the split.

    Returns:
        The splits, memory-mapped from the cache.

    Raises:
        InputError: If a file cannot be decoded, or the splits or classes are inconsistent.
    """
    classes, labels = _encode_labels(manifest)
    split_names = np.array(manifest.splits, dtype=object)
    source_indices = {
        name: torch.from_numpy(np.flatnonzero(split_names == name)) for name in set(manifest.splits)
    }
    role_indices, extra_indices = assign_roles(source_indices, manifest.source)
    decoder = build_decoder(manifest, options)
    needs_test_split = source_indices.keys() == {"train"} and not options.whole
    if needs_test_split:
        decoded, order, test_count = _decode_with_test_split(manifest, decoder, labels, options)
        sizes = {"train": len(order) - test_count}
        if test_count:
            sizes["test"] = test_count
    else:
        order = torch.cat([*role_indices.values(), *extra_indices.values()])
        decoded = load_decoded_cache(manifest, decoder, order)
        sizes = {role: len(indices) for role, indices in role_indices.items()}

    all_samples = Split(decoded.inputs, labels[order], decoded.memory_map, decoded.file_hashes)
    splits = _slice_splits(all_samples, sizes)
    extra_sizes = {name: len(indices) for name, indices in extra_indices.items()}
    return DatasetSplits(
        name=manifest.name,
        train=splits["train"],
        test=splits.get("test"),
        classes=tuple(classes),
        validation=splits.get("validation"),
        kind=decoder.kind,
        settings=decoder.settings,
        digest=compute_fingerprint(decoded.digest, decoder.shape),
        file_names=_pack_names(manifest.files, order),
        has_made_test=needs_test_split and "test" in splits,
        cropped_fraction=decoder.cropped_fraction,
        extra_tests=_slice_splits(all_samples[sum(sizes.values()) :], extra_sizes),
    )


def _decode_with_test_split(
    manifest: FileManifest, decoder: Decoder, labels: Tensor, options: LoadOptions
) -> tuple[DecodedSamples, Tensor, int]:
    """Return the samples with the test split last, each one's file index, and the test size."""
    shuffled = shuffle_by_name(manifest.files, options.settings.split_seed)
    is_test = select_test_mask(labels, shuffled, options)
    order = is_test.argsort(stable=True)
    if options.split_version == 1:
        return load_decoded_cache(manifest, decoder, order), order, int(is_test.sum())
    # Near-duplicates are known only after decoding, so the split above is provisional.
    manifest = replace(manifest, split_key=compute_fingerprint(labels, shuffled))
    rearrange = _build_rearrangement(decoder, labels, shuffled, order, options)
    decoded = load_decoded_cache(manifest, decoder, order, rearrange)
    swaps = _find_swaps(decoded.arrangement)
    order[swaps] = order[swaps.flip(1)]
    return decoded, order, int(decoded.arrangement.sum())


def _build_rearrangement(
    decoder: Decoder, labels: Tensor, shuffled: Tensor, order: Tensor, options: LoadOptions
) -> Callable[[BinaryIO, Tensor], Tensor]:
    """Return the function that moves the final test samples to the end of the decoded file.

    That function returns a mask of those samples as they were before the move.
    """

    def rearrange(file: BinaryIO, file_hashes: Tensor) -> Tensor:
        inputs, memory_map = map_samples(file, decoder.shape, decoder.dtype)
        groups = find_holdout_groups(Split(inputs, labels[order], memory_map))
        # Renumber groups by their first manifest index, which the provisional split cannot affect.
        roots = order.scatter_reduce(0, groups, order, "amin")[groups][order.argsort()]
        is_test = select_test_mask(labels, shuffled, options, roots)[order]
        swaps = _find_swaps(is_test)
        for pair in swaps:
            contents = [sample.numpy().tobytes() for sample in inputs[pair.flip(0)]]
            for index, content in zip(pair.tolist(), contents, strict=True):
                file.seek(index * len(content))
                file.write(content)
        file_hashes[swaps] = file_hashes[swaps.flip(1)]
        return is_test

    return rearrange


def _find_swaps(is_test: Tensor) -> Tensor:
    """Return the pairs of indices to exchange so that the test samples come last."""
    boundary = int((~is_test).sum())
    early, late = is_test[:boundary].nonzero(), boundary + (~is_test[boundary:]).nonzero()
    return torch.cat([early, late], dim=1)


def _slice_splits(split: Split, sizes: dict[str, int]) -> dict[str, Split]:
    splits, start = {}, 0
    for name, size in sizes.items():
        splits[name], start = split[start : start + size], start + size
    return splits


def _encode_labels(manifest: FileManifest) -> tuple[list[str], Tensor]:
    pairs = zip(manifest.labels, manifest.splits, strict=True)
    train_classes = {label for label, split in pairs if split == "train"}
    classes = manifest.classes or sort_class_names(train_classes or manifest.labels)
    index_by_class = {name: index for index, name in enumerate(classes)}
    if unknown_labels := set(manifest.labels) - index_by_class.keys():
        label = min(unknown_labels)
        raise InputError(
            f"{manifest.root / manifest.files[manifest.labels.index(label)]} is of class "
            f"{label!r}, which the training split lacks; use the same classes in all splits"
        )
    return classes, torch.tensor([index_by_class[label] for label in manifest.labels])


def _pack_names(names: list[str], order: Tensor) -> np.ndarray:
    """As bytes, a million names take a quarter of the memory that they do as strings."""
    width = max(len(os.fsencode(name)) for name in names)
    return np.fromiter(
        (os.fsencode(names[index]) for index in order.numpy()), f"S{width}", len(order)
    )
