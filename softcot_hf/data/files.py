"""Reading a user's file into records, with every value as it was typed.

The `datasets` loaders for JSON and CSV infer types, so `007` would become 7 and `None` a gap, and they cannot name the
row that broke. So these two are parsed by the standard library.
"""

import csv
import datetime
import gzip
import io
import json
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from pyarrow import ArrowException, BufferReader, parquet

from . import columns
from .columns import NO_HEADER, bare_name, column_key, find_column, is_number, looks_like_data
from .values import JSON_DECODER, TOO_DEEP, ArrowStruct, ClassName, Record, Records, is_chat, numbered, quoted

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")
MAX_UNPACKED_BYTES = 2**30

_SHORT_FLOATS = {pyarrow.float32(): np.float32, pyarrow.float16(): np.float16}
_HEADER_LINES = 20  # the header is within so many lines of the top
_USUAL_NAMES = frozenset(columns.QUESTION_NAMES + columns.ANSWER_NAMES + columns.CLASS_NAMES + columns.CHAT_NAMES)

Lines = Iterator[tuple[int, list[Any]]]  # the line on which a row starts, and its cells


def file_format(path: Path) -> str:
    """The suffix that tells the format: `.csv` for `rows.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(path: Path, *named: str, sheet: str | None = None) -> Records:
    """A file's records. The `named` columns help to find a table's header, and `sheet` is a workbook's."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    suffix = file_format(path)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_records(path)
    if suffix in (".csv", ".tsv"):
        return _delimited_records(read_text(path), "\t" if suffix == ".tsv" else ",", str(path), named)
    if suffix == ".xlsx":
        return _workbook_records(_read_bytes(path), sheet, str(path), named)
    if suffix == ".parquet":
        try:
            table = parquet.read_table(BufferReader(_read_bytes(path)))
            return typed_records(table.to_pylist(), table.schema)
        except (ArrowException, OSError) as error:
            raise ValueError(f"{path} is not a readable Parquet file: {' '.join(str(error).split())}") from error
    raise ValueError(f"Cannot tell the format of {path}. Its name must end in one of {', '.join(SUFFIXES)}.")


