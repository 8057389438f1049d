"""A source of rows, with the options for reading it."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .demo import demo_rows
from .files import Records, numbered, read_records
from .public import TASKS, MissingSplitError, hub_records, task_records
from .rows import Columns, Row, make_rows
from .splits import hold_out

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict

    Data = str | os.PathLike[str] | Dataset | DatasetDict | Sequence[Mapping[str, Any]]
else:
    Data = str  # `HfArgumentParser` makes a flag of this type, and `datasets` is slow to import

SPLITS = ("train", "validation", "test")


@dataclass
class DataSource:
    """Where rows come from, and how their columns are read. `load_task` describes the fields."""

    data: Data = field(metadata={"help": "A task's name, a file, a folder or a Hub data set."})
    data_dir: str | None = field(default=None, metadata={"help": "Copies of the tasks, to use in place of the Hub."})
    question_column: str = field(default="question", metadata={"help": "The questions' column."})
    answer_column: str = field(default="answer", metadata={"help": "The answers' column."})
    rationale_column: str | None = field(default=None, metadata={"help": "The rationales' column, if not `rationale`."})
    kind: str | None = field(default=None, metadata={"help": "number, choice, yes_no or text. Inferred if not given."})
    subset: str | None = field(default=None, metadata={"help": "A Hub data set's config."})
    question_template: str | None = field(default=None, metadata={"help": "Columns to join: '{Body} {Question}'."})

    def __post_init__(self) -> None:
        if isinstance(self.data, os.PathLike):
            self.data = os.fspath(self.data)

    @property
    def name(self) -> str:
        """The name to record in results and model cards. It leaves out a file's folders, which are private."""
        if not isinstance(self.data, str):
            return "in-memory"
        return Path(self.data).name if is_file(self.data) else self.data

    @property
    def is_single_split(self) -> bool:
        """Whether the same rows are both the train and the test split, as in a file or a list."""
        return is_file(self.data) if isinstance(self.data, str) else not isinstance(self.data, Mapping)

    def rows(self, split: str, keep_columns: bool = False) -> list[Row]:
        if split not in SPLITS:
            raise ValueError(f"Unknown split {split!r}. Choose from {', '.join(SPLITS)}.")
        data, kind, stored = self.data, self.kind, "train" if split == "validation" else split
        columns = Columns(self.question_column, self.answer_column, self.rationale_column)
        records: Records
        if not isinstance(data, str):
            records = numbered(data[stored] if isinstance(data, Mapping) else data)
        elif data in TASKS:
            records = task_records(data, stored, None if self.data_dir is None else Path(self.data_dir).expanduser())
            columns, kind = TASKS[data].columns, kind or TASKS[data].kind
        elif data == "demo":
            records, columns = numbered(demo_rows(stored)), Columns()
        elif is_file(data):
            records = read_records(Path(data).expanduser(), self.question_column)
        else:
            records = hub_records(data, self.subset, stored)
        rows = make_rows(records, data if isinstance(data, str) else self.name, columns, kind, keep_columns)
        if split == "validation":
            rows = [rows[i] for i in hold_out([row["question"] for row in rows])[1]]
            if not rows:
                raise MissingSplitError(f"{self.name} has too few rows to hold any out for validation.")
        return rows

    def rows_as_begun(
        self, split: str, fingerprint: str | None, limit: int | None = None, keep_columns: bool = False
    ) -> list[Row]:
        """All the split's rows, under the kind that a stored folder began with."""
        rows = self.rows(split, keep_columns)
        if fingerprint and self.kind is None and rows_fingerprint(rows[:limit]) != fingerprint:
            as_text = [row | {"kind": "text"} for row in rows]
            if rows_fingerprint(as_text[:limit]) == fingerprint:
                return as_text
        return rows


def as_source(data: "Data | DataSource", **changes: Any) -> DataSource:
    """A `DataSource` for whatever a user passes as data, with `changes` to its fields. None changes nothing."""
    source = data if isinstance(data, DataSource) else DataSource(data)
    return replace(source, **{name: value for name, value in changes.items() if value is not None})


def is_file(source: str) -> bool:
    """Whether `source` means a file, even one that is not there."""
    path = Path(source).expanduser()
    named_as_one = path.suffix.lower() in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
    return source not in (*TASKS, "demo") and (path.is_file() or path.is_absolute() or named_as_one)


def rows_fingerprint(rows: Sequence[Row]) -> str:
    return hashlib.sha256(json.dumps(rows, sort_keys=True, default=str).encode()).hexdigest()[:16]
