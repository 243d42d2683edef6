"""Networks from timm and torchvision, with their normalization and resizing built in."""

import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from toughen.errors import InputError, import_optional, make_unknown_name_error, summarize_error
from toughen.settings.recipe import DataSettings

INPUT_SIZE_KEY = "stored_input_size"


class Pretrained(nn.Module):
    """Wraps a pretrained network, so that it takes RGB or grayscale images in [0, 1] of any size.

    Args:
        network: The timm or torchvision network.
        mean: The per-channel mean that it expects to be subtracted.
        std: The per-channel standard deviation by which it expects inputs to be divided.
        preset: Its input size, and how images are decoded for it.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, network: nn.Module, mean: Sequence[float], std: Sequence[float], preset: DataSettings
    ) -> None:
        super().__init__()
        assert preset.size is not None
        self.network = network
        self.preset = preset
        self.native_size = self.size = preset.size
        # Not persistent, so that a checkpoint of the unwrapped network loads too.
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)
        # Weights that were trained at another size need it, so it is then in the `state_dict`.
        self.register_buffer(INPUT_SIZE_KEY, None)

    @property
    def input_size(self) -> int | None:
        """The side of the square to which inputs are resized, or None for the native size."""
        return None if self.size == self.native_size else self.size[0]

    @input_size.setter
    def input_size(self, side: int | None) -> None:
        self.size = self.native_size if side is None else (side, side)
        is_native = self.size == self.native_size
        setattr(self, INPUT_SIZE_KEY, None if is_native else self.mean.new_tensor(side).long())

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.mean) / self.std
        if x.shape[2:] != self.size:
            is_downsampling = x.shape[2] > self.size[0] or x.shape[3] > self.size[1]
            x = F.interpolate(x, self.size, mode="bilinear", antialias=is_downsampling)
        return self.network(x)


def find_pretrained(model: nn.Module) -> Pretrained | None:
    """Return the first `Pretrained` that `model` is or contains."""
    return next((part for part in model.modules() if isinstance(part, Pretrained)), None)


def get_input_size(model: nn.Module) -> int | None:
    """Return `Pretrained.input_size` of the module that `find_pretrained` returns, or None."""
    pretrained = find_pretrained(model)
    return None if pretrained is None else pretrained.input_size


def set_input_size(model: nn.Module, input_size: int | None) -> None:
    """Apply a stored result of `get_input_size`."""
    if (pretrained := find_pretrained(model)) is not None:
        pretrained.input_size = input_size


def is_pretrained(name: str) -> bool:
    """Return whether `name` has the form `timm/NAME` or `torchvision/NAME`.

    The pattern is strict, since timm also accepts repositories and paths, and the name may come
    from an untrusted run.
    """
    return re.fullmatch(r"(timm|torchvision)/\w[\w.-]*", name) is not None


def get_preset(name: str) -> DataSettings:
    """Return the input size, crop and interpolation that the pretrained model `name` expects.

    Raises:
        InputError: If the library has no such model.
    """
    library, _, model_name = name.partition("/")
    if library == "timm":
        config = _get_timm_config(model_name)
        return DataSettings(
            size=config.input_size[1:],
            crop_fraction=min(config.crop_pct, 1),  # timm pads the image above 1
            # timm's third mode, "border", also keeps the whole image.
            resize_mode="crop" if config.crop_mode == "center" else "squash",
            interpolation=config.interpolation,
        )
    transform = _get_torchvision_weights(model_name).transforms()
    [crop_size], [resize_size] = transform.crop_size, transform.resize_size
    return DataSettings(
        size=(crop_size, crop_size),
        crop_fraction=crop_size / resize_size,
        interpolation=transform.interpolation.value,
    )


def build_pretrained(name: str, num_classes: int, download: bool) -> Pretrained:
    """Build a pretrained model with its original head.

    Args:
        name: `timm/NAME` or `torchvision/NAME`.
        num_classes: The number of outputs, used only if the model was published without a head.
        download: If False, the weights are random.

    Raises:
        InputError: If the library has no such model, or its weights cannot be downloaded.
    """
    library, _, model_name = name.partition("/")
    build = _build_timm_network if library == "timm" else _build_torchvision_network
    try:
        with redirect_stdout(sys.stderr):
            network, mean, std = build(model_name, num_classes, download)
            return Pretrained(network, mean=mean, std=std, preset=get_preset(name))
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"cannot download the weights of {name} ({summarize_error(error)}); "
            "check the connection, or pass a local copy with --weights"
        ) from None


def find_downloaded_weights(name: str) -> tuple[Path, ...]:
    """Return the cached file from which `build_pretrained` reads the weights of `name`, if any."""
    library, _, model_name = name.partition("/")
    if library == "timm":
        config, hub = _get_timm_config(model_name), import_optional("huggingface_hub", "timm")
        url = config.url or ""
        file_names = ["model.safetensors", config.hf_hub_filename or "pytorch_model.bin"]
        repository = config.hf_hub_id
        paths = [hub.try_to_load_from_cache(repository, each) for each in file_names if repository]
    else:
        url, paths = _get_torchvision_weights(model_name).url, []
    paths.append(str(Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])))
    files = [Path(path) for path in paths if isinstance(path, str) and Path(path).is_file()]
    return tuple(files[:1])


def _get_timm_config(name: str) -> Any:
    timm = import_optional("timm", "timm")
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # timm has the architecture, but not this tag
        config = None
    if config is None:
        raise make_unknown_name_error("timm model", name, timm.list_pretrained())
    return config


def _build_timm_network(name: str, num_classes: int, download: bool) -> tuple[nn.Module, Any, Any]:
    config = _get_timm_config(name)
    output_count = config.num_classes or num_classes
    network = import_optional("timm", "timm").create_model(
        name, pretrained=download, num_classes=output_count
    )
    return network, config.mean, config.std


def _get_torchvision_weights(name: str) -> Any:
    from torchvision import models  # slow to import

    if name not in (classifiers := models.list_models(module=models)):
        raise make_unknown_name_error("torchvision model", name, classifiers)
    return models.get_model_weights(name).DEFAULT


def _build_torchvision_network(
    name: str, num_classes: int, download: bool
) -> tuple[nn.Module, Any, Any]:
    from torchvision import models

    weights = _get_torchvision_weights(name)
    # torchvision builds these two differently when it loads their weights.
    is_inception = name in ("googlenet", "inception_v3")
    options: dict[str, Any] = {}
    if is_inception:
        options = {"transform_input": True, "init_weights": False}
    elif name.startswith("vit_"):  # the weights set the image size, which is 518 for vit_h_14
        options = {"image_size": weights.meta["min_size"][0]}
    network = models.get_model(name, weights=weights if download else None, **options)
    if is_inception:
        network.aux_logits = False
        for auxiliary_head in ("aux1", "aux2", "AuxLogits"):
            setattr(network, auxiliary_head, None)
    return network, weights.transforms().mean, weights.transforms().std
