"""A sweep's table and plots."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..evaluation.verdict import BASELINE, capitalised, correction_text, interval_text, points_text
from .grid import Cell, short_name
from .outputs import png
from .points import Point
from .tables import MARKS, Table, measure_name

_AXES = {
    "num_thoughts": "Thoughts, or tokens of the hint",
    "assistant": "Assistant",
    "num_chains": "Chains in the vote",
}
_LABELS = {"num_thoughts": "N = {}", "assistant": "{}", "num_chains": "vote of {}", "trained_on": "trained on {}"}
_PER_ROW = 3


def legend(points: Sequence[Point]) -> str:
    text = (
        f"{capitalised(_measure(points))} in per cent, with Wilson's 95% interval. The difference from zero-shot is "
        "paired, at the same number of chains, and ↑ and ↓ mark one that the test detects."
    )
    paired = [point.against_zero_shot for point in points if point.against_zero_shot]
    if paired and paired[0]["comparisons"] > 1:
        text += f" {correction_text(paired[0]['comparisons'])}"
    return text + " A repeated question counts once." * any(point.repeats for point in points)


def _measure(points: Sequence[Point]) -> str:
    return measure_name(point.measure for point in points)


def table(points: Sequence[Point]) -> Table:
    """One row for each point. Columns that would be empty are left out."""
    rows = [_cells(point, _measure(points)) for point in points]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    return [columns, *([row[name] for name in columns] for row in rows)]


def _cells(point: Point, measure: str) -> dict[str, str]:
    difference = ""
    if against := point.against_zero_shot:
        mark = MARKS.get(against["verdict"], "")
        difference = f"{points_text(against['difference'])} ({interval_text(against)}){mark}"
    return {
        "task": short_name(point.task),
        "method": point.method,
        "trained on": short_name(point.trained_on or ""),
        "assistant": short_name(point.assistant or ""),
        "N": str(point.num_thoughts or ""),
        "chains": str(point.num_chains),
        "questions": str(point.questions),
        "repeats": str(point.repeats or ""),
        measure: f"{100 * point.accuracy:.1f} ({100 * point.interval[0]:.1f} to {100 * point.interval[1]:.1f})",
        "published": "" if point.published is None else f"{100 * point.published:.2f}",
        "against zero-shot": difference,
        "truncated": f"{point.truncated:.0%}",
        "note": point.note,
    }


def plotted_axes(cells: Sequence[Cell | Point], num_chains: Sequence[int]) -> list[str]:
    """The settings that some method has at several values."""
    methods = [[cell for cell in cells if cell.method == method] for method in {cell.method for cell in cells}]
    axes = [axis for axis in ("num_thoughts", "assistant") if any(len(_values(same, axis)) > 1 for same in methods)]
    return axes + ["num_chains"] * (len(num_chains) > 1)


def draw_curves(points: Sequence[Point]) -> dict[str, bytes]:
    """A PNG for each setting that varies, with a panel for each task."""
    tasks = list(dict.fromkeys(point.task for point in points))
    across, down = min(_PER_ROW, len(tasks)), -(-len(tasks) // _PER_ROW)
    plots = {}
    for axis in plotted_axes(points, _values(points, "num_chains")):
        figure = Figure((6.4 * across, 4.2 * down), dpi=110, layout="constrained")
        for number, task in enumerate(tasks, 1):
            axes = figure.add_subplot(down, across, number)
            _draw(axes, [point for point in points if point.task == task], axis)
            axes.set_title(short_name(task), parse_math=False)
            axes.set(xlabel=_AXES[axis], ylabel=f"{capitalised(_measure(points))}, % (95% interval)")
            axes.spines[["top", "right"]].set_visible(False)
        plots[axis] = png(figure)
    return plots


def _values(points: Sequence[Cell | Point], axis: str) -> list[Any]:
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
    key = axes.legend(frameon=False, ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.15), fontsize="small")
    for text in key.get_texts():
        text.set_parse_math(False)
