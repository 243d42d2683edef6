"""Images with more than 8 bits per channel, and their scaling to 8 bits."""

import sys
from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps

ValueRange = tuple[float, float]  # the pixel values that become 0 and 255

_MAX_CLIPPED_FRACTION = 0.5
# Pillow keeps only the high byte of 16-bit color. The opposite byte order yields the low byte.
_OPPOSITE_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTE_RAW_MODES = {
    f"{bands};16{order}": f"{bands};16{opposite}"
    for bands in ("RGB", "RGBA", "RGBX", "CMYK", "R", "G", "B", "A")
    for order, opposite in _OPPOSITE_BYTE_ORDERS.items()
}
# Grayscale with alpha has no such mode. ARGB puts the second byte of a pixel in the first channel.
_GRAYSCALE_ALPHA_RAW_MODE = "LA;16B"
_LOW_BYTE_RAW_MODES[_GRAYSCALE_ALPHA_RAW_MODE] = "ARGB"
_PREMULTIPLIED_RAW_MODE_PREFIX = "RGBa;16"
_PLANAR_CONFIGURATION_TAG = 284
_SEPARATE_PLANES = 2
_MAX_16_BIT_VALUE = 65535


def read_high_depth_values(image: Image.Image) -> np.ndarray | None:
    """Read an image's values at their full bit depth.

    Args:
        image: A multi-channel image must not be loaded yet, since loading discards its low bytes.

    Returns:
        The grayscale or RGB values with the EXIF orientation applied, or None for an 8-bit image.

    Raises:
        ValueError: If Pillow cannot read the low bytes of the image's layout.
    """
    if image.mode.startswith(("I", "F")):
        return np.asarray(ImageOps.exif_transpose(image))
    content = read_16_bit_file(image)
    if content is None:
        return None
    high, low = (Image.open(BytesIO(content), formats=("PNG", "TIFF")) for _ in range(2))
    _check_low_bytes_readable(high)
    raw_mode = _get_raw_mode(high.tile[0].args)
    low.tile = [tile._replace(args=_select_low_byte(tile.args)) for tile in low.tile]
    high_bytes, low_bytes = (np.asarray(ImageOps.exif_transpose(part)) for part in (high, low))
    values = high_bytes.astype(np.uint16) << 8 | low_bytes
    if raw_mode == _GRAYSCALE_ALPHA_RAW_MODE:
        return values[..., 0]
    if image.mode == "CMYK":
        reflectance = 1 - values / _MAX_16_BIT_VALUE
        return (_MAX_16_BIT_VALUE * reflectance[..., :3] * reflectance[..., 3:]).round()
    return values[..., :3]


def read_16_bit_file(image: Image.Image) -> bytes | None:
    """Return the encoded file of an unloaded multi-channel 16-bit `image`, and otherwise None."""
    if not (isinstance(image, ImageFile.ImageFile) and image.tile and image.fp):
        return None
    raw_mode = str(_get_raw_mode(image.tile[0].args))
    if raw_mode in _LOW_BYTE_RAW_MODES or raw_mode.startswith(_PREMULTIPLIED_RAW_MODE_PREFIX):
        image.fp.seek(0)
        return image.fp.read()
    return None


def choose_value_range(extrema: Sequence[ValueRange]) -> ValueRange | None:
    """Choose one range for all images, from the minimum and maximum of each.

    It is 0 to 2**bits - 1 for the fewest bits that hold the values, if they span at least half
    of that, so that similar datasets get the same range. Otherwise it is the values' own range.
    """
    if not extrema:
        return None
    low, high = min(pair[0] for pair in extrema), max(pair[1] for pair in extrema)
    full_scale = 2 ** max(1, int(np.ceil(high)).bit_length()) - 1
    if low >= 0 and (high - low >= full_scale / 2 or high == low):
        return 0, full_scale
    return low, high if high > low else 0


def scale_to_eight_bits(values: np.ndarray, value_range: ValueRange | None) -> Image.Image:
    """Map `value_range` to 0 to 255, and clip values outside it.

    Raises:
        ValueError: If a value is not finite, or most values are outside `value_range`.
    """
    if not np.isfinite(values).all():
        raise ValueError("it contains NaN or infinite values")
    assert value_range is not None
    low, high = value_range
    if np.mean((values < low) | (values > high)) > _MAX_CLIPPED_FRACTION:
        raise ValueError(
            f"its values run from {values.min():g} to {values.max():g}, and most are outside "
            f"data.value_range, which is {low:g} to {high:g}"
        )
    scaled = (values.astype(np.float64) - low) * (255 / (high - low))
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))


def scale_by_data_type(image: Image.Image) -> Image.Image:
    """Scale as decoder version 1 does: white is 1 for floats and 65535 for integers."""
    if not image.mode.startswith(("I", "F")):
        return image
    values, white = np.asarray(image), 1 if image.mode == "F" else _MAX_16_BIT_VALUE
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values are not between 0 and {white}")
    return Image.fromarray((values * np.float32(255 / white)).round().astype(np.uint8))


def _check_low_bytes_readable(image: ImageFile.ImageFile) -> None:
    tile = image.tile[0]
    if _get_raw_mode(tile.args).startswith(_PREMULTIPLIED_RAW_MODE_PREFIX):
        raise ValueError(
            "it is a 16-bit TIFF with premultiplied alpha, of which Pillow reads only the high "
            "byte; save it with unassociated alpha"
        )
    # For separate planes, Pillow's libtiff decoder ignores the byte order of the raw mode.
    is_planar = getattr(image, "tag_v2", {}).get(_PLANAR_CONFIGURATION_TAG) == _SEPARATE_PLANES
    if is_planar and tile.codec_name == "libtiff":
        raise ValueError(
            "it is a compressed 16-bit TIFF with separate planes, of which Pillow reads only the "
            "high byte; save it uncompressed or with interleaved channels"
        )


def _get_raw_mode(decoder_arguments: Any) -> Any:
    """PNG passes the raw mode alone, and TIFF as the first item of a tuple."""
    if isinstance(decoder_arguments, tuple) and decoder_arguments:
        return decoder_arguments[0]
    return decoder_arguments


def _select_low_byte(decoder_arguments: Any) -> Any:
    raw_mode = _LOW_BYTE_RAW_MODES[_get_raw_mode(decoder_arguments)]
    return (raw_mode, *decoder_arguments[1:]) if isinstance(decoder_arguments, tuple) else raw_mode
