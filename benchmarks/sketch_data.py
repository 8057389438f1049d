"""Banking77 and NLU++ as rows: few for training, others to choose settings on, and the rest for one test."""

import csv
import json
from collections import defaultdict
from pathlib import Path
from random import Random
from typing import Any

TASKS = ("banking77", "nlupp-banking", "nlupp-hotels")
_ROWS_FOR_A_LABEL = 16
# NLU++ has 20 folds. Those before the first number are trained on, and those from the second are the test.
_FOLDS = {"banking": (10, 12), "hotels": (14, 16)}

Rows = list[dict[str, str]]


def splits(folder: Path, task: str) -> dict[str, Rows]:
    """`train`, `validation` and `test`. The last two are in a fixed random order."""
    parts = _banking77(folder / task) if task == "banking77" else _nlupp(folder / "nlupp", task.removeprefix("nlupp-"))
    train, validation, test = parts
    seen = {row["question"].casefold() for row in train}
    held = ([row for row in rows if row["question"].casefold() not in seen] for rows in (validation, test))
    validation, test = (Random(0).sample(rows, len(rows)) for rows in held)
    return {"train": train, "validation": validation, "test": test}


def _banking77(folder: Path) -> tuple[Rows, Rows, Rows]:
    def read(name: str) -> Rows:
        with (folder / name).open(encoding="utf-8", newline="") as file:
            return [{"question": row["text"].strip(), "answer": row["category"]} for row in csv.DictReader(file)]

    by_label = defaultdict(list)
    for row in Random(0).sample(rows := read("train.csv"), len(rows)):
        by_label[row["answer"]].append(row)
    train = [row for own in by_label.values() for row in own[:_ROWS_FOR_A_LABEL]]
    validation = [row for own in by_label.values() for row in own[_ROWS_FOR_A_LABEL : 2 * _ROWS_FOR_A_LABEL]]
    return train, validation, read("test.csv")


def _nlupp(folder: Path, domain: str) -> tuple[Rows, Rows, Rows]:
    def read(start: int, end: int) -> Rows:
        files = (folder / domain / f"fold{number}.json" for number in range(start, end))
        return [_as_row(row) for file in files for row in json.loads(file.read_text(encoding="utf-8"))]

    validation, test = _FOLDS[domain]
    return read(0, validation), read(validation, test), read(test, 20)


def _as_row(row: dict[str, Any]) -> dict[str, str]:
    slots = {name: slot["text"] for name, slot in sorted(row.get("slots", {}).items())}
    answer = {"intents": sorted(row.get("intents", ())), "slots": slots}
    return {"question": row["text"].strip(), "answer": json.dumps(answer, ensure_ascii=False)}
