"""From a sweep file to its cells, each with the arguments of one `softcot train` and one `softcot eval`."""

import hashlib
import json
import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Protocol

from ..data.source import DataSource
from ..evaluation.baselines import ALL_METHODS
from ..evaluation.results import SAMPLES_NAME, ResultFolder
from ..evaluation.summary import summarise
from ..evaluation.verdict import BASELINE, CONTROLS, FEW_SHOT
from ..methods import METHODS

Arguments = dict[str, Any]  # a command's flags, by name

_KEYS = ("backbone", "assistant", "num_thoughts", "num_chains", "data", "methods", "train", "eval", "published")
_COMMANDS = ("train", "eval")
# What `train` says of these holds in `eval` too, or the baselines would have another prompt. So does its scorer.
_PROMPTING = ("instruction", "system_prompt", "chat_template_kwargs", "prompt_date")
_SET_BY_THE_SWEEP = {
    "train": {"backbone", "assistant", "data", "output_dir", "method"},
    "eval": {"backbone", "assistant", "data", "output_dir", "methods", "model", "rivals", "num_chains", "num_thoughts"},
}


class Commands(Protocol):
    """Runs a cell's arguments as the command line would. `command` is `train` or `eval`."""

    def check(self, command: str, arguments: Arguments) -> None:
        """Raise if an argument or the data has a mistake. No model is loaded."""

    def run(self, command: str, arguments: Arguments) -> None:
        """Run the command, or go on with it."""

    def rescore(self, arguments: Arguments) -> None:
        """Mark the replies of a finished `eval` again. No model is loaded."""


@dataclass(frozen=True)
class Cell:
    """One method at one point of the grid. None stands for a setting that the method does not depend on."""

    method: str
    assistant: str | None
    num_thoughts: int | None
    trained_on: str | None
    task: str
    train: Arguments | None
    eval: Arguments

    @property
    def results(self) -> Path:
        return Path(self.eval["output_dir"])

    def is_finished(self) -> bool:
        """Whether every question is answered. Short answers finish first, so part of a cell would mislead."""
        return (self.results / SAMPLES_NAME).exists() and summarise(ResultFolder(self.results))["complete"]


@dataclass(frozen=True)
class Plan:
    """The cells of the sweep file at `path`, which write to `folder`. Zero-shot comes first in each task."""

    path: Path
    folder: Path
    backbone: str
    num_chains: list[int]
    published: Path | None
    cells: list[Cell]


def make_plan(
    values: dict[str, Any],
    path: Path,
    folder: Path,
    overrides: dict[str, Arguments] | None = None,
    named_by_method: bool = False,
) -> Plan:
    """Work out a sweep's cells.

    Args:
        values: The content of the sweep file.
        path: The sweep file, for messages and for the paths in it.
        folder: The folder for the cells' models and results.
        overrides: Arguments for `train` and for `eval` that replace those of the file.
        named_by_method: Name each cell's folders after its method alone, in a grid with one cell for each method.

    Returns:
        The plan. Nothing has been written.
    """
    try:
        return _Grid(_section(values, "the file", _KEYS), folder, overrides or {}, named_by_method).plan(path)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


