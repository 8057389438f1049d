"""Training a projector, or a rival, from questions and answers."""

from ..processing.examples import Example
from .arguments import ProjectorTrainingArguments, RecipeOptions
from .run import (
    RECIPES,
    held_out_losses,
    recipe_settings,
    train_equations,
    train_gold,
    train_grpo,
    train_projector,
    train_self_distill,
)

__all__ = [
    "RECIPES",
    "Example",
    "ProjectorTrainingArguments",
    "RecipeOptions",
    "held_out_losses",
    "recipe_settings",
    "train_equations",
    "train_gold",
    "train_grpo",
    "train_projector",
    "train_self_distill",
]
