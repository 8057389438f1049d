"""Questions and answers: the paper's tasks, the demo's, Hub data sets and users' files."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from .demo import demo_rows
from .files import Records, numbered, read_records
from .public import TASKS, MissingSplitError, hub_records, task_records
from .rows import FIELDS, Columns, make_rows
from .splits import hold_out

if TYPE_CHECKING:
    from datasets import Dataset

SPLITS = ("train", "validation", "test")


def load_task(
    source: str | os.PathLike[str],
    split: str = "test",
    data_dir: str | os.PathLike[str] | None = None,
    *,
    question_column: str = "question",
    answer_column: str = "answer",
    rationale_column: str | None = None,
    kind: str | None = None,
    subset: str | None = None,
) -> "Dataset":
    """A data set with `id`, `question`, `answer`, `rationale` (None where there is none) and `kind`.

    `source` is a task's name, `demo`, a file, or a Hub data set (whose config is `subset`). A file is both its own
    `train` and `test` split. `validation` is the part of `train` that `softcot train` holds out. `data_dir` holds
    copies of the tasks, to use in place of the Hub. `kind` is inferred from the answers unless given.
    """
    from datasets import Dataset, Features, Value

    if split not in SPLITS:
        raise ValueError(f"Unknown split {split!r}. Choose from {', '.join(SPLITS)}.")
    name, stored = os.fspath(source), "train" if split == "validation" else split
    columns = Columns(question_column, answer_column, rationale_column)
    records: Records
    if name in TASKS:
        records = task_records(name, stored, None if data_dir is None else Path(data_dir).expanduser())
        columns, kind = TASKS[name].columns, kind or TASKS[name].kind
    elif name == "demo":
        records, columns = numbered(demo_rows(stored)), Columns()
    elif is_file(name):
        records = read_records(Path(name).expanduser(), question_column)
    else:
        records = hub_records(name, subset, stored)
    rows = make_rows(records, name, columns, kind)
    if split == "validation":
        rows = [rows[i] for i in hold_out([row["question"] for row in rows])[1]]
        if not rows:
            raise MissingSplitError(f"{name} has too few rows to hold any out for validation.")
    table = {field: [row[field] for row in rows] for field in FIELDS}
    return Dataset.from_dict(table, Features({field: Value("string") for field in FIELDS}))


def is_file(source: str) -> bool:
    """Whether `source` means a file, even one that is not there."""
    path = Path(source).expanduser()
    named_as_one = path.suffix.lower() in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
    return source not in (*TASKS, "demo") and (path.is_file() or path.is_absolute() or named_as_one)
