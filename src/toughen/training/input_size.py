"""The resolution at which a timm or torchvision network is fine-tuned."""

from typing import Literal

import torch
from torch import Tensor, nn

from toughen.errors import InputError, summarize_error
from toughen.models.loading import count_classes
from toughen.models.pretrained import Pretrained, find_pretrained
from toughen.settings.loading import RecipeRequest

# On a CPU, more epochs use the time better than a larger image does.
UPSAMPLING_FACTOR = 2
MIN_INPUT_SIZE = 64  # most networks downsample by 32

InputSize = int | Literal["auto"] | None


def get_requested_input_size(request: RecipeRequest, has_own_weights: bool) -> InputSize:
    """Return the user's size, "auto" if toughen may choose one, or None to keep the model's."""
    recipe = request.load()
    # A smaller size could lower the accuracy from which `max_clean_drop` is measured.
    is_fixed = has_own_weights or request.source is not None or recipe.max_clean_drop is not None
    return recipe.input_size or (None if is_fixed else "auto")


def apply_input_size(model: nn.Module, size: InputSize, x: Tensor, num_classes: int) -> None:
    """Set the size to which `model` resizes its inputs.

    With "auto", it is reduced if the images `x` are far smaller and on a CPU, the model needs a new
    head for `num_classes`, and the architecture accepts other sizes.

    Raises:
        InputError: If `size` is a number, and `model` cannot run at that size.
    """
    pretrained = find_pretrained(model)
    if isinstance(size, int):
        if pretrained is None:
            raise InputError(f"input_size={size} requires a timm/NAME or torchvision/NAME model")
        if error := _try_input_size(pretrained, size, x):
            raise InputError(f"the model fails at input_size={size} ({error}); omit input_size")
    elif size == "auto" and pretrained is not None and count_classes(model, x) != num_classes:
        size = max(MIN_INPUT_SIZE, UPSAMPLING_FACTOR * max(x.shape[2:]))
        if size < min(pretrained.size) and x.is_cpu:
            _try_input_size(pretrained, size, x)


def _try_input_size(model: Pretrained, size: int, x: Tensor) -> str | None:
    """Set the size, or else return the error that it causes."""
    previous_size, model.input_size = model.input_size, size
    try:
        with torch.no_grad():
            model(x)
    except (AssertionError, RuntimeError, ValueError) as error:  # fixed position embeddings
        model.input_size = previous_size
        return summarize_error(error)
    return None
