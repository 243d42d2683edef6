"""The cost and the precision of near-duplicate detection, on images made from CIFAR-10.

    python benchmarks/near_duplicates.py CIFAR10_DIRECTORY groups.png

Times are CPU seconds. The PNG shows 50 groups from CIFAR-10, for a visual check.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from common import measure_cpu_seconds
from PIL import Image
from torchvision.utils import save_image

from toughen.data import DatasetSplits, LoadOptions, Split, load_data
from toughen.data.duplicates import find_duplicate_groups


def make_images(source: Split, count: int) -> Split:
    """Return distinct images: each pass over `source` is shifted cyclically by another offset."""
    inputs = torch.empty(count, *source.inputs.shape[1:], dtype=torch.uint8)
    for index, part in enumerate(inputs.split(len(source))):
        part.copy_(source.inputs[: len(part)].roll((index // 5 * 6, index % 5 * 6), (2, 3)))
    return Split(inputs, source.labels[torch.arange(count) % len(source)])


def render_groups(data: DatasetSplits, path: str) -> None:
    inputs = torch.cat([data.train.inputs, data.test.inputs])
    labels = torch.cat([data.train.labels, data.test.labels])
    groups = find_duplicate_groups([data.train, data.test])
    roots = (groups.bincount() > 1).nonzero()[:, 0]
    mixed_label_roots = groups[labels != labels[groups]].unique()
    print(f"CIFAR-10: {len(roots)} groups, {len(mixed_label_roots)} with several labels")
    grid = torch.ones(50, 4, *inputs.shape[1:])
    for grid_row, root in zip(grid, roots, strict=False):
        members = inputs[groups == root][:3]
        grid_row[: len(members)] = members / 255
    save_image(grid.flatten(0, 1).repeat_interleave(2, 2).repeat_interleave(2, 3), path, nrow=20)


def measure_first_load(split: Split) -> None:
    with TemporaryDirectory() as directory:
        root = Path(directory, "images")
        for index, (image, label) in enumerate(
            zip(split.inputs, split.labels.tolist(), strict=True)
        ):
            (root / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.permute(1, 2, 0).numpy()).save(root / f"{label}/{index}.jpg")
        seconds = {}
        for version in (1, 2):  # version 1 detects no near-duplicates
            os.environ["TOUGHEN_CACHE"] = f"{directory}/cache-{version}"
            seconds[version] = measure_cpu_seconds(
                load_data, root, LoadOptions(split_version=version)
            )
    print(
        f"first load of {len(split):,} JPEG files: {seconds[1]:.1f} s without detection, "
        f"{seconds[2]:.1f} s with it ({seconds[2] / seconds[1] - 1:+.0%})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("plot", help="path of the PNG to write")
    args = parser.parse_args()
    torch.set_num_threads(1)
    cifar = load_data(args.data)
    render_groups(cifar, args.plot)
    for size in (100_000, 300_000, 1_000_000):
        seconds = measure_cpu_seconds(find_duplicate_groups, [make_images(cifar.train, size)])
        print(f"detection in {size:,} images: {seconds:.1f} s")
    measure_first_load(make_images(cifar.train, 100_000))


if __name__ == "__main__":
    main()
