"""Which scorer marks each row of a run."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from ..prompts import format_reply
from ..scoring import Scorer, function_scorer, label_set, make_scorer
from ..scoring.written import ChrfScorer, are_written
from ..tasks.rows import Row

UserScorer: TypeAlias = Callable[..., Sequence[float]] | str  # a function with trl's reward signature, or file.py:name


class Marking:
    """The user's function for every row, if there is one, or else the scorer of each row's kind.

    The labels are the `known` ones and the answers of the `rows` of the kind label. Where the `rows` ask for
    written replies, such as queries or descriptions, all are judged by chrF.
    """

    def __init__(self, rows: Iterable[Row] = (), known: Iterable[str] = (), function: UserScorer | None = None) -> None:
        rows = list(rows)
        answers = [row["answer"] for row in rows if row["kind"] == "label"]
        self.labels = _united(list(known), answers) if answers else None
        self.function = None if function is None else function_scorer(function)
        self.verbatim_examples = True  # False in a folder whose few-shot began with `The answer is` around each text
        self._scorers: dict[str, Scorer] = {"text": ChrfScorer()} if are_written(rows) else {}

    def __call__(self, row: Row) -> Scorer:
        return self.function or self._of_kind(row["kind"])

    def reply(self, row: Row) -> str:
        """The row's gold reply."""
        if row["kind"] == "text" and not self.verbatim_examples:
            return format_reply(row["answer"], row["rationale"])
        return self._of_kind(row["kind"]).reply(row["answer"], row["rationale"])

    def instruction(self, row: Row) -> str:
        """What an untrained model is told about the form of the answer."""
        return self._of_kind(row["kind"]).instruction()

    def settings(self) -> dict[str, Any]:
        """For a stored folder. A function is recorded by its name alone, and is never imported from there."""
        return {"labels": self.labels, "scorer": self.function and self.function.name}

    def _of_kind(self, kind: str) -> Scorer:
        if kind not in self._scorers:
            self._scorers[kind] = make_scorer(kind, self.labels if kind == "label" else None)
        return self._scorers[kind]


def as_labels(rows: Sequence[Row], known: Sequence[str]) -> list[Row]:
    """`rows` as the kind label, if most of their answers are `known` labels. A few rows do not show their kind."""
    answers = [row["answer"] for row in rows]
    if not known or not all(answers):
        return list(rows)
    labels = {answer for answer in set(answers) if len(label_set([*known, answer])) == len(known)}
    mostly = 2 * sum(answer in labels for answer in answers) >= len(answers)
    return [row | {"kind": "label"} for row in rows] if mostly else list(rows)


def _united(known: list[str], answers: list[str]) -> list[str]:
    """A label that is known keeps its spelling, which is the one that the model was trained to write."""
    new = [label for label in label_set(answers) if len(label_set([*known, label])) > len(known)]
    return sorted([*known, *new])
