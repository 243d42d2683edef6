"""Plain-text descriptions of runs and evaluations."""

from collections.abc import Mapping
from pathlib import Path
from textwrap import shorten
from typing import Any

from toughen.attacks import ENSEMBLES
from toughen.reports.findings import (
    SINGLE_ATTACK_CAUTION,
    UNRELIABLE_CAUTION,
    describe_attacks,
    describe_optional_findings,
    describe_samples,
    format_interval,
    format_robust_accuracy,
)
from toughen.reports.threat_text import (
    describe_table_columns,
    describe_threat,
    format_eps,
    format_threat,
)
from toughen.settings.recipe import BUDGETS
from toughen.storage.records import (
    DataRecord,
    EpochRecord,
    EvaluationRecord,
    GuardEventRecord,
    RunRecord,
    SettingsMapping,
)

MAX_LISTED_CLASSES = 20


def format_duration(seconds: float) -> str:
    """Return `seconds` as M:SS or H:MM:SS."""
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def format_long_duration(minutes: float) -> str:
    """Return `minutes` rounded to whole minutes, hours or days, with the unit."""
    hours = minutes / 60
    if minutes < 1.5:
        return "a minute"
    if minutes < 100:
        return f"{minutes:.0f} minutes"
    if hours < 100:
        return f"{hours:.0f} hours"
    return f"{hours / 24:,.0f} days"


def format_sentence(text: str) -> str:
    """Return `text` with an uppercase first letter and a final period."""
    return f"{text[0].upper()}{text[1:]}."


def describe_run(record: RunRecord, directory: Path) -> list[str]:
    """Return aligned lines with a run's data, model, hyperparameters, device and directory."""
    return _align_rows(describe_run_settings(record) | {"directory": str(directory)})


def describe_run_settings(record: RunRecord) -> dict[str, str]:
    """Return the content of `describe_run` by label."""
    recipe, data = record["recipe"], record["data"]
    schedule = _describe_schedule(recipe["schedule"])
    hyperparameters = {key: value for key, value in recipe["method"].items() if key != "name"}
    remedies = [f"{name} ({_format_values(values)})" for name, values in recipe["remedy"].items()]
    [unit] = [unit for unit in BUDGETS if recipe.get(unit)]
    budget = f"{recipe[unit]:,g} {unit.removesuffix('s') if recipe[unit] == 1 else unit}"
    class_names = ", ".join(data["class_names"] or ["by index"])
    rows = {
        "data": _describe_splits(data),
        "extra data": _describe_extra_data(record),
        "classes": shorten(class_names, 200, placeholder=" ..."),
        "samples": _describe_sample_format(record),
        **describe_table_columns(recipe["data"]),
        "model": _describe_model(record),
        "threat": format_threat(recipe["threat"], is_table="columns" in recipe["data"]),
        "method": f"{recipe['method']['name']} ({_format_values(hyperparameters)})",
        "loss": _describe_loss_terms(recipe.get("loss", {})),
        "remedies": "; ".join(remedies) or "none",
        "guard": "on" if recipe["guard"]["enabled"] else "off",
        "optimizer": _describe_optimizer(recipe["optimizer"]),
        "schedule": f"{schedule}; {_format_values(recipe['augment'])}",
        "clean limit": _describe_clean_limit(recipe.get("max_clean_drop")),
        "budget": f"{budget}, batch size {recipe['batch_size']}, seed {recipe['seed']}",
        "device": _describe_device(record),
    }
    return {label: text for label, text in rows.items() if text}


def describe_repeat_settings(record: RunRecord, step_count: int) -> str:
    """Return the settings that reproduce a run limited by minutes, which ran `step_count` steps."""
    recipe = record["recipe"]
    text = (
        f"to repeat it by step count, replace --minutes with: --set model={recipe['model']} "
        f"steps={step_count} validation.size={recipe['validation']['size']}"
    )
    if "extra_data" in record:
        return f"{text} (only approximately: the extra samples and labels depend on the budget)"
    return text


