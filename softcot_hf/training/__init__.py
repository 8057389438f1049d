"""Training a projector, or another method, from questions and answers."""

from .arguments import ProjectorTrainingArguments
from .recipes import recipe_settings
from .run import train_equations, train_gold, train_grpo, train_projector, train_self_distill
from .trainer import ProjectorTrainer
from .verifier import fit_verifier

__all__ = [
    "ProjectorTrainer",
    "ProjectorTrainingArguments",
    "fit_verifier",
    "recipe_settings",
    "train_equations",
    "train_gold",
    "train_grpo",
    "train_projector",
    "train_self_distill",
]
