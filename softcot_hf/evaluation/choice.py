"""Choosing among methods: the cheapest that is not detectably worse than the best."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, comb, sqrt
from statistics import NormalDist, fmean
from typing import Any

from .paired import ALPHA, compare

SAME_COST = 1.25  # times the fewest seconds. Timings that are closer may swap places in another run
MARGIN = 0.05  # a gap that is worth knowing of
POWER = 0.8

Scores = Mapping[str, list[float]]  # question -> seed


@dataclass(frozen=True)
class Doubt:
    """The questions cannot tell whether `rival` is well ahead of the chosen method."""

    rival: str
    lead: float  # the most that it could be ahead
    gap: float
    questions: int  # that it would take to detect `gap`


@dataclass(frozen=True)
class Choice:
    best: str
    chosen: str
    candidates: list[str]  # not detectably worse than the best, which is among them
    against_best: dict[str, dict[str, Any]]
    comparisons: int
    doubt: Doubt | None


def choose(scores: Mapping[str, Scores], seconds: Mapping[str, float]) -> Choice:
    """Both give the methods from the simplest to deploy to the hardest, which settles ties in accuracy and in cost.

    The best is known only afterwards, so the tests are corrected for every pair of methods.
    """
    best = max(scores, key=lambda name: round(fmean(map(fmean, scores[name].values())), 12))
    comparisons = comb(len(scores), 2)

    def against(other: str) -> dict[str, dict[str, Any]]:
        paired = {
            name: compare(scores[name], scores[other], comparisons=comparisons) for name in scores if name != other
        }
        return {name: found for name, found in paired.items() if found}

    against_best = against(best)
    candidates = [name for name in scores if name == best or against_best[name]["verdict"] != "worse"]
    fewest = min(seconds[name] for name in candidates)
    chosen = next(name for name in candidates if seconds[name] <= SAME_COST * fewest)

    doubt, rivals = None, against(chosen)
    if open_rivals := [name for name, found in rivals.items() if found["interval"][1] > MARGIN]:
        rival = max(open_rivals, key=lambda name: rivals[name]["difference"])
        differences = [fmean(scores[rival][key]) - fmean(own) for key, own in scores[chosen].items()]
        gap = max(rivals[rival]["difference"], MARGIN)
        needed = max(questions_needed(differences, gap, comparisons), len(differences) + 1)
        doubt = Doubt(rival, rivals[rival]["interval"][1], gap, needed)
    return Choice(best, chosen, candidates, against_best, comparisons, doubt)


def questions_needed(differences: list[float], gap: float, comparisons: int = 1) -> int:
    """For the paired test to detect a true `gap` in `POWER` of runs, if questions differ as these did.

    It is Connor's (1987) formula for McNemar's test, with a continuity correction because the test is exact.
    """
    # A gap beyond the one that was seen takes more questions on which the two differ.
    squares = fmean(value**2 for value in differences) + max(0.0, gap - abs(fmean(differences)))
    level, power = NormalDist().inv_cdf(1 - ALPHA / 2 / comparisons), NormalDist().inv_cdf(POWER)
    return ceil(((level * sqrt(squares) + power * sqrt(max(0.0, squares - gap**2))) / gap) ** 2 + 1 / gap)