def describe_accuracies(epoch: EpochRecord) -> str:
    """Return the validation accuracies of `epoch`, or an empty string if it has none."""
    if "clean_accuracy" not in epoch:
        return ""
    return (
        f"clean {epoch['clean_accuracy']:.1%}  FGSM {epoch['fgsm_accuracy']:.1%}  "
        f"PGD-10 {epoch['pgd_accuracy']:.1%}"
    )


def describe_guard_changes(record: RunRecord) -> str | None:
    """Return a warning that the run deviates from its method, or None if the guard never acted."""
    if not record["guard_events"]:
        return None
    return f"the guard altered this run, so it is not pure {record['recipe']['method']['name']}"


def describe_guard_event(event: GuardEventRecord) -> str:
    """Return what the guard detected and how it responded."""
    return (
        f"{event['kind']} at step {event['step']:,}: {event['saw']}; "
        f"rolled back to step {event['back_to_step']:,} and {event['did']}"
    )


def describe_evaluation(evaluation: EvaluationRecord, detailed: bool = False) -> list[str]:
    """Return aligned lines with an evaluation's results, followed by its warnings.

    Args:
        evaluation: The results.
        detailed: Whether to add the accuracies by attack, eps and class, and the cost.
    """
    clean = f"{evaluation['clean_accuracy']:.2%}"
    robust = format_robust_accuracy(evaluation, evaluation["robust_accuracy"])
    if evaluation["reliable"]:
        clean += f"  ({format_interval(evaluation['clean_interval'])})"
        robust += f"  ({format_interval(evaluation['robust_interval'])})"
    else:
        robust += f"  UNRELIABLE: {UNRELIABLE_CAUTION}"
    rows = {
        "test samples": describe_samples(evaluation),
        "attacks": f"{describe_attacks(evaluation)}, at {describe_threat(evaluation)}",
        "clean accuracy": clean,
        "robust accuracy": robust,
        **describe_optional_findings(evaluation),
    }
    if (decibels := evaluation["signal_to_noise"]) is not None:
        rows["signal to noise"] = (
            f"{decibels:.1f} dB for the median clip, under the largest perturbation"
        )
    if evaluation["attacks"] not in ENSEMBLES:
        rows["caution"] = SINGLE_ATTACK_CAUTION
    if detailed:
        rows |= _describe_details(evaluation)
    return _align_rows(rows) + [f"warning: {warning}" for warning in evaluation["warnings"]]


def _describe_splits(data: DataRecord) -> str:
    text = (
        f"{data['name']}: {data['train_samples']:,} for training, "
        f"{data['validation_samples']:,} for validation, {data['classes']} classes"
    )
    if data["has_made_test"]:
        text += f"; {data['test_samples']:,} held out for testing"
    return text


def _describe_sample_format(record: RunRecord) -> str:
    data, settings = record["data"], record["recipe"]["data"]
    text = " x ".join(map(str, data["shape"]))
    if sample_rate := settings["rate"]:
        text += f" at {sample_rate:,} Hz"
    if cropped_fraction := data.get("cropped_fraction"):
        text += f"; {cropped_fraction:.1%} of the image area is cropped on average (data.size)"
    if value_range := settings.get("value_range"):
        text += f"; pixel values {value_range[0]:g} to {value_range[1]:g} are scaled to 8 bits"
    return text


def _describe_extra_data(record: RunRecord) -> str | None:
    if (extra := record.get("extra_data")) is None:
        return None
    text = (
        f"{extra['samples']:,} of {extra['available_samples']:,} samples in {extra['source']}, "
        f"{record['recipe']['extra_data']['fraction']:.0%} of each batch; "
        f"{extra['model_labelled_samples']:,} model-labelled; {extra['excluded_samples']:,} left "
        "out as copies or near-duplicates of validation or test samples"
    )
    if "labeler_accuracy" in extra:
        text += f"; labeler {extra['labeler_accuracy']:.1%} accurate on validation"
    return text


