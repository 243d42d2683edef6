"""Interpreting the names of splits in directories, files, array keys and table columns."""

import re
from collections.abc import Iterable, Mapping

from toughen.errors import InputError

ROLES = ("train", "validation", "test")
FORMAT_1_ROLE_BY_NAME = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}
ROLE_BY_NAME = FORMAT_1_ROLE_BY_NAME | {
    "evaluation": "test",
    "publictest": "validation",
    "privatetest": "test",
}


def get_role_table(split_version: int) -> dict[str, str]:
    """Return the mapping from split names to `ROLES` under `split_version`."""
    return FORMAT_1_ROLE_BY_NAME if split_version == 1 else ROLE_BY_NAME


def normalize_heading(text: str) -> str:
    """Remove case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", text.lower())


def find_role(name: str, table: Mapping[str, str] = ROLE_BY_NAME) -> str | None:
    """Return the role of the first word in `name` that names a split."""
    return next((table[word] for word in re.split(r"[^a-z]+", name.lower()) if word in table), None)


def resolve_split_names(names: Iterable[str], split_version: int) -> dict[str, str]:
    """Map each name to its role, or to itself in lower case if it is an extra test split."""
    table = get_role_table(split_version)
    lowered = {name: name.lower() for name in names}
    if split_version > 1 and {"test", "testing"} & set(lowered.values()):
        # Alongside `test`, `eval` is a separate split, and merging them would change the test set.
        table = {name: role for name, role in table.items() if not name.startswith("eval")}
    return {name: table.get(lower, lower) for name, lower in lowered.items()}


def assign_roles[T](splits: Mapping[str, T], source: object) -> tuple[dict[str, T], dict[str, T]]:
    """Decide which of the source's splits are trained, validated and tested on.

    Args:
        splits: The source's splits, by role or by the name of an extra test split.
        source: The source's name for error messages.

    Returns:
        The splits by role, in the order of `ROLES`, and the extra test splits by name. A source
        with no training split returns its test split as `train`, like a source with no splits.

    Raises:
        InputError: If there are extra splits but no test or validation split.
    """
    extras = {name: splits[name] for name in sorted(splits) if name not in ROLES}
    held_out_splits = [splits[role] for role in ROLES[1:] if role in splits]
    if extras and not held_out_splits:
        raise InputError(
            f"{source} has the split {', '.join(map(repr, extras))} and no test split; "
            "name the splits train, val and test"
        )
    if "train" not in splits:
        unused = {"validation": held_out_splits[0]} if len(held_out_splits) == 2 else {}
        return {"train": held_out_splits[-1]}, unused | extras
    roles = ROLES[len(ROLES) - len(held_out_splits) :]
    return {"train": splits["train"], **dict(zip(roles, held_out_splits, strict=True))}, extras
