"""`softcot sweep`: running a grid's cells, and their table and plots. Shares run from 0 to 1."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate.utils.memory import clear_device_cache
from matplotlib.axes import Axes

from ..checkpoints.migrations import with_chain_scores
from ..data.files import read_records
from ..evaluation.results import ResultFolder, Sample
from ..evaluation.statistics import CANNOT_TELL, compare, wilson_interval
from ..evaluation.summary import expects_shared_noise, question_scores, scored_by, summarise_samples
from ..evaluation.verdict import BASELINE, correction_text
from ..scoring import Scorer, make_scorer
from ..scoring.row_scorers import function_scorer
from ..utils.storage import sole_run
from . import outputs
from .grid import Cell, Commands, Plan, short_name

_COLUMNS = ("backbone", "assistant", "method", "task", "chains", "accuracy")  # of a file of published figures
_AXES = {
    "num_thoughts": "Thoughts, or tokens of the hint",
    "assistant": "Assistant",
    "num_chains": "Chains in the vote",
}
_LABELS = {"num_thoughts": "N = {}", "assistant": "{}", "num_chains": "vote of {}", "trained_on": "trained on {}"}


@dataclass(frozen=True)
class Point:
    """The figures of one finished cell, at one number of chains."""

    method: str
    assistant: str | None
    num_thoughts: int | None
    num_chains: int
    trained_on: str | None
    task: str
    questions: int  # without the repeats
    accuracy: float
    interval: tuple[float, float]
    against_zero_shot: dict[str, Any] | None
    truncated: float
    published: float | None
    repeats: int = 0
    measure: str = "accuracy"  # or "chrF", or "score" under a user's scorer
    note: str = ""  # why the pairing with zero-shot is missing, or how far it can be trusted


@dataclass(frozen=True)
class _Votes:
    scores: dict[str, list[float]]  # question -> seed
    scored_by: str


def run_sweep(plan: Plan, commands: Commands) -> None:
    """Run each cell's commands, or go on with them. A mistake in any cell shows before the first one runs."""
    outputs.check_outputs("sweep", plan.folder, _output_names(plan).values())
    _read_published(plan.published)
    jobs = {}  # by folder, because several cells may test one model
    for cell in plan.cells:
        for command, arguments in (("train", cell.train), ("eval", cell.eval)):
            if arguments and arguments["output_dir"] not in jobs:
                commands.check(command, arguments)
                jobs[arguments["output_dir"]] = command, arguments
    with sole_run(plan.folder):
        for number, (output_dir, job) in enumerate(jobs.items(), 1):
            print(f"\n[{number}/{len(jobs)}] {output_dir}", flush=True)
            commands.run(*job)
            clear_device_cache(garbage_collection=True)


def report_sweep(plan: Plan) -> tuple[str, list[str]]:
    """Write the table, the figures and the plots of the finished cells.

    Args:
        plan: The sweep.

    Returns:
        The table and its legend as text, and the names of the files that were written.
    """
    names = _output_names(plan)
    outputs.check_outputs("sweep", plan.folder, names.values())
    if not (points := _measure(plan)):
        raise ValueError(f"{plan.folder} has no finished cell of {plan.path}.")
    measure = outputs.measure_name(point.measure for point in points)
    table, legend = _table(points, measure), _legend(points, measure)
    if unfinished := len(plan.cells) - len(points) // len(plan.num_chains):
        legend += f" {unfinished} of {len(plan.cells)} cells are unfinished, and left out."
    files: dict[str, Any] = {
        names["table"]: outputs.markdown_file("sweep", table, [legend]),
        names["figures"]: {"backbone": plan.backbone, "points": list(map(asdict, points))},
        **{names[axis]: _plot(points, axis, measure) for axis in _plotted_axes(points, plan.num_chains)},
    }
    outputs.write_outputs("sweep", plan.folder, files)
    return f"{outputs.text_table(table)}\n\n{textwrap.fill(legend, outputs.LINE_WIDTH)}", list(files)


