"""Adaptation of a dataset to a model: decoding, label order and the choice of test samples."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from toughen import models
from toughen.data import DatasetSplits, LoadOptions
from toughen.data.labels import has_wordnet_ids
from toughen.data.leakage import LeakageCheckResult, exclude_training_samples
from toughen.data.manifest import has_only_integers
from toughen.errors import InputError
from toughen.models.deployed import find_deployed, is_deployed, load_deployed
from toughen.models.imagenet import find_wordnet_ids
from toughen.models.loading import count_classes
from toughen.models.metadata import ModelMetadata, get_training_digests
from toughen.models.pretrained import find_pretrained, get_preset, is_pretrained
from toughen.models.probing import open_probe
from toughen.models.weights import read_weights
from toughen.settings.recipe import DataSettings

_MAX_NUMERIC_CLASS_COUNT = 100_000
# A new run chooses these for its own data, whatever its initial weights were trained with.
_SETTINGS_NOT_INHERITED = ("value_range", "decoder_version")


def check_trainable(model: object) -> str | nn.Module | None:
    """Return the `model` argument of `train`, with a path as a string.

    Raises:
        InputError: It is a black box or another object that cannot be trained.
    """
    if isinstance(model, Path):
        return str(model)
    if model is None or isinstance(model, str | nn.Module):
        return model
    raise InputError(
        f"model cannot be a {type(model).__name__}, which has no gradients to train with; "
        "pass an nn.Module, a name or a path"
    )


def resolve_load_options(
    model: str | nn.Module, weights: str | Path | None = None, overrides: DataSettings | None = None
) -> LoadOptions:
    """Return the options that decode files as they were decoded when the model was trained.

    Args:
        model: A model or its name.
        weights: A checkpoint, whose stored settings take precedence over the model's.
        overrides: The settings of a new run. Its explicit fields take precedence over both.
    """
    if isinstance(model, str) and not models.is_built_in(model) and is_deployed(model):
        model = load_deployed(model)
    if isinstance(model, str):
        max_image_size, metadata = models.get_max_image_size(model), ModelMetadata()
        preset = get_preset(model) if is_pretrained(model) else None
    else:
        pretrained = find_pretrained(model)
        max_image_size = None if pretrained is None else min(pretrained.native_size)
        preset = None if pretrained is None else pretrained.preset
        metadata = ModelMetadata.from_model(model)
    if weights is not None:
        metadata = read_weights(weights)[1] or metadata
    settings = metadata.data_settings
    if overrides is not None:
        stored = settings.explicit_fields
        inherited = {name: stored[name] for name in stored if name not in _SETTINGS_NOT_INHERITED}
        settings = overrides.with_defaults(DataSettings(**inherited))
    module = None if isinstance(model, str) else model
    if module is not None and (deployed := find_deployed(module)) is not None:
        # A crop at another size would be followed by the model's own.
        if settings.size is None:
            settings = settings.with_defaults(deployed.input_settings)
        module = None  # its adapter moves the channels
    return LoadOptions(settings, max_image_size, model=module, preset=preset)


def align_labels_to_model(model: nn.Module, data: DatasetSplits) -> tuple[DatasetSplits, bool]:
    """Renumber labels so that they index the outputs of `model`.

    Classes are matched by name. Numeric names that the model does not have are output indices,
    and WordNet ids are matched to the outputs of an ImageNet model.

    Returns:
        The data, and whether it was aligned. If not, the model has no class names to match.

    Raises:
        InputError: The data has a class that the model does not have.
    """
    names = ModelMetadata.from_model(model).class_names
    if data.classes and has_wordnet_ids(data.classes) and not set(data.classes) <= set(names or ()):
        with open_probe(model) as (probed_model, device):
            output_count = count_classes(probed_model, torch.zeros(2, *data.shape, device=device))
        names = find_wordnet_ids(data.classes, output_count, names) or names
    if (
        data.classes
        and has_only_integers(data.classes)
        and not set(data.classes) <= set(names or ())
    ):
        indices = [int(name) for name in data.classes]
        if not (names and has_only_integers(names)) and max(indices) < _MAX_NUMERIC_CLASS_COUNT:
            data = replace(data, classes=tuple(map(str, indices)))
            data = data.align_labels([str(index) for index in range(max(indices) + 1)])
            return replace(data, classes=names or data.classes), True
    return (data.align_labels(names), True) if names else (data, False)


def select_test_samples(model: nn.Module, data: DatasetSplits) -> LeakageCheckResult:
    """Return the test split with aligned labels, checked against the model's training samples."""
    aligned, _ = align_labels_to_model(model, data)
    return exclude_training_samples(aligned, get_training_digests(model))
