"""Plans a study's trials: one checked run for each row and seed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path

import torch

from toughen import attacks, models, remedies
from toughen.api.inputs import resolve_load_options
from toughen.data import DatasetSplits, LoadOptions, Split, load_data
from toughen.data.channel_order import match_channel_order
from toughen.data.extra_sources import hash_extra_source, read_extra_source
from toughen.data.holdout import compute_default_validation_size
from toughen.data.leakage import compute_test_fingerprint
from toughen.data.loading import serialize_source
from toughen.data.sizes import PUBLIC_SIZES, DatasetInfo
from toughen.errors import InputError
from toughen.evaluation.evaluator import plan_attacks
from toughen.methods import Method
from toughen.methods.study_perturbations import build_perturbations
from toughen.models.loading import count_classes
from toughen.remedies import Remedy
from toughen.runtime.rng import fork_seeded_rng
from toughen.settings.evaluation import EvaluationSettings
from toughen.settings.imports import is_import_allowed, is_import_path
from toughen.settings.loading import RecipeRequest, merge_overrides
from toughen.settings.recipe import Recipe
from toughen.settings.resolved import ResolvedRecipe
from toughen.settings.study import Table
from toughen.storage.files import compute_fingerprint
from toughen.storage.records import RunRecord
from toughen.studies.conditions import (
    Condition,
    inspect_test_source,
    list_conditions,
    resolve_dataset_path,
)
from toughen.studies.definition import Row, Study
from toughen.studies.evaluation_names import split_attack_list
from toughen.studies.format_1_defaults import FORMAT_1_CANDIDATES, pin_format_1_defaults
from toughen.studies.identity import (
    compute_data_identity,
    compute_trial_identity,
    describe_fine_tuning,
    hash_json,
    hash_weights_file,
)
from toughen.threat import Threat
from toughen.training.auto_defaults import select_recipe
from toughen.training.facts import DatasetFacts, HardwareFacts, ModelFacts
from toughen.training.model_selection import CANDIDATES
from toughen.training.resolve import (
    build_method,
    count_step_passes,
    resolve_model_name,
    resolve_recipe,
)
from toughen.training.source_code import hash_reachable_code, hash_source_file


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One run of a study.

    Attributes:
        label: The row's labels and the seed, for messages.
        source: The dataset's name or path.
        recipe_source: The recipe that the study names, if any.
        weights: The path of the initial weights, if any.
        overrides: The row's settings and seed, and the choices that depend on the hardware.
        recipe: The resolved settings, except that `recipe.data` is as requested.
        method: The method that `recipe` names.
        remedies: Its remedies by name.
        train_count: The estimated number of training samples.
        test_count: The size of the test split.
        flops: The cost of one sample's forward pass.
        data_identity: The dataset's name if it is public, and otherwise a digest of its content.
        input_digests: The digests of its `weights` and `extra_data`, if it has them.
        source_files: The digest of each user file that the run executes.
        conditions: The test data and the threats to evaluate on.
        settings_digest: A digest of everything that determines the run, except its remedies.
        remedy_digests: A digest of each remedy's settings and code.
        identity: Stored with the run: its canonical `key`, and all `settings` by dotted key.
        key: The name of the run's directory.
    """

    label: str
    source: str
    recipe_source: str | None
    weights: str | None
    overrides: Table
    recipe: ResolvedRecipe
    method: Method
    remedies: dict[str, Remedy]
    train_count: int
    test_count: int
    flops: int
    data_identity: str
    input_digests: dict[str, str]
    source_files: dict[Path, str]
    conditions: tuple[Condition, ...]
    settings_digest: str
    remedy_digests: dict[str, str]
    identity: Table
    key: str


@dataclass(frozen=True)
class _InspectedData:
    identity: str
    info: DatasetInfo
    stub: DatasetSplits  # the dataset's attributes, with a single sample
    has_validation_split: bool = False
    split_fingerprints: dict[str, str] = field(default_factory=dict)  # of the extra test splits


@dataclass(frozen=True)
class _InspectedModel:
    facts: ModelFacts
    code_digests: dict[Path, str]
    parameter_shapes: list[list[int]]
    weights_digest: str | None


