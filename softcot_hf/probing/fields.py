"""The fields of a task's answers, found from the rows alone, and a sketch of a reply from some of their values."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any, Literal, TypeVar

from ..configuration_softcot import SoftCoTConfig

Path = tuple[str | None, ...]  # the keys that lead to a value. None is a list's item
Item = TypeVar("Item", bound=Hashable)

OPEN = "..."  # stands for a value that the backbone has to write
MAX_VALUES = 2048  # in all the fields, which bounds the probes' size
_LEAST_USES = 2
_CLOSED = 0.1  # the most share of a field's values that occur once, which estimates how often a new value comes
_ALWAYS_COPIED, _OFTEN_COPIED = 0.9, 0.5
_NO_DATA = {"{}", "[]", "null", "true", "false", json.dumps(OPEN)}
_SCHEMA_KEY = re.compile(r"[a-z_][A-Za-z_-]*\d?|\.\.\.")


@dataclass(frozen=True)
class Field:
    """A place in the answers, and the probe that fills it.

    `one` chooses at most one of `values`, and `some` any number of them. `span` copies from the question.
    """

    path: Path
    probe: Literal["one", "some", "span"]
    values: tuple[str, ...] = ()  # as JSON
    is_number: bool = False  # of a span

    def stored(self) -> dict[str, Any]:
        return {"path": list(self.path), "probe": self.probe, "values": list(self.values), "is_number": self.is_number}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Field":
        return cls(tuple(stored["path"]), stored["probe"], tuple(stored["values"]), stored["is_number"])

    @property
    def is_open(self) -> bool:
        return self.values == (json.dumps(OPEN),)

    def held_by(self, values: dict[Path, list[str]]) -> list[str]:
        """Its values in one answer, as the probe should give them."""
        own = values.get(self.path, [])
        if self.is_open:
            return list(self.values) * bool(own)
        return [value for value in own if (is_plain(value) if self.probe == "span" else value in self.values)]


def stored_value_fields(config: SoftCoTConfig) -> list[str]:
    """The JSON fields of which the config holds values, or keys that are data, from the training rows.

    Args:
        config: A model's config.

    Returns:
        Their names, such as `email` or `order[].size`. `*` stands for a key that is data. A label is no JSON field.
    """
    names = []
    for field in map(Field.from_stored, config.sketch_fields or ()):
        keys = ["*" if isinstance(key, str) and not _SCHEMA_KEY.fullmatch(key) else key for key in field.path]
        if keys and ("*" in keys or not _NO_DATA.issuperset(field.values)):
            names.append("".join(f".{key}" if isinstance(key, str) else "[]" for key in keys).removeprefix("."))
    return list(dict.fromkeys(names))


def values_of(answer: Any) -> dict[Path, list[str]]:
    """An answer's values as JSON, in order. Each object or list is one too, written empty."""
    values = defaultdict(list)
    for path, value in _walk(answer, ()):
        values[path].append(json.dumps(value, ensure_ascii=False))
    return dict(values)


def is_plain(value: str) -> bool:
    """Whether this is a string or a number, which a question can hold."""
    return type(json.loads(value)) in (str, int, float)


def locate(value: str, question: str) -> tuple[int, int] | None:
    """Where the question has this value: as whole words and in its own case, if it has it so."""
    text = re.escape(str(json.loads(value)).strip()) if is_plain(value) else ""
    patterns = (rf"(?<!\w){text}(?!\w)", rf"(?i)(?<!\w){text}(?!\w)", text) if text else ()
    return next((found.span() for pattern in patterns if (found := re.search(pattern, question))), None)


def find_fields(questions: Sequence[str], answers: Sequence[Any], labels: bool = False) -> list[Field]:
    """The answers' fields, in the order that the answers have them. With `labels`, each answer is one of a set."""
    rows = [values_of(answer) for answer in answers]
    uses = Counter((path, value) for row in rows for path, own in row.items() for value in own)
    if labels:
        return [Field((), "one", tuple(value for (_, value), _ in uses.most_common(MAX_VALUES)))]
    paths = Counter(path for row in rows for path in row)
    common = {path for path, count in paths.most_common(MAX_VALUES // 2) if count >= _LEAST_USES}
    known = {key for key, count in uses.most_common(MAX_VALUES) if count >= _LEAST_USES}
    fields = []
    for path in _in_order([path for path in row if path in common] for row in rows):
        held = [(value, question) for row, question in zip(rows, questions, strict=True) for value in row.get(path, ())]
        plain = [(value, question) for value, question in held if is_plain(value)]
        copied = sum(locate(*pair) is not None for pair in plain) / max(len(plain), 1)
        closed = sum((path, value) not in known for value, _ in held) <= _CLOSED * len(held)
        if copied >= (_ALWAYS_COPIED if closed else _OFTEN_COPIED):
            fields.append(Field(path, "span", is_number=not any(value.startswith('"') for value, _ in plain)))
            held, closed = [pair for pair in held if not is_plain(pair[0])], True  # such as null, where it has no span
        if not closed:
            fields.append(Field(path, "some", (json.dumps(OPEN),)))
        elif values := {value for value, _ in held if (path, value) in known}:
            ordered = _in_order([value for value in row.get(path, ()) if value in values] for row in rows)
            fields.append(Field(path, "some" if None in path else "one", tuple(ordered)))
    return [] if all(field.is_open for field in fields) else fields


def sketch(fields: Sequence[Field], chosen: Sequence[Sequence[str]]) -> str:
    """The answer that has, for each field, the chosen values. A text or a label stands bare, and the rest is JSON."""
    top: list[Any] = []
    for field, values in zip(fields, chosen, strict=True):
        for number, value in enumerate(values):
            _put(top, 0, field.path, json.loads(value), number)
    if not top:
        return ""
    return top[0] if isinstance(top[0], str) else json.dumps(top[0], ensure_ascii=False)


def shorter(text: str) -> str | None:
    """A JSON sketch without its last value, and still whole. None if it has none to lose."""
    try:
        whole = inner = json.loads(text)
    except ValueError:
        return None
    parent: Any = None
    while isinstance(inner, dict | list) and inner:
        parent, key = inner, next(reversed(inner)) if isinstance(inner, dict) else -1
        inner = parent[key]
    if parent is None:
        return None
    del parent[key]
    return json.dumps(whole, ensure_ascii=False)


def _put(parent: Any, key: Any, path: Path, value: Any, number: int) -> None:
    """A field's value of that `number` goes in the list's item of that number. What is there already stays."""
    first = value if not path else [] if path[0] is None else {}
    if isinstance(parent, dict):
        child = parent.setdefault(key, first)
    else:
        parent += [first] * (key >= len(parent))
        child = parent[min(key, len(parent) - 1)]
    if path and type(child) is type(first):
        inner = path[0] if path[0] is not None else 0 if None in path[1:] else number
        _put(child, inner, path[1:], value, number)


def _walk(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if not isinstance(value, dict | list):
        yield path, value
        return
    yield path, type(value)()
    for key, item in value.items() if isinstance(value, dict) else ((None, item) for item in value):
        yield from _walk(item, (*path, key))


def _in_order(sequences: Iterable[Sequence[Item]]) -> list[Item]:
    """The items in an order that agrees with all the sequences. If there is none, in the order first seen."""
    earlier: dict[Item, dict[Item, None]] = {}
    for sequence in map(dict.fromkeys, sequences):
        for item in sequence:
            earlier.setdefault(item, {})
        for first, second in pairwise(sequence):
            earlier[second][first] = None
    with suppress(CycleError):
        return list(TopologicalSorter(earlier).static_order())
    return list(earlier)
