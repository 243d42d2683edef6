"""Builds or copies the initial model of a run, and fits its head to the dataset's classes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from toughen import models
from toughen.data import DatasetSplits
from toughen.data.channel_order import match_channel_order
from toughen.data.labels import has_wordnet_ids
from toughen.data.manifest import has_only_integers
from toughen.data.splits import Bounds, Split, to_input_units
from toughen.data.stratify import order_groups
from toughen.errors import InputError
from toughen.evaluation.output_adapter import are_probabilities
from toughen.evaluation.preprocessing_check import check_preprocessing
from toughen.models.adapter import get_contract
from toughen.models.deployed import find_deployed, is_deployed, load_deployed
from toughen.models.deployed.onnx_model import convert_onnx_graph
from toughen.models.head import find_head, fit_head, replace_head
from toughen.models.imagenet import find_wordnet_ids
from toughen.models.loading import count_classes, instantiate_model
from toughen.models.metadata import ModelMetadata
from toughen.models.preprocessing import PreprocessedModel, Preprocessing, get_preprocessing
from toughen.models.probing import adapt_model
from toughen.runtime.network import extract_logits
from toughen.runtime.operands import RegisteredWeightsCheck
from toughen.runtime.rng import generate_permutation
from toughen.threat import Threat
from toughen.training.input_size import InputSize, apply_input_size

NORMALIZATION_SAMPLE_COUNT = 2000
KAPPA_SAMPLE_COUNT = 128
PREPROCESSING_SAMPLE_COUNT = 256
HEAD_SAMPLES_PER_CLASS = 50
MIN_HEAD_SAMPLE_COUNT, MAX_HEAD_SAMPLE_COUNT = 500, 2000
MAX_VALUE_COUNT = 2**25  # in the samples that are in memory at once
MAX_BATCH_SIZE = 32
MIN_KAPPA_TO_KEEP_HEAD = 0.25
MIN_KAPPA_OF_TRAINED_MODEL = 0.6  # if nothing else shows that the model is trained

_NORMALIZATION_LAYERS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.modules.batchnorm._BatchNorm)


@dataclass(frozen=True)
class InitialModel:
    """The model that a run starts from.

    Attributes:
        model: The run's own copy, in eval mode on the training device.
        data: The dataset, with labels that index the model's outputs.
        is_trained: Whether the run fine-tunes the model.
        has_new_head: Whether the classifier layer was replaced.
    """

    model: nn.Module
    data: DatasetSplits
    is_trained: bool = False
    has_new_head: bool = False


@dataclass(frozen=True)
class TrainingSamples:
    """The samples that may influence the initial model: `indices` excludes validation samples."""

    data: DatasetSplits
    indices: Tensor
    bounds: Bounds
    device: torch.device

    @cached_property
    def _stratified_indices(self) -> Tensor:
        """`indices` in an order whose prefixes cover the classes, however the data is sorted."""
        shuffled = generate_permutation(len(self.indices), "initial samples")
        return self.indices[order_groups(self.data.train.labels[self.indices], shuffled).indices]

    def select_stratified(self, max_count: int) -> tuple[Tensor, Tensor]:
        """Return the inputs and labels of a stratified subset of up to `max_count` samples."""
        count = max(2, min(max_count, MAX_VALUE_COUNT // self.data.shape.numel()))
        subset = self.data.train[self._stratified_indices[:count].sort().values]
        return to_input_units(subset.inputs, self.bounds), subset.labels

    def select_batches(self, max_count: int) -> list[tuple[Tensor, Tensor]]:
        """Return the same subset as batches on `device`."""
        x, y = (values.to(self.device) for values in self.select_stratified(max_count))
        # The batches have even sizes, since some models fail on a single sample.
        batch_count = math.ceil(len(y) / MAX_BATCH_SIZE)
        return list(zip(x.tensor_split(batch_count), y.tensor_split(batch_count), strict=True))

    @property
    def example_inputs(self) -> Tensor:
        """A batch of two inputs on `device`."""
        return self.select_stratified(2)[0].to(self.device)


def set_up_model(
    name: str,
    module: nn.Module | None,
    weights: str | Path | None,
    samples: TrainingSamples,
    sample_rate: int | None,
    preprocessing: Preprocessing | None = None,
    input_size: InputSize = None,
) -> InitialModel:
    """Prepare the model of a new run.

    Args:
        name: The model to build if `module` is None.
        module: The user's model. It is copied and never modified.
        weights: A checkpoint to load.
        samples: The training samples, for input normalization and a new head.
        sample_rate: The sample rate of audio, in Hz.
        preprocessing: What to put in front of the model. The default is what it was trained with.
        input_size: See `apply_input_size`.

    Returns:
        The model, and the dataset in its input layout and class order.

    Raises:
        InputError: If the model cannot be built or trained, or does not fit the data or `weights`.
    """
    if module is None and not models.is_built_in(name) and is_deployed(name):
        module = load_deployed(name)
    if module is None:
        module = _build_model(name, samples, sample_rate, download=weights is None)
        # For the user's module, `load_data` has already matched the layout.
        samples = replace(samples, data=match_channel_order(samples.data, module))
    if name in models.ARCHITECTURES and preprocessing and not preprocessing.is_identity:
        raise InputError(f"{name} normalizes its inputs; omit {preprocessing.format_flags()}")
    model = copy_for_training(module, samples, weights, preprocessing)
    apply_input_size(model, input_size, samples.example_inputs, samples.data.num_classes)
    is_deployed_model = find_deployed(model) is not None
    has_weights = weights is not None or models.is_pretrained(name) or is_deployed_model
    return fit_to_classes(model, samples, has_weights)


def copy_for_training(
    original: nn.Module,
    samples: TrainingSamples,
    weights: str | Path | None = None,
    preprocessing: Preprocessing | None = None,
) -> nn.Module:
    """Return a copy of `original` in eval mode on `samples.device`, with `weights` loaded.

    The copy is inside the wrappers that it needs in order to map raw inputs to logits.

    Raises:
        InputError: If the model cannot be trained, or fails on the samples.
    """
    data, x = samples.data, samples.example_inputs
    model = instantiate_model(original, data.shape, data.num_classes)
    convert_onnx_graph(model, x, data.is_transposed)
    if error := getattr(model, "conversion_error", None):
        raise InputError(
            f"the ONNX graph cannot be converted to PyTorch ({error}), so it cannot be trained; "
            "train the model that it was exported from"
        )
    if weights is not None:
        models.load_weights(model, weights)
    try:
        model = model.to(samples.device).eval()
    except NotImplementedError as error:
        raise InputError(
            "an exported program has no training mode; pass the path of its .pt2 file, or train "
            "the module that it was exported from"
        ) from error
    stored_preprocessing = ModelMetadata.from_model(model).preprocessing
    model = adapt_model(
        model, x, data.num_classes, is_transposed=data.is_transposed, for_training=True
    )
    model = stored_preprocessing.wrap_model(model, data.shape)
    if preprocessing is not None:
        model = preprocessing.wrap_model(model, data.shape)
    model.to(samples.device)
    with RegisteredWeightsCheck(model, original):
        count_classes(model, x)
    with torch.no_grad():
        if are_probabilities(extract_logits(model(x.clone()))):
            raise InputError("the model returns probabilities; train it without its softmax")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("the model has no weights to train; call requires_grad_(True) on it")
    return model


def fit_to_classes(model: nn.Module, samples: TrainingSamples, has_weights: bool) -> InitialModel:
    """Detect whether `model` is trained, and if so replace a head that is for other classes.

    Args:
        model: The run's copy, which is modified in place.
        samples: The training samples.
        has_weights: Whether the model was loaded from a checkpoint or is pretrained.

    Returns:
        The model, and the dataset in its class order.

    Raises:
        InputError: If the head does not fit and cannot be replaced, or a standard preprocessing
            suits the model far better than the given one.
    """
    data, class_names = samples.data, ModelMetadata.from_model(model).class_names
    batches = samples.select_batches(KAPPA_SAMPLE_COUNT)
    output_count, num_classes = count_classes(model, batches[0][0]), data.num_classes
    is_trained = has_weights or _has_trained_normalization(model)
    deployed = find_deployed(model)
    has_other_names = False
    if deployed is not None and data.classes and has_wordnet_ids(data.classes):
        class_names = find_wordnet_ids(data.classes, output_count, class_names) or class_names
    if class_names and data.classes:
        if len(class_names) <= output_count and set(data.classes) <= set(class_names):
            data = data.align_labels(class_names)
            _check_preprocessing(model, replace(samples, data=data))
            return InitialModel(model, data, is_trained=is_trained)
        has_other_names = not has_only_integers(data.classes or ())
    if output_count == num_classes and not has_other_names:
        _check_preprocessing(model, samples)
    kappa = _compute_kappa(model, batches) if output_count >= num_classes else 0
    if not (is_trained or kappa > MIN_KAPPA_OF_TRAINED_MODEL):
        return InitialModel(model, data)
    if output_count == num_classes and kappa > MIN_KAPPA_TO_KEEP_HEAD and not has_other_names:
        return InitialModel(model, data, is_trained=True)
    is_graph = deployed is not None and find_head(deployed) is None
    if is_graph or get_contract(model).single_output:
        if output_count == num_classes and not has_other_names:
            return InitialModel(model, data, is_trained=True)
        raise InputError(
            f"the model's {output_count} classes do not match the {num_classes} of the data, and "
            "its last layer cannot be replaced; pass data with the model's classes"
        )
    head = replace_head(model, output_count, num_classes)
    sample_count = max(MIN_HEAD_SAMPLE_COUNT, HEAD_SAMPLES_PER_CLASS * num_classes)
    fit_head(model, head, samples.select_batches(min(sample_count, MAX_HEAD_SAMPLE_COUNT)))
    return InitialModel(model, data, is_trained=True, has_new_head=True)


def _build_model(
    name: str, samples: TrainingSamples, sample_rate: int | None, download: bool
) -> nn.Module:
    data = samples.data
    if data.num_classes < 2:
        raise InputError("the data has only one class; pass samples of at least two")
    if models.is_pretrained(name) and samples.bounds != (0, 1):
        raise InputError(
            f"{name} accepts images in [0, 1], not bounds {list(samples.bounds)}; drop --bounds"
        )
    model = models.build(name, data.shape, data.num_classes, rate=sample_rate, download=download)
    if name in models.ARCHITECTURES:
        x, _ = samples.select_stratified(NORMALIZATION_SAMPLE_COUNT)
        model.fit_normalization(x)  # type: ignore[operator]
    return model


def _check_preprocessing(model: nn.Module, samples: TrainingSamples) -> None:
    if models.find_spec(model) is None:
        split = Split(*samples.select_stratified(PREPROCESSING_SAMPLE_COUNT))
        inner_model = model.model if isinstance(model, PreprocessedModel) else model
        threat = Threat(eps=0, bounds=samples.bounds)
        check_preprocessing(inner_model, split, threat, get_preprocessing(model))


def _has_trained_normalization(model: nn.Module) -> bool:
    """A normalization layer is initialized with a zero bias, and usually with equal scales."""
    for layer in model.modules():
        if isinstance(layer, _NORMALIZATION_LAYERS) and (scale := layer.weight) is not None:
            bias = getattr(layer, "bias", None)
            if (scale != scale.flatten()[0]).any() and (bias is None or bias.any()):
                return True
    return False


def _compute_kappa(model: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> float:
    """Return Cohen's kappa: 0 at chance for any class balance, and 1 for a perfect model."""
    with torch.no_grad():
        predictions = torch.cat([extract_logits(model(x.clone())).argmax(1) for x, _ in batches])
    y = torch.cat([labels for _, labels in batches])
    accuracy = float((predictions == y).float().mean())
    chance_accuracy = float((predictions[:, None] == y).float().mean())
    return (accuracy - chance_accuracy) / max(1 - chance_accuracy, 1e-6)
