"""A sweep's table and plots."""

import io
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..evaluation.verdict import BASELINE
from ..report.tables import Table
from .plan import short_name
from .points import Point

LEGEND = (
    "Accuracy in per cent, with Wilson's 95% interval. The difference from zero-shot is paired, at the same number of "
    "chains, and ↑ and ↓ mark one that the test detects."
)
_AXES = {
    "num_thoughts": "Thoughts, or tokens of the hint",
    "assistant": "Assistant",
    "num_chains": "Chains in the vote",
}
_LABELS = {"num_thoughts": "N = {}", "assistant": "{}", "num_chains": "vote of {}", "trained_on": "trained on {}"}
_PER_ROW = 3


def table(points: Sequence[Point]) -> Table:
    """Without the columns that no point has."""
    rows = [_cells(point) for point in points]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    return [columns, *([row[name] for name in columns] for row in rows)]


def _cells(point: Point) -> dict[str, str]:
    difference = ""
    if against := point.against_zero_shot:
        mark = {"better": " ↑", "worse": " ↓"}.get(against["verdict"], "")
        low, high = against["interval"]
        difference = f"{100 * against['difference']:+.1f} ({100 * low:+.1f} to {100 * high:+.1f}){mark}"
    return {
        "task": short_name(point.task),
        "method": point.method,
        "trained on": short_name(point.trained_on or ""),
        "assistant": short_name(point.assistant or ""),
        "N": str(point.num_thoughts or ""),
        "chains": str(point.num_chains),
        "questions": str(point.questions),
        "accuracy": f"{100 * point.accuracy:.1f} ({100 * point.interval[0]:.1f} to {100 * point.interval[1]:.1f})",
        "published": "" if point.published is None else f"{100 * point.published:.2f}",
        "against zero-shot": difference,
        "truncated": f"{point.truncated:.0%}",
    }


def draw_curves(points: Sequence[Point]) -> dict[str, bytes]:
    """A PNG for each setting that some method was tried at several values of, with a panel for each task."""
    tasks = list(dict.fromkeys(point.task for point in points))
    across, down = min(_PER_ROW, len(tasks)), -(-len(tasks) // _PER_ROW)
    plots = {}
    for axis, label in _AXES.items():
        if not any(len(_values([p for p in points if p.method == point.method], axis)) > 1 for point in points):
            continue
        figure = Figure((6.4 * across, 4.2 * down), dpi=110, layout="constrained")
        for number, task in enumerate(tasks, 1):
            axes = figure.add_subplot(down, across, number)
            _draw(axes, [point for point in points if point.task == task], axis)
            axes.set_title(short_name(task), parse_math=False)
            axes.set(xlabel=label, ylabel="Accuracy, % (95% interval)")
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(image := io.BytesIO(), format="png")
        plots[axis] = image.getvalue()
    return plots


def _values(points: Sequence[Point], axis: str) -> list[Any]:
    """Numbers in order, and names as the file has them."""
    values = list(dict.fromkeys(value for point in points if (value := getattr(point, axis)) is not None))
    return sorted(values) if values and isinstance(values[0], int) else values


def _draw(axes: Axes, points: Sequence[Point], axis: str) -> None:
    values = _values(points, axis)
    lines: dict[tuple[str, ...], list[Point]] = defaultdict(list)
    for point in points:
        same = [other for other in points if other.method == point.method]
        varied = [name for name in _LABELS if name != axis and len(_values(same, name)) > 1]
        lines[point.method, *(_LABELS[name].format(getattr(point, name)) for name in varied)].append(point)
    for number, (name, line) in enumerate(lines.items()):
        style: dict[str, Any] = {"color": "#555555" if name[0] == BASELINE else f"C{(number - 1) % 10}"}
        heights = [100 * point.accuracy for point in line]
        lows, highs = ([100 * point.interval[end] for point in line] for end in (0, 1))
        if getattr(line[0], axis) is None:
            axes.axhline(heights[0], linestyle="--", label=", ".join(name), **style)
            axes.axhspan(lows[0], highs[0], alpha=0.1, linewidth=0, **style)
        else:
            shift = 0.2 * ((number + 0.5) / len(lines) - 0.5)  # or the intervals would hide one another
            places = [values.index(getattr(point, axis)) + shift for point in line]
            axes.plot(places, heights, "o-", label=", ".join(name), **style)
            axes.vlines(places, lows, highs, linewidth=1, **style)
    axes.set_xticks(range(len(values)), [short_name(str(value)) for value in values], parse_math=False)
    axes.margins(x=0.1)
    legend = axes.legend(frameon=False, ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.15), fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)
