"""Deciding once, from the rows, what is trained: the kind of answer, the recipe, the projector and its settings."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..data.rows import Row
from ..methods import plan_method
from ..methods.interface import MethodPlan
from ..methods.tokenized_rows import commonest_kind
from ..modeling_softcot import SoftCoTForCausalLM
from .recipes import choose_recipe, recipe_class, recipe_settings

_AS_BEFORE = "the run in this folder began with it"


@dataclass
class Plan:
    recipe: str
    recipe_reason: str
    method: MethodPlan

    def describe(self, model: SoftCoTForCausalLM) -> str:
        config, lines = model.config, [f"Training by the recipe {self.recipe}, because {self.recipe_reason}."]
        if reason := self.method.reason:
            projector = f"{config.projector_init}, with {config.num_thoughts} thoughts"
            lines.append(f"The projector is {projector}, because {reason}.")
        return "\n".join(lines)


def make_plan(
    model: SoftCoTForCausalLM, rows: Sequence[Row], labels: list[str] | None, recipe: str | None, saved: dict[str, Any]
) -> Plan:
    """Decide how to train a model, without changing it.

    Args:
        model: The model. What it was given, and what it has been trained with, stays.
        rows: The training rows.
        labels: The closed set of answers, if there is one.
        recipe: The recipe that was asked for, if any.
        saved: The settings of the run that this one resumes, whose choices stand.

    Returns:
        The plan.
    """
    has_encoder = model.assistant is not None and not model.assistant.can_generate()
    recipe, reason = pick_recipe(rows, model.config.method, recipe, saved, has_encoder)
    suited = {name: saved.get(name, value) for name, value in recipe_settings(recipe, model.config.method).items()}
    _warn_of_fixed_settings(model, recipe, suited)
    return Plan(recipe, reason, plan_method(model, rows, labels, recipe, suited, saved))


def pick_recipe(
    rows: Sequence[Row], method: str, asked: str | None, saved: dict[str, Any], has_encoder: bool = False
) -> tuple[str, str]:
    """The recipe's name, and the reason for it."""
    if asked:
        return recipe_class(asked).name, "it was asked for"
    if saved:
        return saved["recipe"], _AS_BEFORE
    if has_encoder and all(row["answer"] for row in rows) and commonest_kind(rows) in ("yes_no", "choice"):
        return "gold", "the assistant is an encoder, which can only choose among the answers"
    return choose_recipe(rows, method)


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
