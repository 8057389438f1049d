"""Comparing two sets of answers to the same rows, to choose a prompt or some weights."""

from collections.abc import Collection, Iterable, Sequence
from math import copysign, inf, sqrt
from statistics import fmean, pstdev

from ..evaluation.results import Sample
from ..evaluation.summary import counted_score
from ..scoring import score_range


def judged(answers: Iterable[Sample]) -> dict[str, Sample]:
    return {sample["id"]: sample for sample in answers if counted_score(sample) is not None}


def paired_scores(
    answers: Sequence[Iterable[Sample]], token_cost: float = 0, left_out: Collection[str] = ()
) -> list[list[float]]:
    """Each set's scores on the rows that all the sets have a score for.

    For each token, a right answer loses `token_cost` of its lead over the best of the wrong ones. `left_out` holds the
    ids of rows that do not count.
    """
    sets = list(map(judged, answers))
    ids = sorted(set.intersection(*map(set, sets)).difference(left_out))
    samples = [own[key] for own in sets for key in ids]
    lowest, _ = score_range(sample["score"] for sample in samples)
    best_wrong = max((sample["score"] for sample in samples if not sample["correct"]), default=0)

    def score(sample: Sample) -> float:
        lead = max(sample["score"] - best_wrong, 0) if sample["correct"] else 0
        return (counted_score(sample, lowest) or 0) - lead * token_cost * sum(own["tokens"] for own in sample["chains"])

    return [[score(own[key]) for key in ids] for own in sets]


def mean_scores(
    answers: Sequence[Iterable[Sample]], token_cost: float = 0, left_out: Collection[str] = ()
) -> list[float]:
    """The means of `paired_scores`, or nothing if no row has a score in all the sets."""
    return [fmean(scores) for scores in paired_scores(answers, token_cost, left_out) if scores]


def lead(answers: Iterable[Sample], others: Iterable[Sample], *, token_cost: float = 0) -> float:
    """How far the answers are ahead of the others, in standard errors of the paired difference."""
    gaps = [own - other for own, other in zip(*paired_scores([answers, others], token_cost), strict=True)]
    if not gaps or not (mean := fmean(gaps)):
        return 0
    return mean / error if (error := pstdev(gaps) / sqrt(len(gaps))) else copysign(inf, mean)
