"""Detection of the common causes of an overestimated robust accuracy."""

from collections.abc import Iterable

import torch
from torch import Tensor

from toughen.attacks.losses import compute_log_odds
from toughen.errors import InputError
from toughen.evaluation.accumulator import ResultAccumulator, zero_minority_correctness
from toughen.evaluation.context import EvaluationContext
from toughen.evaluation.result import compute_wilson_interval
from toughen.evaluation.samples import MAX_TARGET_COUNT, CleanPredictions
from toughen.evaluation.target_model import QueryResult
from toughen.parallel import process_group
from toughen.runtime.rng import fork_seeded_rng
from toughen.threat import Threat, flatten_samples

_GRADIENT_CHECK_SAMPLE_COUNT = 12
_MAX_GRADIENT_ERROR = 0.3  # as a fraction of the finite difference
_MAX_FAULTY_GRADIENT_FRACTION = 0.01  # of all samples
# AutoAttack's own criterion: Square lowers the accuracy of gradient attacks by over 0.2 points.
MAX_BLACK_BOX_SUCCESS_FRACTION = 0.002
# Each attack lowers the worst observed correctness of a randomized model by chance.
_MAX_DROP_FROM_SAMPLING = 0.02
_MIN_SAMPLES_FOR_CHANCE_ERROR = 100
_MAX_KAPPA_AT_CHANCE = 0.1
# Successes on a proxy that are too many to be near misses on the model.
_MIN_PROXY_SUCCESS_FRACTION, _MIN_PROXY_SUCCESS_COUNT = 0.1, 5
_MAX_FAILED_TRANSFER_RATIO = 0.25  # successes on the model for each one on a proxy inside it
_APPROXIMATE_PROXY_NAMES = ("distilled-surrogate", "smoothed-gradient", "transfer")
SURROGATE_ADVICE = "pass the classifier without the defense as --surrogate (surrogate=)"


def describe_model(context: EvaluationContext, stages: Iterable[str]) -> list[str]:
    """Return a warning for each property of the model that changed the attacks in `stages`."""
    num_classes = context.clean.num_classes
    warnings = [] if context.model_access == "labels" else context.model.describe_adaptations()
    if context.model_access != "white-box":
        warnings.append(
            f"this is a black-box result, from the model's {context.model_access} alone; "
            "attacks with access to its weights may be stronger"
        )
    if context.is_randomized:
        warnings.append(
            "the model is randomized; gradients and correctness are averaged over "
            f"{context.model.eot_sample_count} forward passes"
        )
    if num_classes < 4 and any("dlr" in stage or stage == "apgd-t" for stage in stages):
        warnings.append(
            f"with {num_classes} classes, the margin replaces any undefined DLR loss, "
            f"and targeted attacks have {num_classes - 1} of their usual {MAX_TARGET_COUNT} targets"
        )
    return warnings


def fails_gradient_check(context: EvaluationContext, threat: Threat) -> bool:
    """Return whether, on any rank, input gradients disagree with finite differences of the loss.

    This detects computations that autograd does not record, such as a branch under `no_grad`.
    """
    if not context.model.supports_gradients:
        return False
    x, y = context.samples.load_batch(slice(_GRADIENT_CHECK_SAMPLE_COUNT))
    center = threat.sample_point(x)
    # Short enough to cross few ReLU boundaries, and long enough to exceed rounding errors.
    has_feature_units = x.ndim == 2 or not threat.has_input_units
    ranges = center.amax(0) - center.amin(0) if has_feature_units else center.amax() - center.amin()
    step = torch.randn_like(x) * ranges / 2000
    if threat.padded:  # the spectrogram of quiet audio is linear over a much shorter range
        step /= 20
    start, end = threat.clamp(center - step, x), threat.clamp(center + step, x)

    def query(x: Tensor, compute_gradient: bool = False) -> QueryResult:
        with fork_seeded_rng(x.device, "the same draws"):
            return context.model.query(x, y, y, compute_log_odds, compute_gradient=compute_gradient)

    actual = query(end).loss - query(start).loss
    gradient = query((start + end) / 2, compute_gradient=True).gradient
    assert gradient is not None
    predicted = flatten_samples(gradient * (end - start)).sum(1)
    is_wrong = bool((actual - predicted).abs().sum() > _MAX_GRADIENT_ERROR * actual.abs().sum())
    return any(process_group.all_gather_object(is_wrong))


def check_above_chance(clean: CleanPredictions, labels: Tensor, allow_chance: bool) -> str | None:
    """Detect a model that ignores its input, and so is fully robust wherever it is correct.

    Args:
        clean: The model's clean predictions.
        labels: The corresponding labels.
        allow_chance: Whether to return a warning instead of raising.

    Returns:
        A warning if the accuracy is at chance level, and otherwise None.

    Raises:
        InputError: The accuracy is at chance level on enough samples, without `allow_chance`.
    """
    if len(labels.unique()) < 2:
        return None
    prediction_counts = clean.predictions.bincount(minlength=clean.num_classes)
    label_counts = labels.bincount(minlength=clean.num_classes)
    chance = float((prediction_counts * label_counts).sum()) / len(labels) ** 2
    accuracy = float(clean.correctness.mean())
    is_significant = compute_wilson_interval(accuracy, len(labels))[0] > chance
    if is_significant or accuracy - chance > _MAX_KAPPA_AT_CHANCE * (1 - chance):
        return None
    message = (
        f"clean accuracy is {accuracy:.1%} on {len(labels):,} samples, "
        f"no better than chance ({chance:.1%})"
    )
    if allow_chance or len(labels) < _MIN_SAMPLES_FOR_CHANCE_ERROR:
        return f"{message}, so the robust accuracy is meaningless"
    raise InputError(
        f"{message}; check the weights, the order of the labels and that normalization is "
        "inside the model, or pass --allow-chance (allow_chance=True)"
    )


