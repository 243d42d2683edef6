"""Devices, precision, compilation and randomness, shared by every method and attack."""
