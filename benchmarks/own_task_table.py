"""The tables of own_task.py, from the files of its finished cells alone.

python benchmarks/own_task_table.py [RESULTS]
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from softcot_hf.evaluation.statistics import compare
from softcot_hf.utils.storage import read_json

RESULTS = Path(__file__).parent.parent / "results" / "own-task"
WITH_SOLUTIONS = ("wages", "counting", "swaps")
TASKS = (*WITH_SOLUTIONS, "gym")
DEFAULT, LORA, ASSISTED, SPEED = "default", "lora", "assistant", "speed"
RATE_FACTORS = {DEFAULT: 1, "lower": 1 / 3, "higher": 3}  # of a method's default rate. A tie goes to the first
BASELINES = ("zero-shot", "few-shot", "few-shot, no instruction", "untuned")
BEST_PROMPT, TRAINED, SEARCHED_LORA = "the best untrained prompt", "default training", "LoRA, rate chosen"

Cell = dict[str, Any]
Rows = dict[str, list[Cell]]  # each row of the table, with a cell for each of its seeds


def cell_name(kind: str, seed: int, rate: str) -> str:
    return f"{kind}-seed-{seed}" + f"-{rate}-rate" * (rate != DEFAULT)


def read_cells(folder: Path) -> dict[str, Cell]:
    """A task's finished cells, by name."""
    return {path.stem: read_json(path) for path in sorted(folder.glob("*.json"))}


def searched(cells: Mapping[str, Cell]) -> dict[str, float]:
    """Each of LoRA's rates, with its score on the validation rows that all had time for, or -1 for no model."""
    tried = {rate: cells[name] for rate in RATE_FACTORS if (name := cell_name(LORA, 0, rate)) in cells}
    kept = {rate: cell["validation"] for rate, cell in tried.items() if "validation" in cell}
    shared = [row for row in next(iter(kept.values()), ()) if all(row in own for own in kept.values())]
    return {rate: 100 * fmean(kept[rate][row] for row in shared) if rate in kept else -1 for rate in tried}


def search_is_over(cells: Mapping[str, Cell]) -> bool:
    """Whether every rate has been tried, or none that is left could score more."""
    scores = searched(cells)
    return len(scores) == len(RATE_FACTORS) or 100 in scores.values()


def chosen_rate(cells: Mapping[str, Cell]) -> str:
    scores = searched(cells)
    return max(scores, key=scores.__getitem__, default=DEFAULT)


def accuracy(cells: Iterable[Cell]) -> float:
    return 100 * fmean(cell["scores"].count("1") / len(cell["scores"]) for cell in cells)


def task_rows(cells: Mapping[str, Cell]) -> Rows:
    """The rows that have any result. Where a run kept no model, zero-shot's answers stand in for its own."""

    def runs(kind: str, rate: str = DEFAULT) -> list[Cell]:
        return [cell for cell in cells.values() if (cell.get("kind"), cell.get("rate")) == (kind, rate)]

    rows = {name: [cells[cell["baselines"][name]] for cell in runs(DEFAULT)] for name in BASELINES}
    rows[BEST_PROMPT] = max(filter(None, rows.values()), key=accuracy, default=[])
    rows |= {
        TRAINED: runs(DEFAULT),
        "with the assistant": runs(ASSISTED),
        "with another question's thoughts": [cell.get("shuffled", cell) for cell in runs(ASSISTED)],
        "LoRA, default rate": runs(LORA),
        SEARCHED_LORA: runs(LORA, chosen_rate(cells)) if search_is_over(cells) else [],
    }
    stand_in = {"scores": rows["zero-shot"][0]["scores"]} if rows["zero-shot"] else {}
    rows = {name: [stand_in | cell for cell in own if stand_in or "scores" in cell] for name, own in rows.items()}
    return {name: own for name, own in rows.items() if own}


def _score_text(cells: Sequence[Cell]) -> str:
    failed = sum("failure" in cell for cell in cells)
    return f"{accuracy(cells):.1f} ({len(cells)}{f', {failed} with no model' if failed else ''})"


def _mean_text(field: str, digits: int) -> Callable[[Sequence[Cell]], str]:
    def text(cells: Sequence[Cell]) -> str:
        values = [cell[field] for cell in cells if field in cell]
        return f"{fmean(values):.{digits}f} ({len(values)})" if values else ""

    return text


