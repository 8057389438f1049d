"""The result folders of one report, paired on the questions that they share, and what they show."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from ..evaluation.results import SAMPLES_NAME, ResultFolder, Sample
from ..evaluation.statistics import compare
from ..evaluation.summary import expects_shared_noise, question_scores, scored_by, summarise
from ..evaluation.verdict import BASELINE, CONTROLS, WARNING, difference_text, listed, prompt_differences

_MAX_PAIRS = 10  # beyond which only the pairs with the best method are tested


@dataclass(eq=False)
class Run:
    """A result folder and its figures."""

    folder: ResultFolder
    summary: dict[str, Any]
    column: str  # in the table of methods by tasks

    @property
    def settings(self) -> dict[str, Any]:
        return self.summary["settings"]

    @property
    def measure(self) -> str:
        return self.summary["measure"]

    @property
    def suffix(self) -> str:
        chains = self.settings["num_chains"]
        most, sure = "up to " * bool(self.settings["min_confidence"]), self.settings["verifiers"]
        return f", {'weighted ' * bool(sure)}vote of {most}{chains}" if chains > 1 else ""

    @property
    def title(self) -> str:
        return self.column + self.suffix

    def prompt_settings(self, method: str) -> dict[str, Any]:
        """The settings that hold the method's prompt. A rival has its own."""
        return self.settings["rivals"].get(method, self.settings)

    def description(self) -> str:
        settings = self.settings
        decoding = f"sampled at temperature {settings['temperature']}" if settings["do_sample"] else "greedy"
        seeds = f"seed{'s' * (len(settings['seeds']) > 1)} {' '.join(map(str, settings['seeds']))}"
        scorer = f", scored by {settings['scorer']}" if settings["scorer"] else ""
        return (
            f"{settings['questions']} {settings['split']} questions, {decoding}, up to {settings['max_new_tokens']} "
            f"new tokens, N = {settings['num_thoughts']}, {settings['dtype']}, {seeds}{scorer}"
        )


def _folder_names(runs: Sequence[Run]) -> list[str]:
    """The shortest paths that tell the runs' folders apart."""
    paths = [run.folder.path.resolve() for run in runs]
    parent = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(parent).as_posix() for path in paths]


def load_runs(paths: Sequence[str | os.PathLike[str]]) -> list[Run]:
    """Each path is a result folder, or a folder of them. The figures are derived afresh from the samples."""
    folders: list[Path] = []
    for path in (Path(path).expanduser().resolve() for path in paths):
        inside = sorted(file.parent for file in path.glob(f"*/{SAMPLES_NAME}"))
        folders += inside if inside and not (path / SAMPLES_NAME).exists() else [path]
    runs = []
    for folder in map(ResultFolder, dict.fromkeys(folders)):
        summary = summarise(folder)
        if not summary["methods"]:
            raise ValueError(f"{folder.path} has no finished samples. Run its `softcot eval` command again.")
        runs.append(Run(folder, summary, summary["settings"]["task"]))

    for task in {run.column for run in runs}:
        same = [run for run in runs if run.settings["task"] == task]
        # Each trained method's run has its own zero-shot. Those that agree fill one cell.
        entries = {
            (name, run.suffix, tuple(figures["accuracy_by_seed"]) if name == BASELINE else run.folder.path)
            for run in same
            for name, figures in run.summary["methods"].items()
        }
        cells = Counter(entry[:2] for entry in entries)
        keys = ("data", "backbone_name_or_path", "instruction", "max_new_tokens")
        # Runs share a column only if they can be compared, and fill different cells of it.
        conditions = {(scored_by(run.summary), *map(run.settings.get, keys)) for run in same}
        if max(cells.values()) > 1 or len(conditions) > 1:
            for run, name in zip(same, _folder_names(same), strict=True):
                run.column = f"{task} ({name})"
    return runs


@dataclass(frozen=True)
class Pair:
    """The paired test between two methods of different folders."""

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
    """Test the methods of different folders against each other.

    Each set of questions is corrected for all its pairs, even untested ones, because the best is known only afterwards.
    """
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
    for run, folder in zip(runs, _folder_names(runs), strict=True):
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
    return method == run.settings["method"] or method in run.settings["rivals"]


def _is_comparable(entry: _Entry, run: Run, scores: dict[str, list[float]]) -> bool:
    shared, fewer = len(entry.scores.keys() & scores.keys()), min(len(entry.scores), len(scores))
    return scored_by(entry.runs[0].summary) == scored_by(run.summary) and 2 * shared >= fewer


def _scores(run: Run) -> dict[str, dict[str, list[float]]]:
    samples: dict[str, list[Sample]] = defaultdict(list)
    for sample in run.folder.samples():
        # With its answer, because two tasks may ask different things of one text.
        question = f"{sample['question']}\0{sample['gold']}"
        samples[sample["method"]].append(sample | {"question": question, "chains": []})
    names = (name for name in run.summary["methods"] if name not in CONTROLS)
    return {name: question_scores(samples[name], run.settings["seeds"]) for name in names}


def conclusions(runs: Sequence[Run], pairs: Sequence[Pair] = ()) -> list[str]:
    """The conclusion of the leading pair between folders, and then that of each run."""
    lines = [difference_text(pair.first, pair.second, pair.comparison) for pair in pairs[:1]]
    titles = [run.title for run in runs]
    for run, folder in zip(runs, _folder_names(runs), strict=True):
        if pairs and not any(figures["against"] for figures in run.summary["methods"].values()):
            continue  # it has no comparison but those with other folders
        title = run.title if titles.count(run.title) == 1 else f"{run.title} ({folder})"
        lines.append(f"On {title}: " * (len(runs) > 1) + run.summary["conclusion"])
    return lines


def warnings_of(runs: Sequence[Run], pairs: Sequence[Pair] = ()) -> list[str]:
    """Each warning once. One that does not hold for every run names the folders that it holds for."""
    folders = defaultdict(list)
    for run, folder in zip(runs, _folder_names(runs), strict=True):
        for line in run.summary["verdict"]:
            if line.startswith(WARNING):
                folders[line].append(folder)
    lines = [line + f" (In {listed(names)}.)" * (len(names) < len(runs)) for line, names in folders.items()]
    if unlike := [pair for pair in pairs if pair.differences]:
        settings = listed(dict.fromkeys(name for pair in unlike for name in pair.differences))
        between = "; ".join(f"{pair.first} and {pair.second}" for pair in unlike)
        lines.append(f"{WARNING}these had different {settings}, which could explain a gap between them: {between}.")
    return lines


def details_of(run: Run) -> list[str]:
    """The lines of a run's verdict that are not warnings."""
    return [line for line in run.summary["verdict"] if not line.startswith(WARNING)]
