"""Choosing the `probes` projector for a run's rows, and fitting it before the first step."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from random import Random
from typing import Any

from ..data.rows import Row
from ..data.source import Data, DataSource, as_source, rows_fingerprint
from ..data.splits import row_key
from ..modeling_softcot import SoftCoTForCausalLM
from ..probes.fields import Field
from ..probes.finding import find_fields
from ..probes.gold import Gold
from ..probes.projector import CLASS_KINDS, CLOSING, RESPELT_KINDS, ProbedSoftCoT, text_of
from ..probes.reading import chat_as_text
from ..probes.retraining import adds_values, lacking
from ..probes.sketch import is_answer, sketch
from ..projectors import PROBES, SoftCoT
from ..prompting.template import encode
from ..prompting.texts import BEFORE_SKETCH
from ..scoring import make_scorer
from ..scoring.marking import Marking, as_labels
from .data import commonest_kind, tokenize_rows

MAX_THOUGHTS = 256
_USUAL_SHARE = 0.98  # of the sketches leave room for the learned vectors before them
_NEVER_REASONED = ("label", "labels", "json")
_ALL_THE_ROWS = "Train on the earlier rows and the new ones together, or start a new model with `from_models`."


def fit_probes(model: SoftCoTForCausalLM, data: Data | DataSource, progress: bool = True) -> None:
    """Give a model the `probes` projector and fit it, for training with a stock `Trainer`.

    `train_projector` does this itself, on the rows that it does not hold out. Call it before you tokenize, because it
    sets the number of thoughts. A model that has probes learns the rows' new labels, and keeps its learned vectors.

    Args:
        model: A SoftCoT model that is untrained or that has probes. It takes the rows' kind and labels too.
        data: The training rows: a task's name, a file, a folder, a Hub data set, rows in memory, or a `DataSource`.
        progress: Show progress bars.
    """
    if not isinstance(model.method, ProbedSoftCoT) and not _may_take_probes(model):
        raise ValueError(
            "fit_probes needs a softcot model that has probes, or an untrained one from `from_models` whose "
            "projector_init is not another one."
        )
    source = as_source(data)
    rows = source.rows("train")
    rows = rows if source.kind else as_labels(rows, model.config.labels or ())
    labels = Marking(rows, model.config.labels or ()).labels
    if not (fields := _fields_for(model, rows, labels)):
        raise ValueError(
            f"The answers of {source.name} give the probes nothing to find: they have no values that recur or that "
            "stand in their questions, or they come after a rationale. Train without fit_probes."
        )
    if missing := _lacking(model, _answers(rows, labels)[1]):
        raise ValueError(f"{missing}, so fitting the probes to them would forget that. {_ALL_THE_ROWS}")
    model.config.kind, model.config.labels = commonest_kind(rows), labels
    _take_probes(model, rows, fields, {})
    rows = tokenize_rows(model, rows, progress).rows
    start_probes(model, rows, progress)
    model.training_questions |= set(map(row_key, rows))


def suits_probes(rows: Sequence[Row], recipe: str) -> bool:
    """Whether a causal assistant gets the probes by default. An encoder always does."""
    if recipe != "gold" or (kind := commonest_kind(rows)) not in _NEVER_REASONED:
        return False
    rows, answers = _answers(rows, None)
    return bool(rows and find_fields([row["question"] for row in rows], answers, kind in CLASS_KINDS))


def choose_projector(model: SoftCoTForCausalLM, rows: Sequence[Row], recipe: str, begun: dict[str, Any]) -> str | None:
    """Give an untrained model the probes where they suit, and one that has probes the fields of these rows.

    Returns:
        The projector and the reason for it, if the method has one.
    """
    config, free = model.config, model.open_settings
    if "assistant" not in model.method.roles:
        return None
    reason = "it was asked for" if free and "projector_init" not in free else "the model has it"
    if _may_take_probes(model):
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
            _take_probes(model, rows, _fields_for(model, rows, config.labels) if recipe == "gold" else [], begun)
    elif isinstance(method := model.method, ProbedSoftCoT) and (method.fields or recipe == "gold"):
        answers = _answers(rows, config.labels)[1]
        if (missing := _lacking(model, answers)) and adds_values(method.fields, answers):
            raise ValueError(f"{missing}, so learning their new values would forget that. {_ALL_THE_ROWS}")
        if not missing and (fields := _fields_for(model, rows, config.labels)):
            _take_probes(model, rows, fields, begun)
        elif method.fields:
            method.keeps_probes = True
            reason += f". {missing or 'The rows give no fields'}, so the probes stay as they are"
    elif "projector_init" in free:
        reason = "it suits the recipe"
    return f"The projector is {config.projector_init}, with {config.num_thoughts} thoughts, because {reason}."


def sketches_whole_reply(model: SoftCoTForCausalLM, rows: Sequence[Row]) -> bool:
    """Whether the gold fields rebuild every reply within the slots. The backbone then only has to learn to copy."""
    if not isinstance(method := model.method, ProbedSoftCoT) or not method.fields:
        return False
    kind, scorer = commonest_kind(rows), make_scorer(commonest_kind(rows), model.config.labels)
    usable, answers = _answers(rows, model.config.labels)
    if len(usable) < len(rows) or any(row["rationale"] for row in rows):
        return False
    for row, answer, text in zip(usable, answers, _texts(model, usable, method.fields), strict=True):
        reply = row.get("completion") or scorer.reply(row["answer"], None)
        own = sketch(method.fields, method.gold.found(text, answer), text)
        is_bare = reply in (row["answer"], answer) or (kind in CLASS_KINDS and not row.get("completion"))
        fits = len(method.sketch_ids(own)) + CLOSING <= model.config.num_thoughts
        if not (is_bare and fits and is_answer(own, method.gold.without_guesses(text, answer))):
            return False
    return True


def start_probes(model: SoftCoTForCausalLM, rows: Sequence[Row], progress: bool = False) -> float | None:
    """Fit any probes. Gives the share of the rows that they sketch exactly when fitted without them, if that is known.

    A resumed run does this again, because the sketches that it trains on are not stored.
    """
    if not isinstance(method := model.method, ProbedSoftCoT) or not method.fields or method.keeps_probes:
        return None
    rows, answers = _answers(rows, model.config.labels)
    questions = [method.question(row["question"], row.get("earlier_turns") or ()) for row in rows]
    is_first_fit, seen = not method.projector.sketcher.has_weights, model.training_questions
    unseen = method.fit_probes(questions, answers, progress)
    right = [
        is_answer(unseen[text], method.gold.without_guesses(text, answer))
        for row, text, answer in zip(rows, map(text_of, questions), answers, strict=True)
        if text in unseen and (is_first_fit or (seen and row_key(row) not in seen))
    ]
    return sum(right) / len(right) if right else None


def _may_take_probes(model: SoftCoTForCausalLM) -> bool:
    """Whether the model is untrained, and has the probes projector or may change to it."""
    free = model.open_settings
    is_allowed = "projector_init" in free or model.config.projector_init == PROBES
    return model.config.method == SoftCoT.name and "sketch_fields" in free and is_allowed


def _fields_for(model: SoftCoTForCausalLM, rows: Sequence[Row], labels: Sequence[str] | None) -> list[Field]:
    """What probes could find in these rows' answers. An answer that takes reasoning is left to the backbone."""
    kind = commonest_kind(rows)
    if kind not in _NEVER_REASONED and any(row["rationale"] for row in rows):
        return []
    rows, answers = _answers(rows, labels)
    earlier = [model.reader.earlier_as_in_prompt(row.get("earlier_turns") or ()) for row in rows]
    texts = list(map(chat_as_text, earlier, (model.reader.as_in_prompt(row["question"]) for row in rows)))
    fields = find_fields(texts, answers, kind in CLASS_KINDS) if rows else []
    return [replace(field, reads_earlier_turns=any(earlier)) for field in fields]


