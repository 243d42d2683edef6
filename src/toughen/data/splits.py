"""Labeled samples, their splits, and the options for loading them."""

import math
import mmap
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toughen.data.labels import has_wordnet_ids, normalize_label
from toughen.data.registry import DATASETS, DatasetSpec
from toughen.data.signatures import SIGNATURE_LENGTH, compute_signatures
from toughen.data.split_names import ROLE_BY_NAME
from toughen.errors import InputError, make_unknown_name_error
from toughen.settings.recipe import DataSettings
from toughen.settings.table import compute_feature_scale
from toughen.settings.threat import ThreatSettings
from toughen.threat import DEFAULT_RELATIVE_EPS, Threat

Bounds = tuple[float, float]

# Version 1 is how runs in format 1 read their labels and splits; they need it to resume.
SPLIT_VERSION = 2

_VALUES_PER_CHUNK = 2**22
_MIN_IMAGE_SIZE = 8


def to_input_units(stored: Tensor, bounds: Bounds) -> Tensor:
    """Convert `stored` inputs to float32. The 256 levels of uint8 data span `bounds`."""
    if stored.dtype != torch.uint8:
        return stored.float()
    low, high = bounds
    x = stored.float().div_(255 / (high - low))
    return x if bounds == (0, 1) else x.add_(low).clamp_(low, high)


