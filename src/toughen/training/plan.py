"""Checks the inputs of a run, measures them, and builds everything that its recipe names."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from toughen import models, remedies
from toughen.data import DatasetSplits, Split
from toughen.data.extra_samples import ExtraSamples
from toughen.data.holdout import compute_default_validation_size, hold_out_validation
from toughen.data.sizes import DatasetInfo
from toughen.errors import InputError
from toughen.evaluation.evaluator import plan_attacks
from toughen.evaluation.units import check_units
from toughen.methods import Method
from toughen.models.loading import count_classes
from toughen.models.metadata import ModelMetadata
from toughen.models.preprocessing import Preprocessing, get_preprocessing
from toughen.models.pretrained import get_input_size
from toughen.parallel import process_group
from toughen.remedies import Remedy
from toughen.runtime.flops import ModelCost, measure_model_cost
from toughen.runtime.hardware import choose_device, describe_hardware
from toughen.runtime.network import ExecutionOptions, choose_execution_options, estimate_minutes
from toughen.runtime.rng import fork_seeded_rng, generate_permutation
from toughen.settings.evaluation import EvaluationSettings
from toughen.settings.loading import RecipeRequest
from toughen.settings.recipe import DataSettings, Recipe
from toughen.settings.resolved import ResolvedRecipe
from toughen.storage.files import compute_fingerprint
from toughen.threat import Threat
from toughen.training.clean_drop import compute_default_sample_count, limit_sample_count
from toughen.training.extra_data import plan_extra_data
from toughen.training.facts import DatasetFacts, HardwareFacts, ModelFacts
from toughen.training.input_size import get_requested_input_size
from toughen.training.model_setup import (
    InitialModel,
    TrainingSamples,
    copy_for_training,
    set_up_model,
)
from toughen.training.published_default import apply_published_default
from toughen.training.resolve import (
    build_method,
    estimate_step_flops,
    resolve_model_name,
    resolve_recipe,
)
from toughen.training.validation import count_train_eval_samples

MAX_CLASS_COUNT = 100_000
MIN_BATCH_SIZE_PER_RANK = 2


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """Everything that a training session needs, already checked.

    Attributes:
        recipe: The settings.
        method: The method that `recipe` names.
        remedies: Its remedies by name, in the order in which they act.
        initial_model: The model and the dataset.
        train_indices: Indices into `data.train`.
        validation_indices: Indices into `data.validation` or, if that is None, `data.train`.
        num_classes: The number of model outputs.
        flops: The cost of one sample's forward pass; at least 1.
        device: This rank's device.
        execution: The runtime optimizations.
        extra_data: The generated or unlabeled samples that are mixed into each batch.
    """

    recipe: ResolvedRecipe
    method: Method
    remedies: dict[str, Remedy]
    initial_model: InitialModel
    train_indices: Tensor
    validation_indices: Tensor
    num_classes: int
    flops: int
    device: torch.device
    execution: ExecutionOptions
    extra_data: ExtraSamples | None = None

    @property
    def model(self) -> nn.Module:
        """The run's own copy of the model, on `device`."""
        return self.initial_model.model

    @property
    def data(self) -> DatasetSplits:
        """The dataset, with labels that index the model's outputs."""
        return self.initial_model.data

    @cached_property
    def validation(self) -> Split:
        """The validation samples."""
        return (self.data.validation or self.data.train)[self.validation_indices]

    @cached_property
    def attacked_validation(self) -> Split:
        """The first `validation.size` validation samples. Any others only measure a clean drop."""
        if self.recipe.max_clean_drop is None:
            return self.validation
        return self.validation[: self.recipe.validation.size]

    @cached_property
    def train_eval_subset(self) -> Split:
        """The training samples that measure the gap between training and validation accuracy."""
        train_count = len(self.train_indices)
        size = count_train_eval_samples(train_count, len(self.attacked_validation))
        order = generate_permutation(train_count, self.recipe.seed, "watched")
        return self.data.train[self.train_indices[order[:size]]]

    @property
    def metadata(self) -> ModelMetadata:
        """The metadata to store with the weights."""
        preprocessing = get_preprocessing(self.model)
        return ModelMetadata(self.data.classes, self.recipe.data, self.recipe.threat, preprocessing)


