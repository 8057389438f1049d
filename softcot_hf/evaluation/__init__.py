"""Did it help? Every method on the same questions, with the same decoding, the same budget and the same marking."""

from .export import export_mean_thoughts
from .run import evaluate_model

__all__ = ["evaluate_model", "export_mean_thoughts"]
