"""Write a video dataset: MP4 clips in which an MNIST digit moves across a textured background.

    python examples/moving_digits.py mnist clips
    toughen train --data clips --eps 8/255

The motion and the background are synthetic.
"""

import argparse
from pathlib import Path

import av
import numpy as np
from PIL import Image

from toughen.data import load_data

FRAME_SIZE, DIGIT_SIZE, FRAME_COUNT = 32, 24, 12
DIGIT_CONTRAST = 90  # added to the background, in 8-bit levels


def render_frames(digit: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return uint8 RGB frames in which `digit` moves along a random line."""
    mask = np.asarray(Image.fromarray(digit).resize((DIGIT_SIZE, DIGIT_SIZE)))[:, :, None] / 255
    texture = Image.fromarray(rng.integers(60, 110, (4, 4, 3), np.uint8))
    background = np.asarray(texture.resize((FRAME_SIZE, FRAME_SIZE)), np.float32)
    frames = np.repeat(background[None], FRAME_COUNT, axis=0)
    start, end = rng.uniform(0, FRAME_SIZE - DIGIT_SIZE, (2, 2))
    positions = np.linspace(start, end, FRAME_COUNT).round().astype(int)
    for frame, (top, left) in zip(frames, positions, strict=True):
        frame[top : top + DIGIT_SIZE, left : left + DIGIT_SIZE] += DIGIT_CONTRAST * mask
    return frames.astype(np.uint8)


def write_clip(path: Path, frames: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=12, bit_rate=400_000)
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def write_video_dataset(
    source: str | Path, directory: Path, train: int = 3000, test: int = 300
) -> None:
    """Write `train` training clips and `test` test clips to class directories in `directory`."""
    data, rng = load_data(source), np.random.default_rng(0)
    for split_name, split in (("train", data.train[:train]), ("test", data.test[:test])):
        for index, (digit, label) in enumerate(zip(split.inputs, split.labels, strict=True)):
            path = directory / split_name / str(int(label)) / f"{index}.mp4"
            write_clip(path, render_frames(digit[0].numpy(), rng))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", help="mnist, or the path to a copy")
    parser.add_argument("output_directory", type=Path)
    args = parser.parse_args()
    write_video_dataset(args.mnist, args.output_directory)