def plan_training(
    request: RecipeRequest,
    data: DatasetSplits,
    module: nn.Module | None = None,
    weights: str | Path | None = None,
    preprocessing: Preprocessing | None = None,
) -> TrainingPlan:
    """Plan a new run.

    Args:
        request: The user's recipe and overrides.
        data: The dataset.
        module: Replaces the model that the recipe names. It is copied and never modified.
        weights: A checkpoint to start from.
        preprocessing: What to put in front of the model.

    Returns:
        The plan.

    Raises:
        InputError: If a setting, the data or the model is invalid, or they do not fit together.
    """
    requested = request.load()
    device, threat = choose_device(requested.runtime.device), data.resolve_threat(requested.threat)
    _check_settings(requested, data, threat)
    _check_data(data, threat)
    check_units(data.train, threat)
    train_indices, validation_indices = _split_training_data(data, requested)
    attacked_count = _count_attacked_samples(data, requested, len(validation_indices))
    samples = TrainingSamples(data, train_indices, threat.bounds, device)
    dataset = _describe_dataset(requested, samples, threat, attacked_count)
    if module is None and weights is None:
        request = apply_published_default(request, dataset, device)
    hardware = HardwareFacts.from_device(device, requested)
    name = resolve_model_name(request, dataset, hardware)
    input_size = get_requested_input_size(request, module is not None or weights is not None)

    with fork_seeded_rng(device, requested.seed, "model"):
        initial = set_up_model(
            name, module, weights, samples, dataset.settings.rate, preprocessing, input_size
        )
        # The model may have changed the input layout and the class order.
        samples = replace(samples, data=initial.data)
        dataset = _describe_dataset(requested, samples, threat, attacked_count)
        x = samples.example_inputs
        model = ModelFacts.from_model(name, initial.model, x, initial.is_trained)
        model = replace(model, has_new_head=initial.has_new_head)
        recipe = resolve_recipe(request, dataset, model, hardware)
        recipe = replace(recipe, input_size=get_input_size(initial.model))
        if recipe.max_clean_drop is not None:
            recipe = _resolve_clean_drop(recipe, model, len(validation_indices), device)
        if _get_validation_size(data, recipe) != len(validation_indices):  # reduced for minutes
            train_indices, validation_indices = _split_training_data(data, recipe)
        return _build_plan(recipe, initial, train_indices, validation_indices, model.cost, x)


def plan_resumed_training(
    recipe: ResolvedRecipe, data: DatasetSplits, module: nn.Module
) -> TrainingPlan:
    """Plan the rest of a stored run. No setting is chosen again, and the head is kept.

    Args:
        recipe: The run's recipe, from `restore_recipe`.
        data: The run's dataset, in its class order.
        module: The run's architecture. It is copied, and the checkpoint supplies its weights.

    Returns:
        The plan.

    Raises:
        InputError: If the device is unavailable, or the model does not fit the data.
    """
    device, threat = choose_device(recipe.runtime.device), data.resolve_threat(recipe.threat)
    _check_data(data, threat)
    train_indices, validation_indices = _split_training_data(data, recipe)
    samples = TrainingSamples(data, train_indices, threat.bounds, device)
    with fork_seeded_rng(device, recipe.seed, "model"):
        initial = InitialModel(copy_for_training(module, samples), data)
        x = samples.example_inputs
        cost = measure_model_cost(initial.model, x)
        return _build_plan(recipe, initial, train_indices, validation_indices, cost, x)


def compute_data_fingerprint(data: DatasetSplits) -> str:
    """Return a digest of the training inputs and labels."""
    return compute_fingerprint(data.digest or data.train.inputs, data.train.labels)


def _get_validation_size(data: DatasetSplits, recipe: Recipe) -> int | None:
    """Return the size of the whole validation split, or None for `validation.size`'s default."""
    if recipe.max_clean_drop is None:
        return recipe.validation.size
    default_count = compute_default_sample_count(len(data.train), data.validation is not None)
    return max(recipe.validation.size or 0, recipe.clean_drop_samples or default_count)


def _split_training_data(data: DatasetSplits, recipe: Recipe) -> tuple[Tensor, Tensor]:
    validation = replace(recipe.validation, size=_get_validation_size(data, recipe))
    return hold_out_validation(data, replace(recipe, validation=validation))


def _count_attacked_samples(data: DatasetSplits, recipe: Recipe, validation_count: int) -> int:
    if recipe.max_clean_drop is None:
        return validation_count
    size = recipe.validation.size or compute_default_validation_size(len(data.train))
    return min(size, validation_count)


def _resolve_clean_drop(
    recipe: ResolvedRecipe, model: ModelFacts, validation_count: int, device: torch.device
) -> ResolvedRecipe:
    if not model.is_trained:
        raise InputError(
            f"max_clean_drop={recipe.max_clean_drop:g} requires a trained model, and "
            f"{model.name} is untrained; pass its checkpoint with --weights (weights=...)"
        )
    if recipe.clean_drop_samples is None:
        validation_count = limit_sample_count(validation_count, recipe, model.cost.flops, device)
    return replace(recipe, clean_drop_samples=validation_count)


def _check_settings(recipe: Recipe, data: DatasetSplits, threat: Threat) -> None:
    """Reject invalid settings before the slower work on the data and the model."""
    method = build_method(recipe, threat)
    remedies.build(recipe, method, data.shape)
    if recipe.runtime.compile is True and method.requires_double_backward:
        raise InputError(f"{recipe.method['name']} cannot be compiled; drop runtime.compile=true")
    plan_attacks(EvaluationSettings(attacks=recipe.closing.attacks))


