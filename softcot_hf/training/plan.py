"""Deciding once, from the rows, what is trained: the kind of answer, the recipe, the projector and its settings."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..data.rows import Row
from ..data.source import Data, DataSource, as_source
from ..data.splits import row_key
from ..methods.probes.fields import Field
from ..methods.probes.finding import adds_values, find_fields, lacking
from ..methods.probes.fitting import MAX_THOUGHTS, NEVER_REASONED, AnswersToSketch
from ..methods.probes.projector import CLASS_KINDS, CLOSING, PROBES_SETTINGS
from ..modeling_softcot import SoftCoTForCausalLM
from ..scoring.row_scorers import RowScorers, as_labels
from .recipes import choose_recipe, recipe_class, recipe_settings
from .training_rows import commonest_kind, tokenize_rows

_AS_BEFORE = "the run in this folder began with it"
_ALL_THE_ROWS = "Train on the earlier rows and the new ones together, or start a new model with `from_models`."


@dataclass
class Plan:
    kind: str
    labels: list[str] | None
    recipe: str
    recipe_reason: str
    projector_reason: str | None = None  # None for a method without a projector
    settings: dict[str, Any] = field(default_factory=dict)  # of the method. The model takes those that are open
    fields: list[Field] = field(default_factory=list)  # that probes are fitted to find

    def apply(self, model: SoftCoTForCausalLM) -> None:
        model.config.kind, model.config.labels = self.kind, self.labels
        model.needs_no_probes = True  # or else it gets them here
        if model.is_untrained:
            model.fill_in(**self.settings, sketch_fields=[own.stored() for own in self.fields] or None)
        elif self.fields:
            model.projector.take_fields(self.fields)
            model.add_thoughts(self.settings["num_thoughts"])

    def fit_probes(self, model: SoftCoTForCausalLM, rows: Sequence[Row], progress: bool) -> float | None:
        """Fit any probes, and give their accuracy. A resumed run does so again, because its sketches are not stored."""
        if not self.fields:
            return None
        model.is_untrained = False
        return AnswersToSketch(rows, self.kind, self.labels).fit(model.projector, model.training_questions, progress)

    def describe(self, model: SoftCoTForCausalLM) -> str:
        config, lines = model.config, [f"Training by the recipe {self.recipe}, because {self.recipe_reason}."]
        if reason := self.projector_reason:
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
    plan = Plan(commonest_kind(rows), labels, *pick_recipe(rows, model.config.method, recipe, saved, has_encoder))
    suited = recipe_settings(plan.recipe, model.config.method)
    plan.settings = {name: saved.get(name, value) for name, value in suited.items()}
    _warn_of_fixed_settings(model, plan)
    if model.assistant is None:
        return plan

    projector, is_open = model.config.projector_init, model.open_settings
    if "projector_init" not in is_open:
        asked = "the assistant is an encoder" if has_encoder else "it was asked for"
        plan.projector_reason = asked if model.is_untrained else "the model has it"
    elif saved:
        projector, plan.projector_reason = saved["projector_init"], _AS_BEFORE
    elif {"sketch_fields", "placeholder"} <= is_open and suits_probes(rows, plan.recipe):
        projector = "probes"
        plan.projector_reason = "the answers have values that recur or that stand in their questions"
    else:
        projector = suited.get("projector_init", model.method.settings["projector_init"].default)
        plan.projector_reason = "it suits the recipe"
    plan.settings["projector_init"] = projector
    if projector == "probes":
        _plan_probes(plan, model, rows, saved.get("num_thoughts"))
    return plan


def fit_probes(model: SoftCoTForCausalLM, data: Data | DataSource, progress: bool = True) -> None:
    """Give a model the `probes` projector and fit it, for training with a stock `Trainer`.

    `train_projector` does this itself, on the rows that it does not hold out. Call it before you tokenize, because it
    sets the number of thoughts. A model that has probes learns the rows' new labels, and keeps its learned vectors.

    Args:
        model: A SoftCoT model that is untrained or that has probes. It takes the rows' kind and labels too.
        data: The training rows: a task's name, a file, a folder, a Hub data set, rows in memory, or a `DataSource`.
        progress: Show progress bars.
    """
    if model.config.projector_init != "probes" and not {"projector_init", "sketch_fields"} <= model.open_settings:
        raise ValueError(
            "fit_probes needs a softcot model that has probes, or an untrained one from `from_models` whose "
            "projector_init is not another one."
        )
    source = as_source(data)
    rows = source.rows("train")
    rows = rows if source.kind else as_labels(rows, model.config.labels or ())
    plan = Plan(commonest_kind(rows), RowScorers(rows, model.config.labels or ()).labels, "gold", "", "")
    missing = _plan_probes(plan, model, rows, None)
    if missing:
        raise ValueError(f"{missing}, so fitting the probes to them would forget that. {_ALL_THE_ROWS}")
    if not plan.fields:
        raise ValueError(
            f"The answers of {source.name} give the probes nothing to find: they have no values that recur or that "
            "stand in their questions, or they come after a rationale. Train without fit_probes."
        )
    plan.apply(model)
    rows = tokenize_rows(model, rows, progress).rows
    plan.fit_probes(model, rows, progress)
    model.training_questions |= set(map(row_key, rows))


def pick_recipe(
    rows: Sequence[Row], method: str, asked: str | None, saved: dict[str, Any], has_encoder: bool = False
) -> tuple[str, str]:
    """The recipe's name, and the reason for it."""
    if asked:
        return recipe_class(asked).name, "it was asked for"
    if saved:
        return saved["recipe"], _AS_BEFORE
    if has_encoder and all(row["answer"] for row in rows) and commonest_kind(rows) in ("yes_no", "choice"):
        return "gold", "the assistant is an encoder, whose probes choose among the answers"
    return choose_recipe(rows, method)


