"""Robust accuracy: one runner for all attacks, and a verifier that checks every candidate."""

from toughen.evaluation.evaluator import run_evaluation
from toughen.evaluation.result import Result

__all__ = ["Result", "run_evaluation"]
