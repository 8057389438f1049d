"""A data source with the options for reading it, as the commands take them."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from . import is_file, load_task
from .rows import Row


@dataclass
class DataSource:
    data: str = field(metadata={"help": "A task's name, a file (.jsonl .json .csv .tsv .parquet) or a Hub data set."})
    data_dir: str | None = field(default=None, metadata={"help": "Copies of the tasks, to use in place of the Hub."})
    question_column: str = field(default="question", metadata={"help": "The questions' column."})
    answer_column: str = field(default="answer", metadata={"help": "The answers' column."})
    rationale_column: str | None = field(default=None, metadata={"help": "The rationales' column, if not `rationale`."})
    kind: str | None = field(default=None, metadata={"help": "number, choice, yes_no or text. Inferred if not given."})
    subset: str | None = field(default=None, metadata={"help": "A Hub data set's config."})

    @property
    def name(self) -> str:
        """Without a file's folders, which are nobody else's business."""
        return Path(self.data).name if is_file(self.data) else self.data

    def rows(self, split: str) -> list[Row]:
        options = asdict(self)
        return load_task(options.pop("data"), split, **options).to_list()


def rows_fingerprint(rows: Sequence[Row]) -> str:
    return hashlib.sha256(json.dumps(rows, sort_keys=True).encode()).hexdigest()[:16]
