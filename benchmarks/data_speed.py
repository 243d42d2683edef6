"""Training throughput from image files with a warm cache, relative to the same images in memory.

    python benchmarks/data_speed.py CIFAR10_DIRECTORY [--files 100000]

The files are hard links to CIFAR-10 images saved as PNG. Peak memory is compared with that for ten
times as many files.
"""

import argparse
import os
import resource
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from common import (
    TargetChecker,
    TrainFunction,
    call_in_new_process,
    make_train_function,
    measure_seconds,
)
from fine_tuning import write_class_directories

import toughen
from toughen.data import Split, load_data
from toughen.runtime.allocator import retain_freed_memory
from toughen.settings.loading import RecipeRequest

ROUND_COUNT, STEPS_PER_ROUND = 20, 3
SETTINGS = {"model": "narrow", "closing.limit": 0}  # a fast model, so that slow I/O is visible


def create_hard_links(source_directory: Path, output_directory: Path, file_count: int) -> None:
    paths = sorted(source_directory.glob("*/*.png"))
    for copy_index in range(file_count // len(paths)):
        for class_name in {path.parent.name for path in paths}:
            (output_directory / class_name / str(copy_index)).mkdir(parents=True)
        for path in paths:
            os.link(path, f"{output_directory}/{path.parent.name}/{copy_index}/{path.name}")


def measure_load_seconds(directory: Path) -> float:
    return measure_seconds(load_data, directory)


def measure_relative_throughput(directory: Path) -> float:
    """Return the training throughput from files divided by that from memory."""
    on_disk = load_data(directory)
    in_memory = replace(on_disk, train=Split(on_disk.train.inputs.clone(), on_disk.train.labels))
    request = RecipeRequest("default", SETTINGS)
    train_from_memory = make_train_function(request, in_memory)
    train_from_disk = make_train_function(request, on_disk)

    def time_round(train: TrainFunction) -> float:
        return measure_seconds(train, torch.randint(len(on_disk.train), (128 * STEPS_PER_ROUND,)))

    with retain_freed_memory():
        return median(
            time_round(train_from_memory) / time_round(train_from_disk) for _ in range(ROUND_COUNT)
        )


def measure_peak_gigabytes(directory: Path, load_seconds: float) -> float:
    with TemporaryDirectory() as out:
        minutes = (15 + load_seconds) / 60
        toughen.train(None, directory, minutes=minutes, settings=SETTINGS, out=out, progress=False)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--files", type=int, default=100_000)
    args, targets, peak_gigabytes = parser.parse_args(), TargetChecker(), []
    with TemporaryDirectory() as temporary_directory:
        os.environ["TOUGHEN_CACHE"] = temporary_directory
        source_directory = Path(temporary_directory, "originals")
        write_class_directories(args.data, source_directory)
        for file_count in (args.files, 10 * args.files):
            directory = Path(temporary_directory, str(file_count))
            create_hard_links(source_directory, directory, file_count)
            cold_seconds = call_in_new_process(measure_load_seconds, directory)
            warm_seconds = call_in_new_process(measure_load_seconds, directory)
            peak = call_in_new_process(measure_peak_gigabytes, directory, warm_seconds)
            peak_gigabytes.append(peak)
            print(
                f"{file_count:,} files: {cold_seconds:.1f} s cold, {warm_seconds:.1f} s warm; "
                f"peak {peak:.2f} GB"
            )
            throughput = call_in_new_process(measure_relative_throughput, directory)
            targets.check_at_least("  throughput relative to in-memory data", throughput, 0.9)
    memory_growth = peak_gigabytes[1] / peak_gigabytes[0]
    targets.check_at_most("peak memory growth for ten times the files", memory_growth, 1.1)
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
