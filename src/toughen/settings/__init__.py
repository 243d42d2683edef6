"""Typed, frozen settings. This package does not import torch, so `--help` stays fast."""

from toughen.settings.base import (
    NonNegative,
    Number,
    Positive,
    PositiveInt,
    Settings,
    UnitFloat,
    option,
)

__all__ = ["NonNegative", "Number", "Positive", "PositiveInt", "Settings", "UnitFloat", "option"]
