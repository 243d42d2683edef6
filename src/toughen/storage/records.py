"""The content of toughen's JSON files. At run time, every record is a plain dict.

Keys added since the first release are `NotRequired`, because older files lack them.
docs/run-directory.md describes the files to users.
"""

from typing import Any, Literal, NotRequired, TypedDict, TypeGuard

SettingsMapping = dict[str, Any]  # the result of `Settings.to_mapping`


class DataRecord(TypedDict):
    """The dataset of a run."""

    name: str
    source: str | None  # None for data in memory
    fingerprint: str  # of the training data
    shape: list[int]  # of one sample
    classes: int
    class_names: list[str] | None
    train_samples: int
    validation_samples: int
    test_samples: int
    has_made_test: bool  # whether toughen split the test samples off the training data
    test_set: str | None  # fingerprint of the test split
    validation_set: NotRequired[str]  # fingerprint of the validation split
    split_version: NotRequired[int]
    cropped_fraction: NotRequired[float | None]  # of the image area, on average


class ExecutionRecord(TypedDict):
    """The runtime optimizations of a run."""

    precision: str
    channels_last: bool
    compile: bool
    capture: NotRequired[bool]


class HardwareRecord(TypedDict):
    """The machine on which a run started."""

    system: str
    machine: str
    cpu_instructions: str
    threads: int
    gpu: str | None
    ranks: int


class GuardEventRecord(TypedDict):
    """A training failure that the guard detected, and its response."""

    step: int
    back_to_step: int  # the step that the run was rolled back to
    kind: str
    saw: str  # the observation
    did: str  # the action


class ExtraDataRecord(TypedDict):
    """The generated or unlabeled samples that a run mixes into each batch."""

    source: str
    fingerprint: str  # of its content, and of the selected samples
    available_samples: int
    samples: int  # selected for training
    excluded_samples: int  # copies and near-duplicates of validation or test samples
    model_labelled_samples: int
    labeler_accuracy: NotRequired[float]  # clean, on the validation split


class InitialValidationRecord(TypedDict):
    """The accuracies of a fine-tuning run's initial model on the validation split."""

    samples: int
    clean_accuracy: float
    pgd_accuracy: float


class RunRecord(TypedDict):
    """The content of run.json."""

    format: NotRequired[int]  # added when the record is written
    created: str
    recipe: SettingsMapping
    data: DataRecord
    extra_data: NotRequired[ExtraDataRecord]
    fine_tuned: bool
    initial_weights: NotRequired[str | None]
    head: str | None  # module name of the classifier layer
    has_new_head: bool
    initial_validation: NotRequired[InitialValidationRecord]
    wrappers: NotRequired[dict[str, SettingsMapping]]  # the model's `contract` and `preprocessing`
    parameters: int
    selection: str  # how the best epoch is selected, in words
    custom_code: NotRequired[dict[str, str]]  # digest of each registered method and remedy
    guard_events: list[GuardEventRecord]
    device: str
    fast_path: ExecutionRecord
    hardware: HardwareRecord
    versions: dict[str, str]
    branched_after_epoch: NotRequired[int]  # if a study started the run from a shared checkpoint


class EpochRecord(TypedDict):
    """The metrics of one epoch. Accuracies are fractions."""

    epoch: int  # counted from 1
    step: int
    loss: float
    images_per_second: float
    seconds: float  # since the start of the run
    eps: NotRequired[float]
    # Only validated epochs have the following keys.
    clean_accuracy: NotRequired[float]
    fgsm_accuracy: NotRequired[float]
    pgd_accuracy: NotRequired[float]
    selection_score: NotRequired[float]
    train_pgd_accuracy: NotRequired[float]
    small_loss_share: NotRequired[float]
    # With `max_clean_drop`: the initial model's clean accuracy minus this one's, and its 95% bound.
    clean_drop: NotRequired[float]
    clean_drop_bound: NotRequired[float]
    # If the last epoch was interpolated to meet that limit: the other weights' step and fraction.
    anchor_step: NotRequired[int]
    anchor_weight: NotRequired[float]


class MetricsRecord(TypedDict):
    """The content of metrics.json."""

    best_epoch: int | None
    epochs: list[EpochRecord]
    finished: bool


class AccuracyRecord(TypedDict):
    """The accuracies, as fractions, on a set of samples such as one class."""

    samples: int
    clean_accuracy: float
    robust_accuracy: float


class CurvePointRecord(TypedDict):
    """The robust accuracy at one eps."""

    eps: float
    robust_accuracy: float


