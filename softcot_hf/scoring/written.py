"""Judging replies that are written out, such as a query or a description, which are seldom right to the letter."""

from collections.abc import Sequence
from math import nextafter

from sacrebleu.metrics import CHRF

from .base import Mark, Row, gold_answers
from .sentences import MAX_WORDS
from .statements import statements
from .text import SHORT_ANSWER, TextScorer, count_words
from .thinking import after_thinking

_NEAR_MISS = nextafter(1, 0)  # the most that a wrong reply earns. chrF ignores spaces, so it may give one full marks


def are_written(rows: Sequence[Row]) -> bool:
    """Whether all the answers are of the kind text, and most are too long to be judged by being right.

    After a rationale, even a short sentence is a conclusion, which is right or wrong.
    """
    answered = [row for row in rows if row["answer"]]
    long = sum(count_words(row["answer"]) > (MAX_WORDS if row.get("rationale") else SHORT_ANSWER) for row in answered)
    return 2 * long > len(answered) and all(row["kind"] == "text" for row in answered)


class ChrfScorer(TextScorer):
    """A right reply scores 1. Any other scores its chrF, without regard to case."""

    metric = "chrF"

    def __init__(self) -> None:
        super().__init__()
        self._chrf = CHRF(lowercase=True)

    def mark(self, replies: Sequence[str], row: Row) -> list[Mark]:
        marks = []
        for reply, exact in zip(replies, super().mark(replies, row), strict=True):
            answer = self.extract(reply) or exact.answer
            score = exact.score or (self._similarity(answer, reply, row) if answer else 0.0)
            marks.append(Mark(answer, score, answer is not None))
        return marks

    def _similarity(self, answer: str, reply: str, row: Row) -> float:
        """Where a long answer ends is not certain, so all the reply counts too, and all after its last statement."""
        text = after_thinking(reply) or ""
        readings = {answer, text, *(statement.text for statement in statements(text)[:1])}
        best = max(self._chrf.sentence_score(reading, gold_answers(row)).score for reading in readings)
        return min(best / 100, _NEAR_MISS)
