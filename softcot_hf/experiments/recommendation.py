"""The figures of `softcot compare`, the choice among its methods, and its table, plot and recommendation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import ceil, comb, floor, log10, sqrt
from pathlib import Path
from statistics import fmean
from typing import Any

from scipy import special
from tqdm.auto import tqdm
from transformers.utils import SAFE_WEIGHTS_NAME

from ..checkpoints.config import read_config
from ..evaluation.results import ResultFolder
from ..evaluation.statistics import ALPHA, CANNOT_TELL, compare, wilson_interval
from ..evaluation.summary import question_scores, summarise
from ..evaluation.verdict import BASELINE, cautions, comparison_text, listed
from ..training.time_limit import training_seconds
from . import outputs
from .budget import seconds_per_answer
from .grid import Cell, Plan

_SAME_COST = 1.25  # times the fewest seconds. Timings that are closer may swap places in another run
_MARGIN = 0.05  # a gap that is worth knowing of
_POWER = 0.8  # the share of runs in which the advised number of questions detects a gap
_MANY_TRUNCATED = 0.1


@dataclass(frozen=True)
class Doubt:
    """The questions cannot tell whether `rival` is well ahead of the chosen method."""

    rival: str
    lead: float  # the most that it could be ahead
    gap: float
    questions: int  # that it would take to detect `gap`


@dataclass(frozen=True)
class Choice:
    """Which method to deploy, and the tests that it rests on."""

    best: str
    chosen: str
    candidates: list[str]  # detectably worse than neither the best, which is among them, nor zero-shot
    against_best: dict[str, dict[str, Any]]
    comparisons: int
    doubt: Doubt | None
    worse_than_zero_shot: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Measured:
    """One method's row of the table."""

    method: str
    accuracy: float
    interval: tuple[float, float]
    prompt_tokens: float
    reply_tokens: float
    seconds_per_answer: float
    model: str | None = None  # its folder. Only a trained method has this and the fields below
    stored_bytes: int | None = None
    training_seconds: float | None = None
    training: dict[str, Any] | None = None


@dataclass(frozen=True)
class Comparison:
    """What `compare.json` holds."""

    measure: str  # accuracy, chrF, or score under a user's scorer
    questions: int  # without the repeats
    methods: list[Measured]
    choice: Choice
    warnings: list[str]


def measure_cells(plan: Plan) -> Comparison:
    """Read the finished cells of a comparison, and choose among them."""
    folders = {cell.method: ResultFolder(cell.results) for cell in plan.cells}
    summaries = {name: summarise(folder) for name, folder in folders.items()}
    scores = {name: question_scores(folder.samples()) for name, folder in folders.items()}
    methods = [_measured(cell, summaries[cell.method], len(scores[cell.method])) for cell in plan.cells]
    choice = choose(scores, {own.method: own.seconds_per_answer for own in methods})

    figures = {name: summary["methods"][name] for name, summary in summaries.items()}
    warnings = list(cautions(summaries[BASELINE] | {"methods": figures}))
    lost = {name: own["wrong_and_truncated"] for name, own in figures.items()}
    if cut := [f"{share:.0%} of {name}'s" for name, share in lost.items() if share >= _MANY_TRUNCATED]:
        warnings.append(f"some answers were wrong and ran out of tokens: {', '.join(cut)}. Raise --max-new-tokens.")
    warnings += [f"{own.method}: {stop}" for own in methods if (stop := (own.training or {}).get("stopped"))]
    if not any(own.accuracy for own in methods):
        warnings.append("no method scored at all. Read the replies, and check --kind or --scorer.")
    return Comparison(summaries[BASELINE]["measure"], len(scores[BASELINE]), methods, choice, warnings)


