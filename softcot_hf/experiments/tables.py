"""The tables, as text or Markdown. A table is a list of rows, the header first."""

import textwrap
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from ..checkpoints.card import markdown_text
from ..evaluation.summary import method_order
from ..evaluation.verdict import BASELINE, capitalised, interval_text, p_text, points_text
from .runs import Pair, Run, conclusions, details_of, warnings_of

Table = list[list[str]]

MARKS = {"better": " ↑", "worse": " ↓"}
PAIRS_TITLE = "Between folders"
PAIRS_LEGEND = (
    "Methods of different folders, paired on the questions that both answered, and corrected for all such pairs. Where "
    "those are many, only the best method's are shown."
)
_MAX_CONFUSIONS = 5  # for each method
_EXTRA_FIGURES = {"macro_f1": "macro-F1", "field_f1": "field F1", "exact_match": "exact match"}


def legend(runs: Sequence[Run]) -> str:
    return (
        f"{capitalised(measure_name(run.measure for run in runs))} in per cent, as mean ± sd where there are several "
        "seeds. ↑ and ↓ mark a difference from zero-shot that the paired test detects, corrected for the comparisons "
        "in its own run. ? marks an unfinished run."
    )


def measure_name(measures: Iterable[str]) -> str:
    """What to call figures of which some may be accuracies, and some those of a metric or a user's function."""
    return " or ".join(sorted(set(measures)))


def overview(runs: Sequence[Run]) -> Table:
    """The paper's table: methods by tasks."""
    columns = list(dict.fromkeys(run.column for run in runs))
    cells: dict[str, dict[str, tuple[float, str]]] = {}
    for chains in sorted({run.settings["num_chains"] for run in runs}):
        for name in method_order():
            for run in runs:
                if run.settings["num_chains"] == chains and (figures := run.summary["methods"].get(name)):
                    mark = MARKS.get(figures["against"].get(BASELINE, {}).get("verdict"), "")
                    mark += " ?" * (figures["questions"] < run.settings["questions"])
                    cells.setdefault(name + run.suffix, {})[run.column] = figures["accuracy"], _accuracy(figures) + mark
    measures = {run.column: run.measure for run in runs}
    titles = [f"{column}, {measures[column]}" for column in columns] if len(set(measures.values())) > 1 else columns
    table = [["method", *titles, "mean"]]
    for label, row in cells.items():
        mean = f"{100 * fmean(value for value, _ in row.values()):.1f}" if len(row) == len(columns) else ""
        table.append([label, *(row[column][1] if column in row else "" for column in columns), mean])
    has_mean = len(columns) > 1 and len({run.measure for run in runs}) == 1
    return table if has_mean else [row[:-1] for row in table]


def details(run: Run) -> Table:
    methods = run.summary["methods"]
    extra = {key: title for key, title in _EXTRA_FIGURES.items() if all(key in figures for figures in methods.values())}
    table = [["method", run.measure, *extra.values(), "difference", "95% interval", "p"]]
    table[0] += ["truncated", "unparsed", "tokens", "seconds"]
    for name, figures in methods.items():
        paired = ["", "", ""]
        if comparison := figures["against"].get(BASELINE):
            paired = [points_text(comparison["difference"]), interval_text(comparison), p_text(comparison["p_value"])]
        shares = [f"{figures[key]:.1%}" for key in ("truncated", "unparsed")]
        costs = [f"{figures['tokens_per_answer']:.0f}", f"{figures['seconds']:.1f}"]
        table.append(
            [name, _accuracy(figures), *(f"{100 * figures[key]:.1f}" for key in extra), *paired, *shares, *costs]
        )
    return table


def run_tables(run: Run) -> list[Table]:
    """The methods' figures, and for labels their commonest confusions."""
    confusions = [
        [name, gold, "(no label)" if answer is None else answer, str(count)]
        for name, figures in run.summary["methods"].items()
        for gold, answer, count in figures.get("confusions", ())[:_MAX_CONFUSIONS]
    ]
    return [details(run), *([[["method", "gold label", "mistaken for", "times"], *confusions]] if confusions else [])]


def pairs_table(pairs: Sequence[Pair]) -> Table:
    table = [["method", "against", "difference", "95% interval", "p", "won", "lost", "questions"]]
    for pair in pairs:
        found = pair.comparison
        difference = points_text(found["difference"]) + MARKS.get(found["verdict"], "")
        counts = (str(found[name]) for name in ("won", "lost", "questions"))
        table.append([pair.first, pair.second, difference, interval_text(found), p_text(found["p_value"]), *counts])
    return table


def wrapped(lines: Iterable[str]) -> str:
    options: dict[str, Any] = {"subsequent_indent": "  ", "break_on_hyphens": False, "break_long_words": False}
    return "\n".join(textwrap.fill(line, 100, **options) for line in lines)


def run_text(run: Run) -> str:
    return f"{wrapped([*conclusions([run]), *warnings_of([run])])}\n\n{_run_details(run)}"


def as_text(runs: Sequence[Run], pairs: Sequence[Pair] = ()) -> str:
    parts = [wrapped([*conclusions(runs, pairs), *warnings_of(runs, pairs)])]
    parts += [aligned(overview(runs)), textwrap.fill(legend(runs), 100)]
    parts += [aligned(pairs_table(pairs)), textwrap.fill(PAIRS_LEGEND, 100)] if pairs else []
    return "\n\n".join([*parts, *map(_run_details, runs)])


def as_markdown(runs: Sequence[Run], pairs: Sequence[Pair] = ()) -> str:
    parts = [markdown_table(overview(runs)), legend(runs)]
    parts.append(_bullets([*conclusions(runs, pairs), *warnings_of(runs, pairs)]))
    parts += [f"### {PAIRS_TITLE}", markdown_table(pairs_table(pairs)), PAIRS_LEGEND] if pairs else []
    for run in runs:
        parts += [f"### {markdown_text(run.title)}", f"{markdown_text(run.description())}."]
        parts += [*map(markdown_table, run_tables(run)), _bullets(details_of(run))]
    return "\n\n".join(parts)


def _run_details(run: Run) -> str:
    parts = [f"{run.title}: {run.description()}", *map(aligned, run_tables(run)), wrapped(details_of(run))]
    return "\n\n".join(filter(None, parts))


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {markdown_text(line)}" for line in lines)


def _accuracy(figures: dict[str, Any]) -> str:
    sd = figures["accuracy_sd"]
    return f"{100 * figures['accuracy']:.1f}" + ("" if sd is None else f" ± {100 * sd:.1f}")


def aligned(table: Table) -> str:
    # A label may hold a line break, or a terminal's escape code.
    table = [["".join(c if c.isprintable() else " " for c in cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def markdown_table(table: Table) -> str:
    header, *rows = ("| " + " | ".join(map(markdown_text, row)) + " |" for row in table)
    return "\n".join([header, "|---" * len(table[0]) + "|", *rows])
