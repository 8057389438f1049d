"""The named tasks: where each one is, on the Hub and in a data folder, and how its columns read."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from .columns import ColumnOptions
from .files import read_records, read_text
from .stores import MissingSplitError, load_from_hub, memory_records
from .values import Records, numbered
from .wages import wage_rows


@dataclass(frozen=True)
class Task:
    """Where a named task is, and how it is read."""

    kind: str
    hub: tuple[str, str | None] | None  # id and config
    files: dict[str, str]  # each split's file, under `data_dir`
    columns: ColumnOptions = ColumnOptions()
    cuts: dict[str, slice] | None = None  # where the splits are parts of the Hub's one `train` split
    tidy: Callable[[dict[str, Any]], dict[str, Any]] = dict  # applied to each record
    worked_examples: str | None = None  # the task whose training rows stand in where this one has none
    generate: Callable[[str], list[dict[str, str]]] | None = None  # makes a split's rows, for a task without files


def _bare_letter(record: dict[str, Any]) -> dict[str, Any]:
    return record | {name: record[name].strip("()") for name in ("correct", "target") if name in record}


TASKS = {
    "gsm8k": Task("number", ("openai/gsm8k", "main"), {"train": "gsm8k/train.jsonl", "test": "gsm8k/test.jsonl"}),
    "gsm8k-socratic": Task(
        "number",
        ("openai/gsm8k", "socratic"),
        {"train": "gsm8k/train_socratic.jsonl", "test": "gsm8k/test_socratic.jsonl"},
    ),
    "asdiv-aug": Task(
        "number",
        ("xuyige/ASDiv-Aug", None),
        {"train": "asdiv-aug/train.jsonl", "test": "asdiv-aug/test.jsonl"},
        worked_examples="gsm8k",
    ),
    "aqua": Task(
        "choice",
        ("deepmind/aqua_rat", "raw"),
        {"train": "aqua/train.json", "test": "aqua/test.json"},
        ColumnOptions(answer="correct"),
        tidy=_bare_letter,
    ),
    "aqua-flan": Task(
        "choice",
        None,
        {"train": "aqua/flan_train.tsv", "test": "aqua/test.json"},
        ColumnOptions(answer="correct"),
        tidy=_bare_letter,
    ),
    "strategyqa": Task(
        "yes_no",
        ("tasksource/strategy-qa", None),
        dict.fromkeys(("train", "test"), "strategyqa/strategyqa_train.json"),
        ColumnOptions(rationale="facts"),
        cuts={"train": slice(1832), "test": slice(1832, None)},  # the paper's split
    ),
    "date-understanding": Task(
        "choice",
        ("lukaemon/bbh", "date_understanding"),
        {"test": "date-understanding/date_understanding.json"},
        ColumnOptions("input", "target"),
        tidy=_bare_letter,
        worked_examples="gsm8k",
    ),
    "wages": Task("number", None, {}, generate=wage_rows),
}


def task_records(name: str, split: str, data_dir: Path | None) -> Records:
    task = TASKS[name]
    if task.generate:
        return numbered(task.generate(split))
    if split not in task.files:
        raise MissingSplitError(f"{name} has no {split} split. It has: {', '.join(task.files)}.")
    if data_dir is None:
        if task.hub is None:
            raise ValueError(f"{name} is not on the Hub. Give --data-dir, a folder that holds {task.files[split]}.")
        failure = f"Cannot fetch {name} from the Hub's {task.hub[0]}. Go online, or give a copy with --data-dir."
        records = memory_records(load_from_hub(*task.hub, failure), "train" if task.cuts else split, name)
    elif not data_dir.is_dir():
        raise MissingSplitError(f"There is no folder {data_dir}. Correct --data-dir, or leave it out to use the Hub.")
    elif not (path := data_dir / task.files[split]).is_file():
        advice = " Without --data-dir, the Hub has it." if task.hub else ""
        for other_name, other in TASKS.items():
            if other.files.get("test") == task.files["test"] and (data_dir / other.files.get(split, "")).is_file():
                advice += f" The rows in {other.files[split]} are the task {other_name}."
        raise MissingSplitError(f"The {split} split of {name} should be at {path}.{advice}")
    else:
        records = _flan_records(path) if path.suffix == ".tsv" else read_records(path)
    kept = list(records)[task.cuts[split] if task.cuts else slice(None)]
    return ((where, task.tidy(record) if isinstance(record, dict) else record) for where, record in kept)


def hub_records(name: str, config: str | None, split: str) -> Records:
    tasks = [*TASKS, "demo"]
    close = get_close_matches(name.lower(), tasks, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The tasks are {', '.join(tasks)}."
    failure = f"There is no file, folder or task {name!r}, and it cannot be fetched from the Hub. {hint}"
    return memory_records(load_from_hub(name, config, failure), split, name)


def _flan_records(path: Path) -> Records:
    """FLAN's files have no header and no quoting, and write a line break as `\\n`."""
    lines = (line.replace("\\n", "\n").split("\t") for line in read_text(path).split("\n") if line)
    return numbered(dict(zip(("question", "correct", "rationale"), cells, strict=False)) for cells in lines)
