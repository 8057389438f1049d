"""Plain functions over `softcot_hf.scoring`, for marking answers without holding a scorer."""

from collections.abc import Iterable

from .scoring import KINDS, check_kind, extract_answer, infer_kind, is_correct, make_scorer

__all__ = [
    "KINDS",
    "check_kind",
    "extract_answer",
    "infer_kind",
    "is_correct",
    "normalise_answer",
    "same_answer",
    "vote",
]


def normalise_answer(answer: str, kind: str) -> str | None:
    """The spelling that equal answers share, or None if `answer` is not of this kind."""
    return make_scorer(kind).normalise(answer)


def same_answer(answer: str | None, gold: str, kind: str) -> bool:
    """Whether an extracted answer is the gold one."""
    scorer = make_scorer(kind)
    return answer is not None and scorer.same(answer, gold)


def vote(answers: Iterable[str | None], kind: str) -> str | None:
    """The commonest answer. None does not vote, and a tie goes to the earliest."""
    cast = list(answers)
    winner = make_scorer(kind).vote(cast)
    return None if winner is None else cast[winner]