def _measured(cell: Cell, summary: dict[str, Any], questions: int) -> Measured:
    figures, trained = summary["methods"][cell.method], {}
    if cell.train:
        folder = Path(cell.train["output_dir"])
        trained = {
            "model": str(folder),
            "stored_bytes": (folder / SAFE_WEIGHTS_NAME).stat().st_size,
            "training_seconds": training_seconds(folder),
            "training": read_config(folder, {}, {}).training,
        }
    return Measured(
        cell.method,
        figures["accuracy"],
        wilson_interval(figures["accuracy"], questions),
        figures["prompt_tokens"],
        figures["tokens_per_answer"],
        seconds_per_answer(summary)[cell.method],
        **trained,  # type: ignore[arg-type]
    )


def choose(scores: Mapping[str, Mapping[str, list[float]]], seconds: Mapping[str, float]) -> Choice:
    """Choose the cheapest method that is detectably worse than neither the best one nor zero-shot.

    The best is known only afterwards, so the tests are corrected for every pair of methods.

    Args:
        scores: Each method's scores, by question and seed. The methods go from the simplest to deploy to the hardest,
            which settles ties in accuracy and in cost.
        seconds: Each method's seconds per answer.

    Returns:
        The choice.
    """
    best = max(scores, key=lambda name: round(fmean(map(fmean, scores[name].values())), 12))
    comparisons = comb(len(scores), 2)

    def against(other: str) -> dict[str, dict[str, Any]]:
        paired = {
            name: compare(scores[name], scores[other], comparisons=comparisons) for name in scores if name != other
        }
        return {name: found for name, found in paired.items() if found}

    def worse(paired: dict[str, dict[str, Any]]) -> list[str]:
        return [name for name, found in paired.items() if found["verdict"] == "worse"]

    # Paired tests are not transitive: a loss to zero-shot may show where a larger one to the best does not.
    against_best, harmful = against(best), worse(against(BASELINE)) if BASELINE in scores else []
    candidates = [name for name in scores if name not in (*worse(against_best), *harmful)]
    fewest = min(seconds[name] for name in candidates)
    chosen = next(name for name in candidates if seconds[name] <= _SAME_COST * fewest)

    doubt, rivals = None, against(chosen)
    if open_rivals := [name for name, found in rivals.items() if found["interval"][1] > _MARGIN]:
        rival = max(open_rivals, key=lambda name: rivals[name]["difference"])
        differences = [fmean(scores[rival][key]) - fmean(own) for key, own in scores[chosen].items()]
        gap = max(rivals[rival]["difference"], _MARGIN)
        needed = max(questions_needed(differences, gap, comparisons), len(differences) + 1)
        doubt = Doubt(rival, rivals[rival]["interval"][1], gap, needed)
    return Choice(best, chosen, candidates, against_best, comparisons, doubt, harmful)


def questions_needed(differences: list[float], gap: float, comparisons: int = 1) -> int:
    """How many questions it takes to detect a true `gap` in most runs, if questions differ as these did.

    It is Connor's (1987) formula for McNemar's test, with a continuity correction because the test is exact.
    """
    # A gap beyond the one that was seen takes more questions on which the two differ.
    squares = fmean(value**2 for value in differences) + max(0.0, gap - abs(fmean(differences)))
    level, power = special.ndtri([1 - ALPHA / 2 / comparisons, _POWER])
    return ceil(((level * sqrt(squares) + power * sqrt(max(0.0, squares - gap**2))) / gap) ** 2 + 1 / gap)


def table(comparison: Comparison) -> outputs.Table:
    header = ["method", comparison.measure, "against the best", "prompt tokens", "reply tokens", "s/answer"]
    return [[*header, "stored", "training"], *(_row(own, comparison) for own in comparison.methods)]


def _row(own: Measured, comparison: Comparison) -> list[str]:
    against_best = comparison.choice.against_best.get(own.method)
    return [
        own.method,
        outputs.score_cell(own.accuracy, own.interval),
        outputs.difference_cell(against_best) if against_best else "the best",
        f"{own.prompt_tokens:.0f}",
        f"{own.reply_tokens:.0f}",
        f"{own.seconds_per_answer:.3g}",
        "" if own.stored_bytes is None else tqdm.format_sizeof(own.stored_bytes, "B"),
        "" if own.training_seconds is None else duration_text(own.training_seconds),
    ]


