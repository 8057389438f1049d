"""The plots, as PNG."""

import textwrap
from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..evaluation.verdict import BASELINE, capitalised, own_method
from .outputs import png
from .runs import Run
from .tables import measure_name

_PER_ROW = 3
_BLUE, _GREY = "#0072b2", "#8c8c8c"
_VERDICT_COLOURS = {"better": _BLUE, "worse": "#d55e00"}


def draw_plots(runs: Sequence[Run]) -> dict[str, bytes]:
    """Each plot by its name, with one panel for each run."""
    measure = capitalised(measure_name(run.measure for run in runs))
    plots = {"accuracy": _panels(runs, _accuracy, f"{measure}, % (± sd over seeds)")}
    if paired := [run for run in runs if any(BASELINE in m["against"] for m in run.summary["methods"].values())]:
        plots["difference"] = _panels(paired, _difference, "Points above zero-shot (95% interval)")
    return plots


def _accuracy(axes: Axes, run: Run) -> None:
    methods = run.summary["methods"]
    bars = axes.barh(
        list(methods),
        [100 * figures["accuracy"] for figures in methods.values()],
        xerr=[100 * (figures["accuracy_sd"] or 0) for figures in methods.values()],
        color=[_BLUE if name == own_method(run.settings) else _GREY for name in methods],
    )
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set(xlim=(0, 115), xticks=range(0, 101, 25))


def _difference(axes: Axes, run: Run) -> None:
    axes.axvline(0, color="black", linewidth=0.8)
    for name, figures in run.summary["methods"].items():
        if comparison := figures["against"].get(BASELINE):
            colour = _VERDICT_COLOURS.get(comparison["verdict"], _GREY)
            axes.plot([100 * end for end in comparison["interval"]], [name, name], color=colour, linewidth=2)
            axes.plot([100 * comparison["difference"]], [name], "o", color=colour)
    axes.margins(y=0.12)


def _panels(runs: Sequence[Run], draw: Callable[[Axes, Run], None], label: str) -> bytes:
    across, down = min(_PER_ROW, len(runs)), -(-len(runs) // _PER_ROW)
    height = 1.2 + 0.25 * max(len(run.summary["methods"]) for run in runs)
    figure = Figure((1 + 3.4 * across, height * down), dpi=130, layout="constrained")
    first = None
    for number, run in enumerate(runs, 1):
        axes = figure.add_subplot(down, across, number, sharex=first)
        first = first or axes
        draw(axes, run)
        axes.invert_yaxis()
        axes.set_title(textwrap.fill(run.title, 34), parse_math=False)
        axes.set_xlabel(label)
        axes.spines[["top", "right"]].set_visible(False)
    return png(figure)
