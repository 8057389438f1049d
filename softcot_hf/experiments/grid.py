"""From a sweep file to its cells, each with the arguments of one training run and one evaluation."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

from ..data.source import DataSource
from ..engine import DEFAULT_MAX_NEW_TOKENS
from ..evaluation.baselines import ALL_METHODS, NO_FRAME
from ..evaluation.model_loading import PROMPTING
from ..evaluation.results import ResultFolder
from ..evaluation.verdict import BASELINE, CONTROLS, FEW_SHOT, UNTUNED
from ..methods import METHODS

Arguments = dict[str, Any]  # a command's arguments, by name

MAX_CELLS = 1000
_KEYS = ("backbone", "assistant", "num_thoughts", "num_chains", "data", "methods", "train", "eval", "published")
_RESERVED = ("backbone", "assistant", "data", "output_dir", "config")
_SET_BY_THE_SWEEP = {
    "train": {*_RESERVED, "method"},
    "eval": {*_RESERVED, "methods", "model", "rivals", "breakdown", "num_chains", "num_thoughts"},
}


@dataclass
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
    def results(self) -> ResultFolder:
        return ResultFolder(self.eval["output_dir"])

    @property
    def model(self) -> str:
        """The model's folder, which is empty for a baseline."""
        return self.eval.get("model") or ""


class Grid:
    """A sweep's `cells`, in which zero-shot comes first for each task. Making one writes nothing.

    `values` are the content of the sweep file, whose arguments for `train` and for `eval` the `overrides` replace.
    `named_by_method` names each cell's folders after its method alone, in a grid with one cell for each method.
    """

    def __init__(
        self, values: Any, folder: Path, overrides: dict[str, Arguments] | None = None, named_by_method: bool = False
    ) -> None:
        self.values = values = _section(values, "the file", _KEYS)
        self.folder, self.overrides, self.named_by_method = folder, overrides or {}, named_by_method
        if missing := [key for key in ("backbone", "data", "methods") if not values.get(key)]:
            raise ValueError(f"it needs {' and '.join(missing)}.")
        self.backbone, *others = _names(values["backbone"], "backbone")
        if others:
            raise ValueError("a sweep has one backbone.")
        self.assistants = _names(values.get("assistant"), "assistant")
        self.num_thoughts = _counts(values["num_thoughts"], "num_thoughts") if "num_thoughts" in values else []
        self.num_chains = _counts(values.get("num_chains", 1), "num_chains")
        methods = values["methods"]
        methods = methods if isinstance(methods, dict) else dict.fromkeys(_names(methods, "methods"))
        self.methods = {BASELINE: None} | _section(methods, "methods", tuple(ALL_METHODS))

        tasks = (task for entry in _as_list(values["data"]) for task in _tasks(entry))
        cells = (cell for task in tasks for method in self.methods for cell in self._cells(method, *task))
        found = list(islice(cells, MAX_CELLS + 1))
        if len(found) * len(self.num_chains) > MAX_CELLS:
            raise ValueError(f"its table would have more than {MAX_CELLS:,} rows, which is the limit.")
        order = [cell.task for cell in found]
        self.cells = sorted({cell.results.path: cell for cell in found}.values(), key=lambda own: order.index(own.task))

    def _arguments(self, method: str, command: str) -> Arguments:
        """The file's arguments for a command, then the method's own, then the overrides."""
        own = _section(self.methods.get(method), method, tuple(_SET_BY_THE_SWEEP))
        arguments = _section(self.values.get(command), command) | _section(own.get(command), f"{method}'s {command}")
        if taken := sorted(arguments.keys() & _SET_BY_THE_SWEEP[command]):
            raise ValueError(f"{command} cannot hold {taken[0]}, which the sweep sets.")
        return arguments | self.overrides.get(command, {})

    def _model_for(self, method: str) -> str:
        """The method whose model this one is tested with. That is its own, unless it changes another's prompt."""
        if method not in (UNTUNED, NO_FRAME):
            return "softcot" if method in CONTROLS else method
        if not (trained := [name for name in self.methods if name in METHODS]):
            raise ValueError(f"{method} takes the prompt of the first trained method, and there is none.")
        return trained[0]

    def _cells(self, method: str, source: str | None, task: str) -> Iterator[Cell]:
        trained_as = self._model_for(method)
        is_trained = trained_as in METHODS
        train, evaluate = self._arguments(trained_as, "train"), self._arguments(method, "eval")
        is_assisted = has_assistant(trained_as) or ALL_METHODS[method].needs_assistant
        if is_assisted and not self.assistants:
            raise ValueError(f"{method} needs an assistant.")
        if is_trained and source is None:
            raise ValueError(f"{method} needs training data. Write `data: {{train: ..., test: {task}}}`.")
        # The baselines take their prompt and their scorer from `train`, and a trained model brings its own prompt.
        common, chains = _section(self.values.get("train"), "train"), max(self.num_chains)
        inherited = {key: common[key] for key in ("scorer", *(() if is_trained else PROMPTING)) if key in common}
        inherited |= {"train_data": source} if method == FEW_SHOT else {}
        source = source if is_trained or method == FEW_SHOT else None

        counts = self._thought_counts(trained_as, train, evaluate)
        for assistant, count in product(self.assistants if is_assisted else [None], counts):
            models, training = {"backbone": self.backbone, "assistant": assistant}, None
            if is_trained:
                # A sweep exists to measure, so a model that is worse than zero-shot is a result like any other.
                # Training chooses no instruction, because the baselines would not have it.
                training = {"num_thoughts": count, "keep_worse": True, "instruction": ""} | train | models
                models = {"model": self._output_dir("models", trained_as, assistant, training["num_thoughts"], source)}
                training |= {"method": trained_as, "data": source, "output_dir": models["model"]}
            # A model may store a higher token limit, which the baselines would not have.
            testing = {"max_new_tokens": DEFAULT_MAX_NEW_TOKENS} | inherited | evaluate | models
            testing |= {"data": task, "methods": [method], "num_thoughts": count, "num_chains": chains}
            testing["output_dir"] = self._output_dir("results", method, assistant, count, source, task, f"x{chains}")
            yield Cell(method, assistant, count, source, task, training, testing)

    def _thought_counts(self, method: str, train: Arguments, evaluate: Arguments) -> list[Any]:
        """The numbers of thoughts to test a method at. It is `[None]` for a method that has none."""
        evaluated = ALL_METHODS[method]
        if evaluated.needs_assistant and "hint_tokens" in evaluate:
            return [evaluate["hint_tokens"]]
        # A hint or a row of meaningless tokens is as long as SoftCoT's thoughts.
        setting = METHODS.get(method, METHODS["softcot"]).settings.get("num_thoughts")
        has_thoughts = method in METHODS or evaluated.needs_assistant or evaluated.needs_slots
        if not (has_thoughts and setting and setting.default):
            return [None]
        if method in METHODS and not has_assistant(method) and "num_thoughts" in train:
            return [train["num_thoughts"]]  # only a projector is tested at another number than it was trained at
        return self.num_thoughts or [train.get("num_thoughts", setting.default)]

    def _output_dir(self, group: str, method: str, *settings: str | int | None) -> str:
        """A readable name with a hash, because two files or models may have one short name."""
        if self.named_by_method:
            return str(self.folder / group / method)
        parts = [method, *settings]
        words = "_".join(re.sub(r"[^\w.+-]", "-", short_name(part))[:40] for part in parts if part is not None)
        digest = hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:6]
        return str(self.folder / group / f"{words}_{digest}")