def suits_probes(rows: Sequence[Row], recipe: str) -> bool:
    """Whether a causal assistant gets the probes by default. An encoder always does."""
    if recipe != "gold" or (kind := commonest_kind(rows)) not in NEVER_REASONED:
        return False
    answers = AnswersToSketch(rows, kind, None)
    questions = [row["question"] for row in answers.rows]
    return bool(questions and find_fields(questions, answers.values, kind in CLASS_KINDS))


def sketches_whole_reply(model: SoftCoTForCausalLM, rows: Sequence[Row]) -> bool:
    """Whether a right sketch is the whole reply. The backbone then only learns to copy, which takes few steps."""
    config = model.config
    answers = AnswersToSketch(rows, config.kind, config.labels) if config.sketch_fields else None
    return answers is not None and answers.are_whole_replies(model.projector)


def _plan_probes(plan: Plan, model: SoftCoTForCausalLM, rows: Sequence[Row], saved_thoughts: int | None) -> str | None:
    """Add the fields and the number of thoughts. If the rows lack what the probes know, say so and add neither."""
    plan.settings |= PROBES_SETTINGS
    known = [] if model.is_untrained else model.projector.fields
    if plan.recipe != "gold" and not known:
        return None
    answers = AnswersToSketch(rows, plan.kind, plan.labels)
    if missing := lacking(known, answers.values):
        more = f" and {len(missing) - 5} more" * (len(missing) > 5)
        said = f"The model knows {', '.join(missing[:5])}{more}, which these rows lack"
        if adds_values(known, answers.values):
            raise ValueError(f"{said}, so learning their new values would forget that. {_ALL_THE_ROWS}")
        plan.projector_reason = f"{plan.projector_reason}. {said}, so the probes stay as they are"
        return said
    plan.fields = answers.fields(model.reader)
    if not plan.fields:
        return None

    lengths = answers.sketch_lengths(model.reader, plan.fields)
    needed = answers.thoughts_needed(model.reader, lengths)
    count = plan.settings["num_thoughts"] = saved_thoughts or min(needed, MAX_THOUGHTS)
    if "num_thoughts" in model.given_settings:
        count = model.config.num_thoughts
    if cut := sum(length + CLOSING > count for length in lengths):
        warnings.warn(
            f"The sketches of {cut} of {len(lengths)} replies do not fit in {count} thoughts, so the backbone is "
            f"trained to write their ends itself, which takes longer. All fit with --num-thoughts {needed}.",
            stacklevel=4,
        )
    return None


def _warn_of_fixed_settings(model: SoftCoTForCausalLM, plan: Plan) -> None:
    fixed = [
        f"{name}={value!r}"
        for name, value in plan.settings.items()
        if not model.is_untrained and name not in model.given_settings and getattr(model.config, name) != value
    ]
    if fixed:
        warnings.warn(
            f"The recipe {plan.recipe} trains best with {', '.join(fixed)}, and this model is past taking them. "
            f"Build a new one, or pass **recipe_settings({plan.recipe!r}) to from_models.",
            stacklevel=4,
        )
