"""The base class of decoders."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from io import BytesIO
from typing import Any, ClassVar

import numpy as np
import torch

from toughen.data.decoders.parallel import map_files
from toughen.errors import InputError
from toughen.settings.recipe import DataSettings

Content = str | BytesIO  # a file's path, or its bytes
Contents = Callable[[int | None], Iterable[Content]]  # yields up to that many files, or all
Measurements = Counter[tuple[Any, ...]]  # the number of files with each result of `measure`

MAX_PIXEL_COUNT = 80_000_000


class Decoder(ABC):
    """A decoder whose unspecified settings are chosen from measurements of every file."""

    kind: ClassVar[str]
    # Space-separated. Unsupported formats are included, so that such files are reported.
    suffixes: ClassVar[str]
    dtype: ClassVar[torch.dtype] = torch.uint8
    version_1_sample_count: ClassVar[int | None] = None  # of the files that decoder 1 measures

    settings: DataSettings
    shape: tuple[int, ...]
    cropped_fraction = 0.0  # of an image's area, on average

    def __init__(
        self,
        contents: Contents,
        settings: DataSettings,
        max_image_size: int | None,
        preset: DataSettings | None = None,
        measurements: Measurements | None = None,
    ) -> None:
        """Measure the files and resolve `settings`.

        Args:
            contents: Yields the files.
            settings: The requested settings.
            max_image_size: The largest shorter side of an image that the model uses, if known.
            preset: The preprocessing that a pretrained model's config specifies.
            measurements: Of the same files, from an earlier decoder of the same version.

        Raises:
            InputError: If a file needs an extra that is not installed.
        """
        self.settings = settings
        file_count = self.version_1_sample_count if settings.decoder_version == 1 else None
        self.measurements = measurements or self._measure_files(contents(file_count))
        self._resolve_settings(max_image_size, preset)

    @abstractmethod
    def measure(self, content: Content) -> tuple[Any, ...]:
        """Return the properties of one file that the settings depend on, as JSON scalars."""

    @abstractmethod
    def decode(self, content: Content) -> np.ndarray:
        """Return one file's sample, with `shape` and `dtype`. Any exception marks it corrupt."""

    @abstractmethod
    def _resolve_settings(self, max_image_size: int | None, preset: DataSettings | None) -> None:
        """Set `settings`, `shape` and `cropped_fraction` from `measurements`."""

    def _measure_files(self, contents: Iterable[Content]) -> Measurements:
        """Skip corrupt files, since decoding reports all of them together."""
        measurements: Measurements = Counter()
        for result in map_files(self.measure, contents):
            if isinstance(result, InputError):
                raise result
            if not isinstance(result, Exception):
                measurements[result] += 1
        return measurements


def check_pixel_count(width: int, height: int) -> None:
    """Raise `ValueError` if `width * height` exceeds `MAX_PIXEL_COUNT`."""
    if width * height > MAX_PIXEL_COUNT:
        raise ValueError(f"{width} x {height} is over the limit of {MAX_PIXEL_COUNT:,} pixels")
