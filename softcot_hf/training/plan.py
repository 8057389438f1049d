"""Deciding once, from the rows, what is trained: the kind of answer, the recipes, the projector and its settings."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..data.rows import Row
from ..data.splits import shared_system_prompt
from ..methods import method_class, plan_method
from ..methods.interface import FRAME_SETTINGS, MethodPlan
from ..methods.tokenized_rows import commonest_kind
from ..modeling_softcot import SoftCoTForCausalLM
from .recipes import choose_recipes, learn_by_reward, recipe_settings

THEN = ", then "  # stands between the names of a run's recipes, wherever they are stored or shown


@dataclass
class TrainingPlan:
    recipes: list[str]  # in the order in which they run
    reason: str
    method: MethodPlan
    num_examples: int | None  # to choose. With None the run decides whether to have one

    def describe(self, model: SoftCoTForCausalLM) -> str:
        config, lines = model.config, [f"Training by the recipe {THEN.join(self.recipes)}, because {self.reason}."]
        if reason := self.method.reason:
            projector = f"{config.projector_init}, with {config.num_thoughts} thoughts"
            lines.append(f"The projector is {projector}, because {reason}.")
        return "\n".join(lines)


def make_plan(
    model: SoftCoTForCausalLM,
    rows: Sequence[Row],
    labels: list[str] | None,
    asked: list[str],
    num_examples: int | None,
    saved: dict[str, Any],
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
    method = plan_method(model, rows, labels, recipes[0], suited, saved)
    gains = method_class(model.config.method, method.settings.get("projector_init")).gains_by_examples
    # A recipe that is asked for by name stays as it is described, unless it learns by reward.
    may_choose = gains and (not asked or learn_by_reward(recipes))
    if num_examples is None:
        num_examples = saved.get("num_examples", None if may_choose and "examples" in model.open_settings else 0)
    elif num_examples and not saved and (not gains or "examples" not in model.open_settings):
        cause = "it has been trained, or was given its own" if gains else "its method or its projector takes none"
        raise ValueError(f"Worked examples cannot be chosen for this model, because {cause}. Leave out num_examples.")
    if num_examples != 0 or (may_choose and not saved) or saved.get("tune_frame"):
        framed = {name: saved.get(name, suited.get(name, value)) for name, value in FRAME_SETTINGS.items()}
        method.settings |= framed
    # Without this, a question that comes alone would miss the system prompt that the model has learned with.
    system = shared_system_prompt(rows)
    if system and (saved["system_prompt"] == system if saved else may_choose or num_examples):
        method.settings["system_prompt"] = system
    return TrainingPlan(recipes, reason, method, num_examples)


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
    return choose_recipes(rows, model.config.method)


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
