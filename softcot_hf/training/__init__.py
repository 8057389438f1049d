"""Training a projector, or another method, from questions and answers."""

from ..prompting.examples import Example
from .arguments import ProjectorTrainingArguments
from .probes import fit_probes
from .recipes import RECIPES, RecipeOptions, recipe_settings
from .run import train_equations, train_gold, train_grpo, train_projector, train_self_distill
from .trainer import ProjectorTrainer, held_out_losses

__all__ = [
    "RECIPES",
    "Example",
    "ProjectorTrainer",
    "ProjectorTrainingArguments",
    "RecipeOptions",
    "fit_probes",
    "held_out_losses",
    "recipe_settings",
    "train_equations",
    "train_gold",
    "train_grpo",
    "train_projector",
    "train_self_distill",
]
