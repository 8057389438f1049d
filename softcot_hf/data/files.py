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
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from pyarrow import ArrowException, BufferReader, compute, ipc, parquet

from ..scoring.scorer import shown
from . import columns
from .columns import NO_HEADER, bare_name, column_key, find_column, is_number, looks_like_data
from .values import JSON_DECODER, TOO_DEEP, ArrowStruct, ClassName, Record, Records, T, is_chat, numbered

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")
MAX_UNPACKED_BYTES = 2**30
MAX_EXPANSION = 100  # a large table may unpack to this many times its file's size
_VALUE_BYTES = 100  # about what Python needs for a value, however short

_SHORT_FLOATS = {pyarrow.float32(): np.float32, pyarrow.float16(): np.float16}
_TEXT_TYPES = (pyarrow.string(), pyarrow.large_string(), pyarrow.binary(), pyarrow.large_binary())
_CODEC_SIGNATURES = (0xFD2FB528, 0x184D2204)  # of Zstandard and LZ4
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
        return _delimited_records(path, "\t" if suffix == ".tsv" else ",", named)
    if suffix == ".xlsx":
        return _workbook_records(path, sheet, named)
    if suffix == ".parquet":
        check_unpacked_size(path)
        with _reading(path, "Parquet", ArrowException, OSError):
            table = parquet.read_table(BufferReader(_read_bytes(path)))
            return typed_records(table.to_pylist(), table.schema)
    raise ValueError(f"Cannot tell the format of {path}. Its name must end in one of {', '.join(SUFFIXES)}.")


