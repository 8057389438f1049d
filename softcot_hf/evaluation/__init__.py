"""Did it help? Every method on the same questions, with the same decoding, the same budget and the same marking."""

from .evaluate import evaluate_model
from .thoughts import export_mean_thoughts

__all__ = ["evaluate_model", "export_mean_thoughts"]
