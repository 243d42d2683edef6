"""Wall-clock times of whole commands, measured from outside.

    python benchmarks/cli_time.py [CIFAR10_DIRECTORY]

It times `--help`, and the quickstart's `train`, `report` and `export`. With CIFAR-10, it also
checks the time and memory limits of `train --minutes`.
"""

import argparse
import resource
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from common import TargetChecker, run_toughen

import toughen

BUDGET_MINUTES = 3


def check_quickstart(run_directory: Path, targets: TargetChecker) -> None:
    seconds = {
        "train": run_toughen("train", "--data", "sample", "--out", run_directory)[1],
        "report": run_toughen("report", run_directory)[1],
        "export": run_toughen("export", run_directory)[1],
    }
    run = toughen.Run(run_directory)
    print(f"clean {run.test['clean_accuracy']:.1%}, robust {run.test['robust_accuracy']:.1%}")
    label = ", ".join(f"{command} {value:.1f}" for command, value in seconds.items())
    targets.check_at_most(f"seconds for {label}", sum(seconds.values()), 90)
    samples_per_epoch = run.history[0]["step"] * run.record["recipe"]["batch_size"]
    epoch_seconds = samples_per_epoch / max(epoch["images_per_second"] for epoch in run.history)
    targets.check_at_most("epochs of training for a report", seconds["report"] / epoch_seconds, 2)


def check_time_budget(data: str, run_directory: Path, targets: TargetChecker) -> None:
    flags = ("--minutes", BUDGET_MINUTES, "--out", run_directory)
    output, seconds = run_toughen("train", "--data", data, *flags)
    print(output)
    targets.check_at_most(f"seconds for --minutes {BUDGET_MINUTES}", seconds, 60 * BUDGET_MINUTES)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    targets.check_at_most("peak memory, GB", peak_gigabytes, 2.5)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?")
    args, targets = parser.parse_args(), TargetChecker()
    help_seconds = median(run_toughen("--help")[1] for _ in range(9))
    targets.check_at_most("seconds for --help", help_seconds, 0.5)
    with TemporaryDirectory() as directory:
        check_quickstart(Path(directory, "quickstart"), targets)
        if args.data:
            check_time_budget(args.data, Path(directory, "budget"), targets)
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
