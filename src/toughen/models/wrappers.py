"""Records the wrappers around a run's model, and restores them when the run is loaded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from toughen.models.adapter import AdaptedModel, ModelContract, get_contract, unwrap_model
from toughen.models.deployed.onnx_model import convert_onnx_graph
from toughen.models.preprocessing import Preprocessing, get_preprocessing
from toughen.models.pretrained import set_input_size


def describe_wrappers(model: nn.Module) -> dict[str, Any]:
    """Return the value of `wrappers` in run.json, which is empty if `model` has none."""
    settings = {"contract": get_contract(model), "preprocessing": get_preprocessing(model)}
    return {key: value.to_mapping() for key, value in settings.items() if value != type(value)()}


def restore_wrappers(model: nn.Module, record: Mapping[str, Any]) -> nn.Module:
    """Return a private copy of a run's architecture, inside the wrappers that it was trained in.

    Args:
        model: The copy. An ONNX graph is converted in place.
        record: The content of run.json.
    """
    wrappers, shape = record.get("wrappers", {}), record["data"]["shape"]
    contract = ModelContract.from_mapping(wrappers.get("contract", {}))
    model = unwrap_model(model)
    set_input_size(model, record["recipe"].get("input_size"))
    convert_onnx_graph(model, contract.arrange_inputs(torch.zeros(1, *shape)))
    if contract != ModelContract():
        model = AdaptedModel(model, contract)
    return Preprocessing.from_mapping(wrappers.get("preprocessing", {})).wrap_model(model, shape)
