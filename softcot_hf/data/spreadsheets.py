"""Records from CSV, TSV and Excel tables: finding the header, and naming what a spreadsheet's user left in."""

import csv
import datetime
import io
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from . import names
from .names import bare_name, column_key
from .values import Records, quoted

MAX_UNPACKED_BYTES = 2**30
NO_HEADER = "The table seems to have no header. Add a first line that names its columns, such as question and answer."

_HEADER_LINES = 20  # the header is within so many lines of the top
_USUAL_NAMES = frozenset(names.QUESTIONS + names.ANSWERS + names.CLASSES + names.CHATS)

Lines = Iterator[tuple[int, list[Any]]]  # the line on which a row starts, and its cells


def delimited_records(text: str, default_delimiter: str, source: str, columns: Sequence[str]) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_UNPACKED_BYTES))
    lines = text.split("\n")
    starts = [
        (number, delimiter)
        for number in range(min(len(lines), _HEADER_LINES))
        for delimiter in (default_delimiter, ";", "\t", ",", "|")
    ]
    candidates = [
        next(csv.reader([lines[number]], delimiter=mark, skipinitialspace=True), []) for number, mark in starts
    ]
    best = _header_index(candidates, columns)
    skipped, delimiter = (0, default_delimiter) if best is None else starts[best]
    return _records(_split_lines(lines, skipped, delimiter, source), source)


def _split_lines(lines: list[str], skipped: int, delimiter: str, source: str) -> Lines:
    reader = csv.reader(
        io.StringIO("\n".join(lines[skipped:])), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    number = 0  # the header is row 0
    while True:
        start = skipped + reader.line_num
        where = f"{source}, row {number or 1} (line {start + 1})"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(
                f"{where}: {error}. A cell that starts with a quote must end with one, and double those inside."
            ) from error
        if cells is None:
            return
        end = skipped + reader.line_num
        if _each_is_a_row(lines[start:end], lines[skipped], delimiter, len(cells)):
            raise ValueError(
                f"{where}: a quote joins lines {start + 1} to {end} into one row, though each looks like a row. "
                "Remove a stray quote. If they are one row, save the table as .xlsx or .jsonl."
            )
        number += _has_text(cells)
        yield start + 1, cells


def _each_is_a_row(lines: list[str], header: str, delimiter: str, width: int) -> bool:
    # A comma in a sentence has a space after it, and one between cells has none unless the header's have.
    in_sentences = "" if f"{delimiter} " in header else f"{delimiter} "
    counts = [line.count(delimiter) - bool(in_sentences) * line.count(in_sentences) for line in lines if line.strip()]
    return len(counts) > 1 and width > 1 and set(counts) == {width - 1}


def workbook_records(data: bytes, sheet: str | None, source: str, columns: Sequence[str]) -> Records:
    """The rows of the named sheet, or else of the only one that has a header."""
    sheets = _read_sheets(data, source)
    if sheet is not None and sheet not in sheets:
        raise ValueError(f"{source} has no sheet {sheet!r}. It has: {', '.join(sheets)}.")
    headers = {name: _header_index(rows[:_HEADER_LINES], columns) for name, rows in sheets.items()}
    tables = [name for name, header in headers.items() if header is not None] or list(sheets)[:1]
    if not tables:
        return iter(())
    if sheet is None and len(tables) > 1:
        raise ValueError(
            f"{source} has several sheets of rows: {', '.join(map(repr, tables))}. Name one with --subset."
        )
    sheet = sheet or tables[0]
    return _records(islice(enumerate(sheets[sheet], 1), headers[sheet], None), source)


def _read_sheets(data: bytes, source: str) -> dict[str, list[list[Any]]]:
    import openpyxl

    try:
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES:,} bytes, which is the limit")
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which change no value
            sheets = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets
            for sheet in sheets:
                sheet.reset_dimensions()  # which some programs write wrongly
            return {sheet.title: [list(map(_shown, row)) for row in sheet.iter_rows()] for sheet in sheets}
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise ValueError(f"{source} is not a readable Excel file: {' '.join(str(error).split())}.") from error


def _shown(cell: Any) -> Any:
    """A cell as its author sees it, but not rounded. Excel keeps 15 digits."""
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, bool):
        return value
    if isinstance(value, int | float) and "%" in cell.number_format:
        return f"{value * 100:.15g}%"
    if isinstance(value, int) and set(cell.number_format) == {"0"}:
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)


def _header_index(candidates: list[list[Any]], columns: Sequence[str]) -> int | None:
    """The first row with a column that the user named or two usual names, or failing that with one usual name."""
    named = set(map(column_key, columns))
    scores = [
        min(2, sum(2 if column_key(cell) in named else bare_name(cell) in _USUAL_NAMES for cell in set(cells)))
        if sum(_has_text([cell]) for cell in cells) > 1
        else 0
        for cells in candidates
    ]
    return scores.index(max(scores)) if any(scores) else None


def _has_text(cells: Iterable[Any]) -> bool:
    return any(str(cell).strip() for cell in cells)


def _records(lines: Lines, source: str) -> Records:
    lines = ((line, cells) for line, cells in lines if _has_text(cells))
    if (first := next(lines, None)) is None:
        return
    header = [str(cell).strip() for cell in first[1]]
    if len(header) == 2 and names.is_number(header[1]) and names.looks_like_data(header[0]):
        header, lines = ["question", "answer"], chain([first], lines)
    keys = list(map(column_key, header))
    if twice := [key for key, count in Counter(keys).items() if key and count > 1]:
        advice = NO_HEADER if any(map(names.looks_like_data, header)) else "Rename one."
        raise ValueError(f"{source} has more than one column named {quoted(twice[0])}. {advice}")
    for number, (line, cells) in enumerate(lines, 1):
        where = f"row {number} (line {line})"
        if _has_text(cells[len(header) :]):
            raise ValueError(
                f"{source}, {where}: {len(cells)} cells, but the header has {len(header)}. "
                "Name every column, and put quotes around a cell that holds the separator."
            )
        if list(map(column_key, cells)) == keys:
            raise ValueError(f"{source}, {where}: the header stands here again. Delete this row.")
        yield where, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