def check_multiple_classes(labels: Tensor) -> str | None:
    """Return a warning if all `labels` are equal, since a constant model would then score 100%."""
    if len(labels.unique()) > 1:
        return None
    return (
        f"all {len(labels):,} evaluated samples have label {int(labels[0])}, so a constant model "
        "would score 100%; evaluate on samples of at least two classes"
    )


def has_faulty_gradients(results: ResultAccumulator) -> bool:
    """Return whether any robust sample had a zero, non-finite or incorrect gradient."""
    return any(_count_faulty_gradients(results).values())


def report_faulty_gradients(results: ResultAccumulator, has_surrogate: bool) -> None:
    """Add a warning to `results` for each kind of faulty gradient among robust samples."""
    advice = f"an attack that is designed for this model may be stronger, so {SURROGATE_ADVICE}"
    if has_surrogate:
        advice = "the result depends on the quality of the surrogate"
    for fault, count in _count_faulty_gradients(results).items():
        if count:
            results.warnings.append(
                f"the gradient {fault} for {count} of the samples counted as robust; {advice}"
            )
        if count > _MAX_FAULTY_GRADIENT_FRACTION * results.sample_count:
            results.is_reliable = False


def report_reference_mismatch(context: EvaluationContext, results: ResultAccumulator) -> None:
    """Mark `results` as unreliable if the attacks used an inaccurate conversion of the model."""
    if context.has_reference_mismatch:
        results.is_reliable = False
        results.warnings.append(
            "the attacks used a PyTorch conversion whose outputs on this data differ from those "
            "of the model's own runtime, so they may be too weak"
        )


def report_statefulness(context: EvaluationContext, results: ResultAccumulator) -> None:
    """Mark `results` as unreliable if the model's outputs depend on its earlier queries."""
    if context.detect_statefulness():
        results.is_reliable = False
        results.warnings.append(
            "the model is stateful: its output for an input depends on earlier queries, so an "
            "attacker who sends other queries may succeed far more often; evaluate the "
            "classifier without its state"
        )


def compute_accuracy_drop(context: EvaluationContext, results: ResultAccumulator) -> float:
    """Return the accuracy that attacks have removed so far."""
    initial = zero_minority_correctness(context.clean.correctness[: results.sample_count])
    return float(initial.mean()) - results.accuracy


def report_failed_transfer(context: EvaluationContext, results: ResultAccumulator) -> None:
    """Mark `results` as unreliable if attacks succeed on a faithful proxy but not on the model."""
    success_count = round(compute_accuracy_drop(context, results) * results.sample_count)
    min_count = max(_MIN_PROXY_SUCCESS_COUNT, _MIN_PROXY_SUCCESS_FRACTION * results.sample_count)
    for name, mask in results.proxy_successes.items():
        count = int((mask & results.is_robust).sum())
        # An approximation of a robust model is often much less robust than the model.
        max_ratio = 0 if name in _APPROXIMATE_PROXY_NAMES else _MAX_FAILED_TRANSFER_RATIO
        if count >= min_count and success_count <= max_ratio * count:
            results.is_reliable = False
            results.warnings.append(
                f"attacks succeeded on only {success_count} samples, although the proxy {name}, "
                f"which agrees with the model on clean inputs, misclassifies {count} others under "
                "attack; the model may be stateful or mask its gradients, so the robust accuracy "
                "may be far too high"
            )
            return


def report_gradient_masking(results: ResultAccumulator, black_box_success_count: int) -> None:
    """Mark `results` as unreliable if a black-box attack outperformed the gradient attacks."""
    # A single success is more often a near miss of the gradient attacks than a sign of masking.
    if black_box_success_count > max(1, MAX_BLACK_BOX_SUCCESS_FRACTION * results.sample_count):
        results.is_reliable = False
        results.warnings.append(
            "the model masks its gradients: a black-box attack succeeded on "
            f"{black_box_success_count} samples on which gradient attacks failed, so an adaptive "
            "attack may lower the accuracy further"
        )


def report_escalation(
    results: ResultAccumulator, accuracy_before: float, max_drop: float, is_randomized: bool
) -> None:
    """Mark `results` as unreliable if the audit lowered the accuracy by more than `max_drop`."""
    # A single success is more often a near miss of the gradient attacks than a sign of masking.
    max_drop = max(max_drop, 1.5 / results.sample_count)
    if is_randomized:
        max_drop += _MAX_DROP_FROM_SAMPLING
    if accuracy_before - results.accuracy > max_drop:
        results.is_reliable = False
        results.warnings.append(
            "the model masks its gradients: attacks that bypass its scores or gradients lowered "
            f"the accuracy from {accuracy_before:.1%} to {results.accuracy:.1%}, so an adaptive "
            "attack may lower it further"
        )


def _count_faulty_gradients(results: ResultAccumulator) -> dict[str, int]:
    has_no_other_fault = ~(results.has_zero_gradient | results.has_nonfinite_gradient)
    masks = {
        "was zero": results.has_zero_gradient,
        "was not finite": results.has_nonfinite_gradient,
        "may be incomplete or wrong": has_no_other_fault & results.failed_gradient_check,
    }
    return {fault: int((mask & results.is_robust).sum()) for fault, mask in masks.items()}
