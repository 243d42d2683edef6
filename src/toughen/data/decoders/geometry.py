"""The output size of decoded images and frames, and the region that is cropped to reach it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median, median_low, mode

from PIL import Image, ImageOps

from toughen.settings.recipe import DataSettings

ImageSize = tuple[int, int]  # height, width
Box = tuple[float, float, float, float]  # left, top, right, bottom

# Limits on the shorter side for a model of unknown input size.
_MAX_SIDE_OF_MIXED_SIZES = 224
_MAX_SIDE_OF_UNIFORM_SIZES = 512
# From this aspect ratio on, a pretrained model's square crop would drop over half of the image.
_PRESET_ASPECT_RATIO_LIMIT = 2


def resolve_geometry(
    sizes: Sequence[ImageSize],
    settings: DataSettings,
    max_image_size: int | None,
    preset: DataSettings | None,
) -> DataSettings:
    """Choose the size, crop and interpolation that `settings` does not set explicitly.

    Args:
        sizes: The size of every image in the dataset.
        settings: The requested settings.
        max_image_size: The largest shorter side that the model uses, if known.
        preset: A pretrained model's preprocessing. Its crop is meant for photos, so it applies
            only to images that are larger than the output and not far from square.

    Returns:
        `settings` with a `size`.
    """
    sizes = sizes or [(1, 1)]
    if preset is not None and settings.decoder_version > 1:
        size = settings.size or preset.size
        assert size is not None
        aspect_ratio = _compute_median_aspect_ratio(sizes)
        is_larger = median_low(map(min, sizes)) > min(size)
        if is_larger and max(aspect_ratio, 1 / aspect_ratio) < _PRESET_ASPECT_RATIO_LIMIT:
            return replace(settings.with_defaults(preset), size=size)
        settings = settings.with_defaults(DataSettings(interpolation=preset.interpolation))
    size = settings.size or _choose_size(sizes, max_image_size, settings.decoder_version)
    return replace(settings, size=size)


def compute_cropped_fraction(sizes: Sequence[ImageSize], settings: DataSettings) -> float:
    """Return the mean fraction of an image's area that `resize_image` discards."""

    def compute_fraction(size: ImageSize) -> float:
        left, top, right, bottom = _compute_crop_box(size, settings)
        return 1 - (right - left) * (bottom - top) / math.prod(size)

    fractions = {size: compute_fraction(size) for size in set(sizes)}
    return abs(round(fmean(fractions[size] for size in sizes), 4)) if sizes else 0.0


def resize_image(image: Image.Image, settings: DataSettings) -> Image.Image:
    """Crop and resize `image` to `settings.size`."""
    assert settings.size is not None
    output_size, resampling = settings.size[::-1], Image.Resampling[settings.interpolation.upper()]
    if settings.crop_fraction is None and settings.resize_mode == "crop":
        return image if image.size == output_size else ImageOps.fit(image, output_size, resampling)
    return image.resize(output_size, resampling, _compute_crop_box(image.size[::-1], settings))


def _choose_size(
    sizes: Sequence[ImageSize], max_image_size: int | None, decoder_version: int
) -> ImageSize:
    """Return the majority's size, or else the median side and aspect ratio, within the limit."""
    height, width = mode(sizes)
    if 2 * sizes.count((height, width)) > len(sizes):
        scale = min(1, (max_image_size or _MAX_SIDE_OF_UNIFORM_SIZES) / min(height, width))
        return max(1, round(height * scale)), max(1, round(width * scale))
    short_side = min(median_low(map(min, sizes)), max_image_size or _MAX_SIDE_OF_MIXED_SIZES)
    aspect_ratio = 1 if decoder_version == 1 else _compute_median_aspect_ratio(sizes)
    if aspect_ratio >= 1:
        return short_side, round(short_side * aspect_ratio)
    return round(short_side / aspect_ratio), short_side


def _compute_median_aspect_ratio(sizes: Sequence[ImageSize]) -> float:
    """Return width / height. Logarithms make equal numbers of portraits and landscapes give 1."""
    return math.exp(median(math.log(width / height) for height, width in sizes))


def _compute_crop_box(size: ImageSize, settings: DataSettings) -> Box:
    """Return the source region that a resize and a center crop keep, rounded as in torchvision."""
    assert settings.size is not None
    (height, width), (output_height, output_width) = size, settings.size
    resized_height, resized_width = (
        _round_down(length / (settings.crop_fraction or 1)) for length in settings.size
    )
    if settings.resize_mode == "crop":
        scale = max(resized_height / height, resized_width / width)
        resized_height, resized_width = _round_down(height * scale), _round_down(width * scale)
    top = round((resized_height - output_height) / 2)
    left = round((resized_width - output_width) / 2)
    return (
        left * width / resized_width,
        top * height / resized_height,
        (left + output_width) * width / resized_width,
        (top + output_height) * height / resized_height,
    )


def _round_down(length: float) -> int:
    """Ignore the floating-point error of a quotient such as 224 / (224 / 232)."""
    return math.floor(round(length, 6))
