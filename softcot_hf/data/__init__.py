"""Questions and answers: the paper's tasks, the demo's, Hub data sets and users' own data."""

import os
from typing import TYPE_CHECKING

from ..utils.flags import build
from .columns import FIELDS
from .source import Data, DataSource

if TYPE_CHECKING:
    from datasets import Dataset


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
    question_template: str | None = None,
    first_position: int | None = None,
    ignore_columns: list[str] | None = None,
    label_separator: str | None = None,
    decimal_mark: str | None = None,
) -> "Dataset":
    """Read questions and answers, as the model will see them.

    Args:
        source: A task's name, `demo`, a file, a folder, a Hub data set, a `Dataset`, a `DatasetDict` or a list of
            dicts. A file or a list is both its own `train` and `test` split.
        split: `train`, `test`, or `validation`, which is the part of `train` that `softcot train` holds out.
        data_dir: A folder with copies of the named tasks. Default: download them from the Hub.
        question_column: The column of questions. Default: find it by its name.
        answer_column: The column of answers. Default: find it by its name.
        rationale_column: The column of worked solutions. Default: find it by its name, if there is one.
        kind: How answers are compared. Default: infer it from them.
        subset: A Hub data set's config, or an Excel file's sheet.
        question_template: Columns to join into the question, as in `"{Body} {Question}"`.
        first_position: Whether answers that are an option's position count from 0 or 1. Default: infer it.
        ignore_columns: Columns to leave out, as if the data did not have them.
        label_separator: The character between several labels in one cell, such as `#`. Default: infer it.
        decimal_mark: Whether `.` or `,` comes before the decimals of an answer. Default: infer it.

    Returns:
        A data set with the strings `id`, `question`, `answer`, `rationale` (None where there is none) and `kind`. It
        also has `aliases`, `earlier_turns` and `completion` if any row does. It can itself be used as a source.
    """
    rows = build(DataSource, {"data": source, **locals()}).rows(split)

    from datasets import Dataset, Features, Value

    text = Value("string")
    optional = {"aliases": [text], "earlier_turns": [{"role": text, "content": text}], "completion": text}
    features = dict.fromkeys(FIELDS, text) | {key: optional[key] for key in optional if any(key in row for row in rows)}
    lists = ("aliases", "earlier_turns")
    table = {key: [row.get(key, [] if key in lists else None) for row in rows] for key in features}
    return Dataset.from_dict(table, Features(features))
