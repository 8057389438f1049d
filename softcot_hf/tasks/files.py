"""Reading a user's file into records, with every value as it was typed.

The `datasets` loaders for JSON and CSV infer types, so `007` would become 7 and `None` a gap, and they cannot name the
row that broke. So these two are parsed by the standard library.
"""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyarrow import ArrowException, parquet

Records = Iterator[tuple[str, Any]]  # where a record stands, in words for an error, and the record

_JSON = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
_MAX_CELL = 2**30


def read_records(path: Path, question_column: str = "question") -> Records:
    """`question_column` tells a table's header from a title above it."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_records(path)
    if suffix in (".csv", ".tsv"):
        return _table_records(path, question_column)
    if suffix == ".parquet":
        try:
            return numbered(parquet.read_table(path).to_pylist())
        except ArrowException as error:
            raise ValueError(f"{path} is not a readable Parquet file: {error}") from error
    raise ValueError(f"Cannot tell the format of {path}. Its name must end in .jsonl, .json, .csv, .tsv or .parquet.")


def numbered(records: Any) -> Records:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def column_key(name: object) -> str:
    return str(name).strip().casefold()


def read_text(path: Path) -> str:
    data = path.read_bytes()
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
        try:
            value, position = _JSON.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}" if text[start] == "[" else f"row {len(values) + 1} (line {line})"
            raise ValueError(f"{path}, {where}: not valid JSON ({error}).") from error
        values.append((f"row {len(values) + 1} (line {line})", value))
        line += text.count("\n", start, position)
    if len(values) == 1:
        whole = values[0][1]
        inner = whole.values() if isinstance(whole, dict) else ()
        lists = [value for value in inner if isinstance(value, list) and value and isinstance(value[0], dict)]
        if isinstance(whole, list) or len(lists) == 1:
            return numbered(lists[0] if lists else whole)
    return iter(values)


def _table_records(path: Path, question_column: str) -> Records:
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    default = "\t" if path.suffix.lower() == ".tsv" else ","
    lines = text.split("\n")
    headers = (
        (number, delimiter)
        for number, line in enumerate(lines[:20])
        for delimiter in (default, ";", "\t", ",", "|")
        if len(cells := next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])) > 1
        and column_key(question_column) in map(column_key, cells)
    )
    skipped, delimiter = next(headers, (0, default))
    body = io.StringIO("\n".join(lines[skipped:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    number = 0
    while True:
        where = f"row {number + 1} (line {skipped + reader.line_num + 1})"
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise ValueError(
                f"{path}, {where}: {error}. A cell that starts with a quote must end with one, and double those inside."
            ) from error
        if row is None:
            return
        if not any(cell.strip() for cell in row):
            continue
        if not header:
            header = [column_key(cell) for cell in row]
            if twice := {name for name in header if name and header.count(name) > 1}:
                raise ValueError(f"{path} has more than one column named {min(twice)!r}. Rename one.")
            continue
        if any(cell.strip() for cell in row[len(header) :]):
            raise ValueError(
                f"{path}, {where}: {len(row)} cells, but the header has {len(header)}. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
        number += 1
        if [column_key(cell) for cell in row] == header:
            raise ValueError(f"{path}, {where}: the header stands here again. Delete this row.")
        yield where, dict.fromkeys(header, "") | dict(zip(header, row, strict=False))