def _read_bytes(path: Path) -> bytes:
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    try:
        with gzip.open(path) as file:
            data = file.read(MAX_UNPACKED_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a readable gzip file: {error}.") from error
    if len(data) > MAX_UNPACKED_BYTES:
        raise ValueError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes, which is the limit.")
    return data


def read_text(path: Path) -> str:
    data = _read_bytes(path)
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error


def _json_records(path: Path) -> Records:
    """A list, an object that holds one list, or one value after another, whichever the file's name says."""
    text = read_text(path)
    values: list[tuple[str, Any]] = []
    position, line = 0, 1
    while (start := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", position, start)
        where = f"row {len(values) + 1} (line {line})"
        try:
            value, position = JSON_DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}" if text[start] == "[" else where
            raise ValueError(f"{path}, {where}: not valid JSON ({error}).") from error
        except RecursionError:
            raise ValueError(f"{path}{'' if text[start] == '[' else f', {where}'}: {TOO_DEEP}") from None
        values.append((where, value))
        line += text.count("\n", start, position)
    if len(values) == 1 and (rows := _wrapped_rows(values[0][1])) is not None:
        return numbered(rows)
    return iter(values)


def _wrapped_rows(whole: Any) -> list[Any] | None:
    """The rows in a file's only value, or None if that value is itself a row."""
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else None
    lists = [name for name, value in whole.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) != 1:
        return None
    rows = whole[lists[0]]
    is_row = find_column(columns.QUESTION_NAMES, whole) and find_column(
        columns.OPTION_NAMES + columns.ANSWER_NAMES + columns.GROUP_NAMES, lists
    )
    return None if is_row or is_chat(rows) else rows


def typed_records(records: Iterable[Record], schema: pyarrow.Schema) -> Records:
    """The records with the names of their class labels, and with each float32 as its shortest decimal."""
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features, row_type = stored.get("info", {}).get("features"), pyarrow.struct(schema)
    return numbered(_decoded(record, row_type, features) for record in records)


def _decoded(value: Any, data_type: pyarrow.DataType, feature: Any) -> Any:
    feature = feature if isinstance(feature, dict) else {}
    if isinstance(value, float) and data_type in _SHORT_FLOATS:
        return float(str(_SHORT_FLOATS[data_type](value)))
    if isinstance(value, int) and feature.get("_type") == "ClassLabel":
        if not 0 <= value < len(feature["names"]):  # -1 stands for a withheld label
            return None
        name = ClassName(feature["names"][value])
        name.number = value
        return name
    if isinstance(value, list) and pyarrow.types.is_map(data_type):
        return {key: _decoded(item, data_type.item_type, None) for key, item in value}
    if isinstance(value, list) and hasattr(data_type, "value_type"):
        return [_decoded(item, data_type.value_type, feature.get("feature")) for item in value]
    if isinstance(value, dict) and pyarrow.types.is_struct(data_type):
        return ArrowStruct(
            {field.name: _decoded(value[field.name], field.type, feature.get(field.name)) for field in data_type}
        )
    return value


def _delimited_records(text: str, default_delimiter: str, source: str, named: Sequence[str]) -> Records:
    """The rows of a CSV or TSV file. The delimiter is the one with which a line reads best as the header."""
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
    best = _header_index(candidates, named)
    skipped, delimiter = (0, default_delimiter) if best is None else starts[best]
    return _table_records(_split_lines(lines, skipped, delimiter, source), source)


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
    """Whether lines that quotes join into one row would each be a whole row by themselves."""
    # A comma in a sentence has a space after it, and one between cells has none unless the header's have.
    in_sentences = "" if f"{delimiter} " in header else f"{delimiter} "
    counts = [line.count(delimiter) - bool(in_sentences) * line.count(in_sentences) for line in lines if line.strip()]
    return len(counts) > 1 and width > 1 and set(counts) == {width - 1}


def _workbook_records(data: bytes, sheet: str | None, source: str, named: Sequence[str]) -> Records:
    """The rows of the named sheet, or else of the only one that has a header."""
    sheets = _read_sheets(data, source)
    if sheet is not None and sheet not in sheets:
        raise ValueError(f"{source} has no sheet {sheet!r}. It has: {', '.join(sheets)}.")
    headers = {name: _header_index(rows[:_HEADER_LINES], named) for name, rows in sheets.items()}
    tables = [name for name, header in headers.items() if header is not None] or list(sheets)[:1]
    if not tables:
        return iter(())
    if sheet is None and len(tables) > 1:
        raise ValueError(
            f"{source} has several sheets of rows: {', '.join(map(repr, tables))}. Name one with --subset."
        )
    sheet = sheet or tables[0]
    return _table_records(islice(enumerate(sheets[sheet], 1), headers[sheet], None), source)


def _read_sheets(data: bytes, source: str) -> dict[str, list[list[Any]]]:
    import openpyxl

    try:
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES:,} bytes, which is the limit")
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which change no value
            sheets = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets
            for sheet in sheets:
                sheet.reset_dimensions()  # which some programs write wrongly
            return {sheet.title: [list(map(_cell_value, row)) for row in sheet.iter_rows()] for sheet in sheets}
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise ValueError(f"{source} is not a readable Excel file: {' '.join(str(error).split())}.") from error


def _cell_value(cell: Any) -> Any:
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


def _header_index(candidates: list[list[Any]], named: Sequence[str]) -> int | None:
    """The first row with a column that the user named or two usual names, or failing that with one usual name."""
    keys = set(map(column_key, named))
    scores = [
        min(2, sum(2 if column_key(cell) in keys else bare_name(cell) in _USUAL_NAMES for cell in set(cells)))
        if sum(_has_text([cell]) for cell in cells) > 1
        else 0
        for cells in candidates
    ]
    return scores.index(max(scores)) if any(scores) else None


def _has_text(cells: Iterable[Any]) -> bool:
    return any(str(cell).strip() for cell in cells)


def _table_records(lines: Lines, source: str) -> Records:
    lines = ((line, cells) for line, cells in lines if _has_text(cells))
    if (first := next(lines, None)) is None:
        return
    header = [str(cell).strip() for cell in first[1]]
    if len(header) == 2 and is_number(header[1]) and looks_like_data(header[0]):
        header, lines = ["question", "answer"], chain([first], lines)
    keys = list(map(column_key, header))
    if twice := [key for key, count in Counter(keys).items() if key and count > 1]:
        advice = NO_HEADER if any(map(looks_like_data, header)) else "Rename one."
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