class Planner:
    """Resolves the rows of a study without training, and without downloading public datasets.

    It imports custom code only from the modules that `allow_imports` has allowed.

    Args:
        study: The study's definition.
        device: The device for which automatic settings are selected.
        data_paths: Paths by dataset name. The key "" stands for the study's only dataset.
        allowed_models: The custom models and model files that the user has named.
        timed_models: The value of that attribute from an earlier invocation.
        format_1_runs: The stored runs, if the study keeps the defaults of the first release.

    Attributes:
        timed_models: The models that were selected by timing the device. They are stored with the
            study, since a second measurement could select another model and invalidate its runs.

    Raises:
        InputError: If `data_paths` does not match the study's datasets.
    """

    def __init__(
        self,
        study: Study,
        device: torch.device,
        data_paths: Mapping[str, str],
        *,
        allowed_models: Sequence[str] = (),
        timed_models: Mapping[str, str] | None = None,
        format_1_runs: Sequence[RunRecord] | None = None,
    ) -> None:
        self.timed_models, self._allowed_models = dict(timed_models or {}), allowed_models
        self._study, self._device, self._format_1_runs = study, device, format_1_runs
        names = sorted({str(row.settings.get("dataset", "")) for row in study.rows})
        joined_names = ", ".join(names)
        if "" in data_paths and len(names) > 1:
            raise InputError(
                f"the study uses {joined_names}; pass each as --data NAME=PATH "
                "(data={NAME: PATH} in Python)"
            )
        if unknown_names := sorted(data_paths.keys() - {"", *names}):
            raise InputError(
                f"the study has no data called {unknown_names[0]!r}; it uses {joined_names}"
            )
        self._data_paths = {name: data_paths.get(name, data_paths.get("")) for name in names}
        self._inspect_data, self._inspect_model = cache(_inspect_data), cache(_inspect_model)
        self._inspect_test_source = cache(inspect_test_source)
        self._hash_weights_file, self._hash_code = cache(hash_weights_file), cache(_hash_code)
        self._hash_source_file = cache(hash_source_file)

    def plan_trials(self) -> list[list[Trial]]:
        """Return, for each row, a trial for each seed.

        Raises:
            InputError: If a trial cannot run. The message starts with its label.
        """
        settings = self._study.settings
        for attack_list in settings.evaluation.attacks:
            plan_attacks(EvaluationSettings(attacks=attack_list))
        return [
            [self._plan_trial(row, seed) for seed in settings.seeds] for row in self._study.rows
        ]

    def _plan_trial(self, row: Row, seed: int) -> Trial:
        label = ", ".join([*(f"{key} {text}" for key, text in row.labels.items()), f"seed {seed}"])
        overrides = merge_overrides(row.settings, {"seed": seed, "closing.limit": 0})
        dataset_name, base = str(overrides.pop("dataset", "")), overrides.pop("recipe", None)
        if base is not None and str(base).lower().endswith(".toml"):
            base = self._study.directory / base
        try:
            weights = self._resolve_weights_path(overrides.pop("weights", ""))
            request = RecipeRequest(None if base is None else str(base), overrides)
            if extra_path := request.load().extra_data.path:
                extra_path = resolve_dataset_path(extra_path, self._study.directory)
                request = request.with_overrides({"extra_data.path": extra_path})
            return self._build_trial(label, self._get_source(dataset_name), weights, request)
        except InputError as error:
            raise InputError(f"{label}: {error}") from None

    def _resolve_weights_path(self, value: object) -> str | None:
        if not isinstance(value, str | Path):
            raise InputError(f'weights cannot be {value!r}; write a path, or "" for none')
        return str(self._study.directory / Path(value).expanduser()) if value else None

    def _build_trial(
        self, label: str, source: str, weights: str | None, request: RecipeRequest
    ) -> Trial:
        requested = request.load()
        if requested.model not in self._allowed_models and not is_import_allowed(requested.model):
            models.check_import_allowed(requested.model)
        # A worker passes the overrides to `toughen.train` as arguments, which allows their imports.
        plan_attacks(EvaluationSettings(attacks=requested.closing.attacks))
        if weights is not None and requested.model == "auto":
            raise InputError('weights requires their architecture; set model = "..." beside it')
        load_options = resolve_load_options(requested.model, weights, requested.data)
        data = self._inspect_data(source, load_options)
        if not data.info.test_count:
            raise InputError(f"{source} has no test split; add one")
        dataset = _describe_dataset(data, requested)
        conditions = self._plan_conditions(data, dataset.threat, load_options)
        hardware = HardwareFacts.from_device(self._device, requested)
        name = self._resolve_model_name(request, data.identity, dataset, hardware)
        model = self._inspect_model(name, weights, data.info, data.stub.is_transposed)
        if self._format_1_runs is not None and weights is None:
            info = data.info.limit_train_size(requested.train_samples)
            request = pin_format_1_defaults(request, model.facts, info, self._format_1_runs)
        recipe = resolve_recipe(request, dataset, model.facts, hardware)

        request = _pin_hardware_choices(request, recipe, dataset, model.facts)
        method = build_method(recipe, dataset.threat)
        built_remedies = remedies.build(recipe, method, data.info.shape)
        method_code = self._hash_code(type(method), recipe.method["name"])
        input_digests = {} if weights is None else {"weights": self._hash_weights_file(weights)}
        if (extra := recipe.extra_data).path is not None:
            input_digests["extra_data"] = _hash_extra_data(extra.path, data, extra.relabel)
        code = sorted([*model.code_digests.values(), *method_code.values()])
        inputs: Table = {"data": data.identity, "code": code, **input_digests}
        source_paths = {*model.code_digests, *method_code}
        for remedy_name, remedy in built_remedies.items():
            remedy_class: type = type(remedy)
            source_paths.update(self._hash_code(remedy_class, remedy_name))
        # If the model turns out to be trained, its run selects the fine-tuning recipe instead.
        if request.source is None and (weights or name not in models.ARCHITECTURES):
            inputs["fine_tuning"] = describe_fine_tuning(request)
        if recipe.minutes:  # the step count depends on the device
            inputs["device_type"] = self._device.type
        if models.is_custom(name):
            inputs["parameter_shapes"] = model.parameter_shapes
        if model.weights_digest is not None:
            inputs["model_weights"] = model.weights_digest
        identity = compute_trial_identity(inputs, recipe, requested, method, built_remedies)
        return Trial(
            label=label,
            source=source,
            recipe_source=None if request.source is None else str(request.source),
            weights=weights,
            overrides=dict(request.overrides),
            recipe=recipe,
            method=method,
            remedies=built_remedies,
            train_count=dataset.train_count,
            test_count=data.info.test_count,
            flops=model.facts.cost.flops,
            data_identity=data.identity,
            input_digests=input_digests,
            source_files={path: self._hash_source_file(path) for path in source_paths},
            conditions=conditions,
            settings_digest=identity.settings_digest,
            remedy_digests=identity.remedy_digests,
            identity={"key": identity.key, "settings": identity.settings},
            key=identity.key,
        )

    def _plan_conditions(
        self, data: _InspectedData, training_threat: Threat, options: LoadOptions
    ) -> tuple[Condition, ...]:
        evaluation = self._study.settings.evaluation
        options = replace(options, settings=data.stub.settings or options.settings)
        inspect = partial(
            self._inspect_test_source, directory=self._study.directory, options=options
        )
        conditions = list_conditions(evaluation, data.split_fingerprints, inspect)
        for condition in conditions:
            threat = condition.resolve_threat(training_threat, data.stub)
            build_perturbations(evaluation.perturbation_tables, threat)
            _check_attack_norms(evaluation.attacks, threat)
            condition.data.check_shape(data.info.shape)
        return conditions

    def _resolve_model_name(
        self, request: RecipeRequest, identity: str, dataset: DatasetFacts, hardware: HardwareFacts
    ) -> str:
        candidates = CANDIDATES if self._format_1_runs is None else FORMAT_1_CANDIDATES
        name = resolve_model_name(request, dataset, hardware, candidates)
        if not hardware.conv_throughput:
            return name
        recipe = request.load()
        passes = count_step_passes(build_method(recipe, dataset.threat), recipe.loss)
        key = hash_json([identity, recipe.minutes, passes, self._device.type])
        return self.timed_models.setdefault(key, name)

    def _get_source(self, name: str) -> str:
        if path := self._data_paths[name]:
            return serialize_source(path) or path
        if not name:
            raise InputError('no data is named; add dataset = "..." under [settings], or --data')
        return resolve_dataset_path(name, self._study.directory)


