"""The result folders of one report, and the pairs of methods that share questions."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from ..evaluation.results import SAMPLES_NAME, ResultFolder, Sample
from ..evaluation.summary import scored_by, summarise
from ..evaluation.verdict import BASELINE, CONTROLS
from .measurements import Measurement, Pair, measure, pair

_MAX_PAIRS = 10  # beyond which only the pairs with the best method are tested
_CONDITIONS = ("data", "backbone_name_or_path", "instruction", "max_new_tokens")


@dataclass(eq=False)
class Evaluation:
    """A result folder and its summary."""

    folder: ResultFolder
    name: str  # the shortest path that tells it from the report's other folders

    def __post_init__(self) -> None:
        self.summary = summarise(self.folder)
        self.settings, self.methods = self.summary["settings"], self.summary["methods"]
        if not self.methods:
            raise ValueError(f"{self.folder.path} has no finished samples. Run its `softcot eval` command again.")
        self.column = self.settings["task"]  # in the table of methods by tasks

    @property
    def suffix(self) -> str:
        vote = "weighted vote" if self.settings["verifiers"] else "vote"
        chains, most = self.settings["num_chains"], "up to " if self.settings["min_confidence"] else ""
        return f", {vote} of {most}{chains}" if chains > 1 else ""

    @property
    def title(self) -> str:
        return self.column + self.suffix

    def description(self) -> str:
        settings = self.settings
        decoding = f"sampled at temperature {settings['temperature']}" if settings["do_sample"] else "greedy"
        seeds = f"seed{'s' * (len(settings['seeds']) > 1)} {' '.join(map(str, settings['seeds']))}"
        thoughts = f"{settings['num_thoughts']} thought{'s' * (settings['num_thoughts'] != 1)}"
        scorer = f", scored by {settings['scorer']}" if settings["scorer"] else ""
        return (
            f"{settings['questions']} {settings['split']} questions, {decoding}, up to {settings['max_new_tokens']} "
            f"new tokens, {thoughts}, {_precision(settings)}, {seeds}{scorer}"
        )


def load_evaluations(paths: Sequence[str | os.PathLike[str]]) -> list[Evaluation]:
    """Each path is a result folder, or a folder of them. The figures are derived afresh from the samples."""
    folders: list[Path] = []
    for path in (Path(path).expanduser().resolve() for path in paths):
        inside = sorted(file.parent for file in path.glob(f"*/{SAMPLES_NAME}"))
        folders += inside if inside and not (path / SAMPLES_NAME).exists() else [path]
    parent = os.path.commonpath([path.parent for path in folders])
    loaded = [Evaluation(ResultFolder(path), path.relative_to(parent).as_posix()) for path in dict.fromkeys(folders)]

    for task in {own.column for own in loaded}:
        same = [own for own in loaded if own.settings["task"] == task]
        # Each trained method's folder has its own zero-shot. Those that agree fill one cell.
        entries = {
            (name, own.suffix, tuple(figures["accuracy_by_seed"]) if name == BASELINE else own.name)
            for own in same
            for name, figures in own.methods.items()
        }
        # Folders share a column only if they can be compared, and fill different cells of it.
        conditions = {(scored_by(own.summary), *map(own.settings.get, _CONDITIONS)) for own in same}
        if max(Counter(entry[:2] for entry in entries).values()) > 1 or len(conditions) > 1:
            for own in same:
                own.column = f"{task} ({own.name})"
    return loaded


def pair_folders(evaluations: Sequence[Evaluation]) -> list[Pair]:
    """Test the methods of different folders against each other.

    Each set of questions is corrected for all its pairs, even untested ones, because the best is known only afterwards.
    """
    methods = [
        Measurement(method + own.suffix + f" ({own.name})" * (own.name != method), own.folder, method, _with_gold)
        for own in evaluations
        for method in own.methods
        if method not in CONTROLS and len(evaluations) > 1
    ]
    measure(methods)
    # In a group, each method has the folders that give it these very scores, as their zero-shots often do.
    groups: list[dict[Measurement, set[Path]]] = []
    for own in (own for own in methods if own.scores):
        if (group := next((group for group in groups if _is_comparable(next(iter(group)), own)), None)) is None:
            groups.append(group := {})
        settings = own.summary["settings"]
        is_trained = own.method == settings["method"] or own.method in settings["rivals"]
        twins = (other for other in group if (other.method, other.scores) == (own.method, own.scores))
        group.setdefault(own if is_trained else next(twins, own), set()).add(own.folder.path)

    pairs = []
    for group in groups:
        ranked = sorted(group, key=lambda own: -own.figures["accuracy"])
        planned = [(first, second) for first, second in combinations(ranked, 2) if not group[first] & group[second]]
        tested = [both for both in planned if len(planned) <= _MAX_PAIRS or both[0] is planned[0][0]]
        pairs += [pair(*both, len(planned)) for both in tested]
    return [own for own in pairs if own.comparison]


def _with_gold(sample: Sample, settings: dict[str, Any]) -> Sample:
    """The question includes its answer, because two tasks may ask different things of one text."""
    return sample | {"question": f"{sample['question']}\0{sample['gold']}"}


def _is_comparable(first: Measurement, second: Measurement) -> bool:
    """Whether they have one scorer, and share half of the questions of the one that has fewer."""
    shared, fewer = len(first.scores.keys() & second.scores.keys()), min(len(first.scores), len(second.scores))
    return scored_by(first.summary) == scored_by(second.summary) and 2 * shared >= fewer


def _precision(settings: dict[str, Any]) -> str:
    quantization = settings.get("quantization")
    return quantization if isinstance(quantization, str) else settings["dtype"] + " quantized" * bool(quantization)
