"""From training rows to fitted probes: the fields to find, the slots that their sketches need, and the fit."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from random import Random
from typing import Any

from transformers import PreTrainedModel

from ...configuration_softcot import SoftCoTConfig
from ...data.rows import Row
from ...data.source import Data, DataSource, as_source
from ...data.splits import find_leaks, training_hashes
from ...prompting.layout import PromptLayout
from ...prompting.template import encode
from ...scoring import make_scorer
from ...scoring.row_scorers import RowScorers, as_labels
from ..interface import MethodPlan
from ..tokenized_rows import commonest_kind, tokenize_rows
from .fields import BEFORE_SKETCH, CLASS_KINDS, NEVER_REASONED, RESPELT_KINDS, Field
from .finding import adds_values, find_fields, lacking
from .projector import CLOSING
from .reading import chat_as_text, text_of
from .sketch import AnswerSplitter, is_answer, sketch

COPYING_STEPS = 24  # in which a backbone learns to copy a sketch
_MOST_THOUGHTS = 256
_USUAL_SHARE = 0.98  # of the sketches leave room for the learned vectors before them
_ALL_THE_ROWS = "Train on the earlier rows and the new ones together, or start a new model with `from_models`."


def fit_probes(model: PreTrainedModel, data: Data | DataSource, progress: bool = True) -> None:
    """Give a model the `probes` projector and fit it, for training with a stock `Trainer`.

    `train_projector` does this itself, on the rows that it does not hold out. Call it before you tokenize, because it
    sets the number of thoughts. A model that has probes learns the rows' new labels, and keeps its learned vectors.

    Args:
        model: A SoftCoT model that is untrained or that has probes. It takes the rows' kind and labels too.
        data: The training rows: a task's name, a file, a folder, a Hub data set, rows in memory, or a `DataSource`.
        progress: Show progress bars.
    """
    can_take_them = "projector_init" in model.open_settings and model.config.num_sets == 1
    if model.config.projector_init != "probes" and not can_take_them:
        raise ValueError(
            "fit_probes needs a softcot model that has probes, or an untrained one from `from_models` whose "
            "projector_init is not another one."
        )
    source = as_source(data)
    rows = source.rows("train")
    rows = rows if source.kind else as_labels(rows, model.config.labels or ())
    plan = ProbesPlan(commonest_kind(rows), RowScorers(rows, model.config.labels or ()).labels, {})
    plan.prepare(model, rows, "gold", {})
    if plan.missing:
        raise ValueError(f"{plan.missing}, so fitting the probes to them would forget that. {_ALL_THE_ROWS}")
    if not plan.fields:
        raise ValueError(
            f"The answers of {source.name} give the probes nothing to find: they have no values that recur or that "
            "stand in their questions, or they come after a rationale. Train without fit_probes."
        )
    plan.apply(model)
    rows = tokenize_rows(model, rows, progress).rows
    plan.fit(model, rows, progress)
    model.training_questions |= training_hashes(rows)


def refuse_examples(config: SoftCoTConfig) -> None:
    if config.examples:
        raise ValueError("A model with probes takes no worked examples. Leave out those, or the assistant.")


def has_fields(rows: Sequence[Row], kind: str) -> bool:
    answers = AnswersToSketch(rows, kind, None)
    questions = [row["question"] for row in answers.rows]
    return bool(questions and find_fields(questions, answers.values, kind in CLASS_KINDS))


@dataclass
class ProbesPlan(MethodPlan):
    fields: list[Field] = field(default_factory=list)  # that the probes are fitted to find
    missing: str = ""  # what the probes know and the rows lack, in words. If there is any, they stay as they are

    def prepare(self, model: PreTrainedModel, rows: Sequence[Row], recipe: str, saved: Mapping[str, Any]) -> None:
        """Find the fields, and the number of thoughts that their sketches need."""
        refuse_examples(model.config)
        self.settings |= {"projector_init": "probes", "assistant_instruction": ""}
        known = [] if model.is_untrained else model.method.fields
        if recipe != "gold" and not known:
            return
        answers = AnswersToSketch(rows, self.kind, self.labels)
        if missing := lacking(known, answers.values):
            more = f" and {len(missing) - 5} more" * (len(missing) > 5)
            self.missing = f"The model knows {', '.join(missing[:5])}{more}, which these rows lack"
            if adds_values(known, answers.values):
                raise ValueError(f"{self.missing}, so learning their new values would forget that. {_ALL_THE_ROWS}")
            self.reason = f"{self.reason}. {self.missing}, so the probes stay as they are"
            return
        self.fields = answers.fields(model.layout)
        if not self.fields:
            return

        lengths = answers.sketch_lengths(model.layout, self.fields)
        needed = answers.thoughts_needed(model.layout, lengths)
        count = self.settings["num_thoughts"] = saved.get("num_thoughts") or min(needed, _MOST_THOUGHTS)
        if "num_thoughts" in model.given_settings:
            count = model.config.num_thoughts
        if cut := sum(length + CLOSING > count for length in lengths):
            warnings.warn(
                f"The sketches of {cut} of {len(lengths)} replies do not fit in {count} thoughts, so the backbone is "
                f"trained to write their ends itself, which takes longer. All fit with --num-thoughts {needed}.",
                stacklevel=4,
            )

    def apply(self, model: PreTrainedModel) -> None:
        config = model.config
        config.kind, config.labels = self.kind, self.labels
        if model.is_untrained:
            model.fill_in(**self.settings, sketch_fields=[own.stored() for own in self.fields] or None)
        elif self.fields:
            model.method.take_fields(self.fields)
            if "num_thoughts" not in model.given_settings:
                config.num_thoughts = max(config.num_thoughts, self.settings["num_thoughts"])
        config.sketch_fields = config.sketch_fields or []  # which records that the rows have nothing to sketch

    def fit(self, model: PreTrainedModel, rows: Sequence[Row], progress: bool) -> str | None:
        if not self.fields:
            return None
        right = AnswersToSketch(rows, self.kind, self.labels).fit(model.method, model.training_questions, progress)
        if right is None:
            return None
        return f"On rows that they were not fitted to, the probes sketch {right:.1%} of the replies exactly."

    def enough_steps(self, model: PreTrainedModel, rows: Sequence[Row]) -> int | None:
        """If a right sketch is the whole reply, the backbone has only to learn to copy it."""
        if not model.config.sketch_fields:
            return None
        copies = AnswersToSketch(rows, self.kind, self.labels).are_whole_replies(model.method)
        return COPYING_STEPS if copies else None


class AnswersToSketch:
    """The rows that have an answer of this kind, in a fixed random order, and their answers as JSON values."""

    def __init__(self, rows: Sequence[Row], kind: str, labels: Sequence[str] | None) -> None:
        self.kind, self.scorer, self.all_rows = kind, make_scorer(kind, labels), rows
        usable = [row for row in rows if row["answer"] and row["kind"] == kind]
        self.rows = Random(0).sample(usable, len(usable))
        written = (row["answer"] for row in self.rows)
        spelt = ((kind in RESPELT_KINDS and self.scorer.normalise(answer)) or answer for answer in written)
        self.values: list[Any] = list(map(self.scorer.value, spelt))

    def fields(self, layout: PromptLayout) -> list[Field]:
        """What probes could find in these answers. An answer that takes reasoning is left to the backbone."""
        if not self.rows or (self.kind not in NEVER_REASONED and any(row["rationale"] for row in self.all_rows)):
            return []
        has_turns = any(layout.earlier_as_in_prompt(row.get("earlier_turns") or ()) for row in self.rows)
        fields = find_fields(self._texts(layout, has_turns), self.values, self.kind in CLASS_KINDS)
        return [replace(field, reads_earlier_turns=has_turns) for field in fields]

    def sketch_lengths(self, layout: PromptLayout, fields: Sequence[Field]) -> list[int]:
        """The tokens of each gold sketch, from the shortest to the longest."""
        sketches = (layout.as_in_prompt(own) for _, own in self._gold_sketches(layout, fields))
        return sorted(len(encode(layout.tokenizer, text)) for text in sketches)

    def thoughts_needed(self, layout: PromptLayout, lengths: Sequence[int]) -> int:
        """Enough for every sketch, and for the words before every label or nearly every other sketch."""
        usual = lengths[-1 if self.kind in CLASS_KINDS else ceil(_USUAL_SHARE * len(lengths)) - 1]
        return max(usual + len(encode(layout.tokenizer, BEFORE_SKETCH)), lengths[-1]) + CLOSING

    def are_whole_replies(self, probes: Any) -> bool:
        """Whether the gold fields rebuild every reply within the slots, so that the backbone has only to copy."""
        if len(self.rows) < len(self.all_rows) or any(row["rationale"] for row in self.rows):
            return False
        sketches = self._gold_sketches(probes.layout, probes.fields)
        for row, answer, (text, own) in zip(self.rows, self.values, sketches, strict=True):
            reply = row.get("completion") or self.scorer.reply(row["answer"], None)
            is_bare = reply in (row["answer"], answer) or (self.kind in CLASS_KINDS and not row.get("completion"))
            fits = len(probes.sketch_ids(own)) + CLOSING <= probes.config.num_thoughts
            if not (is_bare and fits and is_answer(own, probes.splitter.without_guesses(text, answer))):
                return False
        return True

    def fit(self, probes: Any, trained_on: Collection[str], progress: bool) -> float | None:
        """Fit the probes, from any weights that they have, which were fitted to the questions hashed in `trained_on`.

        Returns the share of the rows that are sketched exactly by probes that never saw them, if there are such rows.
        """
        questions = [probes.question(row["question"], row.get("earlier_turns") or ()) for row in self.rows]
        is_first_fit = not probes.projector.sketcher.has_weights
        unseen = probes.fit_probes(questions, self.values, progress)
        was_seen = find_leaks(self.rows, trained_on)
        right = [
            is_answer(unseen[text], probes.splitter.without_guesses(text, answer))
            for seen, text, answer in zip(was_seen, map(text_of, questions), self.values, strict=True)
            if text in unseen and (is_first_fit or (trained_on and not seen))
        ]
        return sum(right) / len(right) if right else None

    def _texts(self, layout: PromptLayout, with_turns: bool) -> list[str]:
        """What the probes read of each row."""
        turns = ((row.get("earlier_turns") or ()) if with_turns else () for row in self.rows)
        questions = (layout.as_in_prompt(row["question"]) for row in self.rows)
        return list(map(chat_as_text, map(layout.earlier_as_in_prompt, turns), questions))

    def _gold_sketches(self, layout: PromptLayout, fields: Sequence[Field]) -> list[tuple[str, str]]:
        """Each row's text, and its sketch by probes that make no mistake."""
        splitter = AnswerSplitter(fields)
        texts = self._texts(layout, any(field.reads_earlier_turns for field in fields))
        pairs = zip(texts, self.values, strict=True)
        return [(text, sketch(fields, splitter.found(text, answer), text)) for text, answer in pairs]