def _difference_text(ours: Sequence[Cell], theirs: Sequence[Cell]) -> str:
    def by_row(cells: Sequence[Cell]) -> dict[str, list[float]]:
        digits = zip(*(cell["scores"] for cell in cells), strict=True)
        return {str(number): list(map(float, seeds)) for number, seeds in enumerate(digits)}

    found = compare(by_row(ours), by_row(theirs), limits=(0, 1))
    assert found
    low, high = (100 * end for end in found["interval"])
    return f"{100 * found['difference']:+.1f} ({low:+.1f} to {high:+.1f})"


def _markdown(title: str, columns: Sequence[str], rows: Mapping[str, Mapping[str, str]]) -> str:
    lines = [[title, *columns], ["---"] * (1 + len(columns))]
    lines += [[name, *(row.get(key, "") for key in columns)] for name, row in rows.items() if any(row.values())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if lines[2:] else ""


def table(results: Path) -> str:
    """Every figure so far, as Markdown."""
    cells = {task: read_cells(results / task) for task in TASKS}
    rows = {task: own for task in TASKS if (own := task_rows(cells[task]))}
    if not rows:
        return f"{results} holds no finished cell."
    names = dict.fromkeys(name for own in sorted(rows.values(), key=len, reverse=True) for name in own)
    mean = "mean of the three with solutions"

    def figures(text: Callable[[Sequence[Cell]], str]) -> dict[str, dict[str, str]]:
        return {name: {task: text(own[name]) for task, own in rows.items() if name in own} for name in names}

    scores, means = figures(_score_text), {}
    for name in names:
        if scores[name].keys() >= set(WITH_SOLUTIONS):
            means[name] = fmean(accuracy(rows[task][name]) for task in WITH_SOLUTIONS)
            scores[name][mean] = f"{means[name]:.1f}"
    gains = {}
    for name in (BEST_PROMPT, "LoRA, default rate", SEARCHED_LORA):
        paired = {task: own for task, own in rows.items() if own.keys() >= {TRAINED, name}}
        gains[name] = {task: _difference_text(own[TRAINED], own[name]) for task, own in paired.items()}
        gains[name] |= {mean: f"{means[TRAINED] - means[name]:+.1f}"} if means.keys() >= {TRAINED, name} else {}
    rates: dict[str, dict[str, str]] = {}
    for task in rows:
        for rate, score in searched(cells[task]).items():
            label = f"LoRA at {cells[task][cell_name(LORA, 0, rate)]['learning_rate']:.2g}"
            rates.setdefault(label, {})[task] = f"{score:.1f}" if score >= 0 else "no model"
    timed = {task: cells[task][SPEED] for task in rows if SPEED in cells[task]}
    speed = {
        TRAINED: {task: f"{own['seconds']:.3f}" for task, own in timed.items()},
        "with no example": {task: f"{own['zero_shot_seconds']:.3f}" for task, own in timed.items()},
        "ratio": {task: f"{own['seconds'] / own['zero_shot_seconds']:.2f}" for task, own in timed.items()},
    }
    trained = [cell for own in cells.values() for cell in own.values() if "rate" in cell]
    commits, threads = (", ".join(sorted({str(cell[key]) for cell in trained})) for key in ("commit", "threads"))
    questions = ", ".join(f"{task} {len(next(iter(own.values()))[0]['scores'])}" for task, own in rows.items())
    blocks = [
        _markdown("% right (seeds)", [*rows, mean], scores),
        _markdown("Default training minus (95% interval)", [*rows, mean], gains),
        _markdown("% of validation rows, on seed 0", list(rows), rates),
        _markdown("MB stored (seeds)", list(rows), figures(_mean_text("megabytes", 2))),
        _markdown("Tokens an answer (seeds)", list(rows), figures(_mean_text("tokens", 0))),
        _markdown("Seconds of training (seeds)", list(rows), figures(_mean_text("seconds", 0))),
        _markdown("CPU seconds an answer in a batch, on one seed", list(rows), speed),
        f"Test questions: {questions}. Commits: {commits}. Threads: {threads}. The best untrained prompt is the best "
        "on the test rows. A run that kept no model counts as zero-shot.",
    ]
    return "\n\n".join(filter(None, blocks))


if __name__ == "__main__":
    print(table(Path(sys.argv[1]) if sys.argv[1:] else RESULTS))
