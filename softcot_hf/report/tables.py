"""The tables, as text or Markdown. A table is a list of rows, the header first."""

import textwrap
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from ..baselines import ALL_METHODS
from ..evaluation.verdict import BASELINE, p_text
from ..model_card import markdown_text
from .runs import Run

Table = list[list[str]]

LEGEND = (
    "Accuracy in per cent, as mean ± sd where there are several seeds. ↑ and ↓ mark a difference from zero-shot that "
    "the paired test detects, and ? an unfinished run."
)


def overview(runs: Sequence[Run]) -> Table:
    """The paper's table: methods by tasks."""
    columns = list(dict.fromkeys(run.column for run in runs))
    cells: dict[str, dict[str, tuple[float, str]]] = {}
    for chains in sorted({run.settings["num_chains"] for run in runs}):
        for name in ALL_METHODS:
            for run in runs:
                if run.settings["num_chains"] == chains and (figures := run.summary["methods"].get(name)):
                    mark = {"better": " ↑", "worse": " ↓"}.get(figures["against"].get(BASELINE, {}).get("verdict"), "")
                    mark += " ?" * (figures["questions"] < run.settings["questions"])
                    cells.setdefault(name + run.suffix, {})[run.column] = figures["accuracy"], _accuracy(figures) + mark
    table = [["method", *columns, "mean"]]
    for label, row in cells.items():
        mean = f"{100 * fmean(value for value, _ in row.values()):.1f}" if len(row) == len(columns) else ""
        table.append([label, *(row[column][1] if column in row else "" for column in columns), mean])
    return table if len(columns) > 1 else [row[:-1] for row in table]


def details(run: Run) -> Table:
    table = [["method", "accuracy", "difference", "95% interval", "p", "truncated", "unparsed", "tokens", "seconds"]]
    for name, figures in run.summary["methods"].items():
        paired = ["", "", ""]
        if comparison := figures["against"].get(BASELINE):
            interval = " to ".join(f"{100 * end:+.1f}" for end in comparison["interval"])
            paired = [f"{100 * comparison['difference']:+.1f}", interval, p_text(comparison["p_value"])]
        shares = [f"{figures[key]:.1%}" for key in ("truncated", "unparsed")]
        costs = [f"{figures['tokens_per_answer']:.0f}", f"{figures['seconds']:.1f}"]
        table.append([name, _accuracy(figures), *paired, *shares, *costs])
    return table


def run_text(run: Run) -> str:
    verdict = (textwrap.fill(line, 100, subsequent_indent="  ") for line in run.summary["verdict"])
    return "\n\n".join([f"{run.title}: {run.description()}", aligned(details(run)), "\n".join(verdict)])


def as_text(runs: Sequence[Run]) -> str:
    return "\n\n".join([aligned(overview(runs)), textwrap.fill(LEGEND, 100), *map(run_text, runs)])


def as_markdown(runs: Sequence[Run]) -> str:
    parts = [markdown_table(overview(runs)), LEGEND]
    for run in runs:
        verdict = "\n".join(f"- {markdown_text(line)}" for line in run.summary["verdict"])
        parts += [f"### {markdown_text(run.title)}", f"{run.description()}.", markdown_table(details(run)), verdict]
    return "\n\n".join(parts)


def _accuracy(figures: dict[str, Any]) -> str:
    sd = figures["accuracy_sd"]
    return f"{100 * figures['accuracy']:.1f}" + ("" if sd is None else f" ± {100 * sd:.1f}")


def aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def markdown_table(table: Table) -> str:
    header, *rows = ("| " + " | ".join(map(markdown_text, row)) + " |" for row in table)
    return "\n".join([header, "|---" * len(table[0]) + "|", *rows])
