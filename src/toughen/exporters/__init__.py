"""Export of a trained model to files that work without toughen, each verified against it."""

from toughen.exporters.formats import FORMATS
from toughen.exporters.verification import export_model

__all__ = ["FORMATS", "export_model"]
