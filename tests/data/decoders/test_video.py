import os
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from data_fixtures import (
    NO_TEST_SPLIT,
)
from moving_digits import write_clip as write_video

from toughen import InputError
from toughen.data import load_data
from toughen.data.decoders import VideoDecoder
from toughen.settings.recipe import DataSettings

TOP_LEFT = np.zeros((32, 64), np.uint8)
TOP_LEFT[:16, :32] = 255


def write_clip(path, frames, timestamps=None, configure=None):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"g": "10", "sc_threshold": "0"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape
        if configure:
            configure(stream)
        for values, timestamp in zip(frames, timestamps or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(np.dstack([values] * 3), "rgb24")
            frame.pts, frame.time_base = timestamp, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def make_frames(levels):
    return [np.full((16, 16), level, np.uint8) for level in levels]


def decode_clip(path, **settings):
    return VideoDecoder(lambda _: [path], DataSettings(**settings), None).decode(path)[0]


def make_brightness_ramp(frames, size=(16, 16)):
    return np.broadcast_to(np.linspace(0, 240, frames)[:, None, None, None], (frames, *size, 3))


@pytest.mark.parametrize(
    ("decoder_version", "expected"), [(2, [20, 60, 100, 140]), (1, [6, 18, 30, 120])]
)
def test_decode_variable_frame_rate_spaces_frames_in_time(decoder_version, expected):
    timestamps = [*range(0, 34, 2), *range(40, 161, 20)]
    write_clip("clip.mkv", make_frames(timestamps), timestamps)
    levels = decode_clip("clip.mkv", frames=4, decoder_version=decoder_version).mean((1, 2))
    assert levels.tolist() == pytest.approx(expected, abs=3)


def test_decode_start_between_keyframes_reads_from_the_next_keyframe():
    write_clip("whole.mts", make_frames(range(0, 240, 8)))
    with av.open("whole.mts") as source, av.open("cut.mts", "w", format="mpegts") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux(video=0) if packet.size][4:]:
            packet.stream = stream
            target.mux(packet)
    levels = decode_clip("cut.mts", frames=4).mean((1, 2))
    assert levels.tolist() == pytest.approx([96, 136, 176, 216], abs=3)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_decode_display_matrix_rotates_then_mirrors(degrees, is_mirrored):
    def configure(stream):
        stream.set_display_rotation(degrees, hflip=is_mirrored)

    write_clip("clip.mp4", [TOP_LEFT], configure=configure)
    expected = np.rot90(TOP_LEFT, degrees // 90)
    expected = np.fliplr(expected) if is_mirrored else expected
    assert np.array_equal(decode_clip("clip.mp4")[0] > 127, expected > 127)


@pytest.mark.parametrize(("decoder_version", "expected"), [(2, (32, 128)), (1, (32, 64))])
def test_decode_non_square_pixels_gives_the_display_size(decoder_version, expected):
    def configure(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    write_clip("clip.mp4", [TOP_LEFT], configure=configure)
    assert decode_clip("clip.mp4", decoder_version=decoder_version).shape[1:] == expected


def test_load_data_any_length_and_size_gives_evenly_spaced_frames():
    for name, frames in (
        ("a.mp4", make_brightness_ramp(17)),
        ("b.MKV", make_brightness_ramp(49)),
        ("c.avi", make_brightness_ramp(49, (32, 48))),
    ):
        write_video(Path("dataset/a", name), frames.astype(np.uint8))
    inputs = load_data("dataset", NO_TEST_SPLIT).train.inputs
    assert inputs.shape == (3, 3, 8, 16, 16)
    levels = inputs.float().mean((1, 3, 4))
    torch.testing.assert_close(levels, torch.arange(15.0, 240, 30).expand(3, -1), atol=4, rtol=0)


def test_load_data_display_rotation_is_applied():
    frame = np.zeros((16, 32, 3), np.uint8)
    frame[:, 16:] = 255
    Path("dataset/a").mkdir(parents=True)
    with av.open("dataset/a/rotated.mp4", "w") as container:
        stream = container.add_stream("mpeg4", rate=12)
        stream.codec_context.height, stream.codec_context.width = 16, 32
        stream.set_display_rotation(90)  # counterclockwise, so the right side ends on top
        container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    decoded = load_data("dataset").train.inputs[0, 0, 0]
    assert decoded.shape == (32, 16) and decoded[:14].min() > 240 and decoded[18:].max() < 15


def test_load_data_long_corrupt_and_playlist_files_are_named_in_error(monkeypatch):
    monkeypatch.setattr("toughen.data.decoders.video.MAX_FRAME_COUNT", 20)
    for name, frames in (("cut", 10), ("fine", 10), ("long", 21)):
        write_video(Path(f"dataset/a/{name}.mp4"), make_brightness_ramp(frames).astype(np.uint8))
    os.truncate("dataset/a/cut.mp4", 200)
    Path("fine.mp4").write_bytes(Path("dataset/a/fine.mp4").read_bytes())
    Path("dataset/a/playlist.mp4").write_text("ffconcat version 1.0\nfile fine.mp4\n")
    with pytest.raises(InputError, match=r"(?s)3 of the 4.*cut.*limit of 20 frames.*playlist"):
        load_data("dataset")
