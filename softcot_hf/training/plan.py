"""Deciding once, from the rows, what is trained: the kind of answer, the recipes, the projector and its settings."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..data.rows import Row
from ..methods import plan_method
from ..methods.interface import MethodPlan
from ..methods.tokenized_rows import commonest_kind
from ..modeling_softcot import SoftCoTForCausalLM
from .recipes import choose_recipe, recipe_settings

THEN = ", then "  # stands between the names of a run's recipes, wherever they are stored or shown


@dataclass
class TrainingPlan:
    recipes: list[str]  # in the order in which they run
    reason: str
    method: MethodPlan

    def describe(self, model: SoftCoTForCausalLM) -> str:
        config, lines = model.config, [f"Training by the recipe {THEN.join(self.recipes)}, because {self.reason}."]
        if reason := self.method.reason:
            projector = f"{config.projector_init}, with {config.num_thoughts} thoughts"
            lines.append(f"The projector is {projector}, because {reason}.")
        return "\n".join(lines)


def make_plan(
    model: SoftCoTForCausalLM, rows: Sequence[Row], labels: list[str] | None, asked: list[str], saved: dict[str, Any]
) -> TrainingPlan:
    """Decide how to train a model, without changing it.

    `asked` are the recipes that the user named, and `saved` the settings of a run that this one resumes, whose choices
    stand. What the model was given, and what it has been trained with, stays.
    """
    recipes, reason = _pick_recipes(model, rows, asked, saved)
    suited: dict[str, Any] = {}
    for recipe in reversed(recipes):  # where they differ, the earlier recipe's setting stands
        own = {name: saved.get(name, value) for name, value in recipe_settings(recipe, model.config.method).items()}
        _warn_of_fixed_settings(model, recipe, own)
        suited |= own
    return TrainingPlan(recipes, reason, plan_method(model, rows, labels, recipes[0], suited, saved))


def _pick_recipes(
    model: SoftCoTForCausalLM, rows: Sequence[Row], asked: list[str], saved: dict[str, Any]
) -> tuple[list[str], str]:
    if len(set(asked)) < len(asked):
        raise ValueError(f"Name each recipe once, and not {', '.join(asked)}.")
    if asked:
        return asked, "it was asked for"
    if saved:
        return saved["recipe"].split(THEN), "the run in this folder began with it"
    has_encoder = model.assistant is not None and not model.assistant.can_generate()
    if has_encoder and all(row["answer"] for row in rows) and commonest_kind(rows) in ("yes_no", "choice"):
        return ["gold"], "the assistant is an encoder, which can only choose among the answers"
    recipe, reason = choose_recipe(rows, model.config.method)
    return [recipe], reason


def _warn_of_fixed_settings(model: SoftCoTForCausalLM, recipe: str, suited: dict[str, Any]) -> None:
    if model.is_untrained:
        return
    fixed = [
        f"{name}={value!r}"
        for name, value in suited.items()
        if name not in model.given_settings and getattr(model.config, name) != value
    ]
    if fixed:
        warnings.warn(
            f"The recipe {recipe} trains best with {', '.join(fixed)}, and this model is past taking them. "
            f"Build a new one, or pass **recipe_settings({recipe!r}) to from_models.",
            stacklevel=4,
        )
