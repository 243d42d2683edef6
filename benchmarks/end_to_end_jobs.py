"""Each of toughen's jobs, implemented with the CLI, the Python API and a baseline.

A job is created in the working directory, for a scale of 1 or 10.
"""

import json
import math
import shutil
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import baselines
import torch
from common import measure_seconds
from held_out_workloads import (
    BATCH_SIZE,
    IMAGE_SIZE,
    NUM_CLASSES,
    SAMPLE_RATE,
    write_arrays,
    write_class_directories,
    write_csv_manifest,
    write_parquet,
)
from peer_attacks import PEER_ATTACKS, measure_peer_robustness
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor

import toughen
from toughen.cli import main
from toughen.data import load_data
from toughen.exporters import FORMATS
from toughen.methods import METHODS
from toughen.runtime.rng import generate_permutation

CNN, TRANSFORMER = "held_out_workloads:build_cnn", "held_out_workloads:Transformer"
EPS = 4 / 255
MINIMAL_EVALUATION = {"closing.limit": 0, "validation.size": 16}
Timer = Callable[[], float]  # runs one implementation of a job, and returns its seconds


@dataclass(frozen=True, kw_only=True)
class Job:
    cli: Timer | None = None
    api: Timer
    baseline: Timer | None = None


def _make_cli_timer(*arguments: object) -> Timer:
    return partial(measure_seconds, _run_cli, *arguments)


def _run_cli(*arguments: object) -> None:
    argv = list(map(str, arguments))
    if exit_status := main(argv):
        raise RuntimeError(f"toughen {' '.join(argv)} exited with status {exit_status}")


def _format_settings(settings: dict[str, Any]) -> list[str]:
    return ["--set", *(f"{key}={json.dumps(value)}" for key, value in settings.items())]


@cache
def _get_data_path() -> Path:
    return write_arrays(Path("arrays.npz"), 4000)


@cache
def _get_trained_run(model_name: str, steps: int = 80) -> Path:
    settings = {"steps": steps, "batch_size": BATCH_SIZE, "threat.eps": EPS, "closing.limit": 2}
    run = toughen.train(
        model_name,
        _get_data_path(),
        settings=MINIMAL_EVALUATION | settings,
        out=mkdtemp(dir="."),
        progress=False,
    )
    return run.path


@cache
def _get_finished_study() -> Path:
    Path("study.toml").write_text("evaluation.limit = 4")
    flags = _format_settings({"model": CNN, "steps": 4, "validation.size": 16})
    with redirect_stdout(sys.stderr):
        _run_cli("study", "study.toml", "--data", _get_data_path(), "--model", CNN, *flags)
    return Path("studies/study")


def make_method_job(method_name: str, model_name: str, scale: int) -> Job:
    """The API and the baseline time only the training steps. The CLI times a whole run."""
    step_count = scale * math.ceil(20 / METHODS[method_name](toughen.Threat()).pass_count)
    settings = MINIMAL_EVALUATION | {
        "model": model_name,
        "method": method_name,
        "steps": step_count,
        "batch_size": BATCH_SIZE,
    }
    data_path, flags = _get_data_path(), _format_settings(settings)
    return Job(
        cli=_make_cli_timer("train", "--data", data_path, "--recipe", "atss-paper", *flags),
        api=partial(_time_toughen_steps, data_path, settings),
        baseline=partial(_time_baseline_steps, data_path, settings),
    )


def _time_toughen_steps(data_path: Path, settings: dict[str, Any]) -> float:
    [epoch] = toughen.train(None, data_path, recipe="atss-paper", settings=settings).history
    return epoch["step"] * BATCH_SIZE / epoch["images_per_second"]


def _time_baseline_steps(data_path: Path, settings: dict[str, Any]) -> float:
    split = load_data(data_path).train
    model = toughen.models.build(settings["model"], split.inputs.shape[1:], NUM_CLASSES)
    batches = torch.randperm(len(split)).split(BATCH_SIZE)[: settings["steps"]]
    return measure_seconds(
        baselines.train_model, settings["method"], model, split.inputs, split.labels, batches
    )


