"""Pairing the methods of different result folders on the questions that they share."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean
from typing import Any

from ..evaluation.paired import compare
from ..evaluation.summary import expects_shared_noise, marked_by, question_scores
from ..evaluation.verdict import CONTROLS, prompt_differences
from ..results import Sample
from .runs import Run, folder_names

_MAX_PAIRS = 10  # beyond which only the pairs with the best method are tested


@dataclass(frozen=True)
class Pair:
    first: str  # the one with the higher mean score
    second: str
    comparison: dict[str, Any]
    differences: list[str]  # between the settings of their prompts


@dataclass(eq=False)
class _Entry:
    """A method in one folder, or in several that give it the same scores, as their zero-shots often do."""

    method: str
    label: str
    scores: dict[str, list[float]]
    runs: list[Run]


def pair_folders(runs: Sequence[Run]) -> list[Pair]:
    """Each set of questions is corrected for all its pairs, even untested ones: the best is known only afterwards."""
    pairs = []
    for entries in _by_questions(runs) if len(runs) > 1 else ():
        entries.sort(key=lambda entry: -fmean(map(fmean, entry.scores.values())))
        planned = [(a, b) for a, b in combinations(entries, 2) if not any(run in b.runs for run in a.runs)]
        for a, b in planned:
            if len(planned) <= _MAX_PAIRS or a is planned[0][0]:
                shared_noise = expects_shared_noise(a.method, b.method)
                if found := compare(a.scores, b.scores, comparisons=len(planned), shared_noise=shared_noise):
                    differences = prompt_differences(*(own.runs[0].prompt_settings(own.method) for own in (a, b)))
                    pairs.append(Pair(a.label, b.label, found, differences))
    return pairs


def _by_questions(runs: Sequence[Run]) -> list[list[_Entry]]:
    """Methods go together if they have one scorer, and share half of the questions of the one that has fewer."""
    groups: list[list[_Entry]] = []
    for run, folder in zip(runs, folder_names(runs), strict=True):
        for method, scores in _scores(run).items():
            group = next((group for group in groups if _is_comparable(group[0], run, scores)), None)
            if group is None:
                groups.append(group := [])
            twins = (entry for entry in group if (entry.method, entry.scores) == (method, scores))
            if twin := next((entry for entry in twins if not _is_trained(run, method)), None):
                twin.runs.append(run)
            else:
                label = method + run.suffix + f" ({folder})" * (folder != method)
                group.append(_Entry(method, label, scores, [run]))
    return groups


def _is_trained(run: Run, method: str) -> bool:
    return method == run.settings.get("method") or method in run.settings.get("rivals", ())


def _is_comparable(entry: _Entry, run: Run, scores: dict[str, list[float]]) -> bool:
    shared, fewer = len(entry.scores.keys() & scores.keys()), min(len(entry.scores), len(scores))
    return marked_by(entry.runs[0].summary) == marked_by(run.summary) and 2 * shared >= fewer


def _scores(run: Run) -> dict[str, dict[str, list[float]]]:
    samples: dict[str, list[Sample]] = defaultdict(list)
    for sample in run.folder.samples():
        # With its answer, because two tasks may ask different things of one text.
        question = f"{sample.get('question', sample['id'])}\0{sample['gold']}"
        samples[sample["method"]].append(sample | {"question": question, "chains": []})
    names = (name for name in run.summary["methods"] if name not in CONTROLS)
    return {name: question_scores(samples[name], run.settings["seeds"]) for name in names}
