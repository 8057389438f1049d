"""From prompts to voted answers, and to samples stored in a folder. Nothing here knows the model's class."""

from ..engine import ENGINES
from .solver import Chain, Job, Prompt, Solution, Solver, Thoughts

__all__ = ["ENGINES", "Chain", "Job", "Prompt", "Solution", "Solver", "Thoughts"]