@dataclass(frozen=True)
class Split:
    """Inputs and their class indices."""

    inputs: Tensor  # uint8 or floating point, shaped (samples, ...)
    labels: Tensor
    memory_map: mmap.mmap | None = None  # the read-only file behind `inputs`, if they are on disk
    file_hashes: Tensor | None = None  # of each sample's encoded file
    is_tabular: bool = False  # rows of a table, which are duplicates only if they are equal

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "Split":
        """Return a view for a slice, and an in-memory copy for a tensor of indices."""
        if isinstance(index, slice):
            file_hashes = None if self.file_hashes is None else self.file_hashes[index]
            return replace(
                self, inputs=self.inputs[index], labels=self.labels[index], file_hashes=file_hashes
            )
        inputs = self.inputs[index.to(self.inputs.device)]
        batch = Split(inputs, self.labels[index.to(self.labels.device)], is_tabular=self.is_tabular)
        if self.memory_map is not None and hasattr(mmap, "MADV_DONTNEED"):
            # The pages stay in the page cache, but leave this process's resident set.
            self.memory_map.madvise(mmap.MADV_DONTNEED)
        return batch

    def to(self, device: torch.device) -> "Split":
        """Return the split on `device`, without a copy if it is already there."""
        if self.is_on(device):
            return self
        return Split(self.inputs.to(device), self.labels.to(device), is_tabular=self.is_tabular)

    def is_on(self, device: torch.device) -> bool:
        """Return whether both the inputs and the labels are on `device`."""
        return self.inputs.device == self.labels.device == device

    def iterate_chunks(self, indices: Tensor | None = None) -> Iterator[Tensor]:
        """Yield the inputs at `indices` (by default, all) in chunks of a few megabytes."""
        indices = torch.arange(len(self)) if indices is None else indices
        for chunk_indices in indices.split(self.samples_per_chunk):
            yield self[chunk_indices].inputs

    @property
    def samples_per_chunk(self) -> int:
        return max(1, _VALUES_PER_CHUNK // self.inputs[0].numel())

    @cached_property
    def signatures(self) -> np.ndarray:
        """The near-duplicate signature of each sample, computed on first use."""
        if self.is_tabular:
            return np.zeros((len(self), SIGNATURE_LENGTH), np.int8)
        return np.concatenate([compute_signatures(chunk.cpu()) for chunk in self.iterate_chunks()])

    @property
    def image_shape(self) -> tuple[int, int, int] | None:
        """The channels, height and width, if a sample is shaped like an image or a video."""
        match tuple(self.inputs.shape[1:]):
            case (height, width):
                channels = 1
            case (1 | 3 as channels, *_, height, width) | (height, width, 1 | 3 as channels):
                pass
            case _:
                return None
        return (channels, height, width) if min(height, width) >= _MIN_IMAGE_SIZE else None

    def check_bounds(self, bounds: Bounds) -> None:
        """Check that the inputs are finite and within `bounds`.

        Raises:
            InputError: If they are not, or if they are uint8 and `bounds` is infinite.
        """
        low, high = bounds
        if self.inputs.dtype == torch.uint8:
            if math.isinf(high - low):
                raise InputError("8-bit data is scaled to span the bounds; pass finite bounds")
            return
        extremes = [
            torch.stack(x.float().flatten(1).aminmax(dim=1), 1) for x in self.iterate_chunks()
        ]
        ranges = torch.cat(extremes)
        if len(non_finite := (~ranges.isfinite()).nonzero()):
            raise InputError(
                f"sample {int(non_finite[0, 0])} contains NaN or infinity; repair or remove it"
            )
        minimum, maximum = ranges.aminmax()
        if minimum < low or maximum > high:
            advice = (
                "pass raw inputs and normalize inside the model, or evaluate with --mean and "
                "--std (mean=, std=), or set the data's bounds"
            )
            if self.image_shape is not None:
                advice = (
                    "pass raw images in [0, 1], and either evaluate with --mean and --std "
                    "(mean=, std=) or normalize inside the model. With other bounds, eps is in "
                    "the units of these inputs, not in pixel units"
                )
            raise InputError(
                f"inputs range from {minimum:.7g} to {maximum:.7g}, outside the bounds "
                f"[{low:g}, {high:g}]; {advice}"
            )

    def check_labels(self, num_classes: int) -> None:
        """Raise `InputError` if a label is `num_classes` or more."""
        if (max_label := int(self.labels.max())) >= num_classes:
            raise InputError(
                f"label {max_label} is out of range for {num_classes} classes; "
                f"number the labels from 0 to {num_classes - 1}, with one model output for each"
            )


@dataclass(frozen=True)
class LoadOptions:
    """How to decode files and create splits."""

    settings: DataSettings = field(default_factory=DataSettings)
    max_image_size: int | None = None  # the largest shorter side of an image that the model uses
    whole: bool = False  # create no test split for data that has none
    split_version: int = SPLIT_VERSION
    model: nn.Module | None = None  # decides whether channels-last arrays are transposed
    preset: DataSettings | None = None  # the preprocessing in a pretrained model's config
    split: str | None = None  # the name of the split to use as the test split

    def with_table_settings(
        self, label_column: str | None, fixed_features: Sequence[str] | None
    ) -> "LoadOptions":
        """Return a copy in which each argument that is not None replaces the setting."""
        arguments: dict[str, Any] = {"label_column": label_column, "fixed_features": fixed_features}
        overrides = {name: value for name, value in arguments.items() if value is not None}
        return replace(self, settings=DataSettings(**overrides).with_defaults(self.settings))


@dataclass(frozen=True)
class DatasetSplits:
    """A loaded dataset. Data with no splits is entirely in `train`."""

    name: str  # for display only
    train: Split
    test: Split | None
    classes: tuple[str, ...] | None = None
    validation: Split | None = None
    kind: str = "arrays"  # or table, or the decoder's kind: images, audio or video
    settings: DataSettings | None = None  # the resolved decoding settings
    digest: str | None = None  # of inputs on disk, which are too large to hash again
    file_names: np.ndarray | None = None  # as bytes: train, validation, test, then extra_tests
    has_made_test: bool = False  # toughen split `test` off a source that had no test split
    has_separate_test: bool = False  # `test` came from another source than `train`
    public_name: str | None = None  # set only if requested by that name or recognized by content
    extra_tests: dict[str, Split] = field(default_factory=dict)  # other splits, never trained on
    split_version: int = SPLIT_VERSION
    is_transposed: bool = False  # the source stores the channels last
    cropped_fraction: float = 0.0  # mean fraction of an image's area that decoding crops
    selected_split: str | None = None  # the `LoadOptions.split` that it was loaded with
    base_image_count: int | None = None  # sample i is a version of image i % base_image_count
    warnings: tuple[str, ...] = ()  # from reading, for the result of an evaluation

    @property
    def splits(self) -> dict[str, Split]:
        candidates = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in candidates.items() if split is not None}

    @property
    def shape(self) -> torch.Size:
        return self.train.inputs.shape[1:]

    @property
    def num_classes(self) -> int:
        if self.classes:
            return len(self.classes)
        return 1 + max(int(split.labels.max()) for split in self.splits.values())

    @property
    def spec(self) -> DatasetSpec | None:
        """The registry entry, if this is a named dataset."""
        return None if self.public_name is None else DATASETS[self.public_name]

    @property
    def is_flip_invariant(self) -> bool:
        """Whether a horizontal flip is known to preserve the label, as it does in ImageNet."""
        return has_wordnet_ids(self.classes) if self.spec is None else self.spec.is_flip_invariant

    @property
    def feature_scale(self) -> tuple[float, ...] | None:
        """For a table, the unit of eps for each input: its standard deviation, or 0 if fixed."""
        if self.kind != "table" or self.settings is None:
            return None
        return compute_feature_scale(self.settings.columns or (), self.settings.fixed_features)

    @property
    def test_split_names(self) -> list[str]:
        """The names that `select_test_split` accepts."""
        roles = ["test"] if self.validation is None else ["test", "validation"]
        return [*roles, *self.extra_tests]

    def select_test_split(self, name: str) -> "DatasetSplits":
        """Make the split called `name` the one to evaluate on.

        Args:
            name: `test`, `validation` or a synonym, or a key of `extra_tests`, in any case.

        Returns:
            A copy without extra splits, in which that split is `test`, or `train` if the data has
            no `test`. For `test`, the data itself.

        Raises:
            InputError: If there is no such split.
        """
        key = name.lower() if name.lower() in self.extra_tests else ROLE_BY_NAME.get(name.lower())
        if key == "test" or name == self.selected_split:
            return self
        if key is None or key not in self.test_split_names:
            error = make_unknown_name_error("test split", name, self.test_split_names)
            raise InputError(f"{self.name}: {error}")
        splits = self.splits | self.extra_tests
        if self.test is None:  # `train` is then a test split, and not a source of leakage
            key_by_role = {"train": key}
        else:
            key_by_role = {role: role for role in self.splits if role != key} | {"test": key}
        file_names = self.file_names
        if file_names is not None:
            ends = np.cumsum([len(split) for split in splits.values()])
            names_by_key = dict(zip(splits, np.split(file_names, ends[:-1]), strict=True))
            file_names = np.concatenate([names_by_key[each] for each in key_by_role.values()])
        selected = {role: splits[each] for role, each in key_by_role.items()}
        return replace(
            self,
            name=f"{self.name}/{key}",
            train=selected["train"],
            validation=selected.get("validation"),
            test=selected.get("test"),
            digest=None if self.test is None else self.digest,
            file_names=file_names,
            has_made_test=False,
            extra_tests={},
            selected_split=name,
        )

    def get_file_names(self, indices: Tensor | slice) -> list[str]:
        """Return the file names at `indices`, which count through train, validation and test."""
        assert self.file_names is not None
        index = indices if isinstance(indices, slice) else indices.numpy()
        return [os.fsdecode(name) for name in self.file_names[index]]

    def align_labels(self, classes: Sequence[str]) -> "DatasetSplits":
        """Renumber the labels to match a model's outputs.

        Args:
            classes: The model's class names, in the order of its outputs.

        Returns:
            A copy in which each label is the index of its class name in `classes`.

        Raises:
            InputError: If a sample's class is not in `classes`.
        """
        if self.classes is None or self.classes == tuple(classes):
            return replace(self, classes=tuple(classes))
        indices = {normalize_label(name): index for index, name in enumerate(classes)}
        indices |= {name: index for index, name in enumerate(classes)}
        label_map = torch.tensor(
            [indices.get(name, indices.get(normalize_label(name), -1)) for name in self.classes]
        )

        def map_labels(split: Split) -> Split:
            assert self.classes is not None
            if len(unknown_labels := split.labels[label_map[split.labels] < 0]):
                examples = [*classes[:10], "..."] if len(classes) > 10 else classes
                raise InputError(
                    f"{self.name} has the class {self.classes[unknown_labels[0]]!r}, and the "
                    f"model has {', '.join(examples)}; use those names"
                )
            return replace(split, labels=label_map[split.labels])

        splits = {name: map_labels(split) for name, split in self.splits.items()}
        extra_tests = {name: map_labels(split) for name, split in self.extra_tests.items()}
        return replace(self, classes=tuple(classes), extra_tests=extra_tests, **splits)  # type: ignore[arg-type]

    def resolve_threat(self, settings: ThreatSettings) -> Threat:
        """Build the threat model for this data.

        Args:
            settings: The requested threat. Unset fields get this data's defaults.

        Returns:
            The threat, with eps and bounds resolved.

        Raises:
            InputError: If `settings.eps` is None and the data has no default for the norm or
                the scale, or if every feature of a table is fixed.
        """
        if self.kind == "table":
            return self._resolve_table_threat(settings)
        is_audio, eps = self.kind == "audio", settings.eps
        low, high = settings.bounds or ((-1, 1) if is_audio else (0, 1))
        if eps is None:
            if settings.has_feature_scale:
                raise InputError(
                    "a threat with a scale has no default eps; pass --eps (eps=), such as 1 for "
                    "a patch with any values"
                )
            relative_eps = self._get_default_eps().get(settings.norm)
            if relative_eps is None or math.isinf(high - low):
                raise InputError(f"{self.name} has no default {settings.norm} eps; pass --eps")
            eps = relative_eps * (high - low)
        padded = settings.padded or is_audio
        return Threat(
            settings.norm, eps, (low, high), padded, settings.scale, settings.feature_bounds
        )

    def _resolve_table_threat(self, settings: ThreatSettings) -> Threat:
        """An explicit scale replaces the standard deviations, and fixed features remain fixed."""
        assert self.settings is not None and self.settings.columns is not None
        columns, fixed_features = self.settings.columns, self.settings.fixed_features
        scale = np.array(compute_feature_scale(columns, fixed_features))
        if settings.scale is not None:
            if settings.scale.shape not in ((), (1,), scale.shape):
                raise InputError(
                    f"scale has shape {settings.scale.shape} and {self.name} has {len(scale)} "
                    "encoded features; pass one value for each"
                )
            unit_columns = [replace(column, std=1.0) for column in columns]
            mask = np.array(compute_feature_scale(unit_columns, fixed_features))
            scale = mask * settings.scale.to_numpy()
        if not scale.any():
            raise InputError(
                f"every feature of {self.name} is fixed, categorical or constant, so an attack can "
                "change nothing; remove a column from --fixed-features (fixed_features=...)"
            )
        if settings.eps is None:
            raise InputError(
                f"{self.name} has no default eps; pass --eps in standard deviations of each "
                "column, such as 0.1"
            )
        bounds = settings.bounds or (-math.inf, math.inf)
        return Threat(
            settings.norm, settings.eps, bounds, settings.padded, scale, settings.feature_bounds
        )

    def _get_default_eps(self) -> Mapping[str, float]:
        if self.spec is not None and self.spec.default_eps is not None:
            return self.spec.default_eps
        is_rgb = len(self.shape) == 3 and self.shape[0] == 3
        return DEFAULT_RELATIVE_EPS if is_rgb else {}
