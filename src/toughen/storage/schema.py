"""Checks that a stored record has its required keys."""

from collections.abc import Iterator
from pathlib import Path
from typing import get_type_hints, is_typeddict

from toughen.errors import InputError

# The settings of the first release, by section. Later settings are optional in stored recipes.
_REQUIRED_RECIPE_KEYS = {
    "method": "name",
    "data": "size channels frames rate seconds peak_normalize split_seed",
    "threat": "norm eps bounds padded",
    "optimizer": "name lr momentum weight_decay clip muon_lr muon_momentum muon_weight_decay "
    "averaging",
    "schedule": "shape warmup milestones momentum_dip eps_ramp",
    "augment": "crop reflect flip",
    "validation": "size every",
    "guard": "enabled every samples",
    "closing": "attacks limit",
    "runtime": "device precision compile checkpoint_seconds tensorboard",
    "": "model epochs minutes batch_size train_samples seed remedy small_loss",
}


def check_keys(content: object, record_type: type, path: Path) -> None:
    """Check that parsed JSON has the required keys of a record type and of its nested records.

    Args:
        content: The parsed content of the file.
        record_type: A `TypedDict` from `toughen.storage.records`.
        path: The file, for the error message.

    Raises:
        InputError: If a required key is missing.
    """
    for key_path in _list_required_keys(record_type):
        value = content
        for depth, key in enumerate(key_path, start=1):
            if not isinstance(value, dict) or key not in value:
                raise InputError(
                    f"{path} is corrupt (the key {'.'.join(key_path[:depth])!r} is missing); "
                    "restore it from a backup"
                )
            value = value[key]


def _list_required_keys(record_type: type) -> Iterator[tuple[str, ...]]:
    for key, value_type in get_type_hints(record_type).items():
        if key not in record_type.__required_keys__:  # type: ignore[attr-defined]
            continue
        if is_typeddict(value_type):
            yield from ((key, *nested) for nested in _list_required_keys(value_type))
        elif key == "recipe":
            for section, names in _REQUIRED_RECIPE_KEYS.items():
                parents = (key, section) if section else (key,)
                yield from ((*parents, name) for name in names.split())
        else:
            yield (key,)
