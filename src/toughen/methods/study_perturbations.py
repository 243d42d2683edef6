"""Builds the training methods whose perturbations a study compares."""

from collections.abc import Mapping
from typing import Any

from toughen import methods
from toughen.errors import InputError
from toughen.methods import StatelessMethod
from toughen.threat import Threat


def build_perturbations(
    settings_by_label: Mapping[str, Mapping[str, Any]], threat: Threat
) -> dict[str, StatelessMethod]:
    """Build methods that can perturb inputs outside of training.

    Args:
        settings_by_label: The `name` and the hyperparameters of each method.
        threat: The threat that the methods attack under.

    Returns:
        The method for each label.

    Raises:
        InputError: If the settings are invalid, or name a method that depends on training state.
    """
    perturbations = {}
    for label, settings in settings_by_label.items():
        try:
            method = methods.build(settings, threat)
        except InputError as error:
            raise InputError(
                f"the perturbation {label!r} must be a training method, such as "
                f'{{ name = "fgsm-rs", step = 1 }}: {error}'
            ) from None
        if not isinstance(method, StatelessMethod):
            raise InputError(f"{label} has no perturbation outside of training; choose another")
        perturbations[label] = method
    return perturbations