class _Grid:
    def __init__(
        self, values: dict[str, Any], folder: Path, overrides: dict[str, Arguments], named_by_method: bool
    ) -> None:
        if missing := [key for key in ("backbone", "data", "methods") if not values.get(key)]:
            raise ValueError(f"it needs {' and '.join(missing)}.")
        self.values, self.folder, self.overrides, self.named_by_method = values, folder, overrides, named_by_method
        self.backbone, *others = _names(values["backbone"], "backbone")
        if others:
            raise ValueError("a sweep has one backbone.")
        self.assistants = _names(values.get("assistant"), "assistant")
        self.num_thoughts = _counts(values["num_thoughts"], "num_thoughts") if "num_thoughts" in values else []
        self.num_chains = _counts(values.get("num_chains", 1), "num_chains")
        self.tasks = [pair for entry in _as_list(values["data"]) for pair in _tasks(entry)]
        methods = values["methods"]
        methods = methods if isinstance(methods, dict) else dict.fromkeys(_names(methods, "methods"))
        self.methods = {BASELINE: None} | _section(methods, "methods", tuple(ALL_METHODS))

    def plan(self, path: Path) -> Plan:
        by_folder = {cell.results: cell for method in self.methods for cell in self._cells(method)}
        task_order = [task for _, task in self.tasks]
        cells = sorted(by_folder.values(), key=lambda cell: task_order.index(cell.task))
        published = path.parent / str(self.values["published"]) if self.values.get("published") else None
        return Plan(path, self.folder, self.backbone, self.num_chains, published, cells)

    def _arguments(self, method: str, command: str) -> Arguments:
        """The file's arguments for a command, then the method's own, then the overrides."""
        own = _section(self.methods.get(method), method, _COMMANDS)
        arguments = _section(self.values.get(command), command) | _section(own.get(command), f"{method}'s {command}")
        if taken := sorted(arguments.keys() & _SET_BY_THE_SWEEP[command]):
            raise ValueError(f"{command} cannot hold {taken[0]}, which the sweep sets.")
        return arguments | self.overrides.get(command, {})

    def _cells(self, method: str) -> list[Cell]:
        trained_as = "softcot" if method in CONTROLS else method
        is_trained = trained_as in METHODS
        train, evaluate = self._arguments(trained_as, "train"), self._arguments(method, "eval")
        is_assisted = has_assistant(trained_as) or ALL_METHODS[method].needs_assistant
        if is_assisted and not self.assistants:
            raise ValueError(f"{method} needs an assistant.")
        counts = self._thought_counts(trained_as, train, evaluate)
        common = _section(self.values.get("train"), "train")
        inherited = {key: common[key] for key in ("scorer", *(() if is_trained else _PROMPTING)) if key in common}

        cells, chains = [], max(self.num_chains)
        for assistant, count, (source, task) in product(self.assistants if is_assisted else [None], counts, self.tasks):
            models = {"backbone": self.backbone, "assistant": assistant}
            training, examples = None, {}
            if is_trained:
                if source is None:
                    raise ValueError(f"{method} needs training data. Write `data: {{train: ..., test: {task}}}`.")
                # A sweep exists to measure, so a model that is worse than zero-shot is a result like any other.
                # Training chooses no instruction, because the baselines would not have it.
                training = {"num_thoughts": count, "keep_worse": True, "instruction": ""} | train | models
                model = self._output_dir("models", trained_as, assistant, training["num_thoughts"], source)
                training |= {"method": trained_as, "data": source, "output_dir": model}
                models = {"model": model}
            elif method == FEW_SHOT:
                examples = {"train_data": source}
            else:
                source = None
            testing = examples | inherited | evaluate | models
            testing |= {"data": task, "methods": [method], "num_thoughts": count, "num_chains": chains}
            testing["output_dir"] = self._output_dir("results", method, assistant, count, source, task, f"x{chains}")
            cells.append(Cell(method, assistant, count, source, task, training, testing))
        return cells

    def _thought_counts(self, method: str, train: Arguments, evaluate: Arguments) -> list[Any]:
        """The numbers of thoughts to test a method at. It is `[None]` for a method that has none."""
        evaluated = ALL_METHODS[method]
        if evaluated.needs_assistant and "hint_tokens" in evaluate:
            return [evaluate["hint_tokens"]]
        if method not in METHODS and not (evaluated.needs_assistant or evaluated.needs_slots):
            return [None]
        # A hint or a row of meaningless tokens is as long as SoftCoT's thoughts.
        setting = METHODS.get(method, METHODS["softcot"]).settings.get("num_thoughts")
        if not (setting and setting.default):
            return [None]
        if method in METHODS and not has_assistant(method) and "num_thoughts" in train:
            return [train["num_thoughts"]]  # only a projector is tested at another number than it was trained at
        return self.num_thoughts or [train.get("num_thoughts", setting.default)]

    def _output_dir(self, group: str, method: str, *settings: str | int | None) -> str:
        """A readable name with a hash, because two files or models may have one short name."""
        if self.named_by_method:
            return str(self.folder / group / method)
        parts = [method, *settings]
        words = "_".join(re.sub(r"[^\w.+-]", "-", short_name(str(part)))[:40] for part in parts if part is not None)
        return str(self.folder / group / f"{words}_{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:6]}")


def has_assistant(method: str) -> bool:
    """Whether this is a trained method whose assistant reads each question."""
    return method in METHODS and "assistant" in METHODS[method].roles


def short_name(name: str) -> str:
    """A model's or a file's name without its owner or its folder."""
    return Path(name).name


def _section(values: Any, name: str, keys: tuple[str, ...] = ()) -> dict[str, Any]:
    """A part of the file, in which hyphens may stand for underscores. If there are `keys`, it may hold no others."""
    if not isinstance(values or {}, dict):
        raise ValueError(f"{name} must hold `key: value` lines, not {values!r}.")
    section = {}
    for written, value in (values or {}).items():
        key = written if written in keys else str(written).replace("-", "_")
        if keys and key not in keys:
            raise ValueError(f"{name} has {written!r}, and takes {', '.join(keys)}.")
        section[key] = value
    return section


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _names(value: Any, key: str) -> list[str]:
    if not all(isinstance(name, str) and name for name in _as_list(value)):
        raise ValueError(f"{key} must be a name or a list of names, not {value!r}.")
    return list(dict.fromkeys(_as_list(value)))


def _counts(value: Any, key: str) -> list[int]:
    if not _as_list(value) or not all(type(count) is int and count > 0 for count in _as_list(value)):
        raise ValueError(f"{key} must be a whole number above 0 or a list of them, not {value!r}.")
    return sorted(set(_as_list(value)))


def _tasks(entry: Any) -> list[tuple[str | None, str]]:
    """What is trained on and what is tested. A task's name alone is both."""
    if isinstance(entry, str):
        if DataSource(entry).is_single_split:  # which would be tested on its own training rows
            return [(None, entry)]
        return [(entry, entry)]
    entry = _section(entry, "data", ("train", "test"))
    sources, tasks = _names(entry.get("train"), "data's train"), _names(entry.get("test"), "data's test")
    if not tasks:
        raise ValueError("each entry of data needs a test.")
    return list(product(sources, tasks)) if sources else [(None, task) for task in tasks]
