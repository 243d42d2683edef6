"""Harden a three-convolution CIFAR-10 model with `max_clean_drop`, and compare it with a sweep.

    python benchmarks/clean_drop.py CIFAR10_DIRECTORY [--seeds 0 1] [--limits 0.02 0.05] [--sweep]

The initial model is trained without an attack on the first 45,000 training images, so, like most
users' models, it has seen most of the validation samples. `--weights FILE` caches it. The clean
drop is measured on all 10,000 test images, and robust accuracy by `fast` on `--samples` of them.
"""

import argparse
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from common import TargetChecker
from peer_attacks import compare_with_pyautoattack
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F

import toughen
from toughen.data import DatasetSplits, Split, load_data
from toughen.data.holdout import hold_out_validation
from toughen.settings.recipe import Recipe, ValidationSettings
from toughen.training.clean_drop import MAX_DEFAULT_SAMPLE_COUNT, CleanDrop

THREAT = toughen.Threat(eps=4 / 255)
PRETRAINING_SAMPLE_COUNT, PRETRAINING_EPOCHS, PRETRAINING_BATCH_SIZE = 45_000, 6, 128
SWEEP_EPS_SCALES = (0.125, 0.25, 0.375, 0.5, 0.75, 1)
SWEEP_BETAS = (0.1, 0.3, 1, 3)
ATSS_PASSES, TRADES_PASSES = 5, 11  # per sample, for TRADES with 2 attack steps


class ThreeConvNet(nn.Sequential):
    def __init__(self) -> None:
        layers: list[nn.Module] = []
        for in_channels, out_channels, kernel_size in ((3, 32, 4), (32, 64, 3), (64, 128, 3)):
            conv = nn.Conv2d(in_channels, out_channels, kernel_size, 2, 1, bias=False)
            layers += [conv, nn.BatchNorm2d(out_channels), nn.ReLU()]
        super().__init__(*layers, nn.Flatten(), nn.Linear(2048, 10))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x - 0.5)


def pretrain(split: Split) -> nn.Module:
    torch.manual_seed(0)
    model = ThreeConvNet()
    step_count = PRETRAINING_SAMPLE_COUNT // PRETRAINING_BATCH_SIZE
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 6e-3, total_steps=PRETRAINING_EPOCHS * step_count, pct_start=0.2
    )
    for _ in range(PRETRAINING_EPOCHS):
        batches = torch.randperm(PRETRAINING_SAMPLE_COUNT).split(PRETRAINING_BATCH_SIZE)
        for indices in batches[:step_count]:
            first, second = (split.inputs[indices] / 255).chunk(2)
            x = torch.cat([first.flip(3), second]).roll(torch.randint(-1, 2, (2,)).tolist(), (2, 3))
            optimizer.zero_grad()
            F.cross_entropy(model(x), split.labels[indices]).backward()
            optimizer.step()
            scheduler.step()
    return model


@torch.no_grad()
def measure_drop(initial_model: nn.Module, model: nn.Module, split: Split) -> CleanDrop:
    def measure_correctness(network: nn.Module) -> Tensor:
        predictions = [network(x / 255).argmax(1) for x in split.inputs.split(250)]
        return torch.cat(predictions) == split.labels

    return CleanDrop.from_correctness(*map(measure_correctness, (initial_model, model)))


@dataclass(frozen=True)
class Outcome:
    validation_bound: float
    test_drop: float
    robust_accuracy: float
    model: nn.Module


def fine_tune(
    model: nn.Module, data: DatasetSplits, seed: int, sample_count: int, settings: dict[str, Any]
) -> Outcome:
    """Every run holds out the same validation samples, by which it qualifies for a limit."""
    recipe = Recipe(seed=seed, validation=ValidationSettings(size=MAX_DEFAULT_SAMPLE_COUNT))
    validation = data.train[hold_out_validation(data, recipe)[1]]
    overrides = {"closing.limit": 0} | settings
    if "max_clean_drop" not in settings:
        overrides["validation.size"] = MAX_DEFAULT_SAMPLE_COUNT
    with TemporaryDirectory() as directory:
        options = {"seed": seed, "settings": overrides, "out": directory, "progress": False}
        run = toughen.train(model, replace(data, test=None), THREAT, **options)
        hardened = run.model
    assert data.test is not None
    test = (data.test.inputs, data.test.labels)
    result = toughen.evaluate(hardened, test, THREAT, limit=sample_count, progress=False)
    outcome = Outcome(
        validation_bound=measure_drop(model, hardened, validation).bound,
        test_drop=measure_drop(model, hardened, data.test).drop,
        robust_accuracy=result.robust_accuracy,
        model=hardened,
    )
    last = run.history[-1]
    print(
        f"seed {seed}, {settings}: validation bound {outcome.validation_bound:.1%}, test drop "
        f"{outcome.test_drop:.1%}, robust {outcome.robust_accuracy:.1%}; best epoch "
        f"{run.best_epoch}, last eps {255 * last['eps']:.2f}/255, anchor weight "
        f"{last.get('anchor_weight', 0):.2f}, {len(run.guard_events)} guard events",
        flush=True,
    )
    return outcome


def list_sweep_settings(step_count: int, args: argparse.Namespace) -> list[dict[str, Any]]:
    """Return settings whose steps cost as many passes as `step_count` steps of ATSS."""
    trades = {"method.name": "trades", "method.steps": 2, "method.step": 0.75}
    trades["steps"] = step_count * ATSS_PASSES // TRADES_PASSES
    return [
        *({"steps": step_count, "threat.eps": scale * THREAT.eps} for scale in args.eps_scales),
        *(trades | {"method.beta": beta} for beta in args.betas),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--limits", type=float, nargs="*", default=[0.05])
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--eps-scales", type=float, nargs="*", default=SWEEP_EPS_SCALES)
    parser.add_argument("--betas", type=float, nargs="*", default=SWEEP_BETAS)
    parser.add_argument("--reference-samples", type=int, default=0, help="for pyautoattack")
    args = parser.parse_args()
    data, model = load_data(args.data), ThreeConvNet().eval()
    if args.weights and args.weights.exists():
        model.load_state_dict(load_file(args.weights))
    else:
        model = pretrain(data.train).eval()
        if args.weights:
            save_file(model.state_dict(), args.weights)
    step_count = int(args.epochs * ((len(data.train) - MAX_DEFAULT_SAMPLE_COUNT) // 32))
    targets = TargetChecker()
    for seed in args.seeds:
        sweep_settings = list_sweep_settings(step_count, args) if args.sweep else []
        sweep = [fine_tune(model, data, seed, args.samples, each) for each in sweep_settings]
        for limit in args.limits:
            settings = {"steps": step_count, "max_clean_drop": limit}
            outcome = fine_tune(model, data, seed, args.samples, settings)
            robust_percent = 100 * outcome.robust_accuracy
            targets.check_at_most("test drop, points", 100 * outcome.test_drop, 100 * limit + 1)
            if limit == 0.05:
                targets.check_at_least("robust accuracy", robust_percent, 20)
            if args.reference_samples:
                compare_with_pyautoattack(outcome.model, data.test, THREAT, args.reference_samples)
            if qualifying := [
                run.robust_accuracy for run in sweep if run.validation_bound <= limit
            ]:
                targets.check_at_least("against the sweep", robust_percent, 100 * max(qualifying))
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
