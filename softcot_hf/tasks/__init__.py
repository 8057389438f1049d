"""Questions and answers: the paper's tasks, the demo's, Hub data sets and users' files."""

import os
from typing import TYPE_CHECKING

from .rows import FIELDS
from .source import SPLITS, Data, DataSource, is_file

if TYPE_CHECKING:
    from datasets import Dataset

__all__ = ["SPLITS", "is_file", "load_task"]


def load_task(
    source: Data,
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

    folder = None if data_dir is None else os.fspath(data_dir)
    rows = DataSource(source, folder, question_column, answer_column, rationale_column, kind, subset).rows(split)
    table = {field: [row[field] for row in rows] for field in FIELDS}
    return Dataset.from_dict(table, Features({field: Value("string") for field in FIELDS}))
