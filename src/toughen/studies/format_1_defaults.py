"""The tuned settings of the first release, which a study that began with them keeps.

Its stored runs then still match its file, and the trials that are added are comparable with them.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from toughen import models
from toughen.data.sizes import DatasetInfo
from toughen.settings.loading import BUILT_IN, RecipeRequest, read_toml
from toughen.settings.recipe import Recipe
from toughen.storage.records import RunRecord
from toughen.studies.identity import flatten_table
from toughen.training.auto_defaults import select_recipe
from toughen.training.facts import ModelFacts
from toughen.training.model_selection import ModelCandidates

FORMAT_1_CANDIDATES = ModelCandidates(
    defaults={"cpu": "compact-48", "cuda": "compact-96"},
    min_sample_counts={f"compact-{width}": 100 * width**2 for width in (24, 32, 48, 64, 96, 128)},
)

_PINNED_KEYS = ("optimizer.", "schedule.", "augment.", "loss.", "validation.tolerance")

_DEFAULT = {
    "optimizer.name": "muon",
    "optimizer.muon_lr": 0.07,
    "optimizer.muon_weight_decay": 0.05,
    "optimizer.averaging": 0.99,
    "schedule.shape": "linear",
    "schedule.warmup": 0.1,
    "schedule.eps_ramp": 0.4,
    "augment.crop": 1,
    "augment.flip": "auto",
}
_COMPACT = _DEFAULT | {
    "method.step": 1.125,
    "loss.label_smoothing": 0.2,
    "schedule.muon_decay_steps": 2000,
}
_ADAMW = _DEFAULT | {"optimizer.weight_decay": 0.05, "optimizer.clip": 1.0}
# The values that differ from the neutral ones, by recipe.
_RECIPES: dict[str, dict[str, Any]] = {
    "default": _DEFAULT,
    "compact": _COMPACT,
    "compact-wide": {
        **_COMPACT,
        "batch_size": 512,
        "optimizer.muon_lr": 0.12,
        "schedule.muon_decay_steps": 0,
        "augment.crop": 2,
        "augment.reflect": True,
    },
    "fine-tune": {
        **_ADAMW,
        "batch_size": 32,
        "optimizer.name": "adamw",
        "optimizer.lr": 1e-3,
        "optimizer.averaging": 0.95,
    },
    "sequence": {**_ADAMW, "batch_size": 64, "optimizer.name": "muon-adamw", "optimizer.lr": 3e-3},
}


def pin_format_1_defaults(
    request: RecipeRequest, model: ModelFacts, info: DatasetInfo, stored_runs: Sequence[RunRecord]
) -> RecipeRequest:
    """Make the first release's value explicit for each tuned setting that `request` leaves open.

    Args:
        request: A trial's settings.
        model: Its model, which planning treats as untrained.
        info: Its data, limited to `train_samples`.
        stored_runs: The study's runs, which show whether that model is fine-tuned.

    Returns:
        The request. It is unchanged if it names a recipe that is not tuned, such as a paper's.
    """
    name, values = _get_base_name(request) or _select_recipe(model, info), dict[str, Any]()
    fine_tuned = [
        run for run in stored_runs if run["fine_tuned"] and run["recipe"]["model"] == model.name
    ]
    if request.source is None and fine_tuned:
        # The learning rate was derived from the weights, which planning does not download.
        name, values = "fine-tune", {"optimizer.lr": fine_tuned[0]["recipe"]["optimizer"]["lr"]}
    if request.source is None and models.is_pretrained(model.name):
        values["input_size"] = models.get_max_image_size(model.name)  # the native size
    if name not in _RECIPES:
        return request
    neutral, current = Recipe(), request.load(name)
    values = _select_pinned_values(flatten_table(neutral.to_mapping())) | _RECIPES[name] | values
    if current.method["name"] != neutral.method["name"]:
        values.pop("method.step", None)
    # An explicit batch size would no longer be reduced to fit the device's memory.
    batch_size = values.setdefault("batch_size", neutral.batch_size)
    if batch_size == current.batch_size and not name.startswith("compact"):
        del values["batch_size"]
    return request.with_overrides(
        {key: value for key, value in values.items() if not request.is_explicit(key)}
    )


def _select_recipe(model: ModelFacts, info: DatasetInfo) -> str:
    """Return the recipe that the first release selected for an untrained model."""
    name = select_recipe(model)
    scale = model.spec.scale if model.spec else None
    is_wide = name == "compact" and scale is not None and scale.width >= 64
    allows_large_batches = info.train_count >= 10_000 and math.prod(info.shape[1:]) <= 64 * 64
    return "compact-wide" if is_wide and allows_large_batches else name


def _get_base_name(request: RecipeRequest) -> str | None:
    """Return the built-in recipe that `request` names, directly or as the base of its file."""
    if request.source is None or request.source in BUILT_IN:
        return None if request.source is None else str(request.source)
    return str(read_toml(Path(request.source), "recipe").get("base", "default"))


def _select_pinned_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key.startswith(_PINNED_KEYS)}
