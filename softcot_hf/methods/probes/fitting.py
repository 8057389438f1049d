"""From training rows to fitted probes: the fields to find, the slots that their sketches need, and the fit."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import ceil
from random import Random
from typing import Any

from ...data.rows import Row
from ...data.splits import row_key
from ...prompting.reader import QuestionReader
from ...prompting.template import encode
from ...prompting.texts import BEFORE_SKETCH
from ...scoring import make_scorer
from .fields import Field
from .finding import find_fields
from .projector import CLASS_KINDS, CLOSING, RESPELT_KINDS, ProbesProjector, text_of
from .reading import chat_as_text
from .sketch import Gold, is_answer, sketch

MAX_THOUGHTS = 256
NEVER_REASONED = ("label", "labels", "json")
_USUAL_SHARE = 0.98  # of the sketches leave room for the learned vectors before them


class AnswersToSketch:
    """The rows that have an answer of this kind, in a fixed random order, and their answers as JSON values."""

    def __init__(self, rows: Sequence[Row], kind: str, labels: Sequence[str] | None) -> None:
        self.kind, self.scorer, self.all_rows = kind, make_scorer(kind, labels), rows
        usable = [row for row in rows if row["answer"] and row["kind"] == kind]
        self.rows = Random(0).sample(usable, len(usable))
        written = (row["answer"] for row in self.rows)
        spelt = ((kind in RESPELT_KINDS and self.scorer.normalise(answer)) or answer for answer in written)
        self.values: list[Any] = list(map(self.scorer.value, spelt))

    def fields(self, reader: QuestionReader) -> list[Field]:
        """What probes could find in these answers. An answer that takes reasoning is left to the backbone."""
        if not self.rows or (self.kind not in NEVER_REASONED and any(row["rationale"] for row in self.all_rows)):
            return []
        has_turns = any(reader.earlier_as_in_prompt(row.get("earlier_turns") or ()) for row in self.rows)
        fields = find_fields(self._texts(reader, has_turns), self.values, self.kind in CLASS_KINDS)
        return [replace(field, reads_earlier_turns=has_turns) for field in fields]

    def sketch_lengths(self, reader: QuestionReader, fields: Sequence[Field]) -> list[int]:
        """The tokens of each gold sketch, from the shortest to the longest."""
        sketches = (reader.as_in_prompt(own) for _, own in self._gold_sketches(reader, fields))
        return sorted(len(encode(reader.tokenizer, text)) for text in sketches)

    def thoughts_needed(self, reader: QuestionReader, lengths: Sequence[int]) -> int:
        """Enough for every sketch, and for the words before every label or nearly every other sketch."""
        usual = lengths[-1 if self.kind in CLASS_KINDS else ceil(_USUAL_SHARE * len(lengths)) - 1]
        return max(usual + len(encode(reader.tokenizer, BEFORE_SKETCH)), lengths[-1]) + CLOSING

    def are_whole_replies(self, projector: ProbesProjector) -> bool:
        """Whether the gold fields rebuild every reply within the slots, so that the backbone has only to copy."""
        if len(self.rows) < len(self.all_rows) or any(row["rationale"] for row in self.rows):
            return False
        sketches = self._gold_sketches(projector.frozen.reader, projector.fields)
        for row, answer, (text, own) in zip(self.rows, self.values, sketches, strict=True):
            reply = row.get("completion") or self.scorer.reply(row["answer"], None)
            is_bare = reply in (row["answer"], answer) or (self.kind in CLASS_KINDS and not row.get("completion"))
            fits = len(projector.sketch_ids(own)) + CLOSING <= projector.config.num_thoughts
            if not (is_bare and fits and is_answer(own, projector.gold.without_guesses(text, answer))):
                return False
        return True

    def fit(self, projector: ProbesProjector, trained_on: Collection[str], progress: bool) -> float | None:
        """Fit the probes.

        Args:
            projector: Its probes start from any weights that they have.
            trained_on: The hashes of the questions that those weights were fitted to.
            progress: Show progress bars.

        Returns:
            The share of the rows that are sketched exactly by probes that never saw them, if there are such rows.
        """
        questions = [projector.question(row["question"], row.get("earlier_turns") or ()) for row in self.rows]
        is_first_fit = not projector.sketcher.has_weights
        unseen = projector.fit_probes(questions, self.values, progress)
        right = [
            is_answer(unseen[text], projector.gold.without_guesses(text, answer))
            for row, text, answer in zip(self.rows, map(text_of, questions), self.values, strict=True)
            if text in unseen and (is_first_fit or (trained_on and row_key(row) not in trained_on))
        ]
        return sum(right) / len(right) if right else None

    def _texts(self, reader: QuestionReader, with_turns: bool) -> list[str]:
        """What the probes read of each row."""
        turns = ((row.get("earlier_turns") or ()) if with_turns else () for row in self.rows)
        questions = (reader.as_in_prompt(row["question"]) for row in self.rows)
        return list(map(chat_as_text, map(reader.earlier_as_in_prompt, turns), questions))

    def _gold_sketches(self, reader: QuestionReader, fields: Sequence[Field]) -> list[tuple[str, str]]:
        """Each row's text, and its sketch by probes that make no mistake."""
        gold, texts = Gold(fields), self._texts(reader, any(field.reads_earlier_turns for field in fields))
        pairs = zip(texts, self.values, strict=True)
        return [(text, sketch(fields, gold.found(text, answer), text)) for text, answer in pairs]
