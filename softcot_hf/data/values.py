"""Single values of a record: their text, their limits, and where they stand."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

MAX_TEXT_CHARACTERS = 1_000_000
MAX_DEPTH = 100
TOO_DEEP = f"lists or objects are nested more than {MAX_DEPTH} deep, which is the limit."

Record = dict[str, Any]  # a row as its source has it
Row = dict[str, Any]  # a row as the model reads it
Records = Iterator[tuple[str, Any]]  # where a record stands, in words for a message, and the record


class Number(str):
    """A number in a JSON file, spelled as it was typed: `1.50` stays `1.50`."""


class ClassName(str):
    """The name of a `datasets.ClassLabel`, which the data stores as `number`."""

    number: int


class Struct(dict[str, Any]):
    """An object from Parquet or `datasets`, which fill in the keys that only other rows have with None."""


# NumPy prints a list with no commas, which Python would read as one long string: ['a' 'b'].
_LISTED_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.]++)(\s++(?=['"\w-]))?""")

JSON_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, strict=False)


def numbered(records: Iterable[Any]) -> Records:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` before the message of any ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def warn(message: str) -> None:
    # One line of origin for all, so that Python shows a message once however often the data is read.
    warnings.warn(message, stacklevel=1)


def quoted(text: str) -> str:
    """A user's text for a message: short, and on one line."""
    return repr(text if len(text) <= 60 else f"{text[:60]}...")


def check_text(text: str, what: str) -> None:
    """Refuse text that is past the limit, or that no tokenizer can encode.

    Args:
        text: The text to check.
        what: Its name in the message, such as "the question".
    """
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"{what} has {len(text):,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{what} holds half of a character (the lone surrogate {text[error.start]!a}) "
            f"at position {error.start + 1}. Remove it."
        ) from None


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def is_nested(value: Any) -> bool:
    return is_list(value) or isinstance(value, Mapping)


def as_text(value: Any, role: str) -> str:
    """A single value as checked text. A missing one gives ""."""
    if is_nested(value) or isinstance(value, bytes):
        raise ValueError(f"the {role} must be text or a number, not a {type(value).__name__}.")
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
        return ""
    check_text(text := str(value).strip(), f"the {role}")
    return text


def as_lines(value: Any, role: str) -> str:
    """Any value as text: a line for each item of a plain list, and JSON for what is nested further."""
    if is_list(value) and not any(map(is_nested, value)):
        check_text(lines := "\n".join(as_text(item, role) for item in value), f"the {role}")
        return lines
    return as_text(as_json(value) if is_nested(value) else value, role)


def as_json(value: Any) -> str:
    """Compact JSON with sorted keys, so that every file format gives the same text."""
    plain = as_python(value, keep_padding=False)
    return json.dumps(plain, ensure_ascii=False, separators=(",", ":"), sort_keys=True, default=str)


def as_python(value: Any, keep_padding: bool = True, depth: int = 0) -> Any:
    """The value in Python's own types, with numbers as numbers. The padding is the None in a `Struct`."""
    if depth > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if isinstance(value, Mapping):
        is_padded = isinstance(value, Struct) and not keep_padding
        keys = [key for key in value if not (is_padded and value[key] is None)]
        return {str(key): as_python(value[key], keep_padding, depth + 1) for key in keys}
    if is_list(value):
        return [as_python(item, keep_padding, depth + 1) for item in value]
    if isinstance(value, Number):
        return json.loads(value)
    if isinstance(value, ClassName):
        return value.number
    if isinstance(value, np.floating):
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value


def unpacked(value: Any) -> Any:
    """The list or object that a table's cell spells in JSON or as pandas writes it. Any other value is returned."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")) and len(value) <= MAX_TEXT_CHARACTERS:
        for parse in (JSON_DECODER.decode, _python_value):
            try:
                return parse(value.strip())
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
    return value


def _python_value(text: str) -> Any:
    value = ast.literal_eval(_LISTED_ITEM.sub(lambda item: item[1] + ", " * bool(item[2]), text))
    return sorted(value) if isinstance(value, set) else value
