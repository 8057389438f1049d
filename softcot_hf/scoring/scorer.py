"""The interface that every scorer has, and the removal of a reply's thinking before it is scored."""

import reprlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ..utils.thinking import after_thinking

_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring = _SHORT_REPR.maxother = 80

Row = dict[str, Any]


def shown(value: object) -> str:
    """A value as a message quotes it: short, and on one line."""
    return " ".join(_SHORT_REPR.repr(value).splitlines())


def gold_answers(row: Row) -> list[str]:
    return [row["answer"], *(row.get("aliases") or ())]


@dataclass(frozen=True)
class Mark:
    """The result of one reply: its extracted answer, a score from 0 to 1, and whether an answer was found."""

    answer: str | None
    score: float
    parsed: bool


class Scorer:
    """Turns replies into answers, scores and votes.

    A subclass sets `name`, which is its key in `SCORERS`, and defines `find` and `normalise`. The rest has defaults.
    """

    name: str
    metric: ClassVar[str | None] = None  # the text metric that gives a near miss part of a point, if there is one
    advice: ClassVar[str] = "Correct it, or choose another kind."  # ends the message about an unreadable gold answer

    def __init__(self, labels: Sequence[str] | None = None) -> None:
        self.labels = labels

    def find(self, text: str) -> str | None:
        """The answer in the text that follows a reply's thinking."""
        raise NotImplementedError

    def normalise(self, answer: str) -> str | None:
        """The spelling that equal answers share, or None if `answer` is not of this kind."""
        raise NotImplementedError

    def read_gold(self, gold: str) -> str | None:
        """Like `normalise`, for a gold answer, which may have words around it."""
        return self.normalise(gold)

    def same(self, answer: str, gold: str) -> bool:
        """Whether an extracted answer is the gold one."""
        found = self.normalise(answer)
        return found is not None and found == self.read_gold(gold)

    def fits(self, answers: Sequence[str]) -> bool:
        """Whether a column of gold answers should be given this kind."""
        return all(map(self.normalise, set(answers)))

    def extract(self, reply: str) -> str | None:
        """The answer in a whole reply, thinking included, or None if it gives none."""
        text = after_thinking(reply)
        return None if text is None else self.find(text)

    def mark(self, replies: Sequence[str], row: Row) -> list[Mark]:
        """Score replies to one row.

        Args:
            replies: The replies, thinking included.
            row: The row, with its `answer` and any `aliases`.

        Returns:
            A mark for each reply.
        """
        answers = [self.extract(reply) for reply in replies]
        right = {a for a in set(answers) if a is not None and any(self.same(a, gold) for gold in gold_answers(row))}
        return [Mark(answer, float(answer in right), answer is not None) for answer in answers]

    def answer_keys(self, answers: Sequence[str]) -> list[str]:
        """For each answer, a key that it shares with the answers that equal it."""
        return [self.normalise(answer) or answer for answer in answers]

    def vote(self, answers: Sequence[str | None], weights: Sequence[float] | None = None) -> int | None:
        """Find the answer that has the most weight. None does not vote, and a tie goes to the earliest.

        Args:
            answers: Each chain's extracted answer.
            weights: What each counts for. Default: 1.

        Returns:
            The index of the weightiest chain that gave the winning answer, or None if no chain gave one.
        """
        return next((same[0] for same in self.tally(answers, weights or [1] * len(answers))), None)

    def tally(self, answers: Sequence[str | None], weights: Sequence[float]) -> list[list[int]]:
        """The indices of each different answer. The answers, and the indices of each, go from most weight to least."""
        cast = {index: answer for index, answer in enumerate(answers) if answer is not None}
        by_ballot = defaultdict(list)
        for index, ballot in zip(cast, self.answer_keys(list(cast.values())), strict=True):
            by_ballot[ballot].append(index)
        ordered = [sorted(same, key=lambda index: -weights[index]) for same in by_ballot.values()]
        return sorted(ordered, key=lambda same: -sum(weights[index] for index in same))

    def check(self, row: Row) -> None:
        """Raise a ValueError if a gold answer cannot be read, or would be marked wrong as a reply."""
        for gold in gold_answers(row):
            if self.read_gold(gold) is None:
                raise ValueError(f"the answer {shown(gold)} is not of the kind {self.name}. {self.advice}")
            if self.mark([self.reply(gold, None)], {"answer": gold})[0].score != 1:
                raise ValueError(
                    f"the answer {shown(gold)} would be marked wrong as its own reply under the kind {self.name}. "
                    "Give the answer alone, or choose another kind."
                )

    def reply(self, answer: str, rationale: str | None) -> str:
        """The gold reply, to train on or to show as a worked example."""
        return format_reply(answer, rationale)

    def value(self, answer: str) -> Any:
        """A gold answer as the JSON value whose fields the `probes` projector learns."""
        return answer

    def instruction(self) -> str:
        """What an untrained baseline must be told about the form of the answer."""
        return ""

    def figures(self, pairs: Sequence[tuple[str | None, str]]) -> dict[str, Any]:
        """Figures to report beside accuracy, from each question's (answer, gold answer)."""
        return {}


def format_reply(answer: str | None, rationale: str | None) -> str:
    """The rationale, then a line that states the answer."""
    lines = [(rationale or "").strip(), "" if answer is None else f"The answer is {answer}."]
    return "\n".join(filter(None, lines))