@contextmanager
def _reading(path: Path, format_name: str, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise ValueError(f"{path} is not a readable {format_name} file: {' '.join(str(error).split())}") from error


def _read_bytes(path: Path) -> bytes:
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    with _reading(path, "gzip", gzip.BadGzipFile, EOFError, zlib.error), gzip.open(path) as file:
        while file.read(2**18):  # measure it first, keeping nothing
            if file.tell() > MAX_UNPACKED_BYTES:
                raise ValueError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes, which is the limit.")
        file.seek(0)
        return file.read()


def _within_limit(path: Path, parts: Iterable[T], size_of: Callable[[T], int]) -> list[T]:
    """Collect the parts of a table, and stop as soon as their sizes add up to more than the limit."""
    collected, total, limit = [], 0, max(MAX_UNPACKED_BYTES, MAX_EXPANSION * path.stat().st_size)
    for part in parts:
        if (total := total + size_of(part)) > limit:
            raise ValueError(f"{path} unpacks to more than {limit:,} bytes, which is the limit.")
        collected.append(part)
    return collected


def check_unpacked_size(path: Path) -> None:
    """Refuse a Parquet or Arrow file that is past the limit, without unpacking it whole. Other files pass."""
    measures = {".parquet": _parquet_sizes, ".arrow": _arrow_sizes}
    suffix = file_format(path)
    if suffix in measures:
        with _reading(path, suffix[1:].title(), ArrowException, OSError):
            _within_limit(path, measures[suffix](_read_bytes(path)), int)


def _parquet_sizes(data: bytes) -> Iterator[int]:
    """First the sizes that the footer states. It leaves out repeats of a text, so those are then counted."""
    footer = parquet.read_metadata(BufferReader(data))
    dictionaries, row_bytes = {column.path for column in footer.schema}, 1
    for group in map(footer.row_group, range(footer.num_row_groups)):
        for number, column in enumerate(footer.schema):
            chunk = group.column(number)
            yield chunk.total_uncompressed_size + chunk.num_values * (_VALUE_BYTES + column.length)
            if any(name.endswith("BYTE_ARRAY") for name in chunk.encodings):  # these cannot be read as a dictionary
                dictionaries.discard(column.path)
            if "DELTA_BYTE_ARRAY" in chunk.encodings:  # each text may repeat the whole of the one before it
                row_bytes = max(row_bytes, chunk.total_uncompressed_size * chunk.num_values // max(1, group.num_rows))
    yield row_bytes  # a row cannot be unpacked in pieces
    file = parquet.ParquetFile(BufferReader(data), read_dictionary=list(dictionaries))
    batch_size = min(2**16, 1 + MAX_UNPACKED_BYTES // 4 // row_bytes)
    for number in range(footer.num_row_groups):
        for batch in file.iter_batches(batch_size, row_groups=[number]):
            yield _unpacked_size(batch.to_struct_array(), value_bytes=0)


def _arrow_sizes(data: bytes) -> Iterator[int]:
    """First the sizes that compressed buffers state, in the 8 bytes before a codec's signature. Then each batch's."""
    words = np.frombuffer(data, "<u8", len(data) // 8)
    stated = words[:-1][np.isin(words[1:].astype(np.uint32), _CODEC_SIGNATURES)]
    yield from stated[stated < 2**48].tolist()  # a larger one is other data that has the signature by chance
    for batch in ipc.open_stream(data):
        yield _unpacked_size(batch.to_struct_array(), _VALUE_BYTES)


def _unpacked_size(array: pyarrow.Array, value_bytes: int) -> int:
    """The size of an array if each text in a dictionary is copied wherever it is used."""
    if pyarrow.types.is_struct(array.type):
        return sum(_unpacked_size(field, value_bytes) for field in array.flatten())
    size = len(array) * value_bytes
    if pyarrow.types.is_dictionary(array.type) and array.type.value_type in _TEXT_TYPES:
        return size + compute.sum(compute.binary_length(array.dictionary).take(array.indices), min_count=0).as_py()
    return size + (_unpacked_size(array.values, value_bytes) if hasattr(array, "values") else array.nbytes)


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


def _delimited_records(path: Path, default_delimiter: str, named: Sequence[str]) -> Records:
    """The rows of a CSV or TSV file. The delimiter is the one with which a line reads best as the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_UNPACKED_BYTES))
    lines = read_text(path).split("\n")
    starts = list(product(range(min(len(lines), _HEADER_LINES)), (default_delimiter, ";", "\t", ",", "|")))
    candidates = [next(csv.reader([lines[i]], delimiter=sign, skipinitialspace=True), []) for i, sign in starts]
    best = _header_index(candidates, named)
    skipped, delimiter = (0, default_delimiter) if best is None else starts[best]
    return _table_records(_split_lines(lines, skipped, delimiter, path), path)


def _split_lines(lines: list[str], skipped: int, delimiter: str, source: Path) -> Lines:
    reader = csv.reader(
        (f"{line}\n" for line in lines[skipped:]), delimiter=delimiter, skipinitialspace=True, strict=True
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


def _workbook_records(source: Path, sheet: str | None, named: Sequence[str]) -> Records:
    """The rows of the named sheet, or else of the only one that has a header."""
    sheets = _read_sheets(source)
    if sheet is not None and sheet not in sheets:
        raise ValueError(f"{source} has no sheet {sheet!r}. It has: {', '.join(sheets)}.")
    headers = {name: _header_index(rows[:_HEADER_LINES], named) for name, rows in sheets.items()}
    tables = [name for name, header in headers.items() if header is not None] or list(sheets)[:1]
    if not tables:
        return iter(())
    if sheet is None and len(tables) > 1:
        raise ValueError(f"{source} has several sheets of rows: {tables}. Name one with --subset.")
    sheet = sheet or tables[0]
    return _table_records(islice(enumerate(sheets[sheet], 1), headers[sheet], None), source)


def _read_sheets(path: Path) -> dict[str, list[list[Any]]]:
    import openpyxl

    def size_of(part: tuple[str, Sequence[Any]]) -> int:  # empty cells and repeats of a text take no room in the file
        return _VALUE_BYTES * (1 + len(part[1])) + sum(len(str(cell.value)) for cell in part[1] if cell.value)

    data = io.BytesIO(_read_bytes(path))
    # openpyxl passes on whatever its zip and XML parsers raise, and warns of styles, which change no value.
    with _reading(path, "Excel", Exception), warnings.catch_warnings(action="ignore"):
        _within_limit(path, zipfile.ZipFile(data).infolist(), lambda part: part.file_size)
        sheets = openpyxl.load_workbook(data, read_only=True, data_only=True).worksheets
        for sheet in sheets:
            sheet.reset_dimensions()  # which some programs write wrongly
        rows = _within_limit(path, ((sheet.title, row) for sheet in sheets for row in sheet.rows), size_of)
        return {s.title: [list(map(_cell_value, row)) for title, row in rows if title == s.title] for s in sheets}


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


def _table_records(lines: Lines, source: Path) -> Records:
    lines = ((line, cells) for line, cells in lines if _has_text(cells))
    if (first := next(lines, None)) is None:
        return
    header = [str(cell).strip() for cell in first[1]]
    if len(header) == 2 and is_number(header[1]) and looks_like_data(header[0]):
        header, lines = ["question", "answer"], chain([first], lines)
    keys = list(map(column_key, header))
    if twice := [key for key, count in Counter(keys).items() if key and count > 1]:
        advice = NO_HEADER if any(map(looks_like_data, header)) else "Rename one."
        raise ValueError(f"{source} has more than one column named {shown(twice[0])}. {advice}")
    # Every row gets all the header's columns, however few cells it has.
    for number, (line, cells) in enumerate(_within_limit(source, lines, lambda _: _VALUE_BYTES * len(header)), 1):
        where = f"row {number} (line {line})"
        if _has_text(cells[len(header) :]):
            raise ValueError(
                f"{source}, {where}: {len(cells)} cells, but the header has {len(header)}. "
                "Name every column, and put quotes around a cell that holds the separator."
            )
        if list(map(column_key, cells)) == keys:
            raise ValueError(f"{source}, {where}: the header stands here again. Delete this row.")
        yield where, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
