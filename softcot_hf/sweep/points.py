"""The figures of a sweep: one point for each finished cell and number of chains. Shares run from 0 to 1."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from scipy import stats

from ..answers import same_answer, vote
from ..evaluation.paired import ALPHA, compare
from ..evaluation.summary import summarise
from ..evaluation.verdict import BASELINE
from ..results import SAMPLES_NAME, ResultFolder
from ..tasks.files import read_records
from .plan import Cell, Plan

_COLUMNS = ("backbone", "assistant", "method", "task", "chains", "accuracy")

Published = dict[tuple[str, str, str, str, int], float]


@dataclass(frozen=True)
class Point:
    method: str
    assistant: str | None
    num_thoughts: int | None
    num_chains: int
    trained_on: str | None
    task: str
    questions: int
    accuracy: float
    interval: tuple[float, float]
    against_zero_shot: dict[str, Any] | None
    truncated: float
    published: float | None


def measure(plan: Plan) -> list[Point]:
    """A vote of k is that of each question's first k chains, so one set of samples serves every k."""
    published = read_published(plan.published)
    points, baselines = [], {}
    for cell in filter(is_finished, plan.cells):  # zero-shot comes first in each task
        folder = ResultFolder(cell.results)
        samples, settings = list(folder.samples()), folder.header()["settings"]
        if settings["num_chains"] < max(plan.num_chains):
            raise ValueError(f"{folder.path} has only {settings['num_chains']} chains for each question.")
        for chains in plan.num_chains:
            marks = defaultdict(list)
            for sample in samples:
                answer = vote((chain["answer"] for chain in sample["chains"][:chains]), sample["kind"])
                marks[sample["id"]].append(same_answer(answer, sample["gold"], sample["kind"]))
            scores = {key: fmean(seeds) for key, seeds in marks.items()}
            against = None
            if cell.method == BASELINE:
                baselines[settings["data"], chains] = scores
            elif baseline := baselines.get((settings["data"], chains)):
                against = compare(scores, baseline)
            # Wilson's. Several seeds of a question count as one trial, which errs on the wide side.
            wilson = stats.binomtest(round(sum(scores.values())), len(scores)).proportion_ci(1 - ALPHA, "wilson")
            cut = [chain["truncated"] for sample in samples for chain in sample["chains"][:chains]]
            where = cell.method, cell.assistant, cell.num_thoughts, chains, cell.trained_on, cell.task
            figures = len(scores), fmean(scores.values()), (float(wilson.low), float(wilson.high)), against
            key = plan.backbone, cell.assistant or "", cell.method, cell.task, chains
            points.append(Point(*where, *figures, fmean(cut or [0]), published.get(key)))
    return points


def is_finished(cell: Cell) -> bool:
    """Short answers finish first, so part of a cell would mislead."""
    return (cell.results / SAMPLES_NAME).exists() and summarise(ResultFolder(cell.results))["complete"]


def read_published(path: Path | None) -> Published:
    if path is None:
        return {}
    figures = {}
    for where, record in read_records(path, "accuracy"):
        if not isinstance(record, dict) or not record.keys() >= set(_COLUMNS):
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
