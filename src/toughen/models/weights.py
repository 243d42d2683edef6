"""Loads a checkpoint into a model, completely or not at all."""

import argparse
import pickle
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from toughen.errors import InputError
from toughen.models.head import Head, find_head, find_parallel_heads, resize_classifier
from toughen.models.metadata import ModelMetadata, attach_metadata
from toughen.models.pretrained import INPUT_SIZE_KEY, find_pretrained, set_input_size
from toughen.models.state_dict_keys import rename_keys
from toughen.settings.threat import ThreatSettings
from toughen.storage.files import read_tensors
from toughen.storage.run_directory import RunDirectory

# The keys under which training scripts commonly store a state dict.
_STATE_DICT_KEYS = (
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "net",
    "network",
    "weights",
)
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
# Training scripts store their arguments and best scores beside the weights. These run no code.
_SAFE_GLOBALS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),  # its name under NumPy 1
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]


def read_weights(path: str | Path) -> tuple[dict[str, Tensor], ModelMetadata | None]:
    """Read a safetensors file or a weights-only PyTorch file.

    Returns:
        The state dict, and the model's metadata if toughen wrote the file.

    Raises:
        InputError: If the file is missing or corrupt, or contains pickled code or no state dict.
    """
    state_dict, header = _read_checkpoint(_resolve_path(path))
    return state_dict, None if header is None else ModelMetadata.from_mapping(header["card"])


def load_weights(model: nn.Module, path: str | Path) -> None:
    """Load every tensor of `model` from a checkpoint, and attach the metadata that it has.

    Args:
        model: Changed in place. Its head is resized to the checkpoint's number of classes.
        path: A safetensors file or a weights-only PyTorch file. Its keys may have a common prefix,
            and the components that DataParallel and `torch.compile` insert.

    Raises:
        InputError: If the file cannot be read, or a key or shape does not match. `model` is then
            unchanged.
    """
    path = _resolve_path(path)
    state_dict, header = _read_checkpoint(path)
    expected_shapes = {key: value.shape for key, value in model.state_dict().items()}
    input_size = None
    if find_pretrained(model) is not None:
        input_size = _pop_input_size(state_dict)
        _pop_input_size(expected_shapes)
    state_dict = rename_keys(state_dict, list(expected_shapes))

    _, head = find_head(model) or ("", None)
    head_keys = [] if head is None else _list_head_keys(model, head)
    num_classes = None
    if head_keys and head_keys[0] in expected_shapes and head_keys[0] in state_dict:
        saved_head_shape = state_dict[head_keys[0]].shape
        for key in head_keys:
            if key in expected_shapes:
                expected_shapes[key] = saved_head_shape[:1] + expected_shapes[key][1:]
        if saved_head_shape:
            num_classes = saved_head_shape[0]
    _check_state_dict(state_dict, expected_shapes, path)

    if head is not None and num_classes is not None and num_classes != len(head.weight):
        resize_classifier(model, head, num_classes)
    set_input_size(model, None)  # removes its key, which `state_dict` no longer has
    model.load_state_dict(state_dict)
    set_input_size(model, None if input_size is None else int(input_size))
    if header is not None:
        attach_metadata(model, header)
        _attach_run_metadata(model, path.resolve())


def _pop_input_size[T](values: dict[str, T]) -> T | None:
    key = next((key for key in values if key.rpartition(".")[2] == INPUT_SIZE_KEY), None)
    return None if key is None else values.pop(key)


def _list_head_keys(model: nn.Module, head: Head) -> list[str]:
    """The first key is that of a weight. A model that is itself the head has keys without a dot."""
    return [
        f"{name}.{parameter_name}".lstrip(".")
        for name in find_parallel_heads(model, head)
        for parameter_name in ("weight", "bias")
    ]


def _check_state_dict(
    state_dict: Mapping[str, Tensor], expected_shapes: Mapping[str, torch.Size], path: Path
) -> None:
    # Checkpoints from old PyTorch versions lack `num_batches_tracked`, which affects no output.
    errors = [
        f"{key} is missing"
        for key in expected_shapes
        if key not in state_dict and not key.endswith("num_batches_tracked")
    ]
    for key, value in state_dict.items():
        if key not in expected_shapes:
            errors.append(f"{key} is not in the model")
        elif value.shape != expected_shapes[key]:
            errors.append(
                f"{key} has shape {tuple(value.shape)}, not {tuple(expected_shapes[key])}"
            )
    if errors:
        suffix = f", and {len(errors) - 1} more mismatches" if len(errors) > 1 else ""
        raise InputError(
            f"{path} does not fit the model: {errors[0]}{suffix}; "
            "pass the model that it was saved from, or save this model's state_dict"
        )


def _resolve_path(path: object) -> Path:
    if not isinstance(path, str | PathLike):
        raise InputError(f"weights must be the path of a file, not of type {type(path).__name__}")
    resolved = Path(path).expanduser()
    if resolved.is_dir():
        raise InputError(
            f"weights {resolved} is a directory; pass a file, such as a run's best.safetensors"
        )
    return resolved


def _read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """Return the state dict, and the output of `encode_metadata` if the file has it."""
    if path.is_file() and not _is_safetensors(path):
        return _read_pytorch_checkpoint(path), None
    state_dict, header = read_tensors(path)
    has_metadata = isinstance(header, dict) and "card" in header
    return state_dict, header if has_metadata else None


def _is_safetensors(path: Path) -> bool:
    """The format begins with an 8-byte length, followed by a JSON object."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def _read_pytorch_checkpoint(path: Path) -> dict[str, Tensor]:
    advice = "save model.state_dict() with torch.save or safetensors"
    try:
        # On exit, `safe_globals` would also remove the entries that the caller had registered.
        registered = torch.serialization.get_safe_globals()
        allowed = [entry for entry in _SAFE_GLOBALS if entry not in registered]
        # Given a path, `torch.load` would choose the format by its suffix.
        with torch.serialization.safe_globals(allowed), path.open("rb") as file:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError):
        raise InputError(
            f"{path} is corrupt or contains more than weights, or it predates the zip format of "
            f"PyTorch 1.6; {advice}"
        ) from None
    if isinstance(content, Mapping):
        for candidate in (content, *map(content.get, _STATE_DICT_KEYS)):
            if _is_state_dict(candidate):
                return dict(candidate)
    raise InputError(f"{path} contains no state dict; {advice}")


def _is_state_dict(value: Any) -> TypeGuard[Mapping[str, Tensor]]:
    if not isinstance(value, Mapping) or not value:
        return False
    return all(isinstance(key, str) and torch.is_tensor(item) for key, item in value.items())


def _attach_run_metadata(model: nn.Module, path: Path) -> None:
    """Older weights files have no threat or digests, which only their run directory stores."""
    run = RunDirectory(path.parent)
    if path not in (run.get_weights_path("best"), run.get_weights_path("last")):
        return
    metadata = ModelMetadata.from_model(model)
    if metadata.threat.bounds is None and run.record.exists():
        threat = ThreatSettings.from_mapping(run.read_record()["recipe"]["threat"])
        replace(metadata, threat=threat).attach_to(model)
    if vars(model)["trained_on"] is None and run.trained_on.exists():
        tensors, _ = read_tensors(run.trained_on)
        vars(model)["trained_on"] = tensors["digests"].numpy()
