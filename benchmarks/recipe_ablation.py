"""Ablations of the recipe `compact`, one setting at a time. No test sample is used.

    python benchmarks/recipe_ablation.py DATASET_DIRECTORY {optimizer,regularization} [--arms ...]

`optimizer` is a short run on all the data. `regularization` is a long run on a few samples, which
overfits. Every arm gets the FLOPs of the reference's steps, and `fast` evaluates it on training
images that the run did not see.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch

import toughen
from toughen.data import load_data
from toughen.methods import ATSS
from toughen.runtime.flops import measure_model_cost
from toughen.settings.loading import load_recipe
from toughen.training.auto_defaults import COLOR_JITTER
from toughen.training.resolve import count_step_passes

THREAT = toughen.Threat("linf", 8 / 255)
Overrides = dict[str, Any]


@dataclass(frozen=True)
class Ablation:
    """`arms` are overrides of `recipe`. `train_count` includes the validation samples."""

    recipe: str
    step_count: int
    train_count: int | None
    held_out_count: int
    arms: dict[str, Overrides]


LOW_WEIGHT_DECAY = {"optimizer.muon_weight_decay": 0.015}
COMPACT_OBJECTIVE = {"loss.label_smoothing": 0.2, "method.step": 1.125}
OPTIMIZER_CHANGES: dict[str, Overrides] = {
    "reference": {},
    "small": {"model": "small"},
    "sgd": {"optimizer.name": "sgd"},
    "constant-lr": {"schedule.shape": "constant"},
    "no-eps-warmup": {"schedule.eps_ramp": 0},
    "no-ema": {"optimizer.averaging": 0},
    "smaller-step-size": {"method.step": 1},
    "label-smoothing": {"loss.label_smoothing": 0.2},
}
ABLATIONS = {
    "optimizer": Ablation(
        recipe="default",
        step_count=1000,
        train_count=None,
        held_out_count=4000,
        arms={
            **{name: LOW_WEIGHT_DECAY | change for name, change in OPTIMIZER_CHANGES.items()},
            "higher-weight-decay": {},
            "compact": COMPACT_OBJECTIVE | {"schedule.muon_decay_steps": 2000},
            "constant-weight-decay": COMPACT_OBJECTIVE,
        },
    ),
    "regularization": Ablation(
        recipe="compact",
        step_count=2400,
        train_count=5000,
        held_out_count=2000,
        arms={
            "reference": {},
            "light": {"augment.crop": 1, "augment.reflect": False}
            | dict.fromkeys(("augment.erase", "augment.color_jitter"), 0),
            "no-warmup": {"augment.warmup_epochs": 0},
            "high-decay": {"optimizer.muon_weight_decay": 0.12, "schedule.muon_decay_steps": 0},
            "affine": {"augment.affine": 0.5},
            "cutmix": {"augment.erase": 0.25, "augment.cutmix": 0.5},
            "teacher": {"loss.teacher_weight": 0.6, "loss.label_smoothing": 0},
        },
    ),
}


def count_step_flops(recipe: str, settings: Overrides, x: torch.Tensor) -> int:
    """Return the FLOPs of training on one sample that is shaped like those of the batch `x`."""
    model = toughen.models.build(settings["model"], x.shape[1:], 10).eval()
    pass_count = count_step_passes(ATSS(THREAT), load_recipe(recipe, settings).loss)
    return pass_count * measure_model_cost(model, x[:1].float()).flops


def run_arm(args: argparse.Namespace, arm: str) -> str:
    """Train and evaluate one arm, and return its lines of output."""
    torch.set_num_threads(1)
    ablation, data = ABLATIONS[args.ablation], load_data(args.data)
    held_out_count = args.held_out_samples or ablation.held_out_count
    order = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(0))
    held_out = data.train[order[:held_out_count]]
    train = data.train[order[held_out_count:][: args.train_samples or ablation.train_count]]
    reference = {"model": args.model, "seed": args.seed, "augment.flip": data.is_flip_invariant}
    if ablation.recipe == "compact" and data.is_flip_invariant:
        reference["augment.color_jitter"] = COLOR_JITTER
    settings = reference | ablation.arms[arm]
    count_flops = partial(count_step_flops, ablation.recipe, x=train.inputs)
    step_count = args.steps or ablation.step_count
    settings["steps"] = round(step_count * count_flops(reference) / count_flops(settings))
    with TemporaryDirectory() as out:
        options = {"recipe": ablation.recipe, "settings": settings, "out": out, "progress": False}
        run = toughen.train(None, (train.inputs, train.labels), THREAT, **options)
        lines = [f"{arm}: best epoch {run.best_epoch} of {len(run.history)}, {run.guard_events}"]
        for checkpoint in ("last",) if run.best_epoch == len(run.history) else ("best", "last"):
            model = run.load_model(checkpoint)
            result = toughen.evaluate(model, (held_out.inputs, held_out.labels), progress=False)
            accuracies = f"{result.clean_accuracy:.1%} clean, {result.robust_accuracy:.1%} robust"
            lines.append(f"  {checkpoint}: {accuracies}; {result.warnings}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("ablation", choices=ABLATIONS)
    parser.add_argument("--arms", nargs="+", help="default: all")
    parser.add_argument("--model", default="compact-32")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--train-samples", type=int, help="including validation")
    parser.add_argument("--held-out-samples", type=int)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    arms = args.arms or list(ABLATIONS[args.ablation].arms)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for line in pool.map(partial(run_arm, args), arms):
            print(line, flush=True)


if __name__ == "__main__":
    main()
