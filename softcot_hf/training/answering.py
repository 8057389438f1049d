"""Chains for training and validation rows, by way of `evaluate_model`: stored as they finish, and shared out."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..evaluation import evaluate_model
from ..modeling_softcot import SoftCoTForCausalLM
from ..results import ResultFolder
from ..tasks.public import MissingSplitError
from ..tasks.rows import Row
from ..tasks.source import DataSource


@dataclass
class GivenRows(DataSource):
    """One split of a source, already read."""

    split: str = "train"
    given: Sequence[Row] = ()

    def rows(self, split: str) -> list[Row]:
        if split != self.split:
            raise MissingSplitError(split)
        return list(self.given)


def answer(model: SoftCoTForCausalLM, rows: GivenRows, method: str, folder: Path, **options: Any) -> ResultFolder:
    with warnings.catch_warnings():
        if rows.split == "train":
            warnings.filterwarnings("ignore", ".* occur in the training data")
        evaluate_model(model, rows, folder, methods=[method], split=rows.split, **options)
    return ResultFolder(folder)