def _lacking(model: SoftCoTForCausalLM, answers: Sequence[Any]) -> str | None:
    """A sentence on what the model's probes know and these answers do not have, if there is any such thing."""
    method = model.method
    if not isinstance(method, ProbedSoftCoT) or not method.projector.sketcher.has_weights:
        return None
    missing = lacking(method.fields, answers)
    more = f" and {len(missing) - 5} more" * (len(missing) > 5)
    return f"The model knows {', '.join(missing[:5])}{more}, which these rows lack" if missing else None


def _take_probes(model: SoftCoTForCausalLM, rows: Sequence[Row], fields: list[Field], begun: dict[str, Any]) -> None:
    settings = SoftCoT.encoder_settings  # the probes read a causal assistant as they read an encoder
    if not fields:
        model.change_defaults(**settings)
        return
    usable, answers = _answers(rows, model.config.labels)
    gold, pairs = Gold(fields), zip(_texts(model, usable, fields), answers, strict=True)
    sketches = (model.reader.as_in_prompt(sketch(fields, gold.found(text, answer), text)) for text, answer in pairs)
    lengths = sorted(len(encode(model.tokenizer, text)) for text in sketches)
    usual = lengths[-1 if model.config.kind in CLASS_KINDS else ceil(_USUAL_SHARE * len(lengths)) - 1]
    wanted = max(usual + len(encode(model.tokenizer, BEFORE_SKETCH)), lengths[-1]) + CLOSING
    count = min(wanted, MAX_THOUGHTS)
    if begun.get("projector_init") == PROBES and begun.get("data") == rows_fingerprint(rows):
        count = begun["num_thoughts"]
    if _may_take_probes(model):
        model.change_defaults(**settings, sketch_fields=[field.stored() for field in fields], num_thoughts=count)
    else:
        assert isinstance(model.method, ProbedSoftCoT)
        model.method.take_fields(fields)
        model.add_thoughts(count)
    if lengths[-1] + CLOSING > (count := model.config.num_thoughts):
        cut = sum(length + CLOSING > count for length in lengths)
        warnings.warn(
            f"The sketches of {cut} of {len(lengths)} replies do not fit in {count} thoughts, so the backbone is "
            f"trained to write their ends itself, which takes longer. All fit with --num-thoughts {wanted}.",
            stacklevel=4,
        )


def _texts(model: SoftCoTForCausalLM, rows: Sequence[Row], fields: Sequence[Field]) -> list[str]:
    """What probes for these fields read of each row."""
    reader, reads_turns = model.reader, any(field.reads_earlier_turns for field in fields)
    earlier = (reader.earlier_as_in_prompt(row.get("earlier_turns") or ()) if reads_turns else "" for row in rows)
    return list(map(chat_as_text, earlier, (reader.as_in_prompt(row["question"]) for row in rows)))


def _answers(rows: Sequence[Row], labels: Sequence[str] | None) -> tuple[list[Row], list[Any]]:
    """The rows that have an answer of the commonest kind, in a fixed random order, and their answers as values."""
    scorer = make_scorer(kind := commonest_kind(rows), labels)
    usable = [row for row in rows if row["answer"] and row["kind"] == kind]
    usable = Random(0).sample(usable, len(usable))
    written = (row["answer"] for row in usable)
    return usable, [scorer.value((kind in RESPELT_KINDS and scorer.normalise(own)) or own) for own in written]
