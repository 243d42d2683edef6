"""Converting the cells of a label column to class names."""

import re
from collections.abc import Callable, Sequence
from unicodedata import normalize

from toughen.errors import InputError

# How spreadsheets, pandas, R and SQL write a missing value.
MISSING_VALUE = re.compile(
    r"|nan|na|n/a|<na>|null|\\n|#n/a|#(ref|value|num|null|div/0)!|#name\?", re.I
)
# Among words these may be classes. Among numbers they are placeholders.
PLACEHOLDER = re.compile(r"none|unknown|missing|[-?.\N{EN DASH}\N{EM DASH}]+", re.I)
# scikit-learn's -1, PyTorch's `ignore_index`, and the missing-value codes of survey data.
_UNLABELED_MARKER = re.compile(r"[-\N{MINUS SIGN}](1|100|9+)([.,]0*)?")
_SIGNED_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]\d+([.,]\d*)?")


def normalize_label(text: str) -> str:
    """Normalize Unicode, and remove the decimals that a spreadsheet adds to an integer."""
    return re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", normalize("NFKC", text).strip())


def has_wordnet_ids(class_names: Sequence[str] | None) -> bool:
    """Return whether every name is a WordNet id, such as n01440764."""
    return bool(class_names) and all(re.fullmatch(r"n\d{8}", name) for name in class_names or ())


def parse_labels(cells: Sequence[object], describe_row: Callable[[int], str]) -> list[str]:
    """Return the class name of each cell.

    Args:
        cells: The label column.
        describe_row: Describes a row index for an error message.

    Returns:
        The normalized text of each cell.

    Raises:
        InputError: If a label is missing.
    """
    texts = ["" if cell is None else str(cell) for cell in cells]
    names = {text: normalize_label(text) for text in set(texts)}
    missing = {text for text, name in names.items() if MISSING_VALUE.fullmatch(name)}
    placeholders = {text for text, name in names.items() if PLACEHOLDER.fullmatch(name)}
    others = [names[text] for text in names.keys() - missing - placeholders]
    if others and all(name.isdecimal() for name in others):
        missing |= placeholders
    for row, text in enumerate(texts):
        if text in missing:
            raise InputError(
                f"{describe_row(row)} has the missing label {text!r}; fill it in or remove the row"
            )
    return [names[text] for text in texts]


def check_label_spellings(labels: Sequence[str], describe_row: Callable[[int], str]) -> None:
    """Raise `InputError` if two labels differ only in case or in a final period."""
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        other = spellings.setdefault(normalize("NFKC", label).casefold().rstrip("."), label)
        if other != label and len(label) > 1:
            location = describe_row(labels.index(label))
            raise InputError(f"{location} has {label!r} and another row {other!r}; use one")


def check_unlabeled_marker(labels: Sequence[str], describe_row: Callable[[int], str]) -> None:
    """Reject a label such as -1, -100 or -999, unless the other labels show that it is a class.

    It is a class if the only other label is its absolute value, or if another label has a sign. The
    labels -1, 0 and 1 do not qualify, since they are also those of a binary dataset with unlabeled
    samples.

    Args:
        labels: The class names of all splits together.
        describe_row: Describes an index of `labels` for an error message.

    Raises:
        InputError: If a label marks an unlabeled sample.
    """
    names = set(labels)
    markers = {name: match[1] for name in names if (match := _UNLABELED_MARKER.fullmatch(name))}
    others = names - markers.keys()
    if any(map(_SIGNED_NUMBER.fullmatch, others)):
        return
    unlabeled = {name for name, magnitude in markers.items() if others != {magnitude}}
    if unlabeled:
        row = next(row for row, label in enumerate(labels) if label in unlabeled)
        raise InputError(
            f"{describe_row(row)} has the missing label {labels[row]!r}; label or remove the "
            f"sample, or if {labels[row]} is a class, rename it or write the label 1 as +1"
        )
