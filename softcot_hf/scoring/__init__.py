"""Finding the answer in a reply and scoring it: one scorer for each kind of answer, and one for a user's function.

To add a kind, write a subclass of `Scorer` and give it a line in `SCORERS`.
"""

from collections.abc import Iterable, Sequence

from .choice import ChoiceScorer, LabelScorer, YesNoScorer, label_set
from .json import JsonScorer, LabelsScorer
from .math import MathScorer
from .number import NumberScorer
from .reward_functions import UserScorer, function_scorer
from .scorer import Mark, Scorer, format_reply, score_range
from .text import SHORT_ANSWER, TextScorer, count_words

__all__ = [
    "KINDS",
    "SCORERS",
    "Mark",
    "Scorer",
    "UserScorer",
    "check_kind",
    "extract_answer",
    "function_scorer",
    "gold_reply",
    "infer_kind",
    "is_correct",
    "label_set",
    "make_scorer",
    "score_range",
]

# The scorer of each kind, in the order in which `infer_kind` tries them.
SCORERS: dict[str, type[Scorer]] = {
    "number": NumberScorer,
    "choice": ChoiceScorer,
    "yes_no": YesNoScorer,
    "text": TextScorer,
    "math": MathScorer,
    "label": LabelScorer,
    "json": JsonScorer,
    "labels": LabelsScorer,
}
KINDS = tuple(SCORERS)


def check_kind(kind: str) -> None:
    """Raise a ValueError unless `kind` is one of `KINDS`."""
    if kind not in SCORERS:
        raise ValueError(f"Unknown answer kind {kind!r}. Choose from {', '.join(SCORERS)}.")


def make_scorer(kind: str, labels: Sequence[str] | None = None) -> Scorer:
    """Make the scorer for a kind of answer.

    Args:
        kind: One of `KINDS`.
        labels: The set of labels, for the kind `label`. Other kinds ignore it.

    Returns:
        The scorer.
    """
    check_kind(kind)
    return LabelScorer(labels) if kind == "label" else SCORERS[kind]()


def infer_kind(answers: Iterable[str]) -> str:
    """The first of `KINDS` that fits a column of gold answers, or else `text`. Keep repeats: they show labels."""
    column = [answer.strip() for answer in answers]
    return next((kind for kind in SCORERS if make_scorer(kind).fits(column)), "text")


def gold_reply(answer: str, rationale: str | None, kind: str | None = None) -> str:
    """The reply to train on: the rationale and `The answer is X.`, or with no rationale a bare text, label or JSON.

    With no `kind`, the form of the answer decides. So it does with `number`, which is a model's kind until it has one.
    """
    if kind not in (None, "number"):
        return make_scorer(kind).reply(answer, rationale)
    return format_reply(answer, rationale) if _is_worked_out(answer) else make_scorer("text").reply(answer, rationale)


def _is_worked_out(answer: str) -> bool:
    """Whether one answer, seen alone, is a number, a letter, a yes or no, or an expression."""
    if any(make_scorer(kind).normalise(answer) for kind in ("number", "choice", "yes_no")):
        return True
    inferred = infer_kind([answer])
    return inferred == "math" or (inferred == "number" and count_words(answer) <= SHORT_ANSWER)


def extract_answer(text: str, kind: str, labels: Sequence[str] | None = None) -> str | None:
    """Find the answer that a reply gives.

    Args:
        text: The reply.
        kind: One of `KINDS`.
        labels: The set of labels, for the kind `label`.

    Returns:
        The answer, or None if there is none. `$1,200.00` gives `1200`, `(b)` gives `B`, and `True` gives `yes`.
    """
    return make_scorer(kind, labels).extract(text)


def is_correct(text: str, gold: str, kind: str, labels: Sequence[str] | None = None) -> bool:
    """Score one reply.

    Args:
        text: The reply.
        gold: The right answer.
        kind: One of `KINDS`.
        labels: The set of labels, for the kind `label`.

    Returns:
        Whether the reply gives the right answer. A reply with no answer is wrong.
    """
    return make_scorer(kind, labels).mark([text], {"answer": str(gold)})[0].correct
