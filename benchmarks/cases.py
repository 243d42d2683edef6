"""The models that the evaluation benchmarks attack. Unpublished ones are trained on first use."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import RESULTS_DIRECTORY
from published_models import load_published_model
from torch import Tensor, nn

import toughen
from toughen import Threat
from toughen.data import load_data
from toughen.models.resnet import build_resnet18, build_small_resnet

CIFAR10 = "cifar-10-batches-bin"
CIFAR100 = "cifar100-slice"
MNIST = "mnist"
FASHION_MNIST = "fashion-mnist"


def build_three_conv_net() -> nn.Module:
    """Return a network that is small enough to overfit catastrophically within a minute."""
    layers: list[nn.Module] = []
    for in_channels, out_channels, stride in ((1, 16, 1), (16, 32, 2), (32, 32, 2)):
        conv = nn.Conv2d(in_channels, out_channels, 3, stride=stride, padding=1)
        layers += [conv, nn.BatchNorm2d(out_channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10))


@dataclass(frozen=True)
class Case:
    """A published model, or one that `build_model` creates and `settings` train."""

    dataset: str
    threat: Threat
    published_name: str | None = None
    build_model: Callable[[], nn.Module] | None = None
    settings: dict[str, Any] = field(default_factory=dict)


CATASTROPHIC_OVERFITTING_SETTINGS = {
    "epochs": 3,
    "optimizer.name": "sgd",
    "optimizer.averaging": 0,
    "schedule.eps_ramp": 0,
    "schedule.warmup": 0.4,
    "augment.crop": 0,
    "augment.flip": False,
}
RESNET18_SETTINGS = {
    "cpu": {"minutes": 2.5, "batch_size": 64},
    "cuda": {"epochs": 20, "batch_size": 512, "runtime.capture": True},
}
CASES = {
    "resnet2b": Case(CIFAR10, Threat("linf", 2 / 255), published_name="resnet2b"),
    "resnet2b-l2": Case(CIFAR10, Threat("l2", 0.25), published_name="resnet2b"),
    "resnet2b-l1": Case(CIFAR10, Threat("l1", 4.0), published_name="resnet2b"),
    "resnet4b": Case(CIFAR10, Threat("linf", 2 / 255), published_name="resnet4b"),
    "mnist_cnn_a": Case(MNIST, Threat("linf", 0.3), published_name="mnist_cnn_a"),
    "mnist_cnn_a-l1": Case(MNIST, Threat("l1", 5.0), published_name="mnist_cnn_a"),
    "batchnorm": Case(
        CIFAR10,
        Threat("linf", 8 / 255),
        build_model=partial(build_small_resnet, 3, 10, width=16),
        settings={"epochs": 2},
    ),
    "batchnorm-l2": Case(
        CIFAR10,
        Threat("l2", 1.0),
        build_model=partial(build_small_resnet, 3, 10, width=16),
        settings={"epochs": 2},
    ),
    "100-classes": Case(
        CIFAR100,
        Threat("linf", 4 / 255),
        build_model=partial(build_small_resnet, 3, 100, width=16),
        settings={"epochs": 15},
    ),
    "overfitted-fgsm": Case(
        MNIST,
        Threat("linf", 0.3),
        build_model=build_three_conv_net,
        settings=CATASTROPHIC_OVERFITTING_SETTINGS | {"method": "fgsm"},
    ),
    "overfitted-atss": Case(
        FASHION_MNIST,
        Threat("linf", 0.2),
        build_model=build_three_conv_net,
        settings=CATASTROPHIC_OVERFITTING_SETTINGS,
    ),
    "resnet18": Case(
        CIFAR10,
        Threat("linf", 8 / 255),
        build_model=partial(build_resnet18, 3, 10),
        settings=RESNET18_SETTINGS["cuda" if torch.cuda.is_available() else "cpu"],
    ),
}


def build_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "data",
        type=Path,
        help=f"directory with {CIFAR10}, {CIFAR100}, {MNIST}, {FASHION_MNIST} and models",
    )
    return parser


def load_model(case_name: str, args: argparse.Namespace) -> nn.Module:
    """Return the case's model, after training it if results/models does not have it."""
    case, run_directory = CASES[case_name], RESULTS_DIRECTORY / "models" / case_name
    if case.published_name:
        return load_published_model(case.published_name, args.data / "models")
    assert case.build_model is not None
    if not run_directory.exists():
        torch.manual_seed(0)
        toughen.train(
            case.build_model(),
            args.data / case.dataset,
            case.threat,
            settings=case.settings | {"closing.limit": 0, "guard.enabled": False},
            out=run_directory,
        )
    return toughen.load(run_directory, case.build_model(), which="last")


def load_test_samples(
    case_name: str, sample_count: int, args: argparse.Namespace
) -> tuple[Tensor, Tensor]:
    """Return the first `sample_count` test inputs, scaled to [0, 1], and their labels."""
    test = load_data(args.data / CASES[case_name].dataset).test[:sample_count]
    return test.inputs / 255, test.labels