def has_assistant(method: str) -> bool:
    """Whether this is a trained method whose assistant reads each question."""
    return method in METHODS and "assistant" in METHODS[method].roles


def short_name(name: object) -> str:
    """A model's or a file's name without its owner or its folder. It is empty for None."""
    return "" if name is None else Path(str(name)).name


def _section(values: Any, name: str, keys: tuple[str, ...] = ()) -> dict[str, Any]:
    """A part of the file, in which hyphens may stand for underscores. If there are `keys`, it may hold no others."""
    if not isinstance(values or {}, dict):
        raise ValueError(f"{name} must hold `key: value` lines, not {values!r}.")
    section = {key if key in keys else str(key).replace("-", "_"): value for key, value in (values or {}).items()}
    if keys and (unknown := section.keys() - set(keys)):
        raise ValueError(f"{name} has {min(unknown)!r}, and takes {', '.join(keys)}.")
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


def _tasks(entry: Any) -> Iterator[tuple[str | None, str]]:
    """What is trained on and what is tested. A task's name alone is both, but a single file cannot be."""
    if isinstance(entry, str):
        entry = {"train": None if DataSource(entry).is_single_split else entry, "test": entry}
    entry = _section(entry, "data", ("train", "test"))
    if not (tasks := _names(entry.get("test"), "data's test")):
        raise ValueError("each entry of data needs a test.")
    sources: Sequence[str | None] = _names(entry.get("train"), "data's train")
    return product(sources or [None], tasks)
