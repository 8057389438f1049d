"""The rows of a run that an earlier release began."""

import hashlib
import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

Row = dict[str, Any]

_FIRST_KINDS = ("number", "choice", "yes_no", "text")  # the first release read every other kind as text
_STORED_KINDS = (*_FIRST_KINDS, "math", "label", "json", "labels")
_MOST_ROWS_LEFT_OUT = 200


def rows_of_stored_run(
    source: Any, split: str, fingerprint: str | None, limit: int | None = None, keep_columns: bool = False
) -> list[Row]:
    """Read a split as the release that began a folder read it, so that the folder can go on.

    Args:
        source: The `DataSource`.
        split: As in `DataSource.rows`.
        fingerprint: The fingerprint of the rows that the folder holds, or None for a new folder.
        limit: How many of the first rows the fingerprint covers. Default: all.
        keep_columns: As in `DataSource.rows`.

    Returns:
        All the split's rows, in the reading that has this fingerprint. If none has it, they are read as today.
    """
    rows = source.rows(split, keep_columns)
    if fingerprint is None or keep_columns or _fingerprint(_encoded(rows[:limit])) == fingerprint:
        return rows
    for difference, reading in _earlier_readings(source, split, rows):
        for kind in [source.kind] if source.kind else _STORED_KINDS:
            if _fingerprint(_encoded(reading[:limit], kind)) == fingerprint:
                if difference:
                    warnings.warn(
                        f"This folder was begun with {difference} of {source.name}, as they stand, and goes on so. "
                        "Use a new folder to read the data as it is read today.",
                        stacklevel=1,
                    )
                return [row | {"kind": kind} for row in reading]
    if source.kind is None and any(row["kind"] not in _FIRST_KINDS for row in rows):
        # Training left out the rows that were too long for its models before it took the fingerprint.
        encoded = dict(enumerate(_encoded(rows, "text")))
        for longest in sorted(encoded, key=lambda i: len(encoded[i]), reverse=True)[:_MOST_ROWS_LEFT_OUT]:
            del encoded[longest]
            if _fingerprint(list(encoded.values())) == fingerprint:
                return [row | {"kind": "text"} for row in rows]
    return rows


def _earlier_readings(source: Any, split: str, rows: list[Row]) -> Iterator[tuple[str, list[Row]]]:
    """Each way in which an earlier release may have read the rows, after the words that say how it differs."""

    def read(**options: Any) -> list[Row]:
        return [
            {key: value for key, value in row.items() if key != "columns"}
            for row in replace(source, **options).rows(split, keep_columns=True)
        ]

    yield "", rows
    records = [row["columns"] for row in source.rows(split, keep_columns=True)]
    names = list(dict.fromkeys(name for record in records for name in record))
    # A list of labels kept its order, and a cell of several labels was one text.
    if any(row["kind"] in ("labels", "json") for row in rows):
        for name in names:
            cells = [record.get(name) for record in records]
            if any(isinstance(cell, list) for cell in cells):
                texts = [json.dumps(cell, ensure_ascii=False, separators=(",", ":")) for cell in cells]
                yield "the labels", [row | {"answer": text} for row, text in zip(rows, texts, strict=True)]
        with suppress(ValueError):
            yield "the labels", read(kind="text", label_separator=None)
    # The first release looked for no other columns, and took an option's text or a class's number as the answer.
    named = (source.question_column, source.answer_column, source.rationale_column or "rationale", "id")
    kept = {name.strip().casefold() for name in named}
    if any(
        isinstance(cell, list) and name.casefold() == "options" for record in records for name, cell in record.items()
    ):
        kept.add("options")
    others = [name for name in names if name.strip().casefold() not in kept]
    for kind in ("text", "number"):
        with suppress(ValueError):
            yield "only the named columns", read(kind=kind, ignore_columns=others, label_separator=None)


def _encoded(rows: list[Row], kind: str | None = None) -> list[str]:
    return [json.dumps(row | {"kind": kind or row["kind"]}, sort_keys=True, default=str) for row in rows]


def _fingerprint(encoded_rows: list[str]) -> str:
    """What `rows_fingerprint` gives for the rows, without encoding them again."""
    return hashlib.sha256(f"[{', '.join(encoded_rows)}]".encode()).hexdigest()[:16]
