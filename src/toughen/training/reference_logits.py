"""Logits on fixed inputs. Stored with weights, they detect a change in the model's code."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from toughen.data.splits import to_input_units
from toughen.errors import InputError
from toughen.evaluation.context import get_device
from toughen.evaluation.precision import use_ieee_float32
from toughen.methods.objectives import compute_logits
from toughen.runtime.module_state import preserve_buffers
from toughen.runtime.rng import fork_seeded_rng, get_generator_states
from toughen.threat import Threat

Logits = list[list[float]]

METADATA_KEY = "reference_logits"
# Stored runs depend on these two values and on `_make_inputs`.
_SAMPLE_COUNT, _MAX_CLASS_COUNT = 4, 64
# These allow for rounding on other hardware. The first is relative to a sample's range of logits.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 5e-3, 1e-4


def compute_reference_logits(
    model: nn.Module, shape: Sequence[int], threat: Threat
) -> Logits | None:
    """Return the logits of `model`, which is in eval mode, on the fixed inputs.

    The result is None if the model is randomized or rejects these inputs.
    """
    device = get_device(model)
    with fork_seeded_rng(device, "reference"):
        states = get_generator_states(device)
        first, second = (_run_model(model, shape, threat) for _ in range(2))
        if first is None or second is None or get_generator_states(device) != states:
            return None
    return None if _find_mismatches(second, first).any() else first.tolist()


def check_reference_logits(
    model: nn.Module, shape: Sequence[int], threat: Threat, stored: Logits | None, path: Path
) -> None:
    """Compare `model`, which holds the weights in `path`, with the logits stored beside them.

    Raises:
        InputError: If they differ.
    """
    if stored is None:
        return
    with fork_seeded_rng(get_device(model), "reference"):
        actual, expected = _run_model(model, shape, threat), torch.tensor(stored)
    if actual is None or actual.shape != expected.shape:
        difference = "it no longer gives logits of the same shape on fixed inputs"
    # In a model that quantizes, rounding can change a single sample by more than the tolerance.
    elif int(_find_mismatches(actual, expected).sum()) > 1:
        difference = f"logits on fixed inputs differ by {(actual - expected).abs().max():.3g}"
    else:
        return
    raise InputError(
        f"the model does not compute what it did when {path} was saved ({difference}); "
        "restore the model's code and any state outside its state_dict, or train a new run"
    )


def _make_inputs(shape: Sequence[int], threat: Threat) -> Tensor:
    """Return uniform noise. Unlike a seeded generator, a hash is the same in every version."""
    content = hashlib.shake_128(b"reference inputs").digest(_SAMPLE_COUNT * math.prod(shape))
    levels = torch.frombuffer(bytearray(content), dtype=torch.uint8).view(_SAMPLE_COUNT, *shape)
    low, high = threat.bounds
    x = to_input_units(levels, (low, high) if math.isfinite(high - low) else (-1, 1))
    if threat.padded:  # so that the model's handling of padding is checked too
        x[..., math.ceil(shape[-1] / 2) :] = 0
    return x.clamp(low, high)


def _run_model(model: nn.Module, shape: Sequence[int], threat: Threat) -> Tensor | None:
    x = _make_inputs(shape, threat).to(get_device(model))
    with torch.no_grad(), use_ieee_float32(), preserve_buffers(model):
        try:
            output = compute_logits(model, x)
        except Exception:  # the user's `forward` can raise anything
            return None
    return output[:, :_MAX_CLASS_COUNT].float().cpu().nan_to_num(0, 0, 0)


def _find_mismatches(actual: Tensor, expected: Tensor) -> Tensor:
    """For each sample, whether a logit differs by more than the tolerance."""
    lowest, highest = expected.aminmax(dim=1)
    rounding = _ABSOLUTE_TOLERANCE * expected.abs().amax(1).clamp_min(1)
    return (actual - expected).abs().amax(1) > _RELATIVE_TOLERANCE * (highest - lowest) + rounding
