"""Which method `softcot compare` recommends, and why."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, comb, floor, log10, sqrt
from statistics import fmean
from typing import Any

from scipy import special

from ..evaluation.scale import Scale
from ..evaluation.statistics import ALPHA, CANNOT_TELL, compare
from ..evaluation.verdict import BASELINE, UNTRAINED, comparison_text, difference_text, listed

_SAME_COST = 1.25  # times the fewest seconds. Timings that are closer may swap places in another run
_MARGIN = 0.05  # a gap that is worth knowing of, as a share of the scores' range
_POWER = 0.8  # the share of runs in which the advised number of questions detects a gap
_LEAST_COVERAGE = 0.9  # of the questions that any method has a score for


@dataclass(frozen=True)
class Choice:
    """Which method to deploy, and the tests that it rests on. `compare.json` holds these fields."""

    best: str
    chosen: str
    candidates: list[str]  # not detectably worse than the best, which is among them, zero-shot or the best prompt
    against_best: dict[str, dict[str, Any]]
    comparisons: int
    worse_than_zero_shot: list[str]
    best_prompt: str | None  # of the untrained ones
    against_best_prompt: dict[str, dict[str, Any]]
    left_out: list[str]  # because too many questions have no score from them
    explanation: list[str]  # in words, with the recommendation last
    doubt: dict[str, Any] | None  # the method that could still be well ahead, if the questions are too few to tell


def choose(scores: Mapping[str, Mapping[str, list[float]]], seconds: Mapping[str, float], scale: Scale) -> Choice:
    """Choose the cheapest method that is not detectably worse than the best, zero-shot or the best untrained prompt.

    `scores` are each method's, by question and seed. The methods go from the simplest to deploy to the hardest, which
    settles ties in score and in cost. `seconds` are for one answer.
    """
    if not (most := max(map(len, scores.values()))):
        raise ValueError("No method has a score for any question: the prompts are too long, or no reply was judged.")
    left_out = [name for name in scores if len(scores[name]) < _LEAST_COVERAGE * most]
    shared = set.intersection(*(set(own) for name, own in scores.items() if name not in left_out))
    scores = {name: {key: own[key] for key in shared} for name, own in scores.items() if name not in left_out}
    ranked = sorted(scores, key=lambda name: -round(fmean(map(fmean, scores[name].values())), 12))
    best, best_prompt = ranked[0], next((name for name in ranked if name in UNTRAINED), None)
    comparisons, limits = comb(len(scores), 2), (scale.low, scale.high)  # the best is known only afterwards

    def against(other: str | None) -> dict[str, Any]:
        if other is None or other not in scores:
            return {}
        others = [name for name in scores if name != other]
        return {name: compare(scores[name], scores[other], comparisons=comparisons, limits=limits) for name in others}

    def worse(paired: dict[str, Any]) -> list[str]:
        return [name for name, found in paired.items() if found["verdict"] == "worse"]

    # Paired tests are not transitive: a loss to zero-shot may show where a larger one to the best does not.
    against_best, harmful = against(best), worse(against(BASELINE))
    against_prompt = against(best_prompt)
    candidates = [name for name in scores if name not in (*worse(against_best), *worse(against_prompt), *harmful)]
    fewest = min(seconds[name] for name in candidates)
    chosen = next(name for name in candidates if seconds[name] <= _SAME_COST * fewest)

    lines = [f"The choice leaves out {listed(left_out)}, for too many questions with no score."] if left_out else []
    if harmful:
        lines.append(f"{listed(harmful)} {'are' if harmful[1:] else 'is'} detectably worse than {BASELINE}.")
    if against_prompt and (trained := next((name for name in ranked if name not in UNTRAINED), None)):
        lines.append(difference_text(trained, f"the best untrained prompt, {best_prompt}", against_prompt[trained]))
    if open_gap := _open_gap(scores, chosen, against(chosen), scale.width):
        step = 10 ** max(0, floor(log10(open_gap["questions"])) - 1)  # two digits are all that the estimate has
        lines.append(
            f"{len(shared)} questions are too few to tell: {open_gap['rival']} could be as much as "
            f"{scale.number(open_gap['lead'])}{scale.unit} ahead of {chosen}. It would take about "
            f"{step * ceil(open_gap['questions'] / step):,} to detect a gap of {scale.number(open_gap['gap'])}"
            f"{scale.unit} in {_POWER:.0%} of runs."
        )
    reason = _reason(best, chosen, candidates, against_best, scale.measure)
    lines.append(f"Recommendation{', on this evidence' if open_gap else ''}: {chosen}. {reason}")
    if {found["verdict"] for found in against_best.values()} == {CANNOT_TELL}:
        lines = [f"No recommendation: this metric cannot tell the methods apart. {chosen} is the cheapest."]
    against_prompts = harmful, best_prompt, against_prompt
    return Choice(best, chosen, candidates, against_best, comparisons, *against_prompts, left_out, lines, open_gap)


def _reason(best: str, chosen: str, candidates: list[str], against_best: dict[str, Any], measure: str) -> str:
    if not against_best:
        return "No other method could be compared with it."
    if len(candidates) == 1:
        return f"Of {listed([best, *against_best])}, every other method is detectably worse."
    reason = f"It has the best {measure}."
    if chosen != best:
        reason = f"It is not detectably worse than the best, {best} ({comparison_text(against_best[chosen])})."
    return (
        f"{reason} Of {listed(candidates)}, which the test cannot tell from the best, it is the cheapest: the "
        f"simplest to deploy of those within {_SAME_COST - 1:.0%} of the fewest seconds per answer."
    )


def _open_gap(scores: Mapping[str, Any], chosen: str, against: dict[str, Any], width: float) -> dict[str, Any] | None:
    """The method that could be well ahead, its greatest `lead`, and the `questions` that would detect `gap`."""
    if not (ahead := [name for name, found in against.items() if found["interval"][1] > _MARGIN * width]):
        return None
    name = max(ahead, key=lambda name: against[name]["difference"])
    differences = [(fmean(scores[name][key]) - fmean(own)) / width for key, own in scores[chosen].items()]
    gap = max(against[name]["difference"], _MARGIN * width)
    needed = max(questions_needed(differences, gap / width, against[name]["comparisons"]), len(differences) + 1)
    return {"rival": name, "lead": against[name]["interval"][1], "gap": gap, "questions": needed}


def questions_needed(differences: list[float], gap: float, comparisons: int = 1) -> int:
    """How many questions it takes to detect a true `gap` in most runs, if questions differ as these did.

    It is Connor's (1987) formula for McNemar's test, with a continuity correction because the test is exact.
    """
    # A gap beyond the one that was seen takes more questions on which the two differ.
    squares = fmean(value**2 for value in differences) + max(0.0, gap - abs(fmean(differences)))
    level, power = special.ndtri([1 - ALPHA / 2 / comparisons, _POWER])
    return ceil(((level * sqrt(squares) + power * sqrt(max(0.0, squares - gap**2))) / gap) ** 2 + 1 / gap)
