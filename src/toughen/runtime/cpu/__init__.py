"""Convolutions that are faster than the default ones on a CPU, and equal up to rounding."""
