"""One-line descriptions of the components that `toughen list` prints."""

import inspect
import re
from itertools import takewhile
from pathlib import Path

from toughen import attacks, methods, models
from toughen.data.registry import DATASETS, DatasetSpec
from toughen.remedies import REMEDIES
from toughen.settings import loading
from toughen.studies import definition

_MODEL_DESCRIPTIONS = {
    "small": "A residual network of three blocks, with a tenth of the FLOPs of ResNet-18.",
    "narrow": "The model small at half its width.",
    "resnet18": "ResNet-18 for 32 x 32 images.",
    "preact-resnet18": "Pre-activation ResNet-18, as in most papers on single-step training.",
    "vgg16": "VGG-16 for 32 x 32 images.",
    "vgg19": "VGG-19 for 32 x 32 images.",
    "wrn-28-10": "Wide ResNet of depth 28 and widening factor 10.",
    "wrn-34-10": "Wide ResNet of depth 34 and widening factor 10.",
    "mlp": "Two hidden layers of 128 units, for tables and other vectors of features.",
    "speech-gru": "A GRU on the log-mel spectrogram of a waveform.",
    "video-gru": "A GRU on the convolutional features of each frame.",
    "timm/NAME": "A pretrained timm model, with its preprocessing.",
    "torchvision/NAME": "A pretrained torchvision model, with its preprocessing.",
    "package.module:callable": "A custom module or, for eval, any callable that returns scores.",
}
_DEPLOYED_MODEL_DESCRIPTIONS = {
    "hf/NAME": "A Hugging Face image or audio classifier, with its preprocessing.",
    "DIRECTORY": "A Hugging Face classifier written by save_pretrained.",
    "FILE.onnx": "An ONNX file.",
    "FILE.pt2": "A torch.export file.",
}
_ATTACK_DESCRIPTIONS = {
    "fast": "The default ensemble: short attacks first, and long ones where they could succeed.",
    "autoattack": "The standard ensemble: apgd-ce, apgd-t, fab-t and square.",
    "pgd-K": "K projected gradient steps on cross-entropy, from a random start.",
    "cw-K": "K projected gradient steps on the margin, from a random start.",
    "fgsm": "One gradient step of size eps.",
    "apgd-ce": "100 steps of Auto-PGD on cross-entropy.",
    "apgd-dlr": "100 steps of Auto-PGD on the difference of logits ratio.",
    "apgd-t": "100 steps of Auto-PGD toward each of the 9 most likely wrong classes.",
    "fab-t": "100 steps of minimum-norm search toward each of the 9 most likely wrong classes.",
    "square": "Random search that needs only the model's scores.",
    "zoo": "Gradient steps with gradients estimated from the scores of the model.",
    "rays": "Search under linf that needs only the model's predicted labels.",
    "boundary": "Search along the decision boundary that needs only the predicted labels.",
}


def describe_components() -> dict[str, dict[str, str]]:
    """Return each component's description, by topic and then by name."""
    attack_names = [*attacks.ENSEMBLES, *attacks.NAMES]
    return {
        "methods": {name: _describe_class(value) for name, value in methods.METHODS.items()},
        "remedies": {name: _describe_class(value) for name, value in REMEDIES.items()},
        "models": {name: _describe_model(name) for name in models.NAMES}
        | _DEPLOYED_MODEL_DESCRIPTIONS,
        "data": {name: _describe_dataset(spec) for name, spec in DATASETS.items()},
        "recipes": {name: _describe_recipe(path) for name, path in loading.BUILT_IN.items()},
        "studies": {
            name: f"{loading.read_toml(path, 'study')['title']}."
            for name, path in definition.BUILT_IN.items()
        },
        "attacks": {name: _ATTACK_DESCRIPTIONS.get(name, "") for name in attack_names},
    }


def _describe_class(component: type) -> str:
    """Return the first line of the docstring."""
    return (inspect.getdoc(component) or "").partition("\n")[0].replace("`", "")


def _describe_model(name: str) -> str:
    family, _, width = name.partition("-")
    if family == "compact":
        return f"Six convolutions that start with {width} channels, designed for low cost."
    if family == "deep":
        return f"Eleven convolutions that start with {width} channels, for long runs."
    return _MODEL_DESCRIPTIONS.get(name, "")


def _describe_dataset(spec: DatasetSpec) -> str:
    availability = "bundled" if isinstance(spec.source, Path) else "downloaded on first use"
    return (
        f"{spec.train_count:,} training and {spec.test_count:,} test images of "
        f"{' x '.join(map(str, spec.shape))} in {spec.num_classes} classes; {availability}."
    )


def _describe_recipe(path: Path) -> str:
    """Return the first sentence of the comment that opens the file."""
    lines = path.read_text(encoding="utf-8").splitlines()
    comment = " ".join(line[2:] for line in takewhile(lambda line: line.startswith("#"), lines))
    return re.split(r"(?<=\.)(?<!et al\.) ", comment)[0]
