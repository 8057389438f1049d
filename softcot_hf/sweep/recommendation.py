"""A comparison's table and plot, and its recommendation in words."""

from math import ceil, floor, log10

from matplotlib.figure import Figure
from tqdm.auto import tqdm

from ..evaluation.choice import POWER, SAME_COST
from ..evaluation.paired import CANNOT_TELL
from ..evaluation.verdict import capitalised, comparison_text, interval_text, listed, points_text
from ..report.outputs import png
from ..report.tables import MARKS, Table
from .comparison import Comparison, Measured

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
