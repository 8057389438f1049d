"""What a run trains on. Each module here that names a recipe adds it, with its options and their flags."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import Field, fields, make_dataclass
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from ...data.rows import Row
from ...registry import method_class
from ..arguments import RunOptions
from .base import REGISTERED, Recipe

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

RECIPE_CLASSES = dict(sorted(REGISTERED.items(), key=lambda item: item[1].order))
RECIPES = tuple(RECIPE_CLASSES)
OPTION_CLASSES = [*(recipe.Options for recipe in RECIPE_CLASSES.values()), RunOptions]


def recipe_class(name: str) -> type[Recipe]:
    if name not in RECIPE_CLASSES:
        raise ValueError(f"Unknown recipe {name!r}. Choose from {', '.join(RECIPES)}.")
    return RECIPE_CLASSES[name]


def choose_recipe(rows: Sequence[Row], method: str) -> tuple[str, str]:
    """The first recipe that suits the rows, and why it does."""
    reasons = ((name, recipe.suits(rows, method_class(method))) for name, recipe in RECIPE_CLASSES.items())
    return next((name, reason) for name, reason in reasons if reason)


def default_recipe(rows: Sequence[Row], method: str) -> str:
    return choose_recipe(rows, method)[0]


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


def split_options(given: Mapping[str, Any]) -> dict[type, Any]:
    """An instance of each options class, from the given options that it has. Every option is checked."""
    names = {cls: {field.name for field in fields(cls)} for cls in OPTION_CLASSES}
    if unknown := given.keys() - set().union(*names.values()):
        raise TypeError(f"No recipe has the option {min(unknown)!r}.")
    return {cls: cls(**{name: given[name] for name in given.keys() & own}) for cls, own in names.items()}


def _all_fields() -> list[tuple[str, Any, Field[Any]]]:
    """Each name once. Keyword-only fields come last, so they never move another."""
    found: dict[str, Field[Any]] = {}
    for field in sorted((own for cls in OPTION_CLASSES for own in fields(cls)), key=lambda own: bool(own.kw_only)):
        found.setdefault(field.name, copy(field))
    return [(name, field.type, field) for name, field in found.items()]


# Every recipe's options side by side, from which `softcot train` makes its flags.
RecipeOptions: Any = make_dataclass(
    "RecipeOptions",
    _all_fields(),
    namespace={"__post_init__": lambda self: split_options(vars(self)), "decoding": RunOptions.decoding},
)
RecipeOptions.__module__ = __name__
