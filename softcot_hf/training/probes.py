"""Choosing the `probes` projector for a run's rows, and fitting it before the first step."""

import warnings
from collections.abc import Sequence
from math import ceil
from random import Random
from typing import Any

from ..evaluation.marking import Marking, as_labels
from ..methods.assisted import PROBES
from ..methods.probed import CLOSING, ProbedSoftCoT
from ..methods.softcot import SoftCoT
from ..modeling_softcot import SoftCoTForCausalLM
from ..probing.fields import Field, find_fields, sketch, values_of
from ..processing.template import encode
from ..prompts import BEFORE_SKETCH
from ..scoring import make_scorer
from ..tasks.rows import Row
from ..tasks.source import Data, DataSource, as_source
from ..tasks.splits import row_key
from .data import commonest_kind, tokenize_rows

MAX_THOUGHTS = 256
_MAX_ROWS = 20_000  # which bounds the time of the fit
_WHOLE_SHARE = 0.98  # of the sketches fit in the default number of thoughts
_NEVER_REASONED = ("label", "labels", "json")


def fit_probes(model: SoftCoTForCausalLM, data: Data | DataSource) -> None:
    """Give an untrained model the `probes` projector and fit it, for training with a stock `Trainer`.

    `train_projector` does this itself, on the rows that it does not hold out. Call it before you tokenize, because it
    sets the number of thoughts.

    Args:
        model: A SoftCoT model from `from_models`. It takes the rows' kind and labels too.
        data: The training rows: a task's name, a file, a folder, a Hub data set, rows in memory, or a `DataSource`.
    """
    if "sketch_fields" not in model.open_settings or not _may_probe(model):
        raise ValueError(
            "fit_probes needs an untrained softcot model from `from_models`, whose projector_init is not another one."
        )
    source = as_source(data)
    rows = source.rows("train")
    rows = rows if source.kind else as_labels(rows, model.config.labels or ())
    model.config.kind, model.config.labels = commonest_kind(rows), Marking(rows, model.config.labels or ()).labels
    if not (fields := sketch_fields(rows, model.config.labels)):
        raise ValueError(
            f"The answers of {source.name} give the probes nothing to find: they have no values that recur or that "
            "stand in their questions, or they come after a rationale. Train without fit_probes."
        )
    _take_probes(model, rows, fields)
    rows = tokenize_rows(model, rows, False).rows
    start_probes(model, rows)
    model.training_questions |= set(map(row_key, rows))


def sketch_fields(rows: Sequence[Row], labels: Sequence[str] | None = None) -> list[Field]:
    """What probes could find in these rows' answers. An answer that takes reasoning is left to the backbone."""
    kind = commonest_kind(rows)
    if kind not in _NEVER_REASONED and any(row["rationale"] for row in rows):
        return []
    questions, answers = _sample(rows, kind, labels)
    return find_fields(questions, answers, kind == "label") if answers else []


def suits_probes(rows: Sequence[Row], recipe: str) -> bool:
    """Whether a causal assistant gets the probes by default. An encoder always does."""
    return recipe == "gold" and commonest_kind(rows) in _NEVER_REASONED and bool(sketch_fields(rows))


def choose_projector(model: SoftCoTForCausalLM, rows: Sequence[Row], recipe: str, begun: dict[str, Any]) -> str | None:
    """Give an untrained model the probes where they suit. Returns the projector and the reason, if it has one."""
    config, free = model.config, model.open_settings
    if "assistant" not in model.method.roles:
        return None
    reason = "it was asked for" if free and "projector_init" not in free else "the model has it"
    if "sketch_fields" in free and _may_probe(model):
        if not model.assistant.can_generate():
            wanted, reason = True, "the assistant is an encoder"
        elif "projector_init" not in free:
            wanted = True
        elif begun:
            wanted, reason = begun.get("projector_init") == PROBES, "the run in this folder began with it"
        elif wanted := "placeholder" in free and suits_probes(rows, recipe):
            reason = "the answers have values that recur or that stand in their questions"
        else:
            reason = "it suits the recipe"
        if wanted:
            _take_probes(model, rows, sketch_fields(rows, config.labels) if recipe == "gold" else [])
    elif "projector_init" in free:
        reason = "it suits the recipe"
    return f"The projector is {config.projector_init}, with {config.num_thoughts} thoughts, because {reason}."


def sketches_whole_reply(model: SoftCoTForCausalLM, rows: Sequence[Row]) -> bool:
    """If so, the backbone has only to learn to read the sketch, which takes few steps."""
    fields = model.method.fields if isinstance(model.method, ProbedSoftCoT) else []
    return bool(fields) and not any(field.is_open for field in fields) and not any(row["rationale"] for row in rows)


def start_probes(model: SoftCoTForCausalLM, rows: Sequence[Row]) -> float | None:
    """Fit any probes. Gives the share of the rows that they sketch rightly when fitted without them.

    A resumed run does this again, because the sketches that it trains on are not stored.
    """
    if not isinstance(method := model.method, ProbedSoftCoT) or not method.fields:
        return None
    questions, answers = _sample(rows, model.config.kind, model.config.labels)
    unseen = method.fit_probes(questions, answers)
    gold = zip(map(model.reader.as_in_prompt, questions), _gold_sketches(method.fields, answers), strict=True)
    right = [unseen[question] == own for question, own in gold if question in unseen]
    return sum(right) / max(len(right), 1)


def _may_probe(model: SoftCoTForCausalLM) -> bool:
    is_free = "projector_init" in model.open_settings
    return model.config.method == SoftCoT.name and (is_free or model.config.projector_init == PROBES)


def _take_probes(model: SoftCoTForCausalLM, rows: Sequence[Row], fields: list[Field]) -> None:
    settings = SoftCoT.encoder_settings  # the probes read a causal assistant as they read an encoder
    if not fields:
        model.change_defaults(**settings)
        return
    _, answers = _sample(rows, model.config.kind, model.config.labels)
    lengths = sorted(len(encode(model.tokenizer, text)) for text in _gold_sketches(fields, answers))
    usual = lengths[-1 if model.config.kind == "label" else ceil(_WHOLE_SHARE * len(lengths)) - 1]
    wanted = usual + len(encode(model.tokenizer, BEFORE_SKETCH)) + CLOSING
    stored = [field.stored() for field in fields]
    model.change_defaults(**settings, sketch_fields=stored, num_thoughts=min(wanted, MAX_THOUGHTS))
    if usual + CLOSING > (count := model.config.num_thoughts):
        cut = sum(length + CLOSING > count for length in lengths) / len(lengths)
        warnings.warn(
            f"{count} thoughts cut off the sketches of {cut:.0%} of the replies. Give --num-thoughts {wanted}.",
            stacklevel=4,
        )


def _gold_sketches(fields: Sequence[Field], answers: Sequence[Any]) -> list[str]:
    return [sketch(fields, [field.held_by(own) for field in fields]) for own in map(values_of, answers)]


def _sample(rows: Sequence[Row], kind: str, labels: Sequence[str] | None) -> tuple[list[str], list[Any]]:
    """Questions and their answers as values, in a fixed random order."""
    rows, scorer = [row for row in rows if row["answer"] and row["kind"] == kind], make_scorer(kind, labels)
    rows = Random(0).sample(rows, min(len(rows), _MAX_ROWS))
    return [row["question"] for row in rows], [scorer.value(row["answer"]) for row in rows]