def _check_attack_norms(attack_lists: Sequence[str], threat: Threat) -> None:
    for name in chain.from_iterable(map(split_attack_list, attack_lists)):
        if name not in attacks.ENSEMBLES:
            attacks.build(name).check_norm(threat)


def _hash_extra_data(path: str, data: _InspectedData, ignores_labels: bool) -> str:
    """Also check the labels, unless the dataset is public and its class names are not loaded."""
    if data.stub.public_name:
        return hash_extra_source(path, data.stub, ignores_labels)
    # The stub's class count follows from the label of its only sample.
    sample = replace(data.stub.train, labels=torch.tensor([data.info.num_classes - 1]))
    return read_extra_source(path, replace(data.stub, train=sample), ignores_labels).digest


def _pin_hardware_choices(
    request: RecipeRequest, recipe: ResolvedRecipe, dataset: DatasetFacts, model: ModelFacts
) -> RecipeRequest:
    """Make the choices that depend on the hardware explicit, so that every device repeats them."""
    selected = request.load(select_recipe(model))
    choices: Table = {"model": recipe.model}
    if not selected.has_budget:
        choices["epochs"] = recipe.epochs
    is_scaled = model.spec is not None and model.spec.scale is not None
    if is_scaled or recipe.batch_size < min(selected.batch_size, dataset.train_count):
        choices["batch_size"] = recipe.batch_size
    return request.with_overrides(choices)


