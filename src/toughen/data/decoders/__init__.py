"""Decoders, which convert files to samples of one shape.

To add a file type, write a module with a `Decoder` subclass and add the class to `DECODERS`.
"""

from collections import Counter
from collections.abc import Iterable

from toughen.data.decoders.audio import AudioDecoder
from toughen.data.decoders.base import Content, Decoder
from toughen.data.decoders.images import ImageDecoder
from toughen.data.decoders.video import VideoDecoder

__all__ = [
    "DECODERS",
    "SUFFIXES",
    "AudioDecoder",
    "Content",
    "Decoder",
    "ImageDecoder",
    "VideoDecoder",
    "get_suffix",
    "select_decoder_type",
]

DECODERS: tuple[type[Decoder], ...] = (ImageDecoder, AudioDecoder, VideoDecoder)

_DECODER_BY_SUFFIX = {
    suffix: decoder for decoder in DECODERS for suffix in decoder.suffixes.split()
}
SUFFIXES = _DECODER_BY_SUFFIX.keys()


def get_suffix(name: str) -> str:
    """Return the suffix of the file `name`, in lowercase and without the dot."""
    return name.rpartition(".")[2].lower() if "." in name else ""


def select_decoder_type(names: Iterable[str]) -> type[Decoder]:
    """Return the decoder for the most files in `names`. An unknown suffix counts as an image."""
    counts = Counter(_DECODER_BY_SUFFIX.get(get_suffix(name), ImageDecoder) for name in names)
    return counts.most_common(1)[0][0]
