"""Recognizing a copy of a named dataset by its content."""

from dataclasses import replace

from toughen.data.registry import DATASETS, DatasetSpec
from toughen.data.splits import DatasetSplits


def recognize_public_dataset(data: DatasetSplits) -> DatasetSplits:
    """Return `data`, marked as the entry of `DATASETS` that it matches, if there is one."""
    for name, spec in DATASETS.items():
        if _is_copy(data, spec):
            return mark_public_dataset(data, name)
    return data


def mark_public_dataset(data: DatasetSplits, name: str) -> DatasetSplits:
    """Return `data` with the name, the class names and the defaults of `DATASETS[name]`."""
    classes = data.classes or DATASETS[name].class_names
    return replace(data, name=name, public_name=name, classes=classes)


def _is_copy(data: DatasetSplits, spec: DatasetSpec) -> bool:
    sizes = (data.num_classes, len(data.train), len(data.test or ()))
    if sizes != (spec.num_classes, spec.train_count, spec.test_count):
        return False
    if spec.leading_classes:
        # The shape is not compared, since image files may be decoded at another size.
        return (data.classes or ())[: len(spec.leading_classes)] == spec.leading_classes
    labels = tuple(data.train.labels[: len(spec.leading_labels)].tolist())
    return bool(labels) and labels == spec.leading_labels and data.shape == spec.shape
