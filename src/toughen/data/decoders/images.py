"""Image files, with the EXIF orientation applied, in 8 bits, and composited on white."""

from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from toughen.data.decoders.base import Content, Decoder, Measurements, check_pixel_count
from toughen.data.decoders.bit_depth import (
    ValueRange,
    choose_value_range,
    read_high_depth_values,
    scale_by_data_type,
    scale_to_eight_bits,
)
from toughen.data.decoders.geometry import compute_cropped_fraction, resize_image, resolve_geometry
from toughen.errors import import_optional
from toughen.settings.recipe import DataSettings

# Height and width, then the minimum and maximum value if it has over 8 bits per channel.
ImageMeasurement = tuple[int, int, *tuple[float, ...]]

# A subset of Pillow's formats: its EPS reader, for example, runs another program on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF", "TGA")
_HEIF_SIGNATURES = (b"ftyphe", b"ftypmif1", b"ftypmsf1")  # from byte 4 of the file
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


class ImageDecoder(Decoder):
    kind = "images"
    suffixes = (
        "jpg jpeg jpe jfif png apng webp bmp tif tiff gif ppm pgm pbm pnm jp2 j2k avif heic heif "
        "tga jxl dcm dng cr2 nef arw exr"
    )
    version_1_sample_count = 256

    def measure(self, content: Content) -> ImageMeasurement:
        with _open_image(content) as image:
            return measure_image(image)

    def decode(self, content: Content) -> np.ndarray:
        with _open_image(content) as image:
            # A JPEG can be decoded at a fraction of its size, several times faster.
            image.draft(None, (2 * max(self.shape[1:]),) * 2)
            return convert_to_pixels(image, self.settings)

    def _resolve_settings(self, max_image_size: int | None, preset: DataSettings | None) -> None:
        self.settings, self.cropped_fraction = resolve_image_settings(
            self.measurements, self.settings, max_image_size, preset
        )
        assert self.settings.size is not None
        self.shape = (self.settings.channels, *self.settings.size)


def measure_image(image: Image.Image) -> ImageMeasurement:
    """Return the oriented size and value range. Of an 8-bit image, only the header is read."""
    if (values := read_high_depth_values(image)) is not None:
        finite_values = values[np.isfinite(values)]
        extrema = (finite_values.min(), finite_values.max()) if finite_values.size else ()
        return values.shape[0], values.shape[1], *map(float, extrema)
    # PNG's override of `getexif` decodes the whole image.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    # Pillow has already transposed the size of a TIFF.
    is_transposed = orientation in _TRANSPOSING_ORIENTATIONS and image.format != "TIFF"
    return image.size if is_transposed else image.size[::-1]


def resolve_image_settings(
    measurements: Measurements,
    settings: DataSettings,
    max_image_size: int | None,
    preset: DataSettings | None,
) -> tuple[DataSettings, float]:
    """Return the resolved settings for `measurements`, and the mean fraction that is cropped."""
    sizes = [(height, width) for height, width, *_ in measurements.elements()]
    settings = resolve_geometry(sizes, settings, max_image_size, preset)
    if settings.value_range is None and settings.decoder_version > 1:
        extrema: list[ValueRange] = [entry[2:] for entry in measurements if entry[2:]]
        settings = replace(settings, value_range=choose_value_range(extrema))
    return settings, compute_cropped_fraction(sizes, settings)


def convert_to_pixels(image: Image.Image, settings: DataSettings) -> np.ndarray:
    """Return uint8 values shaped (channels, height, width), under resolved `settings`."""
    values = read_high_depth_values(image) if settings.decoder_version > 1 else None
    image.load()  # Pillow applies a TIFF's orientation here
    if image.getexif().get(ExifTags.Base.Orientation):
        image = ImageOps.exif_transpose(image)
    if values is None:
        image = scale_by_data_type(image)
    else:
        alpha = image.getchannel("A") if image.mode == "RGBA" else None
        image = scale_to_eight_bits(values, settings.value_range)
        if alpha is not None:
            image.putalpha(alpha)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode != (mode := "RGB" if settings.channels == 3 else "L"):
        image = image.convert(mode)
    return np.atleast_3d(np.asarray(resize_image(image, settings))).transpose(2, 0, 1)


def _open_image(content: Content) -> Image.Image:
    Image.init()
    try:
        image = Image.open(content, formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        file_bytes = Path(content).read_bytes() if isinstance(content, str) else content.getvalue()
        if not file_bytes.startswith(_HEIF_SIGNATURES, 4):
            raise
        # Not `register_heif_opener`, which changes Pillow for the whole process.
        image = import_optional("pillow_heif", "heif").HeifImageFile(BytesIO(file_bytes))
    try:
        check_pixel_count(*image.size)
    except ValueError:
        image.close()
        raise
    return image
