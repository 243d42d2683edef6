"""The life cycle of a run: creation or resumption, training, and its two test evaluations."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from torch import nn

from toughen.data.leakage import compute_test_fingerprint, exclude_training_samples
from toughen.errors import InputError
from toughen.evaluation import run_evaluation
from toughen.evaluation.provenance import ModelOrigin, list_setting_flags
from toughen.parallel import process_group
from toughen.runtime.hardware import can_compile, describe_hardware
from toughen.runtime.network import ExecutionOptions, estimate_minutes
from toughen.settings.evaluation import EvaluationSettings
from toughen.storage.files import read_tensors
from toughen.storage.records import InitialValidationRecord, RunRecord
from toughen.storage.run_directory import RunDirectory
from toughen.training.budget import MIN_TEST_SAMPLE_COUNT
from toughen.training.clean_drop import describe_validation_overlap
from toughen.training.plan import TrainingPlan
from toughen.training.record import hash_custom_code, write_run_description
from toughen.training.session import TrainingSession
from toughen.training.trainer import Callback, EpochCallback
from toughen.training.validation import PASSES_PER_VALIDATION_SAMPLE

INITIAL_EVALUATION, FINAL_EVALUATION = "before", "closing"  # file stems in evaluations/
INITIAL_EVALUATION_TIME_FRACTION = 0.05  # of a budget in minutes


@dataclass(frozen=True, kw_only=True)
class Reporters:
    """The outputs of a run besides its stored files. `api` supplies them from `reports`.

    Attributes:
        progress_bar: Receives the trainer's events.
        print_lines: Prints messages on standard error.
        on_attack: Receives an attack's name, its finished and total work, and the accuracy so far.
        describe_run: Returns the lines that summarize a run's settings.
        open_tensorboard_log: Opens a log in a directory, from a step onward.
        draw_curves: Writes the plot of the learning curves.
        epoch_callback: The user's function of each epoch's record.
    """

    progress_bar: Callback
    print_lines: Callable[[Iterable[str]], None]
    on_attack: Callable[[str, int, int, float], None]
    describe_run: Callable[[RunRecord, Path], Sequence[str]]
    open_tensorboard_log: Callable[[Path, int], AbstractContextManager[EpochCallback]]
    draw_curves: Callable[[RunDirectory], None]
    epoch_callback: EpochCallback | None


def start_run(
    plan: TrainingPlan,
    directory: RunDirectory,
    reporters: Reporters,
    *,
    start_time: float,
    source: str | None,
    weights: str | Path | None,
) -> nn.Module:
    """Create a run in `directory`, and train it to the end.

    Args:
        plan: From `plan_training`.
        directory: An unused directory.
        reporters: The run's outputs.
        start_time: The `time.monotonic` value from which a budget in minutes counts.
        source: Where the data can be loaded from again, or None if it is in memory.
        weights: The checkpoint that the run starts from, for its record.

    Returns:
        The model of the best epoch.

    Raises:
        InputError: If `directory` is in use.
        JobError: If training fails.
    """
    session = TrainingSession(plan, directory, start_time)
    with directory.hold_lock():
        directory.check_unused()  # another process may have used it since the caller checked
        with directory.initialize():
            session.save()
            write_run_description(directory, plan, source, weights)
        return _finish_run(session, reporters, messages=[])


def resume_run(
    plan: TrainingPlan, directory: RunDirectory, reporters: Reporters, *, start_time: float
) -> nn.Module:
    """Train the run in `directory` from its checkpoint to the end.

    Args:
        plan: From `plan_resumed_training`.
        directory: The run's directory.
        reporters: The run's outputs.
        start_time: The `time.monotonic` value from which the remaining minutes count.

    Returns:
        The model of the best epoch.

    Raises:
        InputError: If the run is in use or corrupt, or its validation split or code has changed.
        JobError: If training fails.
    """
    record, messages = directory.read_record(), []
    _check_plan_matches_record(plan, record, directory)
    if describe_hardware(plan.device) == record["hardware"]:
        stored = ExecutionOptions.from_record(record["fast_path"])
        execution = replace(stored, compile=stored.compile and can_compile(plan.device))
        plan = replace(plan, execution=execution)
    else:
        precision = plan.execution.precision
        messages.append(f"the hardware has changed; continuing in {precision} on {plan.device}")
    session = TrainingSession(plan, directory, start_time)
    with directory.hold_lock():
        directory.remove_temporary_files()
        session.restore()
        messages.append(f"resuming at step {session.progress.step:,}")
        return _finish_run(session, reporters, messages)


@process_group.run_on_main_process
def find_unused_directory(plan: TrainingPlan) -> RunDirectory:
    """Return the first of `runs/DATA-MODEL-METHOD-N` that does not exist."""
    model_name = plan.recipe.model.rpartition(":")[2]
    stem = re.sub(r"\W+", "-", f"{plan.data.name}-{model_name}-{plan.recipe.method['name']}")
    paths = (Path("runs") / f"{stem}-{number}" for number in count(1))
    return RunDirectory(next(path for path in paths if not path.exists()))


def _check_plan_matches_record(
    plan: TrainingPlan, record: RunRecord, directory: RunDirectory
) -> None:
    fingerprint = compute_test_fingerprint(plan.validation)
    stored_fingerprint = record["data"].get("validation_set", fingerprint)
    if fingerprint != stored_fingerprint:
        raise InputError(
            f"the validation split's fingerprint {fingerprint} does not match "
            f"{stored_fingerprint} in {directory.record}; pass the original data"
        )
    digests = hash_custom_code(plan)
    for name, stored_digest in record.get("custom_code", {}).items():
        if digests.get(name, stored_digest) != stored_digest:
            raise InputError(
                f"the code of {name} has changed since {directory.path} began; "
                "restore it, or train a new run"
            )


def _finish_run(session: TrainingSession, reporters: Reporters, messages: list[str]) -> nn.Module:
    plan, directory, budget = session.plan, session.directory, session.budget
    record = directory.read_record()
    reporters.print_lines([*reporters.describe_run(record, directory.path), *messages])
    with ExitStack() as stack:
        loggers: list[EpochCallback] = []
        if plan.recipe.runtime.tensorboard and process_group.is_main_process():
            log = reporters.open_tensorboard_log(directory.tensorboard, session.progress.step)
            loggers.append(stack.enter_context(log))
        if reporters.epoch_callback is not None:
            loggers.append(reporters.epoch_callback)
        if record["fine_tuned"] and session.progress.step == 0:
            _measure_initial_model(session, reporters)
        session.label_extra_data(reporters.print_lines)
        session.train(reporters.progress_bar, loggers)
    best_model = session.get_best_model()
    limit = budget.limit_test_sample_count(plan.recipe.closing.limit)
    _evaluate(session, best_model, FINAL_EVALUATION, limit, budget.deadline, reporters)
    # The plot is written last, so its presence marks a complete run.
    process_group.run_on_main_process(reporters.draw_curves)(directory)
    return best_model


def _measure_initial_model(session: TrainingSession, reporters: Reporters) -> None:
    plan, directory = session.plan, session.directory
    validation = session.validate_initial_model()
    _store_initial_validation(directory, validation)
    limit, deadline = _limit_initial_evaluation(plan)
    _evaluate(session, session.get_best_model(), INITIAL_EVALUATION, limit, deadline, reporters)
    test = directory.read_evaluation(INITIAL_EVALUATION)
    if plan.recipe.max_clean_drop is None or test is None:
        return
    if warning := describe_validation_overlap(validation, test):
        reporters.print_lines([warning])


@process_group.run_on_main_process
def _store_initial_validation(directory: RunDirectory, metrics: InitialValidationRecord) -> None:
    directory.write_record(directory.read_record() | {"initial_validation": metrics})


def _limit_initial_evaluation(plan: TrainingPlan) -> tuple[int, float | None]:
    """Return the sample count and the deadline for evaluating the initial model."""
    limit = plan.recipe.closing.limit
    if plan.recipe.minutes is None:
        return limit, None
    minutes = INITIAL_EVALUATION_TIME_FRACTION * plan.recipe.minutes
    sample_minutes = estimate_minutes(plan.flops * PASSES_PER_VALIDATION_SAMPLE, plan.device)
    max_sample_count = max(int(minutes / sample_minutes), MIN_TEST_SAMPLE_COUNT)
    return min(limit, max_sample_count), time.monotonic() + 60 * minutes


def _evaluate(
    session: TrainingSession,
    model: nn.Module,
    name: str,
    limit: int,
    deadline: float | None,
    reporters: Reporters,
) -> None:
    """Evaluate `model` on up to `limit` test samples, and store the result as `name`."""
    plan, recipe = session.plan, session.plan.recipe
    if plan.data.test is None or not recipe.closing.limit:
        return
    try:
        tensors, _ = read_tensors(session.directory.trained_on)
        samples = exclude_training_samples(plan.data, tensors["digests"].numpy())
    except InputError as error:
        reporters.print_lines([f"there is no test accuracy: {error}"])
        return
    settings = EvaluationSettings(
        attacks=recipe.closing.attacks,
        limit=process_group.broadcast_object(limit),
        seed=recipe.seed,
        allow_chance=True,
    )
    result = run_evaluation(
        model,
        samples.split,
        plan.method.threat,
        settings,
        class_names=plan.data.classes,
        progress=reporters.on_attack,
        deadline=deadline,
    )
    result = result.with_leakage_check(samples)
    record = session.directory.read_record()
    if name == FINAL_EVALUATION:
        result = result.with_origin(plan.data.name, "best", session.progress.best_epoch)
        origin = ModelOrigin.from_run(session.directory, "best")
    else:
        result = result.with_origin(plan.data.name)
        origin = ModelOrigin.from_initial_model(record)
    result = result.with_provenance(
        model=origin,
        data=None if plan.data.has_separate_test else record["data"]["source"],
        flags=list_setting_flags(settings) | {"limit": result.samples},
    )
    session.directory.add_evaluation(result.to_record(), name)