def make_attack_job(attack_name: str, model_name: str, sample_count: int, scale: int) -> Job:
    run_directory, limit = _get_trained_run(model_name), scale * sample_count
    load_inputs = partial(_load_attack_inputs, run_directory, model_name, _get_data_path(), limit)
    flags = ("--model", model_name, "--attacks", attack_name, "--limit", limit, "--allow-chance")
    return Job(
        cli=_make_cli_timer("eval", run_directory, *flags),
        api=partial(_time_toughen_attack, attack_name, load_inputs),
        baseline=partial(_time_baseline_attack, attack_name, load_inputs),
    )


def _load_attack_inputs(
    run_directory: Path, model_name: str, data_path: Path, sample_count: int
) -> tuple[nn.Module, Tensor, Tensor]:
    """Return the model, and the test samples that `toughen eval --limit` selects."""
    test = load_data(data_path).test
    samples = test[generate_permutation(len(test), 0, "subset")[:sample_count]]
    return toughen.load(run_directory, model_name), samples.inputs / 255, samples.labels


def _time_toughen_attack(name: str, load_inputs: Callable[[], tuple[Any, ...]]) -> float:
    model, x, y = load_inputs()
    threat = toughen.Threat(eps=EPS)
    return measure_seconds(toughen.evaluate, model, (x, y), threat, attacks=name, allow_chance=True)


def _time_baseline_attack(name: str, load_inputs: Callable[[], tuple[Any, ...]]) -> float:
    model, x, y = load_inputs()
    name = "autoattack" if name == "fast" else name
    library = "pyautoattack" if ("pyautoattack", name) in PEER_ATTACKS else "torchattacks"
    threat = toughen.Threat(eps=EPS)
    return measure_seconds(measure_peer_robustness, library, name, model, x, y, threat)


def make_data_job(
    scale: int,
    *,
    file_name: str,
    sample_count: int,
    write: Callable[[Path, int], Path],
    open_dataset: Callable[[Path], Dataset],
    model_name: str = CNN,
    is_dataset_object: bool = False,
) -> Job:
    """Time the first load, with an empty cache, and one epoch of ATSS.

    toughen's time also includes its checks, a minimal validation and the run's files.
    """
    path = write(Path(f"{scale}-{file_name}"), scale * sample_count)
    create_dataset = partial(open_dataset, path)
    dataset = create_dataset()
    source = dataset if is_dataset_object else path
    train_count = len(load_data(source).train) - MINIMAL_EVALUATION["validation.size"]
    batch_size = min(BATCH_SIZE, train_count)
    step_count = train_count // batch_size
    settings = MINIMAL_EVALUATION | {"steps": step_count, "batch_size": batch_size}
    settings["threat.eps"] = EPS
    flags = ("--model", model_name, "--recipe", "atss-paper", *_format_settings(settings))
    train = partial(toughen.train, recipe="atss-paper", settings=settings)
    return Job(
        cli=None if is_dataset_object else _make_cli_timer("train", "--data", path, *flags),
        api=partial(measure_seconds, train, model_name, source),
        baseline=partial(
            _time_baseline_epoch,
            model_name,
            dataset[0][0].shape,
            create_dataset,
            batch_size,
            step_count,
        ),
    )


def _time_baseline_epoch(model_name: str, shape: torch.Size, *arguments: Any) -> float:
    model = toughen.models.build(model_name, shape, NUM_CLASSES, rate=SAMPLE_RATE)
    return measure_seconds(baselines.train_epoch, model, *arguments)


def make_export_job(format_name: str, scale: int) -> Job:
    """The wider network has nine times as many weights."""
    run_directory = _get_trained_run("compact-32" if scale == 1 else "compact-96", steps=1)
    return Job(
        cli=_make_cli_timer("export", run_directory, "--format", format_name),
        api=partial(measure_seconds, toughen.export, run_directory, formats=format_name),
        baseline=partial(measure_seconds, _export_with_baseline, format_name, run_directory),
    )


def _export_with_baseline(format_name: str, run_directory: Path) -> None:
    baselines.export_model(format_name, toughen.load(run_directory), torch.rand(8, 3, *IMAGE_SIZE))


