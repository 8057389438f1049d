"""The result folders of one report."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..evaluation.summary import marked_by, summarise
from ..evaluation.verdict import BASELINE
from ..results import SAMPLES_NAME, ResultFolder


@dataclass(eq=False)
class Run:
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
        return f", vote of {chains}" if chains > 1 else ""

    @property
    def title(self) -> str:
        return self.column + self.suffix

    def prompt_settings(self, method: str) -> dict[str, Any]:
        """A rival has its own."""
        return self.settings.get("rivals", {}).get(method, self.settings)

    def description(self) -> str:
        s = self.settings
        decoding = f"sampled at temperature {s['temperature']}" if s["do_sample"] else "greedy"
        seeds = f"seed{'s' * (len(s['seeds']) > 1)} {' '.join(map(str, s['seeds']))}"
        return (
            f"{s['questions']} {s['split']} questions, {decoding}, up to {s['max_new_tokens']} new tokens, "
            f"N = {s['num_thoughts']}, {s['dtype']}, {seeds}"
        ) + (f", scored by {s['scorer']}" if s.get("scorer") else "")


def folder_names(runs: Sequence[Run]) -> list[str]:
    """Short, and different for each."""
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
        conditions = {(marked_by(run.summary), *map(run.settings.get, keys)) for run in same}
        if max(cells.values()) > 1 or len(conditions) > 1:
            for run, name in zip(same, folder_names(same), strict=True):
                run.column = f"{task} ({name})"
    return runs
