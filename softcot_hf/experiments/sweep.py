"""`softcot sweep`: running a grid's cells, and their table and plots."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..data.files import read_records
from ..evaluation.scale import Scale
from ..evaluation.statistics import CANNOT_TELL
from ..evaluation.summary import summarise
from ..evaluation.verdict import BASELINE, UNTRAINED, correction_text
from ..methods import METHODS
from ..utils.storage import sole_run
from . import outputs
from .cells import ARGUMENTS_NAME, check_arguments, check_cells, is_zero_shot, run_cells, training_warnings
from .grid import Cell, Grid, short_name
from .measurements import Measurement, Pair, Revote, measure, pair, prompt_warnings, warnings_of

Row = dict[str, Any]  # a cell's settings at one number of chains, and later its figures

_PUBLISHED_COLUMNS = ("backbone", "assistant", "method", "task", "chains", "accuracy")
_AXES = {
    "num_thoughts": "Thoughts, or tokens of the hint",
    "assistant": "Assistant",
    "num_chains": "Chains in the vote",
}
_LABELS = {
    "task": "on {}",
    "trained_on": "trained on {}",
    "assistant": "{}",
    "num_thoughts": "N = {}",
    "num_chains": "vote of {}",
}


def run_sweep(grid: Grid, path: Path, report_only: bool = False) -> tuple[str, list[str]]:
    """Run a sweep or go on with it, and write the table and the plots. A mistake shows before the first cell runs.

    They are named after `path`, the sweep's file, so that sweeps can share a folder. Returns the table as text, and
    the names of the files.
    """
    planned = [_settings(cell, chains) for cell in grid.cells for chains in grid.num_chains]
    axes = [axis for axis in _AXES if any(_varies(axis, row["method"], planned) for row in planned)]
    plot_names = {axis: f"{path.stem}-{axis.replace('_', '-')}.png" for axis in axes}
    names = [f"{path.stem}.md", f"{path.stem}.json", *plot_names.values()]
    outputs.check_outputs("sweep", grid.folder, [*names, ARGUMENTS_NAME])
    published = _read_published(path.parent / str(grid.values["published"])) if grid.values.get("published") else {}
    check_arguments(grid.folder, grid.cells)
    if report_only:
        for cell in filter(_is_finished, grid.cells):
            with suppress(OSError):  # results may be read on a machine that lacks their data
                check_cells([cell])
    else:
        check_cells(grid.cells)
        with sole_run(grid.folder):
            runs = check_arguments(grid.folder, grid.cells)  # again, for another sweep may have run meanwhile
            outputs.write_outputs("sweep", grid.folder, {ARGUMENTS_NAME: {"runs": runs}})
            run_cells(grid.cells)

    if not (finished := list(filter(_is_finished, grid.cells))):
        raise ValueError(f"{grid.folder} has no finished cell of {path}.")
    comparisons = sum(row["method"] != BASELINE for row in planned)
    # The best prompt is known only afterwards, so those tests are corrected for every prompt that it could be.
    prompts = len(grid.methods.keys() & set(UNTRAINED))
    with_prompts = prompts * sum(row["method"] in METHODS for row in planned)
    rows, warnings = _measure(finished, grid.num_chains, comparisons)
    for own, row in rows.items():
        row |= _against_best_prompt(own, rows if prompts > 1 else {}, row, with_prompts)
        key = grid.backbone, row["assistant"] or "", row["method"], row["task"], row["num_chains"]
        row["published"] = published.get(key)

    scale, points = Scale.of(*(own.summary for own in rows)), list(rows.values())
    legend = (
        f"{scale.title}, with Wilson's 95% interval. The difference from zero-shot is paired, at the same number of "
        "chains, and ↑ and ↓ show one that the test detects."
    )
    legend += f" {correction_text(comparisons)}" if comparisons > 1 else ""
    legend += " A repeated question counts once." if any(row["repeats"] for row in points) else ""
    if unfinished := len(grid.cells) - len(finished) - sum(map(is_zero_shot, grid.cells)):
        legend += f" {unfinished} of {len(grid.cells)} cells are unfinished, and left out."
    blocks = [outputs.table_of([_table_row(own, row, scale) for own, row in rows.items()]), legend, *warnings]
    plots = {name: _plot(points, axis, scale) for axis, name in plot_names.items()}
    figures = {"backbone": grid.backbone, "points": points, "warnings": warnings}
    outputs.write_results("sweep", grid.folder, path.stem, blocks, figures, plots)
    return outputs.as_text(blocks), names


def _is_finished(cell: Cell) -> bool:
    """Whether every question is answered. Short answers finish first, so part of a cell would mislead."""
    return bool(cell.results.stored_settings()) and summarise(cell.results)["complete"]


def _settings(cell: Cell, num_chains: int) -> Row:
    own = {name: getattr(cell, name) for name in ("method", "assistant", "num_thoughts", "trained_on", "task")}
    return own | {"num_chains": num_chains}


def _varies(setting: str, method: str, rows: Sequence[Row]) -> bool:
    return len({row[setting] for row in rows if row["method"] == method}) > 1


def _label(row: Row, rows: Sequence[Row], *left_out: str) -> str:
    """The row's method, with the settings that tell it from that method's other rows."""
    varied = [name for name in _LABELS if name not in left_out and _varies(name, row["method"], rows)]
    details = ", ".join(_LABELS[name].format(row[name]) for name in varied)
    return f"{row['method']} ({details})" if details else row["method"]


def _measure(cells: list[Cell], num_chains: list[int], comparisons: int) -> tuple[dict[Measurement, Row], list[str]]:
    """The figures of each cell at each number of chains, and their warnings."""
    settings = [(cell, _settings(cell, chains)) for cell in cells for chains in num_chains]
    every = [row for _, row in settings]
    rows = {
        Measurement(_label(row, every), cell.results, cell.method, Revote(row["num_chains"])): row
        for cell, row in settings
    }
    measure(list(rows))
    baselines = {(row["task"], row["num_chains"]): own for own, row in rows.items() if own.method == BASELINE}
    pairs = []
    for own, row in rows.items():
        row |= own.as_json() | {"against_zero_shot": None, "note": ""}
        if (baseline := baselines.get((row["task"], row["num_chains"]))) is None:
            row["note"] = "not paired: zero-shot is unfinished"
        elif own.scorer != baseline.scorer:
            row["note"] = f"not paired: scored as {own.scorer}, and zero-shot as {baseline.scorer}"
        elif baseline is not own:
            pairs.append(pair(own, baseline, comparisons))
            row |= {"against_zero_shot": pairs[-1].comparison, "note": _note(pairs[-1])}
    return rows, warnings_of(list(rows), pairs) + prompt_warnings(pairs) + training_warnings(cells)


def _against_best_prompt(own: Measurement, rows: dict[Measurement, Row], row: Row, comparisons: int) -> Row:
    """A trained method's difference from the best of the untrained prompts among `rows`."""
    prompts = [
        other
        for other, its in rows.items()
        if other.method in UNTRAINED and other.scores and other.scorer == own.scorer
        if (its["task"], its["num_chains"]) == (row["task"], row["num_chains"])
    ]
    if own.method not in METHODS or not prompts:
        return {"best_prompt": None, "against_best_prompt": None}
    best = max(prompts, key=lambda other: other.figures["accuracy"])
    return {"best_prompt": best.method, "against_best_prompt": pair(own, best, comparisons).comparison}


