"""Video files, as frames evenly spaced in time and shaped (channels, frames, height, width)."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from toughen.data.decoders.base import Content, Decoder, check_pixel_count
from toughen.data.decoders.geometry import ImageSize
from toughen.data.decoders.images import convert_to_pixels, resolve_image_settings
from toughen.errors import import_optional
from toughen.settings.recipe import DataSettings

MAX_FRAME_COUNT = 3600
_TIMESTAMP_TOLERANCE = 1e-3  # in seconds; Matroska rounds timestamps to milliseconds
# FFmpeg also reads playlists, regardless of their suffix, and opens the files and URLs in them.
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpeg,mpegts,ogg,asf,flv"

_Times = list[float | None]  # in seconds, for each frame


class VideoDecoder(Decoder):
    kind = "video"
    suffixes = "mp4 m4v mov mkv webm avi mpg mpeg mts ogv wmv flv 3gp"
    version_1_sample_count = 32

    def measure(self, content: Content) -> ImageSize:
        with _open_stream(content) as stream:
            return self._render_frame(next(stream.container.decode(stream)), stream).size[::-1]

    def decode(self, content: Content) -> np.ndarray:
        indices = self._select_frames(_list_packet_times(content))
        frames, times = self._read_frames(content, indices)
        # Packets before the first keyframe yield no frame, so only decoding gives the true times.
        if self.settings.decoder_version > 1 and (actual := self._select_frames(times)) != indices:
            frames, _ = self._read_frames(content, actual)
        if len(frames) < len(indices):
            raise ValueError("it is truncated or has no frames")
        return np.stack(frames, 1)

    def _resolve_settings(self, max_image_size: int | None, preset: DataSettings | None) -> None:
        self.settings, self.cropped_fraction = resolve_image_settings(
            self.measurements, self.settings, max_image_size, preset
        )
        assert self.settings.size is not None
        self.shape = (self.settings.channels, self.settings.frames, *self.settings.size)

    def _select_frames(self, times: _Times) -> list[int]:
        """Return the index of the frame at the midpoint of each of `frames` equal intervals."""
        output_count = self.settings.frames
        midpoints = np.arange(output_count) + 0.5
        if self.settings.decoder_version == 1 or len(times) < 2 or None in times:
            return (midpoints * len(times) / output_count).astype(int).tolist()
        starts = np.sort(np.array(times))
        duration = starts[-1] - starts[0] + np.median(np.diff(starts))
        targets = starts[0] + midpoints * duration / output_count + _TIMESTAMP_TOLERANCE
        return (np.searchsorted(starts, targets, side="right") - 1).tolist()

    def _read_frames(self, content: Content, indices: list[int]) -> tuple[list[np.ndarray], _Times]:
        """Return the pixels of the frames at `indices`, and the time of every decoded frame."""
        frames: list[np.ndarray] = []
        times: _Times = []
        with _open_stream(content) as stream:
            for index, frame in enumerate(stream.container.decode(stream)):
                times.append(frame.time)
                if repeat_count := indices.count(index):
                    pixels = convert_to_pixels(self._render_frame(frame, stream), self.settings)
                    frames += [pixels] * repeat_count
                if self.settings.decoder_version == 1 and len(frames) == len(indices):
                    break
        return frames, times

    def _render_frame(self, frame: Any, stream: Any) -> Image.Image:
        """Resample the frame to square pixels and apply the display matrix, as a player does."""
        image = frame.to_image()
        if self.settings.decoder_version == 1:
            return image.rotate(frame.rotation, expand=True)
        if pixel_aspect_ratio := stream.sample_aspect_ratio:
            width = max(1, round(image.width * float(pixel_aspect_ratio)))
            check_pixel_count(width, image.height)
            image = image.resize((width, image.height))
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return image
        # The matrix maps (x, y) to (ax + cy, bx + dy).
        a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
        is_mirrored = a * d < b * c
        angle = -round(math.degrees(math.atan2(b, -a if is_mirrored else a)))
        image = image.rotate(angle, expand=True)
        return ImageOps.mirror(image) if is_mirrored else image


def _list_packet_times(content: Content) -> _Times:
    """Predict the frames without decoding, since many containers store no frame count."""
    times: _Times = []
    with _open_stream(content) as stream:
        for packet in stream.container.demux(stream):
            if packet.size and not packet.is_discard:
                times.append(None if packet.pts is None else float(packet.pts * packet.time_base))
            if len(times) > MAX_FRAME_COUNT:
                raise ValueError(f"it is over the limit of {MAX_FRAME_COUNT:,} frames")
    return times


@contextmanager
def _open_stream(content: Content) -> Iterator[Any]:
    av = import_optional("av", "video")
    with Path(content).open("rb") if isinstance(content, str) else nullcontext(content) as file:
        file.seek(0)
        with av.open(file, options={"format_whitelist": _CONTAINERS}) as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            stream = container.streams.video[0]
            check_pixel_count(stream.codec_context.width, stream.codec_context.height)
            yield stream
