"""From a sweep file to its cells, each with the arguments of one `softcot train` and one `softcot eval`."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from ..data.source import DataSource
from ..evaluation.baselines import ALL_METHODS
from ..evaluation.verdict import BASELINE, CONTROLS
from ..registry import METHODS

Arguments = dict[str, Any]

_KEYS = ("backbone", "assistant", "num_thoughts", "num_chains", "data", "methods", "train", "eval", "published")
_COMMANDS = ("train", "eval")
# What `train` says of these holds in `eval` too, or the baselines would have another prompt or another scorer.
_PROMPTING, _MARKING = ("instruction", "system_prompt", "chat_template_kwargs", "prompt_date"), ("scorer",)
_SET_BY_THE_SWEEP = {
    "train": {"backbone", "assistant", "data", "output_dir", "method"},
    "eval": {"backbone", "assistant", "data", "output_dir", "methods", "model", "rivals", "num_chains", "num_thoughts"},
}


@dataclass(frozen=True)
class Cell:
    """None stands for a setting that the method does not depend on."""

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


@dataclass(frozen=True)
class Plan:
    backbone: str
    num_chains: list[int]
    published: Path | None
    cells: list[Cell]


def make_plan(
    values: dict[str, Any], path: Path, folder: Path, overrides: dict[str, Arguments], named_by_method: bool = False
) -> Plan:
    """`values` is the content of the file at `path`. `overrides` holds `train` and `eval` arguments that beat it.

    `named_by_method` gives the folders plain names, for a grid that has one cell for each method.
    """
    try:
        return _Grid(_section(values, "the file", _KEYS), folder, overrides, named_by_method).plan(path)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


class _Grid:
    def __init__(
        self, values: dict[str, Any], folder: Path, overrides: dict[str, Arguments], named_by_method: bool
    ) -> None:
        if missing := [key for key in ("backbone", "data", "methods") if not values.get(key)]:
            raise ValueError(f"it needs {' and '.join(missing)}.")
        self.values, self.folder, self.overrides = values, folder, overrides
        self.name: Callable[..., str] = (lambda method, *_: method) if named_by_method else _folder_name
        self.backbone, *others = _names(values["backbone"], "backbone")
        if others:
            raise ValueError("a sweep has one backbone.")
        self.assistants = _names(values.get("assistant"), "assistant")
        self.counts = _counts(values["num_thoughts"], "num_thoughts") if "num_thoughts" in values else []
        self.chains = _counts(values.get("num_chains", 1), "num_chains")
        self.tasks = [pair for entry in _listed(values["data"]) for pair in _tasks(entry)]
        methods = values["methods"]
        methods = methods if isinstance(methods, dict) else dict.fromkeys(_names(methods, "methods"))
        self.methods = {BASELINE: None} | _section(methods, "methods", tuple(ALL_METHODS))

    def plan(self, path: Path) -> Plan:
        cells = {cell.results: cell for method in self.methods for cell in self._cells(method)}
        order = list(dict.fromkeys(task for _, task in self.tasks))
        published = path.parent / str(self.values["published"]) if self.values.get("published") else None
        return Plan(self.backbone, self.chains, published, sorted(cells.values(), key=lambda c: order.index(c.task)))

    def _arguments(self, method: str, command: str) -> Arguments:
        own = _section(self.methods.get(method), method, _COMMANDS)
        arguments = _section(self.values.get(command), command) | _section(own.get(command), f"{method}'s {command}")
        if taken := sorted(arguments.keys() & _SET_BY_THE_SWEEP[command]):
            raise ValueError(f"{command} cannot hold {taken[0]}, which the sweep sets.")
        return arguments | self.overrides[command]

    def _cells(self, method: str) -> list[Cell]:
        trained_as = "softcot" if method in CONTROLS else method
        cls = METHODS.get(trained_as)
        train, evaluate = self._arguments(trained_as, "train"), self._arguments(method, "eval")
        assisted = "assistant" in cls.roles if cls else method == "assist-cot"
        if assisted and not self.assistants:
            raise ValueError(f"{method} needs an assistant.")
        contender = ALL_METHODS[method]
        like = cls or (METHODS["softcot"] if contender.needs_assistant or contender.needs_slots else None)
        default = like.settings["num_thoughts"].default if like and "num_thoughts" in like.settings else None
        counts: list[Any] = (default and self.counts) or [default and train.get("num_thoughts", default)]
        if cls and default and not assisted and "num_thoughts" in train:
            counts = [train["num_thoughts"]]  # only a projector is tested at another N than it was trained at
        if "hint_tokens" in evaluate and method == "assist-cot":
            counts = [evaluate["hint_tokens"]]

        cells = []
        for assistant, count, (source, task) in product(self.assistants if assisted else [None], counts, self.tasks):
            models = {"backbone": self.backbone, "assistant": assistant}
            training = None
            if cls:
                if source is None:
                    raise ValueError(f"{method} needs training data. Write `data: {{train: ..., test: {task}}}`.")
                training = {"num_thoughts": count} | train | models | {"method": trained_as, "data": source}
                name = self.name(trained_as, assistant, training["num_thoughts"], source)
                training["output_dir"] = str(self.folder / "models" / name)
                models = {"model": training["output_dir"]}
            elif method != "few-shot":
                source = None
            shared = {"data": task, "methods": [method], "num_thoughts": count, "num_chains": max(self.chains)}
            name = self.name(method, assistant, count, source, task, f"x{max(self.chains)}")
            shared["output_dir"] = str(self.folder / "results" / name)
            own = {"train_data": source} if method == "few-shot" else {}
            common = _section(self.values.get("train"), "train")
            own |= {key: common[key] for key in (*_MARKING, *(() if cls else _PROMPTING)) if key in common}
            cells.append(Cell(method, assistant, count, source, task, training, own | evaluate | models | shared))
        return cells


def short_name(name: str) -> str:
    return Path(name).name


def _folder_name(*parts: str | int | None) -> str:
    """Readable, and with a hash, because two files or models may have one short name."""
    words = "_".join(re.sub(r"[^\w.+-]", "-", short_name(str(part)))[:40] for part in parts if part is not None)
    return f"{words}_{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:6]}"


def _section(values: Any, name: str, keys: tuple[str, ...] = ()) -> dict[str, Any]:
    if not isinstance(values or {}, dict):
        raise ValueError(f"{name} must hold `key: value` lines, not {values!r}.")
    section = {key if key in keys else str(key).replace("-", "_"): value for key, value in (values or {}).items()}
    if unknown := [
        key for key in (values or {}) if keys and key not in keys and str(key).replace("-", "_") not in keys
    ]:
        raise ValueError(f"{name} has {unknown[0]!r}, and takes {', '.join(keys)}.")
    return section


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _names(value: Any, key: str) -> list[str]:
    if not all(isinstance(name, str) and name for name in _listed(value)):
        raise ValueError(f"{key} must be a name or a list of names, not {value!r}.")
    return list(dict.fromkeys(_listed(value)))


def _counts(value: Any, key: str) -> list[int]:
    if not _listed(value) or not all(type(count) is int and count > 0 for count in _listed(value)):
        raise ValueError(f"{key} must be a whole number above 0 or a list of them, not {value!r}.")
    return sorted(set(_listed(value)))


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
