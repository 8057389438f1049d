"""The interface that every scorer has, what a score means, and the counting of votes."""

import re
import reprlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, ClassVar

from ..utils.thinking import after_thinking

_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring = _SHORT_REPR.maxother = 80

_SHORTEST_COPY = 4  # words of a question. A shorter one may be a part of a right reply by chance
_BETWEEN_SENTENCES = re.compile(r"(?<=[.!?])\s+|\n")
_ASKS = re.compile(r"(?i)(?!.*answer(?: is|:))(?=.*\b[^\W\d]{2,20} [^\W\d]{2}).*[.?]")  # words that state no answer

Row = dict[str, Any]
TokenIds = Sequence[Sequence[int]]  # of each reply


def shown(value: object) -> str:
    """A value as a message quotes it: short, and on one line."""
    return " ".join(_SHORT_REPR.repr(value).splitlines())


def gold_answers(row: Row) -> list[str]:
    return [row["answer"], *(row.get("aliases") or ())]


def folded(text: str) -> str:
    return " ".join(text.casefold().split())


def holds_in_any_order(items: Sequence[str], run: Sequence[str]) -> bool:
    """Whether some neighbours in `items` are those of `run`, in any order."""
    sums, wanted = [0, *accumulate(map(hash, items))], sum(map(hash, run))
    return any(after - before == wanted for before, after in zip(sums, sums[len(run) :], strict=False))


def _without_question(reply: str, question: str, row: Row) -> str:
    """The reply without its copies of the question, which answer nothing, unless a right answer quotes it too."""
    if len(question.split()) < _SHORTEST_COPY or folded(question) not in folded(reply):
        return reply
    if any(folded(question).rstrip(".!?") in folded(gold) for gold in gold_answers(row)):
        return reply
    return re.sub(r"(?i)(?<!\w){}[.?]?(?!\w)".format(r"\s+".join(map(re.escape, question.split()))), "", reply)


@dataclass(frozen=True)
class Mark:
    """The result of one reply: its extracted answer, its score, and whether an answer was found.

    A kind scores from 0 to 1, and a reward function in any range. A score of None means that the reply could not be
    judged. Such a reply is neither right nor wrong, and is left out of means and comparisons.
    """

    answer: str | None
    score: float | None
    parsed: bool
    rewards: tuple[float, ...] = field(default=(), repr=False, compare=False)  # the terms of `score`, if it is a sum

    @property
    def correct(self) -> bool:
        """Whether the reply is right: it scores at least 1, and from each function if there are several."""
        return self.score is not None and min(self.rewards or [self.score]) >= 1


def score_range(scores: Iterable[float | None]) -> tuple[float, float]:
    """The scores that stand for wrong and for right: 0 and 1, or the lowest and the highest if any lies outside."""
    given = {score for score in scores if score is not None}
    if all(0 <= score <= 1 for score in given):
        return 0.0, 1.0
    given |= set() if len(given) > 1 else {0.0}
    return min(given), max(given)


def count_votes(keys: Sequence[Hashable | None], weights: Sequence[float]) -> list[list[int]]:
    """The indices of each different key but None. The keys, and the indices of each, go from most weight to least."""
    by_key = defaultdict(list)
    for index, key in enumerate(keys):
        if key is not None:
            by_key[key].append(index)
    ordered = [sorted(same, key=lambda index: -weights[index]) for same in by_key.values()]
    return sorted(ordered, key=lambda same: -sum(weights[index] for index in same))


class Scorer:
    """Turns replies into answers, scores and votes.

    A subclass sets `name`, which is its key in `SCORERS`, and defines `find` and `normalise`. Here the answer is the
    whole text, which is how the replies to a reward function vote.
    """

    name: str
    metric: ClassVar[str | None] = None  # the text metric that gives a near miss part of a point, if there is one
    quotes: ClassVar[bool] = False  # whether a right reply may be a sentence of the question, such as an option
    advice: ClassVar[str] = "Correct it, or choose another kind."  # ends the message about an unreadable gold answer

    def find(self, text: str) -> str | None:
        """The answer in the text that follows a reply's thinking."""
        return text.strip()

    def normalise(self, answer: str) -> str | None:
        """The spelling that equal answers share, or None if `answer` is not of this kind."""
        return answer.strip()

    def read_gold(self, gold: str) -> str | None:
        """Like `normalise`, for a gold answer, which may have words around it."""
        return self.normalise(gold)

    def same(self, answer: str, gold: str) -> bool | None:
        """Whether an extracted answer is the gold one, or None if that could not be found out."""
        found = self.normalise(answer)
        return found is not None and found == self.read_gold(gold)

    def fits(self, answers: Sequence[str]) -> bool:
        """Whether a column of gold answers should be given this kind."""
        return all(map(self.normalise, set(answers)))

    def extract(self, reply: str) -> str | None:
        """The answer in a whole reply, thinking included, or None if it gives none."""
        text = after_thinking(reply)
        return None if text is None else self.find(text)

    def mark(self, replies: Sequence[str], row: Row, token_ids: TokenIds | None = None) -> list[Mark]:
        """Score replies to one row.

        Args:
            replies: The replies, thinking included.
            row: The row, with its `answer` and any `aliases`.
            token_ids: Each reply's tokens, which a reward function gets as `completion_ids`.

        Returns:
            A `Mark` for each reply.
        """
        question = row.get("question") or ""
        replies = [_without_question(reply, question, row) for reply in replies]
        ending = _BETWEEN_SENTENCES.split(question.strip())[-1]
        if not self.quotes and _ASKS.fullmatch(ending):
            replies = [_without_question(reply, ending[:-1], row) for reply in replies]
        return [self.score_reply(reply, row) for reply in replies]

    def score_reply(self, reply: str, row: Row) -> Mark:
        if (answer := self.extract(reply)) is None:
            return Mark(None, 0.0, False)
        verdicts = [self.same(answer, gold) for gold in gold_answers(row)]
        return Mark(answer, 1.0 if any(verdicts) else None if None in verdicts else 0.0, True)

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
        """`count_votes` for extracted answers, of which equal ones count as one."""
        different = [answer for answer in dict.fromkeys(answers) if answer is not None]
        keys: dict[str | None, str] = dict(zip(different, self.answer_keys(different), strict=True))
        return count_votes([keys.get(answer) for answer in answers], weights)

    def check(self, row: Row) -> None:
        """Raise a ValueError if a gold answer cannot be read, or would be scored wrong as a reply."""
        for gold in gold_answers(row):
            if self.read_gold(gold) is None:
                raise ValueError(f"the answer {shown(gold)} is not of the kind {self.name}. {self.advice}")
            if not self.score_reply(self.reply(gold, None), {"answer": gold}).correct:
                raise ValueError(
                    f"the answer {shown(gold)} would be scored wrong as its own reply under the kind {self.name}. "
                    "Give the answer alone, or choose another kind."
                )

    def reply(self, answer: str, rationale: str | None) -> str:
        """The gold reply, to train on or to show as a worked example."""
        return format_reply(answer, rationale)

    def value(self, answer: str) -> Any:
        """A gold answer as a JSON value, in the spelling of the gold reply."""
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