def _check_data(data: DatasetSplits, threat: Threat) -> None:
    for name, split in data.splits.items():
        threat.check_inputs(split.iterate_chunks())
        split.check_bounds(threat.bounds)
        split.check_labels(MAX_CLASS_COUNT)
        shape = split.inputs.shape[1:]
        if shape != data.shape and data.kind != "audio":
            raise InputError(
                f"{name} and training inputs differ in shape: {tuple(shape)} and "
                f"{tuple(data.shape)}; resize them to one shape"
            )


def _describe_dataset(
    recipe: Recipe, samples: TrainingSamples, threat: Threat, validation_count: int
) -> DatasetFacts:
    data = samples.data
    return DatasetFacts(
        info=DatasetInfo.from_splits(data),
        kind=data.kind,
        is_flip_invariant=data.is_flip_invariant,
        threat=threat,
        settings=data.settings or _infer_data_settings(data.shape, recipe.data),
        train_count=len(samples.indices),
        validation_count=validation_count,
    )


def _infer_data_settings(shape: torch.Size, requested: DataSettings) -> DataSettings:
    """Return the settings that later decode files to the `shape` of the training arrays."""
    if len(shape) != 3 or shape[0] not in (1, 3):
        return requested
    channels, height, width = shape
    if requested.size not in (None, (height, width)):
        raise InputError(
            f"data.size is for files, and arrays of size {[height, width]} are not resized to "
            f"{list(requested.size or ())}; resize them first"
        )
    return replace(requested, size=(height, width), channels=channels)  # type: ignore[arg-type]


def _build_plan(
    recipe: ResolvedRecipe,
    initial: InitialModel,
    train_indices: Tensor,
    validation_indices: Tensor,
    cost: ModelCost,
    x: Tensor,
) -> TrainingPlan:
    """`x` is a batch of inputs on the training device."""
    model, data = initial.model, initial.data
    num_classes = count_classes(model, x)
    for split in data.splits.values():
        split.check_labels(num_classes)
    method = build_method(recipe, data.resolve_threat(recipe.threat))
    plan = TrainingPlan(
        recipe=recipe,
        method=method,
        remedies=remedies.build(recipe, method, data.shape),
        initial_model=initial,
        train_indices=train_indices,
        validation_indices=validation_indices,
        num_classes=num_classes,
        flops=max(1, cost.flops),
        device=x.device,
        execution=_select_execution_options(recipe, method, model, x, cost, len(train_indices)),
        extra_data=plan_extra_data(recipe, data, len(train_indices), validation_indices),
    )
    if process_group.get_world_size() > 1:
        _synchronize_ranks(plan)
    return plan


def _select_execution_options(
    recipe: ResolvedRecipe,
    method: Method,
    model: nn.Module,
    x: Tensor,
    cost: ModelCost,
    train_count: int,
) -> ExecutionOptions:
    world_size = process_group.get_world_size()
    step_flops = estimate_step_flops(recipe, method, cost.flops, world_size)
    run_flops = step_flops * recipe.count_steps(train_count)
    minutes = recipe.minutes or estimate_minutes(run_flops, x.device)
    compilable_minutes = 0 if method.requires_double_backward else minutes
    options = choose_execution_options(model, x, cost, recipe.runtime, compilable_minutes)

    capture = recipe.runtime.capture
    if capture == "auto":
        # A graph replay skips the model's Python code, which is known to be safe only for these.
        spec = models.find_spec(model)
        capture = spec is not None and spec.supports_cuda_graph
    # Loss scaling synchronizes with the host, and SGD accepts its momentum only as a number.
    is_static = options.precision != "float16" and not recipe.schedule.momentum_dip
    is_single_gpu = x.device.type == "cuda" and world_size == 1
    return replace(options, capture=capture and is_static and is_single_gpu)


def _synchronize_ranks(plan: TrainingPlan) -> None:
    """Check that all ranks have the same plan, and broadcast the weights of rank 0."""
    batch_size, world_size = plan.recipe.batch_size, process_group.get_world_size()
    if batch_size < MIN_BATCH_SIZE_PER_RANK * world_size:
        raise InputError(
            f"batch_size={batch_size} is too small to shard across {world_size} ranks; "
            "raise batch_size, or use fewer ranks"
        )
    weights = {name: value.cpu() for name, value in plan.model.state_dict().items()}
    process_group.check_equal_across_ranks(
        data=compute_data_fingerprint(plan.data),
        settings=plan.recipe.to_mapping(),
        model={name: value.shape for name, value in weights.items()},
        hardware=(describe_hardware(plan.device), plan.execution),
    )
    plan.model.load_state_dict(process_group.broadcast_object(weights))