def _describe_dataset(data: _InspectedData, recipe: Recipe) -> DatasetFacts:
    """The split sizes are estimates, since only a run groups the near-duplicate samples."""
    train_count = data.info.train_count
    validation_count = recipe.validation.size or compute_default_validation_size(train_count)
    if not data.has_validation_split:
        train_count = max(1, train_count - validation_count)
    return DatasetFacts(
        info=data.info,
        kind=data.stub.kind,
        is_flip_invariant=data.stub.is_flip_invariant,
        threat=data.stub.resolve_threat(recipe.threat),
        settings=recipe.data,
        train_count=min(train_count, recipe.train_samples or train_count),
        validation_count=validation_count,
    )


def _inspect_data(source: str, options: LoadOptions) -> _InspectedData:
    if info := PUBLIC_SIZES.get(source):
        sample = Split(torch.zeros(1, *info.shape), torch.zeros(1))
        return _InspectedData(source, info, DatasetSplits(source, sample, None, public_name=source))
    data = load_data(source, options)
    sample = data.train[torch.arange(1)]
    return _InspectedData(
        identity=compute_data_identity(source, data),
        info=DatasetInfo.from_splits(data),
        stub=replace(data, train=sample, test=None, validation=None, extra_tests={}),
        has_validation_split=data.validation is not None,
        split_fingerprints={
            name: compute_test_fingerprint(split) for name, split in data.extra_tests.items()
        },
    )


def _hash_code(cls: type, name: str) -> dict[Path, str]:
    return hash_reachable_code([cls], [name])


def _inspect_model(
    name: str, weights: str | None, info: DatasetInfo, is_transposed: bool
) -> _InspectedModel:
    with fork_seeded_rng(torch.device("cpu")):
        model = models.build(name, info.shape, info.num_classes, download=False).eval()
        if weights is not None:
            models.load_weights(model, weights)
        samples = Split(torch.rand(2, *info.shape), torch.zeros(2))
        data = DatasetSplits(name, samples, None, is_transposed=is_transposed)
        x = match_channel_order(data, model).train.inputs
        count_classes(model, x)
        facts = ModelFacts.from_model(name, model, x, is_trained=weights is not None)
    code_digests = {}
    if models.is_custom(name):
        code_digests = hash_reachable_code(map(type, model.modules()), [name])
    weights_digest = None
    if models.is_custom(name) and not is_import_path(name):  # a model file or `hf/NAME`
        weights_digest = compute_fingerprint(*model.state_dict().values())
    shapes = [list(weight.shape) for weight in model.parameters()]
    return _InspectedModel(facts, code_digests, shapes, weights_digest)