def _output_names(plan: Plan) -> dict[str, str]:
    """The files are named after the sweep's file, so that sweeps can share a folder and their common cells."""
    stem = plan.path.stem
    plots = {axis: f"{stem}-{axis.replace('_', '-')}.png" for axis in _plotted_axes(plan.cells, plan.num_chains)}
    return {"table": f"{stem}.md", "figures": f"{stem}.json", **plots}


def _measure(plan: Plan) -> list[Point]:
    """A vote of k is that of each question's first k chains, so one set of samples serves every k."""
    published = _read_published(plan.published)
    comparisons = len(plan.num_chains) * sum(cell.method != BASELINE for cell in plan.cells)
    points, baselines = [], {}
    for cell in filter(Cell.is_finished, plan.cells):  # zero-shot comes first in each task
        folder = ResultFolder(cell.results)
        samples, settings = list(folder.samples()), folder.header()["settings"]
        if settings["num_chains"] < max(plan.num_chains):
            raise ValueError(f"{folder.path} has only {settings['num_chains']} chains for each question.")
        kind, summary = samples[0]["kind"], summarise_samples(folder.header(), samples)
        scored = kind if summary["measure"] == "accuracy" else scored_by(summary)
        # A user's function is not needed here: its scores are stored, and a vote compares only the replies.
        scorer = function_scorer(lambda: []) if settings["scorer"] else make_scorer(kind, settings["labels"])
        samples = [with_chain_scores(sample, scorer.same) for sample in samples]
        for chains in plan.num_chains:
            voted = (sample | {"score": _vote(sample, chains, scorer)} for sample in samples)
            votes = _Votes(question_scores(voted, settings["seeds"]), scored)
            against, note = None, ""
            if cell.method == BASELINE:
                baselines[cell.task, chains] = votes
            else:
                against, note = _pair(votes, baselines.get((cell.task, chains)), comparisons, cell.method)
            questions, accuracy = len(votes.scores), fmean(map(fmean, votes.scores.values()))
            cut = [chain["truncated"] for sample in samples for chain in sample["chains"][:chains]]
            points.append(
                Point(
                    *(cell.method, cell.assistant, cell.num_thoughts, chains, cell.trained_on, cell.task),
                    questions=questions,
                    accuracy=accuracy,
                    interval=wilson_interval(accuracy, questions),
                    against_zero_shot=against,
                    truncated=fmean(cut or [0]),
                    published=published.get((plan.backbone, cell.assistant or "", cell.method, cell.task, chains)),
                    repeats=settings["questions"] - questions,
                    measure=summary["measure"],
                    note=note,
                )
            )
    return points


def _vote(sample: Sample, count: int, scorer: Scorer) -> float:
    """The score of the answer that wins among the first `count` chains."""
    chains = sample["chains"][:count]
    winner = scorer.vote([chain["answer"] for chain in chains], [chain.get("weight", 1) for chain in chains])
    return 0.0 if winner is None else chains[winner]["score"]


def _pair(own: _Votes, baseline: _Votes | None, comparisons: int, method: str) -> tuple[dict[str, Any] | None, str]:
    """The comparison with zero-shot, and a note on whatever it lacks."""
    if baseline is None:
        return None, "not paired: zero-shot is unfinished"
    if own.scored_by != baseline.scored_by:
        return None, f"not paired: scored as {own.scored_by}, and zero-shot as {baseline.scored_by}"
    found = compare(own.scores, baseline.scores, comparisons=comparisons, shared_noise=expects_shared_noise(method))
    if not found:
        return None, "not paired: zero-shot had other questions"
    seeds = len(next(iter(own.scores.values())))
    notes = {
        f"paired on {found['questions']} questions": own.scores.keys() != baseline.scores.keys(),
        "one seed, so the noise between seeds cannot be seen": expects_shared_noise(method) and seeds == 1,
        "this metric cannot tell it from zero-shot": found["verdict"] == CANNOT_TELL,
        "the gap could be luck of the seeds": found["hidden_by_seeds"],
    }
    return found, "; ".join(note for note, applies in notes.items() if applies)


