"""Turns a request into a recipe with every value set, for single runs and studies alike.

Nothing here touches a device, a dataset or a clock: the caller measures the facts.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from toughen import methods, remedies
from toughen.errors import InputError
from toughen.methods import Method
from toughen.methods.objectives import add_loss_terms
from toughen.remedies.base import DEFAULT_SMALL_LOSS_THRESHOLD
from toughen.runtime.network import estimate_minutes
from toughen.settings.loading import RecipeRequest
from toughen.settings.recipe import AugmentSettings, LossSettings, Recipe
from toughen.settings.resolved import ResolvedRecipe
from toughen.storage.records import RunRecord
from toughen.threat import Threat
from toughen.training.auto_defaults import (
    DELAYED_EPS_SCHEDULE,
    MAX_SMALL_MODEL_FLOPS,
    compute_default_epochs,
    compute_fine_tuning_lr,
    scale_compact_recipe,
    select_recipe,
)
from toughen.training.facts import DatasetFacts, HardwareFacts, ModelFacts
from toughen.training.intervals import (
    MAX_VALIDATION_TIME_FRACTION,
    compute_probe_interval,
    compute_validation_interval,
)
from toughen.training.memory import estimate_sample_bytes, fit_batch_size
from toughen.training.model_selection import CANDIDATES, ModelCandidates, select_model
from toughen.training.validation import PASSES_PER_VALIDATION_SAMPLE, count_validation_passes

# Shifting a smaller input by one pixel would cut off much of it.
MIN_AUGMENTED_IMAGE_SIZE = 8
IMAGE_ONLY_AUGMENTATIONS = ("affine", "color_jitter", "erase", "cutmix")


def resolve_model_name(
    request: RecipeRequest,
    dataset: DatasetFacts,
    hardware: HardwareFacts,
    candidates: ModelCandidates = CANDIDATES,
) -> str:
    """Return the name of the model, which must be built and measured before `resolve_recipe`.

    Raises:
        InputError: If a setting is invalid.
    """
    recipe = request.load()
    if recipe.model != "auto":
        return recipe.model
    passes = count_step_passes(build_method(recipe, dataset.threat), recipe.loss)
    return select_model(recipe, dataset, hardware, passes, candidates)


def resolve_recipe(
    request: RecipeRequest, dataset: DatasetFacts, model: ModelFacts, hardware: HardwareFacts
) -> ResolvedRecipe:
    """Make every choice that `request` leaves open.

    Args:
        request: The user's recipe and overrides.
        dataset: The data and the sizes of its splits.
        model: The model that `resolve_model_name` named.
        hardware: The training devices.

    Returns:
        The recipe to train with and to store.

    Raises:
        InputError: If a setting is invalid, or is explicit and cannot apply to `dataset`.
    """
    recipe = _load_layers(request, dataset, model, hardware)
    method = build_method(recipe, dataset.threat)
    recipe = replace(
        recipe,
        model=model.name,
        data=dataset.settings,
        augment=_resolve_augmentation(recipe.augment, request, dataset),
        batch_size=min(recipe.batch_size, dataset.train_count),
    )
    if not request.is_specified("batch_size"):
        recipe = _limit_batch_size(recipe, method, model, hardware)
    recipe = _resolve_budget(recipe, dataset, model, hardware)
    recipe = _resolve_validation_size(recipe, dataset, model, hardware)
    recipe = _resolve_intervals(recipe, method, dataset, model, hardware)
    return _fill_in_hyperparameters(recipe, method, dataset.info.shape)


def compute_automatic_overrides(
    recipe: Recipe, dataset: DatasetFacts, model: ModelFacts
) -> dict[str, Any]:
    """Compute the layer between an automatically selected recipe and the user's overrides.

    Args:
        recipe: The selected recipe with the user's overrides. Its budget is set.
        dataset: The data. Rules read `dataset.info`, which is equal in a study's plan and its run.
        model: The initial model.

    Returns:
        Values by dotted key.
    """
    overrides: dict[str, Any] = {}
    if model.is_trained and model.weight_rms > 0:
        overrides["optimizer.lr"] = compute_fine_tuning_lr(model)
    if model.has_new_head and model.cost.flops >= MAX_SMALL_MODEL_FLOPS:
        overrides |= DELAYED_EPS_SCHEDULE
    if not model.is_trained and model.spec and model.spec.scale:
        overrides |= scale_compact_recipe(recipe, dataset, model.spec.scale)
    return overrides


def restore_recipe(record: RunRecord) -> ResolvedRecipe:
    """Return the recipe of a stored run, with defaults for the settings that it predates.

    Raises:
        InputError: If a stored setting is invalid, or names an unregistered method or remedy.
    """
    recipe = Recipe.from_mapping(record["recipe"])
    method = build_method(recipe, Threat.from_mapping(record["recipe"]["threat"]))
    return _fill_in_hyperparameters(recipe, method, record["data"]["shape"])


def build_method(recipe: Recipe, threat: Threat) -> Method:
    """Build the recipe's method. `method.label_smoothing` overrides `loss.label_smoothing`.

    Raises:
        InputError: If the name or a hyperparameter is invalid.
    """
    return methods.build({"label_smoothing": recipe.loss.label_smoothing, **recipe.method}, threat)


def count_step_passes(method: Method, loss: LossSettings) -> int:
    """Return the cost of training on one sample, in forward passes and without remedies."""
    return method.count_passes(add_loss_terms(method.objective, loss)) + loss.teacher_pass_count


def estimate_step_flops(recipe: Recipe, method: Method, flops: int, world_size: int) -> float:
    """Return the cost of one step on one rank. `flops` is one sample's forward pass."""
    return flops * count_step_passes(method, recipe.loss) * recipe.batch_size / world_size


