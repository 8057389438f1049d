"""Holding out validation rows, and recognising a question that was trained on."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

MAX_VALIDATION_ROWS = 200


def fingerprint(question: str) -> str:
    """A short hash of the question that ignores case, spacing and sentence punctuation."""
    words = re.sub(r"\s|[.,?!](?!\d)", "", question.casefold())
    return hashlib.sha256(words.encode()).hexdigest()[:12]


def row_key(row: Mapping[str, Any]) -> str:
    """The fingerprint of a row's question and of the chat before it. A system prompt makes no difference."""
    return fingerprint(_question_with_chat(row))


def _question_with_chat(row: Mapping[str, Any]) -> str:
    turns = [turn["content"] for turn in row.get("earlier_turns") or () if turn["role"] != "system"]
    return "\0".join([*turns, row["question"]])


def hold_out_rows(rows: Sequence[Mapping[str, Any]], size: int | None = None) -> tuple[list[int], list[int]]:
    """`hold_out` for rows, which are told apart by `row_key`."""
    return hold_out(list(map(_question_with_chat, rows)), size)


def hold_out(questions: Sequence[str], size: int | None = None) -> tuple[list[int], list[int]]:
    """Row numbers to train on and to validate on: by default a tenth, at most 200.

    The choice depends on the questions alone, not on their order or a seed. A repeated question is on one side only.
    """
    keys = [fingerprint(question) for question in questions]
    rows = {key: row for row, key in reversed(list(enumerate(keys)))}
    size = min(MAX_VALIDATION_ROWS, len(rows) // 10) if size is None else size
    if not 0 <= size < len(rows):
        raise ValueError(f"Cannot hold out {size} of {len(rows)} different questions and still train.")
    held = {key: rows[key] for key in sorted(rows)[:size]}
    return [row for row, key in enumerate(keys) if key not in held], list(held.values())


def sample_rows(rows: Sequence[dict[str, Any]], count: int | None) -> list[dict[str, Any]]:
    """A fixed random sample of `count` rows, in their order. The first rows would not do, as a file may be sorted."""
    if count is None or count >= len(rows):
        return list(rows)
    return [rows[index] for index in sorted(Random(0).sample(range(len(rows)), count))]
