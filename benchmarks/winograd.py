"""The speedup from Winograd convolutions, on a CPU without bfloat16.

    python benchmarks/winograd.py CIFAR10_DIRECTORY [--models ...]

Each figure is the median over rounds that alternate between the two implementations.
"""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import median
from unittest.mock import patch

import torch
from common import make_train_function, measure_seconds

import toughen
from toughen.data import DatasetSplits, load_data
from toughen.methods.gradients import compute_input_gradient
from toughen.runtime import optimization
from toughen.runtime.allocator import retain_freed_memory
from toughen.runtime.inference import optimize_for_inference
from toughen.settings.loading import RecipeRequest

BATCH_SIZE = 128


def build_jobs(name: str, data: DatasetSplits) -> dict[str, Callable[[], None]]:
    train = make_train_function(RecipeRequest("default", {"model": name}), data)
    x = data.train.inputs[:BATCH_SIZE] / 255
    model = toughen.models.build(name, data.shape, data.num_classes).eval()
    network = optimize_for_inference(model, x[:2], "float32")
    return {
        "training step": partial(train, torch.arange(BATCH_SIZE)),
        "attack step": partial(
            compute_input_gradient, network, x, lambda logits: logits.sum(1), "eval"
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--models", nargs="+", default=["compact-32", "compact-64", "resnet18"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    data = load_data(args.data)
    for name in args.models:
        jobs = build_jobs(name, data)
        with patch.object(optimization, "supports_winograd", return_value=False):
            baseline_jobs = build_jobs(name, data)
        for label, job in jobs.items():
            with retain_freed_memory():
                speedups = [
                    measure_seconds(baseline_jobs[label]) / measure_seconds(job)
                    for _ in range(args.rounds)
                ]
            print(f"{name}, {label}: {median(speedups):.2f}", flush=True)


if __name__ == "__main__":
    main()
