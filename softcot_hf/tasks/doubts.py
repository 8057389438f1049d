"""Naming what was read in one way but may have been meant in another."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from . import names
from .layout import Layout
from .values import MAX_DEPTH, Record, Row, is_list, quoted, warn

_TOTAL = re.compile(r"(?:grand |sub-? ?)?totals?:?|(?:sum|summe|gesamt|合计|合計):?", re.IGNORECASE)


def check_totals(records: list[Record], places: list[str], layout: Layout) -> None:
    """A spreadsheet's sum would be read as a question."""
    for record, place in zip(records, places, strict=True):
        asked = record.get(layout.question or "")
        cells = [asked] if isinstance(asked, str) and asked.strip() else record.values()
        cell = next((cell.strip() for cell in cells if isinstance(cell, str) and cell.strip()), "")
        if _TOTAL.fullmatch(cell) and not layout.before + layout.after:
            answer = str(record.get(layout.answer or "") or "").strip()
            message = f"{place}: {quoted(cell)} looks like a row of totals and not like a question. Delete this row."
            if record is records[-1] and (not answer or names.is_number(answer)):
                raise ValueError(message)
            if record is records[-1] or names.is_number(answer):
                warn(message)


def warn_of_unused_text(
    records: list[Record], rows: list[Row], spelled: dict[str, str], layout: Layout, source: str
) -> None:
    def holds_unused_text(key: str) -> bool:
        name = names.bare_name(key)
        describes = name in names.METADATA or re.search(r"(\b|_|[a-z](?=I))(id|ID|Id|idx|url|type)s?$", spelled[key])
        for record, row in zip(records, rows, strict=True):
            read = [row["question"], row["answer"], row["rationale"] or "", row.get("completion", "")]
            for text in _texts(record.get(key)):
                is_text = len(text.split()) > 5 if describes else re.search(r"[^\W\d_]", text)
                if is_text and not any(text.strip() in part for part in read):
                    return True
        return False

    used = layout.used
    if unused := [spelled[key] for key in spelled if key not in used and holds_unused_text(key)]:
        warn(
            f"{source}: the model does not see the text in {', '.join(map(quoted, unused[:20]))}. To use a column, "
            "name it in --question-template, or give it as --answer-column or --rationale-column."
        )


def _texts(value: Any, depth: int = 0) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif depth < MAX_DEPTH and (is_list(value) or isinstance(value, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item, depth + 1)
