"""Reading a user's file into records, with every value as it was typed.

The `datasets` loaders for JSON and CSV infer types, so `007` would become 7 and `None` a gap, and they cannot name the
row that broke. So these two are parsed by the standard library.
"""

import gzip
import io
import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from pyarrow import ArrowException, BufferReader, parquet

from . import names
from .chats import is_chat
from .spreadsheets import MAX_UNPACKED_BYTES, delimited_records, workbook_records
from .values import JSON_DECODER, TOO_DEEP, ClassName, Record, Records, Struct, numbered

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")


def file_format(path: Path) -> str:
    """The suffix that tells the format: `.csv` for `rows.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(path: Path, *columns: str, sheet: str | None = None) -> Records:
    """A file's records. `columns` tell a table's header from a title above it, where its names are not usual ones."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    suffix = file_format(path)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_records(path)
    if suffix in (".csv", ".tsv"):
        return delimited_records(read_text(path), "\t" if suffix == ".tsv" else ",", str(path), columns)
    if suffix == ".xlsx":
        return workbook_records(_read_bytes(path), sheet, str(path), columns)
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
    is_row = names.find(names.QUESTIONS, whole) and names.find(names.OPTIONS + names.ANSWERS + names.GROUPS, lists)
    return None if is_row or is_chat(rows) else rows


_SHORT_FLOATS = {pyarrow.float32(): np.float32, pyarrow.float16(): np.float16}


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
        return Struct(
            {field.name: _decoded(value[field.name], field.type, feature.get(field.name)) for field in data_type}
        )
    return value
