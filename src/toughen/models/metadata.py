"""The metadata needed to evaluate a model. It is stored on the module, and in its files."""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from toughen.errors import InputError
from toughen.models.preprocessing import PreprocessedModel, Preprocessing
from toughen.runtime.layers import find_last_layer
from toughen.settings import Settings
from toughen.settings.recipe import DataSettings
from toughen.settings.threat import ThreatSettings

_DIGEST_DTYPE = "<i8"
# In base64 these take 96 MB, and safetensors limits its header to 100 MB.
_MAX_EMBEDDED_DIGESTS = 9_000_000
_METADATA_BUFFER = "toughen_metadata"


@dataclass(frozen=True)
class ModelMetadata(Settings):
    """What an evaluation needs to know about how a model was trained.

    Attributes:
        class_names: The names of the outputs in order, if known.
        data_settings: How the training files were decoded.
        threat: The training threat. Its `bounds` is None if it is unknown.
        preprocessing: What was in front of the model during training. It is not in the weights.
    """

    class_names: tuple[str, ...] | None = None
    data_settings: DataSettings = field(default_factory=DataSettings)
    threat: ThreatSettings = field(default_factory=ThreatSettings)
    preprocessing: Preprocessing = field(default_factory=Preprocessing)

    @classmethod
    def from_model(cls, model: nn.Module | None) -> "ModelMetadata":
        """Read the metadata of `model`, or of the modules that it wraps.

        Raises:
            InputError: Submodules disagree on the class names, the decoding or the bounds.
        """
        if model is None:
            return cls()
        return cls(
            class_names=_get_class_names(model),
            data_settings=_get_data_settings(model),
            threat=_get_threat(model),
            preprocessing=_get_training_preprocessing(model),
        )

    def attach_to(self, model: nn.Module) -> None:
        """Set the fields on `model` as plain lists and dicts, which need no toughen class."""
        values = self.to_mapping()
        values["threat_settings"] = values.pop("threat")  # users' modules may have a `threat`
        values["preprocessing_settings"] = values.pop("preprocessing")
        for name, value in values.items():
            setattr(model, name, value)


def inherit_threat(metadata: ModelMetadata, explicit: Mapping[str, Any]) -> ThreatSettings:
    """Complete the `explicit` threat values with those that the model was trained with.

    The model's eps applies only under its own norm, bounds and scale.
    """
    return metadata.threat.override(explicit)


def get_training_digests(model: nn.Module) -> np.ndarray | None:
    """Return the digests of the samples that `model` or a submodule was trained on, if known."""
    values_by_module = [
        getattr(_unpack_metadata(module), "trained_on", None) for module in model.modules()
    ]
    digests = [values for values in values_by_module if isinstance(values, np.ndarray)]
    return np.unique(np.concatenate(digests)) if digests else None


def encode_metadata(metadata: ModelMetadata, training_digests: np.ndarray | None) -> dict[str, Any]:
    """Return the JSON header of a weights file, which `attach_metadata` reads.

    Its keys `card` and `trained_on` are part of the file format. Digests that would exceed the size
    limit of the header are omitted.
    """
    header: dict[str, Any] = {"card": metadata.to_mapping()}
    if training_digests is not None and training_digests.size <= _MAX_EMBEDDED_DIGESTS:
        content = training_digests.astype(_DIGEST_DTYPE).tobytes()
        header["trained_on"] = b64encode(content).decode()
    return header


def attach_metadata(model: nn.Module, header: Mapping[str, Any]) -> None:
    """Set the attributes of `model` from the output of `encode_metadata`."""
    ModelMetadata.from_mapping(header["card"]).attach_to(model)
    digests = None
    if "trained_on" in header:
        digests = np.frombuffer(b64decode(header["trained_on"]), _DIGEST_DTYPE).astype(np.int64)
    vars(model)["trained_on"] = digests


def register_metadata_buffer(module: nn.Module, header: Mapping[str, Any]) -> None:
    """Store the output of `encode_metadata` in a buffer, since `torch.export` drops attributes."""
    content = bytearray(json.dumps(header).encode())
    module.register_buffer(_METADATA_BUFFER, torch.frombuffer(content, dtype=torch.uint8).clone())


def read_metadata_buffer(module: nn.Module) -> dict[str, Any] | None:
    """Return the header that `register_metadata_buffer` stored, or None."""
    buffer = getattr(module, _METADATA_BUFFER, None)
    return None if buffer is None else json.loads(buffer.cpu().numpy().tobytes())


def _unpack_metadata(module: nn.Module) -> nn.Module:
    """`module`, or an empty module with the attributes that its metadata buffer encodes."""
    if (header := read_metadata_buffer(module)) is None:
        return module
    unpacked = nn.Module()
    attach_metadata(unpacked, header)
    return unpacked


def _find_attribute_owners(model: nn.Module, attribute: str) -> list[nn.Module]:
    """The outermost modules that have `attribute`."""
    if hasattr(model, attribute):
        return [model]
    if hasattr(unpacked := _unpack_metadata(model), attribute):
        return [unpacked]
    return [
        owner for child in model.children() for owner in _find_attribute_owners(child, attribute)
    ]


def _get_common_value[T](attribute: str, values: list[T], default: T) -> T:
    for value in values[1:]:
        if value != values[0]:
            raise InputError(
                f"submodules of the model differ in {attribute} ({values[0]} and {value}); "
                f"set {attribute} on the outer model"
            )
    return values[0] if values else default


def _get_class_names(model: nn.Module) -> tuple[str, ...] | None:
    owners = _find_attribute_owners(model, "class_names")
    last_linear = find_last_layer(model, lambda layer: isinstance(layer, nn.Linear))
    if last_linear is not None:
        _, head = last_linear
        if not any(head in owner.modules() for owner in owners):
            return None  # the wrapper has its own head, so its outputs are other classes
    values_by_module: list[Any] = [owner.class_names for owner in owners]
    names = [tuple(map(str, values)) for values in values_by_module if values is not None]
    return _get_common_value("class_names", names, ()) or None


def _get_data_settings(model: nn.Module) -> DataSettings:
    values_by_module: list[Any] = [
        owner.data_settings for owner in _find_attribute_owners(model, "data_settings")
    ]
    settings = [
        values
        if isinstance(values, DataSettings)
        else DataSettings.from_mapping(values, "data_settings")
        for values in values_by_module
    ]
    return _get_common_value("data_settings", settings, DataSettings())


def _get_training_preprocessing(model: nn.Module) -> Preprocessing:
    """Submodules are ignored, since a user's wrapper may preprocess the inputs itself."""
    if isinstance(model, PreprocessedModel):
        return model.settings
    values = getattr(_unpack_metadata(model), "preprocessing_settings", {})
    return Preprocessing.from_mapping(values, "preprocessing_settings")


def _get_threat(model: nn.Module) -> ThreatSettings:
    threats = [
        ThreatSettings.from_mapping(owner.threat_settings, "threat_settings")
        for owner in _find_attribute_owners(model, "threat_settings")
    ]
    if len(set(threats)) == 1:
        return threats[0]
    # Members of an ensemble can differ in norm and eps, but must take the same inputs.
    bounds: list[Any] = [threat.bounds for threat in threats if threat.bounds is not None]
    return ThreatSettings(
        bounds=_get_common_value("threat_settings", bounds, None),
        padded=any(threat.padded for threat in threats),
    )
