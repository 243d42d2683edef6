"""The result of an evaluation, and its JSON records."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, cast

from torch import Tensor

from toughen.data.leakage import LeakageCheckResult
from toughen.errors import InputError
from toughen.evaluation.model_protocol import ModelAccess
from toughen.evaluation.provenance import Provenance
from toughen.evaluation.radius_statistics import summarize_radii
from toughen.parallel.process_group import run_on_main_process
from toughen.storage.files import write_tensors
from toughen.storage.records import (
    AccuracyRecord,
    EvaluationRecord,
    SettingsMapping,
    Summary,
    TargetClassRecord,
    TransferRecord,
)
from toughen.threat import Threat

InputKind = Literal["image", "audio", "video", "table", "other"]

_Z_95 = 1.959964


def compute_wilson_interval(accuracy: float, sample_count: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval, which is valid near 0 and 1 and on few samples."""
    weight = _Z_95**2 / sample_count
    center = (accuracy + weight / 2) / (1 + weight)
    radius = math.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4) / (1 + weight)
    return max(0.0, min(center - radius, accuracy)), min(1.0, max(center + radius, accuracy))


@dataclass(frozen=True)
class ClassResult:
    """The sample count and the accuracies of one class."""

    samples: int
    clean_accuracy: float
    robust_accuracy: float


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The result of an evaluation.

    Accuracies are fractions. Tensors have one entry for each evaluated sample, in data order.
    `summary()` returns the values other than tensors as a JSON-serializable dict, and
    `to_record()` adds the dataset's name, the checkpoint and the provenance.

    Attributes:
        clean_accuracy: The accuracy without an attack.
        robust_accuracy: The worst-case accuracy over all attacks.
        clean_interval: The 95% Wilson interval of `clean_accuracy`.
        robust_interval: The 95% Wilson interval of `robust_accuracy`.
        threat: The resolved threat.
        attacks: The name of the ensemble, or the list of attacks as text.
        seed: The seed of the subset and of the attacks.
        samples: The number of evaluated samples.
        effective_samples: The effective sample size that the intervals use, if the data has
            several versions of each image; otherwise None.
        available: The number of samples in the data.
        indices: The indices of the evaluated samples.
        labels: Their class indices.
        clean: Whether each clean sample is classified correctly.
        robust: Whether each sample is also classified correctly under every attack.
        examples: With `keep_examples`, each adversarial example, or else the clean input.
        accuracy_after: The accuracy under each attack together with those before it.
        per_class: The sample count and both accuracies, by class name.
        worst_class: The name of the class with the lowest robust accuracy.
        curve: The robust accuracy by eps, if requested.
        largest_perturbation: The largest norm of an adversarial perturbation.
        signal_to_noise: For audio, the median ratio under the largest allowed perturbation, in dB.
        forward_passes: The number of forward passes, counted per sample.
        backward_passes: The number of backward passes, counted per sample.
        search_precision: The precision of the attacks. Verification always uses float32.
        seconds: The wall-clock duration.
        reliable: False if the attacks or the samples cannot support the accuracies.
        warnings: The messages from the checks on the model, the attacks and the data.
        test_set: A fingerprint of the data, if the model came from a run.
        min_radius: If requested, each sample's smallest verified adversarial radius: 0 if it is
            misclassified, and infinite if no example was found. `summary()` has the statistics.
        target_class: If requested, a dict with the `success_rate` of attacks toward that class.
        transfer: If requested, a dict with the `accuracy` on another model's examples.
        split: The name of the evaluated split, unless it is the test split.
        model_access: What the attacks observed: `white-box`, `scores` or `labels`.
        input_kind: `image`, `video`, `audio`, `table` or `other`.
        input_shape: The shape of one sample.
        provenance: The model's files, the data, the versions, the hardware and the date.
            `provenance.command` repeats the evaluation, unless it used objects in memory.
    """

    threat: Threat
    attacks: str
    seed: int
    available: int
    indices: Tensor
    labels: Tensor
    clean: Tensor
    robust: Tensor
    clean_accuracy: float
    robust_accuracy: float
    accuracy_after: dict[str, float]
    per_class: dict[str, ClassResult]
    curve: dict[float, float]
    largest_perturbation: float
    signal_to_noise: float | None
    forward_passes: int
    backward_passes: int
    search_precision: str
    seconds: float
    reliable: bool
    warnings: list[str]
    examples: Tensor | None
    model_access: ModelAccess
    input_kind: InputKind
    input_shape: tuple[int, ...]
    provenance: Provenance
    test_set: str | None = None
    min_radius: Tensor | None = None
    target_class: TargetClassRecord | None = None
    transfer: TransferRecord | None = None
    split: str | None = None
    effective_samples: float | None = None
    # What was evaluated. `to_record` includes these, and `summary` does not.
    data_name: str = ""
    checkpoint: str | None = None
    epoch: int | None = None
    preprocessing: SettingsMapping | None = None
    data_settings: SettingsMapping | None = None  # only of a table
    whole: bool = False
    eps_texts: tuple[str, ...] = ()  # the radii that the user passed as text, such as "8/255"

    @property
    def samples(self) -> int:
        """The number of evaluated samples."""
        return len(self.indices)

    @property
    def clean_interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of `clean_accuracy`."""
        return compute_wilson_interval(self.clean_accuracy, self.effective_samples or self.samples)

    @property
    def robust_interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of `robust_accuracy`."""
        return compute_wilson_interval(self.robust_accuracy, self.effective_samples or self.samples)

    @property
    def worst_class(self) -> str:
        """The name of the class with the lowest robust accuracy."""
        return min(self.per_class, key=lambda name: self.per_class[name].robust_accuracy)

    def with_warning(self, message: str) -> Self:
        """Return a copy with `message` appended to `warnings`."""
        return replace(self, warnings=[*self.warnings, message])

    def with_leakage_check(self, check: LeakageCheckResult) -> Self:
        """Return a copy with the warnings, reliability and fingerprint of the test samples."""
        return replace(
            self,
            warnings=[*self.warnings, *check.warnings],
            reliable=self.reliable and not check.has_leakage,
            test_set=check.test_set,
        )

    def with_correlated_samples(self, group_ids: Tensor) -> Self:
        """Return a copy whose intervals hold even if the samples of a group share one outcome.

        Args:
            group_ids: One value for each evaluated sample.
        """
        group_sizes = group_ids.unique(return_counts=True)[1]
        fraction = self.samples / float(group_sizes.square().sum())  # Kish's effective sample size
        if (record := self.target_class) is not None:
            interval = compute_wilson_interval(record["success_rate"], fraction * record["samples"])
            record = {**record, "success_interval": interval}
        return replace(self, effective_samples=fraction * self.samples, target_class=record)

    def with_origin(
        self, data_name: str, checkpoint: str | None = None, epoch: int | None = None
    ) -> Self:
        """Return a copy that names its dataset and, for a run's weights, their checkpoint."""
        return replace(self, data_name=data_name, checkpoint=checkpoint, epoch=epoch)

    def with_provenance(self, **changes: Any) -> Self:
        """Return a copy in which the fields `changes` of `provenance` are replaced."""
        return replace(self, provenance=replace(self.provenance, **changes))

    @run_on_main_process
    def save_examples(self, path: str | Path) -> None:
        """Write the safetensors file of `toughen eval --examples`, which `transfer` reads.

        It has the tensors `examples`, `labels`, `robust`, `indices` and any `min_radius`.

        Raises:
            InputError: The evaluation did not keep its examples.
        """
        if self.examples is None:
            raise InputError("the result has no examples; evaluate with keep_examples=True")
        names = ("examples", "labels", "robust", "indices", "min_radius")
        tensors = {name: vars(self)[name] for name in names if vars(self)[name] is not None}
        origin = self.provenance.model
        metadata = {
            "model": next(iter(origin.sha256_by_path), origin.name),
            "threat": str(self.threat),
        }
        write_tensors(Path(path).expanduser(), tensors, metadata)

    def summary(self) -> Summary:
        """Return the metrics and settings as a JSON-serializable dict, without the tensors."""
        per_class = {
            name: AccuracyRecord(
                samples=result.samples,
                clean_accuracy=result.clean_accuracy,
                robust_accuracy=result.robust_accuracy,
            )
            for name, result in self.per_class.items()
        }
        summary = Summary(
            clean_accuracy=self.clean_accuracy,
            robust_accuracy=self.robust_accuracy,
            clean_interval=self.clean_interval,
            robust_interval=self.robust_interval,
            samples=self.samples,
            available=self.available,
            attacks=self.attacks,
            seed=self.seed,
            accuracy_after=self.accuracy_after,
            worst_class=self.worst_class,
            largest_perturbation=self.largest_perturbation,
            signal_to_noise=self.signal_to_noise,
            forward_passes=self.forward_passes,
            backward_passes=self.backward_passes,
            search_precision=self.search_precision,
            seconds=self.seconds,
            reliable=self.reliable,
            warnings=self.warnings,
            test_set=self.test_set,
            threat=self.threat.to_mapping(),
            per_class=per_class,
            curve=[{"eps": eps, "robust_accuracy": value} for eps, value in self.curve.items()],
            model_access=self.model_access,
        )
        if self.min_radius is not None:
            summary["min_radius"] = summarize_radii(self.min_radius)
        if self.target_class is not None:
            summary["target_class"] = self.target_class
        if self.transfer is not None:
            summary["transfer"] = self.transfer
        if self.split is not None:
            summary["split"] = self.split
        if self.effective_samples is not None:
            summary["effective_samples"] = self.effective_samples
        return summary

    def to_record(self) -> EvaluationRecord:
        """Return `summary` with the data, the checkpoint and the provenance, as runs store it."""
        origin = {"data": self.data_name, "checkpoint": self.checkpoint}
        record = cast(EvaluationRecord, {**origin, **self.summary()})
        if self.checkpoint is not None:
            record["epoch"] = self.epoch
        if self.preprocessing is not None:
            record["preprocessing"] = self.preprocessing
        if self.data_settings is not None:
            record["data_settings"] = self.data_settings
        if self.whole:
            record["whole"] = True
        if self.eps_texts:
            record["eps_texts"] = list(self.eps_texts)
        record["input_kind"], record["input_shape"] = self.input_kind, list(self.input_shape)
        record["provenance"] = self.provenance.to_record()
        return record

    def __repr__(self) -> str:
        return (
            f"Result(clean_accuracy={self.clean_accuracy:.4f}, "
            f"robust_accuracy={self.robust_accuracy:.4f}, attacks={self.attacks!r}, "
            f"samples={self.samples}, reliable={self.reliable}, warnings={self.warnings})"
        )