def _note(paired: Pair) -> str:
    """Why the comparison with zero-shot is missing, or how far it can be trusted."""
    own, baseline, found = paired.first, paired.second, paired.comparison
    if not found:
        return "not paired: no question has a score from both"
    has_one_seed = len(own.figures["accuracy_by_seed"]) == 1
    notes = {
        f"paired on {found['questions']} questions": own.scores.keys() != baseline.scores.keys(),
        "one seed, so the noise between seeds cannot be seen": own.figures["seeded"] and has_one_seed,
        "this metric cannot tell it from zero-shot": found["verdict"] == CANNOT_TELL,
        "the gap could be luck of the seeds": found["hidden_by_seeds"],
    }
    return "; ".join(note for note, applies in notes.items() if applies)


def _table_row(own: Measurement, row: Row, scale: Scale) -> dict[str, str]:
    return {
        "task": short_name(row["task"]),
        "method": own.method,
        "trained on": short_name(row["trained_on"]),
        "assistant": short_name(row["assistant"]),
        "N": str(row["num_thoughts"] or ""),
        "chains": str(row["num_chains"]),
        "questions": str(row["questions"]),
        "repeats": str(row["repeats"] or ""),
        scale.measure: own.score_text(scale),
        "published": "" if row["published"] is None else f"{100 * row['published']:.2f}",
        "against zero-shot": scale.paired(row["against_zero_shot"]),
        "best prompt": row["best_prompt"] or "",
        "against it": scale.paired(row["against_best_prompt"]),
        "truncated": f"{row['truncated']:.0%}",
        "note": row["note"],
    }


def _plot(rows: Sequence[Row], axis: str, scale: Scale) -> bytes:
    """The scores against one setting, with a panel for each task."""
    points = []
    for row in sorted(rows, key=lambda row: row[axis] if isinstance(row[axis], int) else 0):  # names keep their order
        series, x = _label(row, rows, axis, "task"), None if row[axis] is None else str(row[axis])
        points.append(outputs.Point(series, x, row["accuracy"], row["interval"], row["task"]))
    return outputs.plot(points, _AXES[axis], scale)


def _read_published(path: Path) -> dict[tuple[str, str, str, str, int], float]:
    """The published accuracies, by backbone, assistant, method, task and number of chains."""
    figures = {}
    for where, row in read_records(path, "accuracy"):
        record = {name.strip().lower(): value for name, value in row.items()} if isinstance(row, dict) else {}
        if not record.keys() >= set(_PUBLISHED_COLUMNS):
            raise ValueError(f"{path} needs the columns {', '.join(_PUBLISHED_COLUMNS)}.")
        texts = [str(record[name] or "").strip() for name in _PUBLISHED_COLUMNS]
        backbone, assistant, method, task, chains, score = texts
        try:
            count, share = float(chains), float(score) / 100
        except ValueError:
            count = share = -1.0
        if not (count.is_integer() and count > 0 and 0 <= share <= 1):
            raise ValueError(f"{path}, {where}: chains must be a whole number, and accuracy a number from 0 to 100.")
        figures[backbone, assistant, method, task, int(count)] = share
    return figures
