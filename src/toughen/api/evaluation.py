"""`toughen.evaluate`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from toughen.api.evaluation_threat import (
    ThreatArgument,
    describe_inherited_scale,
    get_explicit_threat_values,
    list_threat_flags,
    resolve_threat,
)
from toughen.api.inputs import align_labels_to_model
from toughen.api.model_source import ModelArgument, ModelSource
from toughen.api.training_data import check_leakage
from toughen.attacks import Attack
from toughen.data import DatasetSplits, DataSource, LoadOptions, load_data
from toughen.data.loading import serialize_source
from toughen.errors import InputError
from toughen.evaluation import Result, run_evaluation
from toughen.evaluation.analysis import Analysis
from toughen.evaluation.attack_plan import AttackPlan
from toughen.evaluation.min_radius import MinRadiusAnalysis
from toughen.evaluation.precision import use_ieee_float32
from toughen.evaluation.preprocessing_check import check_preprocessing
from toughen.evaluation.provenance import ModelOrigin, list_setting_flags, resolve_model_name
from toughen.evaluation.target_class import TargetClassAnalysis
from toughen.evaluation.transfer import TransferAnalysis
from toughen.evaluation.units import check_units
from toughen.models.deployed import DeployedModel
from toughen.models.preprocessing import Preprocessing, get_preprocessing
from toughen.reports.terminal import ProgressBar
from toughen.runtime.hardware import choose_device
from toughen.runtime.isolation import isolate_call
from toughen.settings.evaluation import EvaluationSettings
from toughen.settings.imports import allow_imports, scope_imports


@isolate_call()
@scope_imports()
@use_ieee_float32()
def evaluate(
    model: ModelArgument,
    data: DataSource,
    threat: ThreatArgument = None,
    *,
    weights: str | Path | None = None,
    attacks: str | Attack | Sequence[str | Attack] = EvaluationSettings.attacks,
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1.0,
    input_scale: float = 1.0,
    restarts: int = EvaluationSettings.restarts,
    limit: int | None = EvaluationSettings.limit,
    split: str | None = None,
    whole: bool = False,
    label_column: str | None = None,
    fixed_features: Sequence[str] | None = None,
    seed: int = EvaluationSettings.seed,
    curve: Sequence[float] = EvaluationSettings.curve,
    min_radius: bool = EvaluationSettings.min_radius,
    target_class: str | int | None = None,
    transfer: str | Path | None = None,
    surrogate: ModelArgument | None = None,
    keep_examples: bool = False,
    device: str | torch.device | None = None,
    batch_size: int | None = EvaluationSettings.batch_size,
    precision: Literal["auto", "float32"] = EvaluationSettings.precision,
    query_limit: int = EvaluationSettings.query_limit,
    allow_chance: bool = EvaluationSettings.allow_chance,
    journal: str | Path | None = None,
    progress: bool = True,
) -> Result:
    """Measure the clean and robust accuracy of `model`, which is left unchanged.

    Args:
        model: A module that maps a batch of inputs to logits, a name or path as for `--model`, or
            a callable that returns scores or labels.
        data: A dataset name or a path is evaluated on its test split; tensors and PyTorch
            datasets in full. For files without splits, the test split is the tenth that training
            holds out.
        threat: A `Threat`, or a dict of its arguments. Omitted values are those that the model
            was trained with, or else the defaults for the data.
        weights: A checkpoint for `model`, unless it has its own weights.
        attacks: `fast`, `autoattack`, or one or more attack names or `Attack` objects.
        mean: The model and the surrogate receive `(input_scale * x - mean) / std`. One value, or
            one per channel. eps is in the units of `x`.
        std: See `mean`.
        input_scale: See `mean`.
        restarts: The number of runs of each listed attack.
        limit: The size of a seeded random subset to evaluate.
        split: The name of a split to evaluate instead of the test split.
        whole: Whether to evaluate all samples of files without splits.
        label_column: For a table, the column with the labels.
        fixed_features: For a table, the columns that an attack cannot change.
        seed: The seed of the subset and of the attacks.
        curve: Further values of eps at which to measure the robust accuracy.
        min_radius: Whether to search for each sample's smallest adversarial radius too.
        target_class: A class name or an output index. Also measure how often attacks reach it.
        transfer: A file from `Result.save_examples` of another model. Only its samples are
            evaluated, and the accuracy on its examples is measured too.
        surrogate: A differentiable approximation of `model`, for transfer and BPDA attacks.
        keep_examples: Whether to return the adversarial examples in `Result.examples`.
        device: Where attacks run. The default is the model's device.
        batch_size: The largest number of samples in a forward pass.
        precision: `float32` disables bfloat16 in the attacks. Verification always uses float32.
        query_limit: The largest number of queries of a black-box model for each sample.
        allow_chance: Whether to evaluate a model whose clean accuracy is at chance level.
        journal: A directory. The same call then resumes after an interruption.
        progress: Whether to show a progress bar on standard error.

    Returns:
        The accuracies, the per-sample outcomes, and whether they are reliable.

    Raises:
        InputError: An argument is invalid, or the model, data and threat do not match.
    """
    explicit_threat = get_explicit_threat_values(threat)
    preprocessing = Preprocessing(mean=mean, std=std, input_scale=input_scale)  # type: ignore[arg-type]
    settings = EvaluationSettings(
        restarts=restarts,
        limit=limit,
        seed=seed,
        curve=curve,  # type: ignore[arg-type]
        min_radius=min_radius,
        batch_size=batch_size,
        precision=precision,
        query_limit=query_limit,
        allow_chance=allow_chance,
    )
    allow_imports(arguments=attacks)
    plan = AttackPlan.from_arguments(attacks, settings.restarts)
    saved_examples = None if transfer is None else TransferAnalysis.from_file(transfer)
    source = ModelSource.open(model, weights)
    surrogate_source = None if surrogate is None else ModelSource.open(surrogate)

    load_options = replace(source.load_options, whole=whole, split=split)
    splits = load_data(data, load_options.with_table_settings(label_column, fixed_features))
    _check_fixed_features(splits, fixed_features)
    module = source.build(splits)
    origin = ModelOrigin.from_files(source.name, source.weights_files, _list_model_flags(source))
    surrogate_module = None if surrogate_source is None else surrogate_source.build(splits)
    if load_options.model is None:  # the channel order depends on the module
        splits = load_data(splits, LoadOptions(model=module))
    splits, are_labels_aligned = align_labels_to_model(module, splits)
    test_samples = check_leakage(module, splits, whole)
    test_split = test_samples.split

    given_preprocessing = preprocessing
    if preprocessing == get_preprocessing(module):  # it is already a part of the module
        preprocessing = Preprocessing()
    threat = resolve_threat(module, splits, explicit_threat, preprocessing)
    check_units(test_split, threat)
    if settings.curve:  # smaller values of eps are legitimate points of a curve
        check_units(test_split, replace(threat, eps=max(settings.curve)))
    if not settings.allow_chance:
        check_preprocessing(module, test_split, threat, preprocessing)
    analyses: list[Analysis] = []
    if saved_examples is not None:
        saved_examples.check_split(test_split)
        analyses.append(saved_examples)
    if target_class is not None:
        analyses.append(TargetClassAnalysis.from_argument(target_class, splits.classes))
    if settings.min_radius:  # it is last, so that every other example can seed it
        analyses.append(MinRadiusAnalysis())
    if surrogate_module is not None:
        surrogate_module = given_preprocessing.wrap_model(surrogate_module, splits.shape)
    with ProgressBar(progress) as progress_bar:
        result = run_evaluation(
            preprocessing.wrap_model(module, splits.shape),
            test_split,
            threat,
            settings,
            plan=plan,
            surrogate=surrogate_module,
            class_names=splits.classes,
            are_labels_aligned=are_labels_aligned,
            device=None if device is None else choose_device(device),
            keep_examples=keep_examples or settings.min_radius,
            journal_directory=None if journal is None else Path(journal),
            progress=progress_bar.on_attack,
            analyses=analyses,
            subset=None if saved_examples is None else saved_examples.indices,
        )

    flags = _merge_flags(
        {"split": splits.selected_split, "whole": whole, "label_column": label_column},
        {"fixed_features": None if fixed_features is None else list(fixed_features)},
        list_threat_flags(threat, explicit_threat, module, splits, preprocessing),
        {} if given_preprocessing.is_identity else given_preprocessing.to_mapping(),
        None if plan.custom_attacks else {"attacks": plan.description},
        list_setting_flags(settings),
        {"curve": [eps if isinstance(eps, str) else float(eps) for eps in curve] or None},
        {"target_class": target_class, "transfer": saved_examples and saved_examples.path},
        _list_model_flags(surrogate_source, "surrogate", "surrogate_weights"),
        {"device": result.provenance.device},
    )
    result = replace(
        result,
        examples=result.examples if keep_examples else None,
        split=splits.selected_split,
        whole=whole,
        preprocessing=None if preprocessing.is_identity else preprocessing.to_mapping(),
        eps_texts=tuple(
            eps for eps in (explicit_threat.get("eps"), *curve) if isinstance(eps, str)
        ),
    )
    if splits.base_image_count is not None:
        result = result.with_correlated_samples(result.indices % splits.base_image_count)
    if splits.kind == "table" and splits.settings is not None:
        result = replace(result, data_settings=splits.settings.to_mapping())
    if warning := describe_inherited_scale(module, explicit_threat, preprocessing):
        result = result.with_warning(warning)
    result = result.with_provenance(model=origin, data=serialize_source(data), flags=flags)
    return result.with_leakage_check(test_samples).with_origin(splits.name)


def _check_fixed_features(data: DatasetSplits, fixed_features: Sequence[str] | None) -> None:
    """Data that the caller has already loaded keeps the settings that it was loaded with."""
    if fixed_features is None or data.kind != "table" or data.settings is None:
        return
    if set(fixed_features) != set(data.settings.fixed_features):
        raise InputError(
            f"fixed_features={fixed_features!r} cannot change data that was loaded with "
            f"{list(data.settings.fixed_features)}; pass the path of the table"
        )


def _list_model_flags(
    source: ModelSource | None, name_key: str = "model", weights_key: str = "weights"
) -> dict[str, Any] | None:
    """Return the flags that load `source`, or None if it is an object in memory."""
    if source is None:
        return {}
    if source.instance is not None and not isinstance(source.instance, DeployedModel):
        return None
    weights = None if source.weights is None else Path(source.weights).expanduser().absolute()
    return {name_key: resolve_model_name(source.name), weights_key: weights}


def _merge_flags(*groups: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return the union of `groups`, or None if one is None because it has no flags."""
    flags: dict[str, Any] = {}
    for group in groups:
        if group is None:
            return None
        flags |= group
    return flags
