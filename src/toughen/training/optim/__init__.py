"""Optimizers, schedules and the weight EMA."""