def legend(comparison: Comparison) -> str:
    return (
        f"{outputs.capitalised(comparison.measure)} in per cent on {comparison.questions} questions, with Wilson's 95% "
        f"interval. The difference from the best is paired, and corrected for {comparison.choice.comparisons} "
        "comparisons. ↓ marks one that the test detects. Seconds are for answers written in batches, and include the "
        "assistant's work. Stored is the size of the trained weights."
    )


def effort(comparison: Comparison, allowance: float, epochs: float) -> str:
    """How the methods were trained."""
    facts = {own.method: own.training for own in comparison.methods if own.training}
    each = (
        f"{name} took {own['steps']} steps on {own['rows']} rows, at a learning rate of {own['learning_rate']:g}"
        for name, own in facts.items()
    )
    return (
        f"Each method could train for {duration_text(allowance)}, with any assistant's pass, or until it had been "
        f"through its rows {epochs:g} times, by the recipe {next(iter(facts.values()))['recipe']}: {'; '.join(each)}. "
        "Nothing was tuned, and each kept its last weights."
    )


def recommend(comparison: Comparison) -> list[str]:
    """Which method to deploy and why, after whatever the reader should know first."""
    choice, measure = comparison.choice, comparison.measure
    if {found["verdict"] for found in choice.against_best.values()} == {CANNOT_TELL}:
        return [f"No recommendation: this metric cannot tell the methods apart. {choice.chosen} is the cheapest."]
    if len(choice.candidates) == 1:
        reason = "Every other method is detectably worse."
    else:
        reason = f"It has the best {measure}."
        if found := choice.against_best.get(choice.chosen):
            reason = f"It is not detectably worse than the best, {choice.best} ({comparison_text(found)})."
        reason += (
            f" Of {listed(choice.candidates)}, which the test cannot tell from the best, it is the cheapest: the "
            f"simplest to deploy of those within {_SAME_COST - 1:.0%} of the fewest seconds per answer."
        )
    lines = []
    if harmful := choice.worse_than_zero_shot:
        lines.append(f"{listed(harmful)} {'are' if harmful[1:] else 'is'} detectably worse than {BASELINE}.")
    if doubt := choice.doubt:
        step = 10 ** max(0, floor(log10(doubt.questions)) - 1)  # two digits are all that the estimate has
        lines.append(
            f"{comparison.questions} questions are too few to tell: {doubt.rival} could be as much as "
            f"{100 * doubt.lead:.1f} points ahead of {choice.chosen}. It would take about "
            f"{step * ceil(doubt.questions / step):,} to detect a gap of {100 * doubt.gap:.1f} points in {_POWER:.0%} "
            "of runs."
        )
    return [*lines, f"Recommendation{', on this evidence' * bool(doubt)}: {choice.chosen}. {reason}"]


def duration_text(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else f"{seconds / 60:.1f} min"


def draw_tradeoff(comparison: Comparison) -> bytes:
    """Accuracy against seconds. The names are in a key, because points often lie close together."""
    figure, (axes,) = outputs.make_panels(1, 7.2, 4.2)
    for own, marker in zip(comparison.methods, "os^Dv", strict=False):
        chosen = own.method == comparison.choice.chosen
        colour, seconds = outputs.BLUE if chosen else outputs.GREY, own.seconds_per_answer
        axes.vlines(seconds, 100 * own.interval[0], 100 * own.interval[1], color=colour, linewidth=1.2)
        label = own.method + " (recommended)" * chosen
        axes.plot(seconds, 100 * own.accuracy, marker, color=colour, markersize=9, label=label, clip_on=False)
    axes.set(xlabel="Seconds per answer", ylabel=f"{outputs.capitalised(comparison.measure)}, % (95% interval)")
    axes.set_xlim(0, 1.1 * max(own.seconds_per_answer for own in comparison.methods) or 1)
    figure.legend(frameon=False, loc="outside right center")
    return outputs.as_png(figure)
