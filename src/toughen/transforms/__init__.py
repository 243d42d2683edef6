"""Batched augmentation on the training device."""
