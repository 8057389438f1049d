"""The figures of `softcot compare`, its table and plot, and its recommendation."""

from dataclasses import dataclass
from math import ceil, floor, log10
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tqdm.auto import tqdm
from transformers.utils import SAFE_WEIGHTS_NAME

from ..checkpoints.config import read_config
from ..evaluation.statistics import CANNOT_TELL, POWER, SAME_COST, Choice, choose
from ..evaluation.summary import question_scores, summarise
from ..evaluation.verdict import (
    BASELINE,
    FEW_SHOT,
    capitalised,
    cautions,
    comparison_text,
    interval_text,
    listed,
    points_text,
)
from ..results import ResultFolder
from ..training.time_limit import training_seconds
from .budget import seconds_per_answer
from .grid import Cell, Plan
from .outputs import png
from .points import wilson_interval
from .tables import MARKS, Table

# From the simplest to deploy. LoRA changes the backbone's layers, and SoftCoT needs a second model.
UNTRAINED, TRAINED = (BASELINE, FEW_SHOT), ("prompt-tuning", "lora", "softcot")
# The others take the rate of `softcot train`. LoRA's, 1e-4, suits long runs and holds it back in short ones.
LEARNING_RATES = {"lora": 5e-4}
_MANY_TRUNCATED = 0.1


@dataclass(frozen=True)
class Measured:
    method: str
    accuracy: float
    interval: tuple[float, float]
    prompt_tokens: float
    reply_tokens: float
    seconds_per_answer: float
    model: str | None = None  # the folder, and all below, of a trained method
    stored_bytes: int | None = None
    training_seconds: float | None = None
    training: dict[str, Any] | None = None


@dataclass(frozen=True)
class Comparison:
    measure: str  # accuracy, chrF, or score under a user's scorer
    questions: int  # without the repeats
    methods: list[Measured]
    choice: Choice
    warnings: list[str]

    def __getitem__(self, method: str) -> Measured:
        return next(own for own in self.methods if own.method == method)


def measure_cells(plan: Plan) -> Comparison:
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


_BLUE, _GREY = "#0072b2", "#6e6e6e"


def table(comparison: Comparison) -> Table:
    header = ["method", comparison.measure, "against the best", "prompt tokens", "reply tokens", "s/answer"]
    return [[*header, "stored", "training"], *(_row(own, comparison) for own in comparison.methods)]


def _row(own: Measured, comparison: Comparison) -> list[str]:
    against = "the best"
    if found := comparison.choice.against_best.get(own.method):
        against = f"{points_text(found['difference'])} ({interval_text(found)}){MARKS.get(found['verdict'], '')}"
    return [
        own.method,
        f"{100 * own.accuracy:.1f} ({100 * own.interval[0]:.1f} to {100 * own.interval[1]:.1f})",
        against,
        f"{own.prompt_tokens:.0f}",
        f"{own.reply_tokens:.0f}",
        f"{own.seconds_per_answer:.3g}",
        "" if own.stored_bytes is None else tqdm.format_sizeof(own.stored_bytes, "B"),
        "" if own.training_seconds is None else duration_text(own.training_seconds),
    ]


def legend(comparison: Comparison) -> str:
    return (
        f"{capitalised(comparison.measure)} in per cent on {comparison.questions} questions, with Wilson's 95% "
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


def recommendation(comparison: Comparison) -> list[str]:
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
            f"simplest to deploy of those within {SAME_COST - 1:.0%} of the fewest seconds per answer."
        )
    lines = []
    if doubt := choice.doubt:
        step = 10 ** max(0, floor(log10(doubt.questions)) - 1)  # two digits are all that the estimate has
        lines.append(
            f"{comparison.questions} questions are too few to tell: {doubt.rival} could be as much as "
            f"{100 * doubt.lead:.1f} points ahead of {choice.chosen}. It would take about "
            f"{step * ceil(doubt.questions / step):,} to detect a gap of {100 * doubt.gap:.1f} points in {POWER:.0%} "
            "of runs."
        )
    return [*lines, f"Recommendation{', on this evidence' * bool(doubt)}: {choice.chosen}. {reason}"]


def duration_text(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else f"{seconds / 60:.1f} min"


def draw_tradeoff(comparison: Comparison) -> bytes:
    """Accuracy against seconds. The names are in a key, because points often lie close together."""
    figure = Figure((7.2, 4.2), dpi=120, layout="constrained")
    axes = figure.add_subplot()
    for own, marker in zip(comparison.methods, "os^Dv", strict=False):
        chosen = own.method == comparison.choice.chosen
        colour, seconds = _BLUE if chosen else _GREY, own.seconds_per_answer
        axes.vlines(seconds, 100 * own.interval[0], 100 * own.interval[1], color=colour, linewidth=1.2)
        label = own.method + " (recommended)" * chosen
        axes.plot(seconds, 100 * own.accuracy, marker, color=colour, markersize=9, label=label, clip_on=False)
    axes.set(xlabel="Seconds per answer", ylabel=f"{capitalised(comparison.measure)}, % (95% interval)")
    axes.set_xlim(0, 1.1 * max(own.seconds_per_answer for own in comparison.methods) or 1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right center")
    return png(figure)