def make_report_job(kind: str, scale: int) -> Job:
    """`scale` multiplies a run's attacked samples, an evaluation's classes or a study's rows."""
    path, sample_count = _get_trained_run(CNN), 20 * scale
    if kind == "evaluation":
        path = _write_scaled_evaluation(path, scale)
    elif kind == "study":
        path = _write_scaled_study(scale)
    return Job(
        cli=_make_cli_timer("report", path, "--model", CNN, "--samples", sample_count),
        api=partial(measure_seconds, toughen.report, path, CNN, samples=sample_count),
    )


def _write_scaled_evaluation(run_directory: Path, scale: int) -> Path:
    summary, path = toughen.Run(run_directory).test, Path(f"{scale}.json")
    class_result = summary["per_class"][summary["worst_class"]]
    summary["per_class"] |= {str(label): class_result for label in range(NUM_CLASSES * scale)}
    path.write_text(json.dumps(summary))
    return path


def _write_scaled_study(scale: int) -> Path:
    directory = shutil.copytree(_get_finished_study(), Path(f"{scale}-study"))
    record = json.loads((directory / "study.json").read_text())
    record["rows"] = [
        row | {"labels": {"copy": str(index)}} for row in record["rows"] for index in range(scale)
    ]
    (directory / "study.json").write_text(json.dumps(record))
    return directory


_ATTACK_SAMPLE_COUNTS = {"fgsm": 50, "pgd-10": 30, "cw-20": 20, "apgd-ce": 4, "apgd-dlr": 4}
_ATTACK_SAMPLE_COUNTS |= dict.fromkeys(("apgd-t", "fab-t", "square", "autoattack", "fast"), 1)
_DATA_SOURCES: dict[str, dict[str, Any]] = {
    "images": {
        "file_name": "images",
        "sample_count": 500,
        "write": partial(write_class_directories, suffix=".jpg"),
        "open_dataset": partial(ImageFolder, transform=pil_to_tensor),
    },
    "CSV": {
        "file_name": "csv",
        "sample_count": 500,
        "write": write_csv_manifest,
        "open_dataset": baselines.open_csv_manifest,
    },
    "npz": {
        "file_name": "data.npz",
        "sample_count": 500,
        "write": write_arrays,
        "open_dataset": baselines.open_arrays,
    },
    "Parquet": {
        "file_name": "data.parquet",
        "sample_count": 500,
        "write": write_parquet,
        "open_dataset": baselines.open_parquet,
    },
    "audio": {
        "file_name": "audio",
        "sample_count": 100,
        "write": partial(write_class_directories, suffix=".flac"),
        "open_dataset": partial(baselines.open_class_directories, decode=baselines.decode_audio),
        "model_name": "speech-gru",
    },
    "video": {
        "file_name": "video",
        "sample_count": 30,
        "write": partial(write_class_directories, suffix=".mp4"),
        "open_dataset": partial(baselines.open_class_directories, decode=baselines.decode_video),
        "model_name": "video-gru",
    },
}
_DATA_SOURCES["Dataset"] = _DATA_SOURCES["images"] | {
    "file_name": "dataset",
    "is_dataset_object": True,
}
JOB_FACTORIES: dict[str, Callable[[int], Job]] = {
    **{f"method {name}": partial(make_method_job, name, CNN) for name in METHODS},
    "method atss, transformer": partial(make_method_job, "atss", TRANSFORMER),
    **{
        f"attack {name}": partial(make_attack_job, name, CNN, sample_count)
        for name, sample_count in _ATTACK_SAMPLE_COUNTS.items()
    },
    "attack pgd-10, transformer": partial(make_attack_job, "pgd-10", TRANSFORMER, 30),
    **{f"data {name}": partial(make_data_job, **source) for name, source in _DATA_SOURCES.items()},
    **{
        f"export {name}": partial(make_export_job, name)
        for name in FORMATS
        if FORMATS[name].is_default
    },
    **{f"report {kind}": partial(make_report_job, kind) for kind in ("run", "evaluation", "study")},
}
