"""A source of rows, with the options for reading it."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from ..scoring import KINDS, check_kind
from ..utils.flags import option
from .checks import check_answers, check_columns, check_replies, settle_decimal_mark, settle_kinds
from .columns import ColumnOptions
from .files import SUFFIXES, file_format, read_records
from .generated import demo_rows
from .rows import Table
from .splits import hold_out_rows
from .stores import MissingSplitError, folder_records, has_splits, memory_records
from .tasks import TASKS, hub_records, task_records
from .values import Records, Row, numbered

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict

    Data: TypeAlias = str | os.PathLike[str] | Dataset | DatasetDict | Sequence[Mapping[str, Any]]
else:
    Data = str  # `HfArgumentParser` makes a flag of this type, and `datasets` is slow to import

SPLITS = ("train", "validation", "test")


@dataclass
class DataSource:
    """Where rows come from, and how their columns are read. Any function that takes data takes one.

    Args:
        data: A task's name, a file, a folder, a Hub data set, or rows in memory.
        data_dir: Copies of the named tasks, to use in place of the Hub.
        question_column: The column of questions. Default: it is found by its name.
        answer_column: The column of answers. Default: it is found by its name.
        rationale_column: The column of rationales, if there is one.
        kind: The kind of answer. Default: inferred from the answers.
        subset: A Hub data set's config, or a workbook's sheet.
        question_template: Columns to join into the question, as in `{Body} {Question}`.
        first_position: Whether answers that are positions count from 0 or 1.
        ignore_columns: Columns to leave out, as if the data did not have them.
        label_separator: The character between several labels in one cell, such as `#`.
        decimal_mark: Whether `.` or `,` comes before the decimals of an answer.
    """

    data: Data = field(
        metadata={"help": f"A task's name, a file ({' '.join(SUFFIXES)}, also as .gz), a folder or a Hub data set."}
    )
    data_dir: str | None = option(None, "A folder with copies of the named tasks. Default: download from the Hub.")
    question_column: str = option("question", "The column of questions. Default: find it by its name.")
    answer_column: str = option("answer", "The column of answers. Default: find it by its name.")
    rationale_column: str | None = option(None, "The column of worked solutions. Default: find it by its name.")
    kind: str | None = option(None, f"How answers are compared: {', '.join(KINDS)}. Default: infer it from them.")
    subset: str | None = option(
        None, "A Hub data set's config, or an Excel file's sheet. Default: the default config, or the only table."
    )
    question_template: str | None = option(
        None, "Join columns into the question, as in '{Body} {Question}'. Default: the question with its context."
    )
    first_position: int | None = option(
        None, "Whether answers that are an option's position count from 0 or 1. Default: infer it.", choices=(0, 1)
    )
    ignore_columns: list[str] | None = option(None, "Columns to leave out, as if the data did not have them.")
    label_separator: str | None = option(None, "What joins the labels in one cell, such as '#'. Default: infer it.")
    decimal_mark: str | None = option(
        None, "Whether . or , comes before the decimals of an answer. Default: infer it.", choices=(".", ",")
    )

    def __post_init__(self) -> None:
        if isinstance(self.data, os.PathLike):
            self.data = os.fspath(self.data)
        if isinstance(self.data_dir, os.PathLike):
            self.data_dir = os.fspath(self.data_dir)
        if self.first_position not in (None, 0, 1):
            raise ValueError(f"first_position must be 0 or 1, not {self.first_position!r}.")
        if self.decimal_mark not in (None, ".", ","):
            raise ValueError(f"decimal_mark must be '.' or ',', not {self.decimal_mark!r}.")
        if self.label_separator == "":
            raise ValueError("label_separator is empty. Give the character between labels, such as '#'.")
        if isinstance(self.ignore_columns, str):
            self.ignore_columns = [self.ignore_columns]

    @property
    def name(self) -> str:
        """The name to record in results and model cards. It leaves out the folders above a file, which are private."""
        if not isinstance(self.data, str):
            return "in-memory"
        path = _local_path(self.data)
        if path is None or (path.is_dir() and not path.is_absolute()):
            return self.data
        return path.name

    @property
    def is_single_split(self) -> bool:
        """Whether the same rows are both the train and the test split, as in a file or a list."""
        if not isinstance(self.data, str):
            return not isinstance(self.data, Mapping)
        path = _local_path(self.data)
        return path is not None and not (path.is_dir() and has_splits(path, self.subset))

    def rows(self, split: str, keep_columns: bool = False, needs_rationale: bool = True) -> list[Row]:
        """Read and check a split, with the fields that `load_task` gives.

        `keep_columns` adds each record to its row as `columns`, for a user's scorer. A row then needs no answer.
        Without `needs_rationale`, the split may lack the `rationale_column`, as a test file often does.
        """
        if split not in SPLITS:
            raise ValueError(f"Unknown split {split!r}. Choose from {', '.join(SPLITS)}.")
        label = self.data if isinstance(self.data, str) else "The data"
        task = TASKS.get(label)
        kind = self.kind or (task.kind if task else None)
        columns = replace(
            task.columns if task else ColumnOptions(self.question_column, self.answer_column, self.rationale_column),
            template=self.question_template,
            first_position=self.first_position,
            label_separator=self.label_separator,
            ignored=tuple(self.ignore_columns or ()),
            needs_rationale=needs_rationale,
        )
        if kind is not None:
            check_kind(kind)
        records = self._records("train" if split == "validation" else split, label, columns.named)
        table = Table(records, label, columns, kind, keep_columns)
        if task is None:  # a task's columns are known
            check_columns(table)
        settle_kinds(table, kind)
        if self.decimal_mark or not keep_columns:
            settle_decimal_mark(table, self.decimal_mark or ("." if task else None))
        if not keep_columns:
            check_answers(table)
        check_replies(table)
        if split != "validation":
            return table.rows
        if not (held := hold_out_rows(table.rows)[1]):
            raise MissingSplitError(f"{self.name} has too few rows to hold any out for validation.")
        return [table.rows[i] for i in held]

    def _records(self, split: str, label: str, named: list[str]) -> Records:
        data = self.data
        if not isinstance(data, str):
            return memory_records(data, split, label)
        if data in TASKS:
            return task_records(data, split, None if self.data_dir is None else Path(self.data_dir).expanduser())
        if data == "demo":
            return numbered(demo_rows(split))
        if (path := _local_path(data)) is None:
            return hub_records(data, self.subset, split)
        if path.is_dir():
            return folder_records(path, split, self.subset, named)
        return read_records(path, *named, sheet=self.subset)


def as_source(data: "Data | DataSource", **changes: Any) -> DataSource:
    """A `DataSource` for whatever a user passes as data, with `changes` to its fields. A change of None is skipped."""
    source = data if isinstance(data, DataSource) else DataSource(data)
    return replace(source, **{name: value for name, value in changes.items() if value is not None})


def _local_path(source: str) -> Path | None:
    """The file or folder that `source` means, even one that is not there. None for a task or a Hub id."""
    if source in (*TASKS, "demo"):
        return None
    if not source.strip():
        raise ValueError("The name of the data is empty. Give a task's name, a file, a folder or a Hub data set.")
    path = Path(os.path.expanduser(source))
    is_no_hub_id = source.startswith((".", "~")) or source.endswith("/") or source.count("/") > 1 or "\\" in source
    is_local = path.is_absolute() or file_format(path) in SUFFIXES or is_no_hub_id or os.path.exists(path)
    return path if is_local and "://" not in source else None


def rows_fingerprint(rows: Sequence[Row]) -> str:
    """A short hash of the rows, by which a stored folder recognises its data."""
    return hashlib.sha256(json.dumps(rows, sort_keys=True, default=str).encode()).hexdigest()[:16]