class ProvenanceRecord(TypedDict):
    """What was evaluated, where and when. The threat is in the evaluation's `threat`."""

    model: str  # the name that the user passed, or the class of a module in memory
    weights: str | None  # absolute path of the weights or model file; None for a model in memory
    weights_sha256: str | None
    other_weights_sha256: dict[str, str]  # by path, if the weights are in several files
    run: str | None  # the run directory, if `toughen eval` can load the model from it
    data: str | None  # dataset name or absolute path; None for data in memory
    data_fingerprint: str  # of the evaluated inputs and labels
    versions: dict[str, str]
    device: str
    hardware: HardwareRecord
    date: str  # ISO 8601, UTC
    command: str | None  # for a POSIX shell; None if the model, data or attacks are in memory
    directory: str  # the working directory, from which `command` imports custom code


class MinRadiusRecord(TypedDict):
    """Statistics of the smallest verified adversarial radii. A misclassified sample has 0."""

    median: float | None  # None if it is infinite
    median_correct: float | None  # of the correctly classified samples
    area: float  # under `curve`
    not_found: int  # samples without an adversarial example at any radius
    curve: list[CurvePointRecord]  # a step function, by ascending eps from 0


class TargetClassRecord(TypedDict):
    """How often an attacker reaches one class. The rate is a lower bound."""

    name: str
    samples: int  # of the other classes
    clean_rate: float  # predicted as the class without an attack
    success_rate: float
    success_interval: tuple[float, float]


class TransferRecord(TypedDict):
    """The results on another model's adversarial examples. `accuracy` is not a robust accuracy."""

    file: str
    source_model: str | None
    accuracy: float  # on the saved examples
    attempts: int  # adversarial for the source, of samples that this model classifies correctly
    successes: int


class Summary(AccuracyRecord):
    """The result of `Result.summary`. `Result` documents the keys."""

    clean_interval: tuple[float, float]  # intervals are lists after reading from JSON
    robust_interval: tuple[float, float]
    available: int
    attacks: str
    threat: SettingsMapping
    seed: int
    accuracy_after: dict[str, float]
    per_class: dict[str, AccuracyRecord]
    worst_class: str
    curve: list[CurvePointRecord]
    largest_perturbation: float
    signal_to_noise: float | None
    forward_passes: int
    backward_passes: int
    search_precision: str
    seconds: float
    reliable: bool
    warnings: list[str]
    test_set: str | None
    model_access: NotRequired[Literal["white-box", "scores", "labels"]]
    min_radius: NotRequired[MinRadiusRecord]
    target_class: NotRequired[TargetClassRecord]
    transfer: NotRequired[TransferRecord]
    split: NotRequired[str]  # only if it is not the test split
    effective_samples: NotRequired[float]


class EvaluationRecord(Summary):
    """A `Summary` with the data and the weights that were evaluated."""

    format: NotRequired[int]  # added when the record is written
    data: str
    checkpoint: str | None  # "best" or "last"; None for weights that the run did not train
    epoch: NotRequired[int | None]  # of the checkpoint
    input_shape: NotRequired[list[int]]  # of one sample
    input_kind: NotRequired[Literal["image", "audio", "video", "table", "other"]]
    eps_texts: NotRequired[list[str]]  # the values of --eps and --curve, as the user wrote them
    preprocessing: NotRequired[SettingsMapping]
    whole: NotRequired[bool]
    data_settings: NotRequired[SettingsMapping]  # only for tables
    provenance: NotRequired[ProvenanceRecord]


class PerturbationRecord(TypedDict):
    """The effect of a training method's attack on a model. It is not a robust accuracy."""

    format: NotRequired[int]  # added when the record is written
    perturbation: str
    accuracy: float
    small_loss_share: float
    mean_change: float
    largest_change: float


class StudyRowRecord(TypedDict):
    """One row of a study's table."""

    labels: dict[str, str]
    runs: list[str]  # the name of each seed's run directory
    evaluations: NotRequired[dict[str, dict[str, str]]]  # in place of the study's


class StudyRecord(TypedDict):
    """The content of study.json."""

    format: NotRequired[int]  # added when the record is written
    name: str
    title: str
    changes: list[str]  # overrides of the study's definition, in words
    seeds: list[int]
    # File stems in each run, by checkpoint and attack, or by "perturbations" and label.
    evaluations: dict[str, dict[str, str]]
    perturbations: NotRequired[dict[str, SettingsMapping]]  # method settings by label
    rows: list[StudyRowRecord]
    keeps_format_1_defaults: NotRequired[bool]  # it began with the first release
    timed_models: NotRequired[dict[str, str]]  # models selected by timing the device


def is_evaluation_record(content: object) -> TypeGuard[EvaluationRecord]:
    """Return whether parsed JSON is an evaluation, since records do not store their kind."""
    return isinstance(content, dict) and "robust_interval" in content