def _read_published(path: Path | None) -> dict[tuple[str, str, str, str, int], float]:
    """The published accuracies, by backbone, assistant, method, task and number of chains."""
    if path is None:
        return {}
    figures = {}
    for where, row in read_records(path, "accuracy"):
        record = {name.strip().lower(): value for name, value in row.items()} if isinstance(row, dict) else {}
        if not record.keys() >= set(_COLUMNS):
            raise ValueError(f"{path} needs the columns {', '.join(_COLUMNS)}.")
        backbone, assistant, method, task, chains, accuracy = (str(record[name] or "").strip() for name in _COLUMNS)
        try:
            count, share = float(chains), float(accuracy) / 100
        except ValueError:
            count = share = -1.0
        if not (count.is_integer() and count > 0 and 0 <= share <= 1):
            raise ValueError(f"{path}, {where}: chains must be a whole number, and accuracy a number from 0 to 100.")
        figures[backbone, assistant, method, task, int(count)] = share
    return figures


def _legend(points: Sequence[Point], measure: str) -> str:
    text = (
        f"{outputs.capitalised(measure)} in per cent, with Wilson's 95% interval. The difference from zero-shot is "
        "paired, at the same number of chains, and ↑ and ↓ mark one that the test detects."
    )
    paired = [point.against_zero_shot for point in points if point.against_zero_shot]
    if paired and paired[0]["comparisons"] > 1:
        text += f" {correction_text(paired[0]['comparisons'])}"
    return text + " A repeated question counts once." * any(point.repeats for point in points)


def _table(points: Sequence[Point], measure: str) -> outputs.Table:
    """One row for each point. Columns that would be empty are left out."""
    rows = [
        {
            "task": short_name(point.task),
            "method": point.method,
            "trained on": short_name(point.trained_on or ""),
            "assistant": short_name(point.assistant or ""),
            "N": str(point.num_thoughts or ""),
            "chains": str(point.num_chains),
            "questions": str(point.questions),
            "repeats": str(point.repeats or ""),
            measure: outputs.score_cell(point.accuracy, point.interval),
            "published": "" if point.published is None else f"{100 * point.published:.2f}",
            "against zero-shot": outputs.difference_cell(point.against_zero_shot) if point.against_zero_shot else "",
            "truncated": f"{point.truncated:.0%}",
            "note": point.note,
        }
        for point in points
    ]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    return [columns, *([row[name] for name in columns] for row in rows)]


def _plotted_axes(cells: Sequence[Cell | Point], num_chains: Sequence[int]) -> list[str]:
    """The settings that some method has at several values."""
    methods = [[cell for cell in cells if cell.method == method] for method in {cell.method for cell in cells}]
    axes = [axis for axis in ("num_thoughts", "assistant") if any(len(_values(same, axis)) > 1 for same in methods)]
    return axes + ["num_chains"] * (len(num_chains) > 1)


def _plot(points: Sequence[Point], axis: str, measure: str) -> bytes:
    """The scores against one setting, with a panel for each task."""
    tasks = list(dict.fromkeys(point.task for point in points))
    figure, panels = outputs.make_panels(len(tasks), 6.4, 4.2)
    for task, axes in zip(tasks, panels, strict=True):
        _draw_curves(axes, [point for point in points if point.task == task], axis)
        axes.set_title(short_name(task), parse_math=False)
        axes.set(xlabel=_AXES[axis], ylabel=f"{outputs.capitalised(measure)}, % (95% interval)")
    return outputs.as_png(figure)


def _values(points: Sequence[Cell | Point], axis: str) -> list[Any]:
    """The values that a setting takes. Numbers are sorted, and names keep the file's order."""
    values = list(dict.fromkeys(value for point in points if (value := getattr(point, axis)) is not None))
    return sorted(values) if values and isinstance(values[0], int) else values


def _draw_curves(axes: Axes, points: Sequence[Point], axis: str) -> None:
    values = _values(points, axis)
    lines: dict[tuple[str, ...], list[Point]] = defaultdict(list)
    for point in points:
        same = [other for other in points if other.method == point.method]
        varied = [name for name in _LABELS if name != axis and len(_values(same, name)) > 1]
        lines[point.method, *(_LABELS[name].format(getattr(point, name)) for name in varied)].append(point)
    for number, (name, line) in enumerate(lines.items()):
        style: dict[str, Any] = {"color": outputs.GREY if name[0] == BASELINE else f"C{(number - 1) % 10}"}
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
