"""The measurements of the dataset, the model and the hardware that resolve a recipe."""

from dataclasses import dataclass
from statistics import median
from typing import Self

import torch
from torch import Tensor, nn

from toughen import models
from toughen.data.sizes import DatasetInfo
from toughen.parallel import process_group
from toughen.runtime.flops import ModelCost, measure_model_cost
from toughen.runtime.hardware import has_fast_bfloat16, measure_conv_throughput
from toughen.settings.recipe import DataSettings, Recipe
from toughen.threat import Threat
from toughen.training import memory

_LAYER_NORMS = (nn.LayerNorm, nn.RMSNorm)
_SEQUENCE_LAYERS = (*_LAYER_NORMS, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)


@dataclass(frozen=True, kw_only=True)
class DatasetFacts:
    """A dataset as one run uses it.

    Attributes:
        info: The sample shape and the sizes of the whole dataset.
        kind: "arrays", "images", "audio" or "video".
        is_flip_invariant: Whether a mirrored image is known to keep its label.
        threat: The requested threat, with the dataset's default eps and bounds.
        settings: The decoding settings to store with the run.
        train_count: The number of samples to train on. A study plans with an estimate.
        validation_count: Likewise, the number of validation samples.
    """

    info: DatasetInfo
    kind: str
    is_flip_invariant: bool
    threat: Threat
    settings: DataSettings
    train_count: int
    validation_count: int


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """The model that a run starts from.

    Attributes:
        name: The result of `resolve_model_name`.
        cost: The cost of one sample's forward pass.
        spec: The registry entry of the built-in architecture that the model is or contains.
        has_layer_norm: Whether it has LayerNorm or RMSNorm.
        has_sequence_layers: Whether it has those, attention or recurrent layers.
        is_trained: Whether the run fine-tunes it.
        has_new_head: Whether its classifier layer was replaced, for other classes.
        weight_rms: The median root mean square of its weight matrices, or 0 if it is untrained.
        max_feature_rms: The largest root mean square of an input feature, or 0 if the model is
            untrained or the samples are not vectors.
    """

    name: str
    cost: ModelCost
    spec: models.ModelSpec | None = None
    has_layer_norm: bool = False
    has_sequence_layers: bool = False
    is_trained: bool = False
    has_new_head: bool = False
    weight_rms: float = 0.0
    max_feature_rms: float = 0.0

    @classmethod
    def from_model(cls, name: str, model: nn.Module, x: Tensor, is_trained: bool = False) -> Self:
        """Measure `model`, which is in eval mode, on the batch `x`."""
        layers = list(model.modules())
        return cls(
            name=name,
            cost=measure_model_cost(model, x),
            spec=next(filter(None, map(models.find_spec, layers)), None),
            has_layer_norm=any(isinstance(layer, _LAYER_NORMS) for layer in layers),
            has_sequence_layers=any(isinstance(layer, _SEQUENCE_LAYERS) for layer in layers),
            is_trained=is_trained,
            weight_rms=_compute_weight_rms(model) if is_trained else 0.0,
            max_feature_rms=_compute_max_feature_rms(x) if is_trained else 0.0,
        )


@dataclass(frozen=True, kw_only=True)
class HardwareFacts:
    """The devices that a run trains on.

    Attributes:
        device: This rank's device.
        memory_bytes: Its capacity.
        world_size: The number of ranks.
        conv_throughput: FLOPs per second of a convolution, or 0 if no choice depends on it.
        is_conv_float32: Whether that convolution ran in float32 instead of bfloat16.
    """

    device: torch.device
    memory_bytes: int
    world_size: int = 1
    conv_throughput: float = 0.0
    is_conv_float32: bool = False

    @classmethod
    def from_device(cls, device: torch.device, recipe: Recipe) -> Self:
        """Measure `device` as far as `recipe` requires. Every rank gets the values of rank 0."""
        needs_throughput = recipe.model == "auto" and recipe.minutes is not None
        throughput = measure_conv_throughput(device) if needs_throughput else 0.0
        is_conv_float32 = needs_throughput and not has_fast_bfloat16(device)
        return cls(
            device=device,
            memory_bytes=process_group.broadcast_object(memory.get_memory_limit(device)),
            world_size=process_group.get_world_size(),
            conv_throughput=process_group.broadcast_object(throughput),
            is_conv_float32=process_group.broadcast_object(is_conv_float32),
        )


def _compute_weight_rms(model: nn.Module) -> float:
    matrices = [weight.detach() for weight in model.parameters() if weight.ndim > 1]
    if not matrices:
        return 0.0
    return median(float(weight.abs().square().mean().sqrt()) for weight in matrices)


def _compute_max_feature_rms(x: Tensor) -> float:
    return float(x.square().mean(0).sqrt().max()) if x.ndim == 2 else 0.0
