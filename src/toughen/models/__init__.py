"""Built-in classifiers that take raw inputs, and the loading of custom models and weights."""

from toughen.models.pretrained import is_pretrained
from toughen.models.registry import (
    ARCHITECTURES,
    NAMES,
    ModelSpec,
    build,
    check_import_allowed,
    find_spec,
    get_max_image_size,
    get_spec,
    is_built_in,
    is_custom,
)
from toughen.models.weights import load_weights

__all__ = [
    "ARCHITECTURES",
    "NAMES",
    "ModelSpec",
    "build",
    "check_import_allowed",
    "find_spec",
    "get_max_image_size",
    "get_spec",
    "is_built_in",
    "is_custom",
    "is_pretrained",
    "load_weights",
]
