"""Evaluates one network in every format, and compares the robust accuracies and the CPU times.

Usage: python benchmarks/model_formats.py DATA_DIRECTORY [--limit N] [--formats NAME ...]
"""

import argparse
import sys
import time
import warnings
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from common import TargetChecker
from published_models import load_published_model
from torch import nn

import toughen
from toughen.data import load_data

THREAT = toughen.Threat("linf", 2 / 255)
MAX_DIFFERENCES = {"scores": 3, "labels": 6}  # in points; 1 for the others
FORMATS = ("pt2", "onnx-dynamic", "onnx-static", "mean-std", "scores", "labels")


class ChannelsLast(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x.permute(0, 3, 1, 2)).softmax(1)


def create_arguments(name: str, model: nn.Module, directory: Path) -> dict[str, Any]:
    """Return the arguments of `toughen.evaluate` for `model` in the format `name`."""
    x, dynamic_shapes = torch.rand(2, 3, 32, 32), ({0: torch.export.Dim("batch")},)
    path = directory / f"{name}.{name.partition('-')[0]}"
    match name:
        case "pt2":
            torch.export.save(torch.export.export(model, (x,), dynamic_shapes=dynamic_shapes), path)
        case "onnx-dynamic":
            torch.onnx.export(model, (x,), path, dynamic_shapes=dynamic_shapes, verbose=False)
        case "onnx-static":  # as Keras exports a model: channels last, with a softmax
            torch.onnx.export(
                ChannelsLast(model).eval(), (torch.rand(1, 32, 32, 3),), path, verbose=False
            )
        case "mean-std":
            bare_model = deepcopy(model)
            bare_model.mean.zero_()
            bare_model.std.fill_(1)
            return {"model": bare_model, "mean": model.mean, "std": model.std}
        case "scores":
            return {"model": lambda x: model(torch.from_numpy(x)).detach().numpy()}
        case "labels":
            return {"model": lambda x: model(torch.from_numpy(x)).argmax(1).numpy()}
    return {"model": path}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="contains cifar-10-batches-bin and models")
    parser.add_argument("--limit", type=int, default=300)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    data = load_data(arguments.data / "cifar-10-batches-bin")
    model, checker = load_published_model("resnet2b", arguments.data / "models"), TargetChecker()

    def evaluate(name: str, limit: int = arguments.limit, **options: Any) -> tuple[Any, float]:
        start_time = time.process_time()
        result = toughen.evaluate(data=data, threat=THREAT, limit=limit, progress=False, **options)
        seconds = time.process_time() - start_time
        print(
            f"{name}: clean {result.clean_accuracy:.1%}, robust {result.robust_accuracy:.1%}, "
            f"reliable {result.reliable}, {result.forward_passes / result.samples:.0f} forward "
            f"passes per sample, {seconds:.1f} CPU-seconds"
        )
        return result, seconds

    evaluate("warm-up", limit=2, model=model, attacks="fgsm")
    reference, reference_seconds = evaluate("module", model=model)
    with TemporaryDirectory() as directory:
        for name in arguments.formats:
            result, seconds = evaluate(name, **create_arguments(name, model, Path(directory)))
            difference = 100 * abs(result.robust_accuracy - reference.robust_accuracy)
            checker.check_at_most(f"{name}, points", difference, MAX_DIFFERENCES.get(name, 1))
            if name not in MAX_DIFFERENCES:
                checker.check_at_least(f"{name}, reliable", result.reliable, 1)
            if name.startswith("onnx"):
                checker.check_at_most(f"{name}, relative time", seconds / reference_seconds, 2)
    return checker.exit_status


if __name__ == "__main__":
    sys.exit(main())
