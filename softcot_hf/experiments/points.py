"""The figures of a sweep: one point for each finished cell and number of chains. Shares run from 0 to 1."""

from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

from ..data.files import read_records
from ..evaluation.statistics import ALPHA, CANNOT_TELL, compare
from ..evaluation.summary import (
    expects_shared_noise,
    is_seeded,
    marked_by,
    question_scores,
    summarise,
    summarise_samples,
)
from ..evaluation.verdict import BASELINE
from ..results import SAMPLES_NAME, ResultFolder, Sample
from ..scoring import Scorer, make_scorer
from ..scoring.marking import function_scorer
from .grid import Cell, Plan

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


def measure(plan: Plan) -> list[Point]:
    """A vote of k is that of each question's first k chains, so one set of samples serves every k."""
    published = read_published(plan.published)
    comparisons = len(plan.num_chains) * sum(cell.method != BASELINE for cell in plan.cells)
    points, baselines = [], {}
    for cell in filter(is_finished, plan.cells):  # zero-shot comes first in each task
        folder = ResultFolder(cell.results)
        samples, settings = list(folder.samples()), folder.header()["settings"]
        if settings["num_chains"] < max(plan.num_chains):
            raise ValueError(f"{folder.path} has only {settings['num_chains']} chains for each question.")
        kind, summary = samples[0]["kind"], summarise_samples(folder.header(), samples)
        scored_by = kind if summary["measure"] == "accuracy" else marked_by(summary)
        # A user's function is not needed here: its scores are stored, and a vote compares only the replies.
        scorer = function_scorer(lambda: []) if settings.get("scorer") else make_scorer(kind, settings.get("labels"))
        for chains in plan.num_chains:
            voted = (sample | {"score": _vote(sample, chains, scorer)} for sample in samples)
            votes = _Votes(question_scores(voted, settings["seeds"]), scored_by)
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
    winner = scorer.vote([chain["answer"] for chain in chains])
    if winner is None:
        return 0.0
    chain = chains[winner]
    return chain["score"] if "score" in chain else float(scorer.same(chain["answer"], sample["gold"]))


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
        "one seed, so the noise between seeds cannot be seen": is_seeded(method) and seeds == 1,
        "this metric cannot tell it from zero-shot": found["verdict"] == CANNOT_TELL,
        "the gap could be luck of the seeds": found["hidden_by_seeds"],
    }
    return found, "; ".join(note for note, applies in notes.items() if applies)


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """scipy's takes only whole successes. Scores between 0 and 1 vary less, so this errs on the wide side."""
    extra = NormalDist().inv_cdf(1 - ALPHA / 2) ** 2 / count
    middle, half = share + extra / 2, sqrt(extra * share * (1 - share) + extra**2 / 4)
    return max(0.0, min(share, (middle - half) / (1 + extra))), min(1.0, max(share, (middle + half) / (1 + extra)))


def is_finished(cell: Cell) -> bool:
    """Short answers finish first, so part of a cell would mislead."""
    return (cell.results / SAMPLES_NAME).exists() and summarise(ResultFolder(cell.results))["complete"]


def read_published(path: Path | None) -> Published:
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
