"""Which scorer each row of a run gets: the user's reward functions, or that of the row's kind."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from . import label_set, make_scorer
from .choice import label_key
from .reward_functions import UserScorer, function_scorer
from .schema import Schema, infer_schema, outline
from .scorer import Row, Scorer
from .text import ChrfScorer, are_written

_JSON_KINDS = ("json", "labels")


class RowScorers:
    """Gives each row its scorer when called: the user's function if there is one, or else that of the row's kind.

    If the rows ask for written replies, such as queries or descriptions, all are scored by chrF. `known` are the labels
    that a model already has, to which the rows' own are added.
    """

    def __init__(self, rows: Iterable[Row] = (), known: Iterable[str] = (), function: UserScorer | None = None) -> None:
        self._rows = list(rows)
        answers = [row["answer"] for row in self._rows if row["kind"] == "label"]
        # A label that is known keeps its spelling, which is the one that the model was trained to write.
        spellings = {label_key(label): label for label in (*label_set(answers), *known)}
        self.labels = sorted(spellings.values()) if answers else None
        self.function = None if function is None else function_scorer(function)
        self._scorers: dict[str, Scorer] = {"text": ChrfScorer()} if are_written(self._rows) else {}

    def __call__(self, row: Row) -> Scorer:
        return self.function or self._of_kind(row["kind"])

    @cached_property
    def json_schema(self) -> Schema | None:
        """The form that the JSON answers share. Baselines are told it, as they are told the labels."""
        answers = [row["answer"] for row in self._rows if row["kind"] in _JSON_KINDS and row["answer"]]
        return infer_schema(list(map(make_scorer("json").value, answers))) if answers else None

    def reply(self, row: Row) -> str:
        """The row's gold reply."""
        return self._of_kind(row["kind"]).reply(row["answer"], row["rationale"])

    def instruction(self, row: Row) -> str:
        """What an untrained model is told about the form of the answer."""
        told = self._of_kind(row["kind"]).instruction()
        if row["kind"] not in _JSON_KINDS or not self.json_schema:
            return told
        form = outline(self.json_schema)
        optional = ", in which a key with ? may be left out" if '"?: ' in form else ""
        return f"{told} Use this form{optional}: {form}"

    def settings(self) -> dict[str, Any]:
        """The settings to store. A function is recorded by its name alone, and is never imported from a folder."""
        return {"labels": self.labels, "scorer": self.function and self.function.name}

    def _of_kind(self, kind: str) -> Scorer:
        if kind not in self._scorers:
            self._scorers[kind] = make_scorer(kind, self.labels)
        return self._scorers[kind]


def as_labels(rows: Sequence[Row], known: Sequence[str]) -> list[Row]:
    """Give `rows` the kind label if most of their answers are `known` labels. Few rows cannot show it themselves."""
    answers = [row["answer"] for row in rows]
    if not known or not all(answers):
        return list(rows)
    keys = set(map(label_key, known))
    mostly = 2 * sum(label_key(answer.strip()) in keys for answer in answers) >= len(answers)
    return [row | {"kind": "label"} for row in rows] if mostly else list(rows)
