"""The built-in architectures, and the construction of any model from its name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import nn

from toughen.errors import InputError, make_unknown_name_error
from toughen.models.compact import COMPACT_WIDTHS, DEEP_WIDTHS, CompactNet, DeepNet
from toughen.models.deployed import is_deployed, load_deployed
from toughen.models.loading import import_model
from toughen.models.mlp import MLP
from toughen.models.preactivation import build_preact_resnet18, build_wide_resnet
from toughen.models.pretrained import build_pretrained, get_preset, is_pretrained
from toughen.models.resnet import build_resnet18, build_small_resnet
from toughen.models.speech import SpeechGRU
from toughen.models.vgg import build_vgg
from toughen.models.video import VideoGRU

type InputKind = Literal["image", "audio", "video", "vector"]

DEFAULT_MAX_IMAGE_SIZE = 64
DEFAULT_SAMPLE_RATE = 16_000
_MAX_BATCH_SIZE = 512
_MAX_BATCH_SIZE_BY_COMPACT_WIDTH = {24: 128, 32: 256, 48: 384}
_NAME_ATTRIBUTE = "toughen_architecture"
_SHAPE_DESCRIPTIONS: dict[InputKind, str] = {
    "image": "images of shape (channels, height, width) with sides of at least 2 pixels",
    "audio": "waveforms of shape (samples,)",
    "video": "clips of shape (channels, frames, height, width)",
    "vector": "rows of features, of shape (features,)",
}


@dataclass(frozen=True)
class ModelScale:
    """The size of a compact or deep network.

    Attributes:
        width: The width of the compact network that has about the same FLOPs.
        max_batch_size: The default batch size, if the data and the run are large enough.
    """

    width: int
    max_batch_size: int


@dataclass(frozen=True)
class ModelSpec:
    """Everything that the rest of toughen needs to know about a built-in architecture.

    Attributes:
        builder: Called with `(in_channels, num_classes)`, or `(sample_rate, num_classes)` for
            audio. The module that it returns has a `fit_normalization(x)` method.
        input_kind: The kind of sample that the model accepts.
        max_image_size: The size in pixels to which larger images are reduced by default.
        recipe: The name of the built-in recipe for training from scratch.
        scale: For a compact or deep network, the values with which its recipe is adapted.
        supports_cuda_graph: Whether the training step can be captured as a CUDA graph.
    """

    builder: Callable[[int, int], nn.Module]
    input_kind: InputKind = "image"
    max_image_size: int = DEFAULT_MAX_IMAGE_SIZE
    recipe: str = "default"
    scale: ModelScale | None = None
    supports_cuda_graph: bool = True


def _make_compact_spec(width: int) -> ModelSpec:
    scale = ModelScale(width, _MAX_BATCH_SIZE_BY_COMPACT_WIDTH.get(width, _MAX_BATCH_SIZE))
    return ModelSpec(partial(CompactNet, width=width), recipe="compact", scale=scale)


def _make_deep_spec(width: int) -> ModelSpec:
    scale = ModelScale(3 * width, _MAX_BATCH_SIZE)
    return ModelSpec(partial(DeepNet, width=width), recipe="compact", scale=scale)


ARCHITECTURES: dict[str, ModelSpec] = {
    **{f"compact-{width}": _make_compact_spec(width) for width in COMPACT_WIDTHS},
    **{f"deep-{width}": _make_deep_spec(width) for width in DEEP_WIDTHS},
    "small": ModelSpec(build_small_resnet),
    "narrow": ModelSpec(partial(build_small_resnet, width=32)),
    "resnet18": ModelSpec(build_resnet18),
    "preact-resnet18": ModelSpec(build_preact_resnet18),
    "vgg16": ModelSpec(partial(build_vgg, stage_depths=(2, 2, 3, 3, 3))),
    "vgg19": ModelSpec(partial(build_vgg, stage_depths=(2, 2, 4, 4, 4))),
    "wrn-28-10": ModelSpec(partial(build_wide_resnet, depth=28, widening_factor=10)),
    "wrn-34-10": ModelSpec(partial(build_wide_resnet, depth=34, widening_factor=10)),
    "mlp": ModelSpec(MLP, input_kind="vector", recipe="tabular"),
    "speech-gru": ModelSpec(
        SpeechGRU, input_kind="audio", recipe="sequence", supports_cuda_graph=False
    ),
    "video-gru": ModelSpec(
        VideoGRU, input_kind="video", recipe="sequence", supports_cuda_graph=False
    ),
}
_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
NAMES = (*ARCHITECTURES, "timm/NAME", "torchvision/NAME", "package.module:callable")


def build(
    name: str,
    shape: Sequence[int],
    classes: int,
    *,
    rate: int | None = None,
    download: bool = True,
) -> nn.Module:
    """Build the model called `name`.

    Args:
        name: A key of `ARCHITECTURES`, `timm/NAME`, `torchvision/NAME`, `hf/NAME`,
            `package.module:callable` or a path.
        shape: The shape of one sample.
        classes: The number of classes. A pretrained model keeps its own.
        rate: The sample rate of audio in Hz, by default `DEFAULT_SAMPLE_RATE`.
        download: If False, a pretrained model has random weights.

    Returns:
        The model, which takes raw inputs and returns logits.

    Raises:
        InputError: If `name` is unknown, cannot be imported or downloaded, or names a model
            that does not accept `shape`.
    """
    if _is_deployed(name):
        return load_deployed(name)
    if is_custom(name):
        return import_model(name, classes)
    if is_pretrained(name):
        _check_sample_shape(name, "image", shape)
        return build_pretrained(name, classes, download)
    spec = get_spec(name)
    _check_sample_shape(name, spec.input_kind, shape)
    if spec.input_kind == "audio":
        model = spec.builder(rate or DEFAULT_SAMPLE_RATE, classes)
    else:
        model = spec.builder(shape[0], classes)
    setattr(model, _NAME_ATTRIBUTE, name)
    return model


def get_spec(name: str) -> ModelSpec:
    """Return the entry of `ARCHITECTURES` for `name`.

    Raises:
        InputError: If there is none.
    """
    if name.endswith(_WEIGHTS_SUFFIXES):
        raise InputError(
            f"{name} is a weights file; pass it as --weights, with its architecture as --model, "
            "or pass a FILE.onnx or FILE.pt2 as --model"
        )
    if name not in ARCHITECTURES:
        raise make_unknown_name_error("model", name, NAMES)
    return ARCHITECTURES[name]


def find_spec(model: nn.Module) -> ModelSpec | None:
    """Return the entry from which `build` made `model` or its original, or None for others."""
    return ARCHITECTURES.get(vars(model).get(_NAME_ATTRIBUTE, ""))


def is_custom(name: str) -> bool:
    """Return whether `name` is `package.module:callable`, a path or `hf/NAME`.

    Only the user may name these, since loading them can run code or download anything.
    """
    return ":" in name or _is_deployed(name)


def is_built_in(name: str) -> bool:
    """Return whether `name` is an architecture or pretrained model, which needs no user code."""
    return name in ARCHITECTURES or is_pretrained(name)


def check_import_allowed(name: str) -> None:
    """Check a model name that was read from a file, which may be untrusted.

    Raises:
        InputError: If building the model would import user code.
    """
    if is_custom(name):
        raise InputError(
            f"the file would run the code {name}; allow that with --model (model=... in Python)"
        )


def get_max_image_size(name: str) -> int | None:
    """Return the largest image size in pixels that the model `name` can use, or None if unknown.

    Raises:
        InputError: If `name` is unknown.
    """
    if is_custom(name):
        return None
    if name == "auto":
        return DEFAULT_MAX_IMAGE_SIZE
    if is_pretrained(name):
        return min(get_preset(name).size or [DEFAULT_MAX_IMAGE_SIZE])
    return get_spec(name).max_image_size


def _is_deployed(name: str) -> bool:
    return not is_built_in(name) and is_deployed(name)


def _check_sample_shape(name: str, input_kind: InputKind, shape: Sequence[int]) -> None:
    if not _matches_input_kind(shape, input_kind):
        raise InputError(
            f"{name} accepts {_SHAPE_DESCRIPTIONS[input_kind]}, not {tuple(shape)}; "
            "reshape the data, or pass a custom model"
        )


def _matches_input_kind(shape: Sequence[int], input_kind: InputKind) -> bool:
    if input_kind in ("audio", "vector"):
        return len(shape) == 1
    if input_kind == "video":
        return len(shape) == 4
    if len(shape) != 3:
        return False
    channels, height, width = shape
    is_channels_last = width <= 4 < channels
    return min(height, width) >= 2 and not is_channels_last