def _load_layers(
    request: RecipeRequest, dataset: DatasetFacts, model: ModelFacts, hardware: HardwareFacts
) -> Recipe:
    recipe = request.load()
    if request.source is not None:  # a recipe that the user names is never adjusted
        return recipe
    name = select_recipe(model)
    selected = _resolve_budget(request.load(name), dataset, model, hardware)
    return request.load(name, compute_automatic_overrides(selected, dataset, model))


def _resolve_augmentation(
    settings: AugmentSettings, request: RecipeRequest, dataset: DatasetFacts
) -> AugmentSettings:
    shape, threat = dataset.info.shape, dataset.threat
    is_image = len(shape) == 3 and min(shape[1:]) >= MIN_AUGMENTED_IMAGE_SIZE
    unmet_requirements: dict[str, str] = {}
    if is_image and threat.allows_augmentation:
        flip = dataset.is_flip_invariant if settings.flip == "auto" else settings.flip
        settings = replace(settings, crop=min(settings.crop, min(shape[1:]) - 1), flip=flip)
        if not all(map(math.isfinite, threat.bounds)):
            unmet_requirements["color_jitter"] = f"finite bounds, not {list(threat.bounds)}"
    else:
        settings = replace(settings, crop=0, flip=False)
        requirement = (
            f"images of shape (channels, height, width) with sides of at least "
            f"{MIN_AUGMENTED_IMAGE_SIZE} pixels, not samples of shape {tuple(shape)}"
        )
        if is_image:
            requirement = "a threat without fixed features, per-pixel scale or per-feature bounds"
        unmet_requirements = dict.fromkeys(IMAGE_ONLY_AUGMENTATIONS, requirement)
    for name, requirement in unmet_requirements.items():
        value = getattr(settings, name)
        if value and request.is_explicit(f"augment.{name}"):
            raise InputError(f"augment.{name}={value:g} requires {requirement}; set it to 0")
    disabled: dict[str, Any] = dict.fromkeys(unmet_requirements, 0.0)
    return replace(settings, **disabled)


def _limit_batch_size(
    recipe: Recipe, method: Method, model: ModelFacts, hardware: HardwareFacts
) -> Recipe:
    rank_batch_size = fit_batch_size(
        batch_size=math.ceil(recipe.batch_size / hardware.world_size),
        sample_bytes=estimate_sample_bytes(model.cost, method, recipe.loss),
        memory_bytes=hardware.memory_bytes,
        device=hardware.device,
    )
    return replace(recipe, batch_size=min(recipe.batch_size, rank_batch_size * hardware.world_size))


def _resolve_budget(
    recipe: Recipe, dataset: DatasetFacts, model: ModelFacts, hardware: HardwareFacts
) -> Recipe:
    if recipe.has_budget:
        return recipe
    steps_per_epoch = recipe.count_steps_per_epoch(dataset.train_count)
    epochs = compute_default_epochs(model.cost.flops, steps_per_epoch, hardware.device)
    return replace(recipe, epochs=epochs)


def _resolve_validation_size(
    recipe: Recipe, dataset: DatasetFacts, model: ModelFacts, hardware: HardwareFacts
) -> Recipe:
    size = dataset.validation_count
    if recipe.minutes and recipe.validation.size is None:
        sample_flops = max(1, model.cost.flops) * PASSES_PER_VALIDATION_SAMPLE
        sample_minutes = estimate_minutes(sample_flops, hardware.device)
        size = min(size, math.ceil(MAX_VALIDATION_TIME_FRACTION * recipe.minutes / sample_minutes))
    return replace(recipe, validation=replace(recipe.validation, size=size))


def _resolve_intervals(
    recipe: Recipe,
    method: Method,
    dataset: DatasetFacts,
    model: ModelFacts,
    hardware: HardwareFacts,
) -> Recipe:
    guard, validation = recipe.guard, recipe.validation
    step_count = math.inf if recipe.minutes else recipe.count_steps(dataset.train_count)
    if guard.every is None:
        guard = replace(guard, every=compute_probe_interval(step_count, hardware.device))
    if validation.every == "auto":
        passes = count_validation_passes(dataset.train_count, validation.size or 0)
        interval = compute_validation_interval(
            step_count=step_count,
            steps_per_epoch=recipe.count_steps_per_epoch(dataset.train_count),
            step_flops=estimate_step_flops(recipe, method, model.cost.flops, hardware.world_size),
            validation_flops=passes * model.cost.flops,
            device=hardware.device,
        )
        validation = replace(validation, every=interval)
    return replace(recipe, guard=guard, validation=validation)


def _fill_in_hyperparameters(
    recipe: Recipe, method: Method, shape: Sequence[int]
) -> ResolvedRecipe:
    """List every value of the method and the remedies, so that their defaults may change later."""
    hyperparameters = method.to_mapping()
    threat = hyperparameters.pop("threat")
    built_remedies = remedies.build(recipe, method, shape)
    small_loss = DEFAULT_SMALL_LOSS_THRESHOLD if recipe.small_loss is None else recipe.small_loss
    resolved_values = {
        "method": {"name": recipe.method["name"], **hyperparameters},
        "remedy": {name: remedy.to_mapping() for name, remedy in built_remedies.items()},
        "small_loss": small_loss,
        "loss": replace(recipe.loss, label_smoothing=method.label_smoothing),
        "threat": threat,
        "data": recipe.data,  # the instance, which knows its explicit fields
    }
    return ResolvedRecipe.from_mapping(recipe.to_mapping() | resolved_values)
