"""A field is a place in a task's answers, with the probe that fills it. A span is a value's place in a question."""

import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple

from ...configuration_softcot import SoftCoTConfig

# What leads to a value: an object's key, a fixed position in a list, or None for any item of a list.
Path = tuple[str | int | None, ...]
Span = tuple[int, int]  # of characters

NEVER_REASONED = ("label", "labels", "json")  # kinds whose answers take no working out
CLASS_KINDS = ("label", "yes_no", "choice")  # whose answers are one of a set, and with probes the whole reply
RESPELT_KINDS = ("yes_no", "choice", "labels")  # whose answers are sketched and trained in one spelling
# Before training, the thoughts around a sketch of the reply are the embeddings of these texts.
BEFORE_SKETCH, AFTER_SKETCH = "\n\nReply with only this text:\n", "\n\n"
OPEN = "..."  # stands for what the backbone has to write
OPEN_VALUE = json.dumps(OPEN)
CONSTANTS = frozenset({"{}", "[]", "null", "true", "false"})
_SCHEMA_KEY = re.compile(r"[a-z_][A-Za-z_-]*\d?|\.\.\.")
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,99})(\.\d{1,99})?", re.ASCII)
_LETTER = re.compile(r"[^\W_\u0e00-\U0010ffff]")  # or digit, of the scripts that put spaces between words


class Found(NamedTuple):
    """One value of a field."""

    value: str  # as JSON
    span: Span | None = None  # where the question has it, or has the anchor of its item


@dataclass(frozen=True)
class Field:
    """A place in the answers, and the probe that fills it.

    `one` chooses at most one of `values`, and `some` any number of them. `span` copies from the question. In a list of
    objects, each span of the field that is the list's anchor starts an item, and `item` chooses a value for each item.
    """

    path: Path
    probe: Literal["one", "some", "span", "item"]
    values: tuple[str, ...] = ()  # as JSON
    is_number: bool = False  # of a span
    is_anchor: bool = False
    gap: int = 0  # the usual characters from its item's anchor to its span. Negative if it comes first
    repeats: bool = False  # whether one list may hold a span's text twice
    touches: bool = False  # whether two of its spans may have nothing but space between them
    is_personal: bool = False  # so it is given only where the question has it
    has_data_key: bool = False  # whether a key in its path comes from the questions, and not from a schema
    reads_earlier_turns: bool = False

    def stored(self) -> dict[str, Any]:
        return asdict(self) | {"path": list(self.path), "values": list(self.values)}


def list_of(path: Path) -> Path:
    """The path of the items of the outermost list that this path leads into, or () if there is none."""
    return path[: path.index(None) + 1] if None in path else ()


def last_key(path: Path) -> str:
    return next((key for key in reversed(path) if isinstance(key, str)), "")


def read_fields(config: SoftCoTConfig) -> list[Field]:
    stored = config.sketch_fields or []
    return [replace(Field(**own), path=tuple(own["path"]), values=tuple(own["values"])) for own in stored]


def stored_value_fields(config: SoftCoTConfig) -> list[str]:
    """The JSON fields of which the config holds values, or keys that are data, from the training rows.

    They are named like `email` or `order[].size`, where `*` stands for a key that is data. Labels do not count.
    """
    names = []
    for field in read_fields(config) if config.kind != "labels" else ():
        keys = ["*" if isinstance(key, str) and not _SCHEMA_KEY.fullmatch(key) else key for key in field.path]
        if field.has_data_key and isinstance(keys[-1], str):
            keys[-1] = "*"
        if keys and ("*" in keys or field.has_data_key or set(field.values) - CONSTANTS - {OPEN_VALUE}):
            names.append("".join(f".{key}" if isinstance(key, str) else "[]" for key in keys).removeprefix("."))
    return list(dict.fromkeys(names))


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def is_plain(value: Any) -> bool:
    """Whether this is a string or a number, which a question can hold."""
    return type(value) in (str, int, float)


def occurrences(value: Any, question: str) -> Iterator[list[Span]]:
    """The value's places, from the best sort down: as whole words, as whole words in any case, and inside words."""
    if is_plain(value) and (text := str(value).strip()):
        composed = unicodedata.normalize("NFC", text)  # as the question is, after a tokenizer such as Qwen's
        text = f"(?:{re.escape(text)}|{re.escape(composed)})"
        for pattern in (rf"(?<!\w){text}(?!\w)", rf"(?i)(?<!\w){text}(?!\w)", text):
            yield [found.span() for found in re.finditer(pattern, question)]


def locate(value: Any, question: str) -> Span | None:
    return next((spans[0] for spans in occurrences(value, question) if spans), None)


def whole_words(question: str, span: Span) -> Span:
    """A span that cuts a word takes the rest of it, and none has space at its ends."""
    start, end = span
    while 0 < start < end and _LETTER.match(question, start) and _LETTER.match(question, start - 1):
        start -= 1
    while start < end and _LETTER.match(question, end - 1) and _LETTER.match(question, end):
        end += 1
    text = question[start:end]
    return end - len(text.lstrip()), start + len(text.rstrip())


def copied(question: str, span: Span, is_number: bool) -> str:
    """The span's words, as JSON."""
    text = question[slice(*whole_words(question, span))]
    return as_json(json.loads(text) if is_number and _NUMBER.fullmatch(text) else text)


def gap(anchor: Span, span: Span) -> int:
    """The characters from the anchor to the span. Negative if the span comes first."""
    return max(span[0] - anchor[1], 0) + min(span[1] - anchor[0], 0)