def _describe_schedule(settings: SettingsMapping) -> str:
    keys = (
        ("warmup", "eps_delay", "eps_ramp") if settings.get("eps_delay") else ("warmup", "eps_ramp")
    )
    return f"{settings['shape']} ({', '.join(f'{key} {settings[key]:g}' for key in keys)})"


def _describe_clean_limit(max_clean_drop: float | None) -> str | None:
    if max_clean_drop is None:
        return None
    return f"clean accuracy may drop by at most {100 * max_clean_drop:g} points"


def _describe_model(record: RunRecord) -> str:
    parts = [record["recipe"]["model"], f"{record['parameters']:,} parameters"]
    if record["fine_tuned"]:
        parts.append("pretrained")
    if record["has_new_head"]:
        parts.append("new head")
    if input_size := record["recipe"].get("input_size"):
        parts.append(f"input_size {input_size} instead of its native size")
    return ", ".join(parts)


def _describe_optimizer(settings: SettingsMapping) -> str:
    name = settings["name"]
    learning_rates = f"lr {settings['lr']:g}"
    if name.startswith("muon"):
        auxiliary_name = name.partition("-")[2] or "sgd"
        learning_rates = (
            f"lr {settings['muon_lr']:g} on kernels, "
            f"{auxiliary_name} at {settings['lr']:g} on the rest"
        )
    return f"{name}, {learning_rates}, EMA {settings['averaging']:g}"


def _describe_device(record: RunRecord) -> str:
    hardware, execution = record["hardware"], record["fast_path"]
    parts = [hardware["gpu"] or record["device"], execution["precision"]]
    if execution["channels_last"]:
        parts.append("channels-last")
    if execution["compile"]:
        parts.append("compiled")
    if execution.get("capture"):
        parts.append("CUDA graph")
    if hardware["ranks"] > 1:
        parts.append(f"{hardware['ranks']} ranks")
    return ", ".join(parts)


def _describe_details(evaluation: EvaluationRecord) -> dict[str, str]:
    rows = describe_table_columns(evaluation.get("data_settings", {}))
    for attack, accuracy in evaluation["accuracy_after"].items():
        rows[f"  after {attack}"] = format_robust_accuracy(evaluation, accuracy)
    for point in evaluation["curve"]:
        label = f"  at eps {format_eps(evaluation, point['eps'])}"
        rows[label] = format_robust_accuracy(evaluation, point["robust_accuracy"])
    per_class, worst_class = evaluation["per_class"], evaluation["worst_class"]
    robust_by_class = {
        name: format_robust_accuracy(evaluation, result["robust_accuracy"], digits=1)
        for name, result in per_class.items()
    }
    if len(per_class) <= MAX_LISTED_CLASSES:
        for name, result in per_class.items():
            rows[f"  class {name}"] = (
                f"{robust_by_class[name]} robust, {result['clean_accuracy']:.1%} clean, "
                f"of {result['samples']:,}"
            )
    return rows | {
        "worst class": f"{worst_class}, {robust_by_class[worst_class]} robust",
        "max perturbation": f"{evaluation['largest_perturbation']:.6g}",
        "cost": f"{evaluation['forward_passes']:,} forward and {evaluation['backward_passes']:,} "
        f"backward passes in {format_duration(evaluation['seconds'])}",
    }


def _describe_loss_terms(settings: Mapping[str, Any]) -> str:
    keys = []
    if settings.get("clean_weight"):
        keys.append("clean_weight")
    if settings.get("consistency"):
        keys += ["consistency", "divergence", "consistency_warmup"]
    if settings.get("teacher_weight"):
        keys += ["teacher_weight", "teacher_temperature"]
    if not keys:
        return "the method's"
    return f"the method's, with {_format_values({key: settings[key] for key in keys})}"


def _format_values(values: Mapping[str, object]) -> str:
    return ", ".join(f"{key} {str(value).lower()}" for key, value in values.items())


def _align_rows(rows: dict[str, str]) -> list[str]:
    width = max(map(len, rows))
    return [f"{label:<{width}}  {text}" for label, text in rows.items()]
