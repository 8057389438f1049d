"""Telling questions apart, holding out validation rows, and recognising a question that was trained on."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from random import Random
from typing import Any

MAX_VALIDATION_ROWS = 200
_FEWEST_TO_TRAIN = 20

_IGNORED = r"\s|[.,?!](?!\d)"  # spacing and sentence punctuation
# These count all the same: the gap between two numbers, and the `!` of a factorial or of `!=`.
_IGNORED_OR_KEPT = re.compile(rf"(?P<bang>(?<=\d)!|!(?==))|(?P<gap>(?<=\d)(?:{_IGNORED})+(?=[-.,]?\d))|{_IGNORED}")

Rows = Sequence[Mapping[str, Any]]


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def fingerprint(question: str) -> str:
    """A short hash of the question that ignores case, spacing and sentence punctuation, but keeps numbers apart."""
    return _hash(_IGNORED_OR_KEPT.sub(lambda match: " " if match["gap"] else match["bang"] or "", question.casefold()))


def row_key(row: Mapping[str, Any]) -> str:
    """The fingerprint of a row's whole chat. Two rows ask the same question if they have the same key."""
    return fingerprint("\0".join([*_system_turns(row), _without_system(row)]))


def _system_turns(row: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(turn["content"] for turn in row.get("earlier_turns") or () if turn["role"] == "system")


def shared_system_prompt(rows: Rows) -> str | None:
    """The system turn, if every row has the same one."""
    first, *others = set(map(_system_turns, rows)) or [()]
    return first[0] if len(first) == 1 and not others else None


def _without_system(row: Mapping[str, Any]) -> str:
    turns = [turn["content"] for turn in row.get("earlier_turns") or () if turn["role"] != "system"]
    return "\0".join([*turns, row["question"]])


def _coarse_keys(rows: Rows, keys: list[str]) -> list[str]:
    """Each row's hash without its system turns and any spacing, or its key where other questions share that hash."""
    hashes = [_hash(re.sub(_IGNORED, "", _without_system(row).casefold())) for row in rows]
    questions = Counter(dict(zip(keys, hashes, strict=True)).values())
    return [coarse if questions[coarse] == 1 else key for coarse, key in zip(hashes, keys, strict=True)]


def _needs_system_hash(row: Mapping[str, Any]) -> str:
    """A hash that records that this question was trained on with a system turn that belongs to its row."""
    return fingerprint(f"\1{_without_system(row)}")


def training_hashes(rows: Rows) -> set[str]:
    """The hashes to add to a model's `training_questions`. A system turn that all rows share is not required later."""
    hashes = set(map(row_key, rows))
    if len(set(map(_system_turns, rows))) == 1:
        return hashes | {fingerprint(_without_system(row)) for row in rows}
    return hashes | {_needs_system_hash(row) for row in rows if _system_turns(row)}


def example_hashes(examples: Iterable[Sequence[Mapping[str, str]]]) -> set[str]:
    """`training_hashes` of worked examples, each of which is the turns of a chat."""
    return training_hashes([{"question": turns[-2]["content"], "earlier_turns": turns[:-2]} for turns in examples])


def with_system_in_question(row: Mapping[str, Any]) -> dict[str, Any]:
    """A worked example has no system turn. Where each row has its own, that goes before the question."""
    turns = [turn for turn in row.get("earlier_turns") or () if turn["role"] != "system"]
    return {**row, "question": "\n\n".join([*_system_turns(row), row["question"]]), "earlier_turns": turns}


def without_examples(rows: Sequence[dict[str, Any]], hashes: Collection[str]) -> list[dict[str, Any]]:
    """The rows that are none of the worked examples which have these `example_hashes`."""
    leaks = zip(rows, find_leaks(rows, hashes), strict=True)
    return [row for row, is_shown in leaks if not is_shown and row_key(with_system_in_question(row)) not in hashes]


def find_leaks(rows: Rows, trained_on: Collection[str]) -> list[bool]:
    """Whether each row was trained on, according to a model's `training_questions` or to `training_hashes`.

    A model records the questions that it reads without their system turns, and a folder may hold coarse hashes. Such
    a hash counts only if it stands for one question: it says nothing of many chats that end in the same words.
    """
    keys = list(map(row_key, rows))
    leaks = []
    for row, key, coarse in zip(rows, keys, _coarse_keys(rows, keys), strict=True):
        stands_for_one = coarse != key and _needs_system_hash(row) not in trained_on
        hashes = [key, coarse, fingerprint(_without_system(row))] if stands_for_one else [key]
        leaks.append(any(own in trained_on for own in hashes))
    return leaks


def hold_out_rows(rows: Rows, size: int | None = None, least: int = 0) -> tuple[list[int], list[int]]:
    """Row numbers to train on and to validate on: by default a tenth, at most 200, and `least` if enough are left.

    The choice depends on the questions alone, not on their order, a seed or a system turn that they share. A repeated
    question is on one side only.
    """
    keys = _coarse_keys(rows, list(map(row_key, rows)))
    first_rows = {key: row for row, key in reversed(list(enumerate(keys)))}
    if size is None:
        spare = (len(first_rows) - _FEWEST_TO_TRAIN) // 3
        size = min(MAX_VALIDATION_ROWS, max(len(first_rows) // 10, min(least, spare)))
    if not 0 <= size < len(first_rows):
        raise ValueError(f"Cannot hold out {size} of {len(first_rows)} different questions and still train.")
    held = {key: first_rows[key] for key in sorted(first_rows)[:size]}
    return [row for row, key in enumerate(keys) if key not in held], list(held.values())


def sample_rows(rows: Sequence[dict[str, Any]], count: int | None) -> list[dict[str, Any]]:
    """A fixed random sample of `count` rows, in their order. The first rows would not do, as a file may be sorted."""
    if count is None or count >= len(rows):
        return list(rows)
    return [rows[index] for index in sorted(Random(0).sample(range(len(rows)), count))]
