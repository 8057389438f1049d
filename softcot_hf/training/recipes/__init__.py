"""What a run trains on."""

from collections.abc import Sequence
from typing import Any

from ...data.rows import Row
from ...methods import method_class
from .equations import Equations
from .gold import GoldReplies
from .grpo import GRPO
from .recipe import Recipe
from .self_distill import SelfDistill

# The default is the first that suits the rows.
RECIPES: dict[str, type[Recipe]] = {
    "gold": GoldReplies,
    "grpo": GRPO,
    "self-distill": SelfDistill,
    "equations": Equations,
}


def recipe_class(name: str) -> type[Recipe]:
    if name not in RECIPES:
        raise ValueError(f"Unknown recipe {name!r}. Choose from {', '.join(RECIPES)}.")
    return RECIPES[name]


def learn_by_reward(names: Sequence[str]) -> bool:
    """Whether any of these recipes does."""
    return any(recipe_class(name).learns_by_reward for name in names)


def choose_recipes(rows: Sequence[Row], method: str) -> tuple[list[str], str]:
    """The default recipes for these rows, in their order, and the reason."""
    own = method_class(method)
    if own.gains_by_examples and (reason := GoldReplies.suits_before_grpo(rows)):
        return [GoldReplies.name, GRPO.name], reason
    reasons = ((name, recipe.suits(rows, own)) for name, recipe in RECIPES.items())
    return next(([name], reason) for name, reason in reasons if reason)


def recipe_settings(recipe: str, method: str = "softcot") -> dict[str, Any]:
    """Give the model settings that a recipe trains best with. Training applies those that you leave at default.

    Args:
        recipe: The recipe's name.
        method: The model's method.

    Returns:
        Arguments for `from_models`.
    """
    own = method_class(method).settings
    return {name: value for name, value in recipe_class(recipe).model_settings.items() if name in own}
