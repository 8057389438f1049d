"""From an answer to the values of its fields, and from those values back to a sketch of the reply."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from .fields import (
    CONSTANTS,
    OPEN,
    OPEN_VALUE,
    Field,
    Found,
    Path,
    Span,
    as_json,
    copied,
    gap,
    is_plain,
    list_of,
    locate,
    occurrences,
)
from .personal import is_contact

_Position = tuple[int, int]  # in a list: 0 or else the number of the field that appends the value, and an index


@dataclass
class AnswerValue:
    """One value of an answer. An object or a list whose content has fields of its own is written empty."""

    path: Path
    value: Any
    item: int  # its place in the outermost list
    span: Span | None = None  # where a span field copies it from
    anchor: Span | None = None  # of its item
    to_choose: str | None = None  # as JSON, if no span gives it


class AnswerSplitter:
    """Takes answers apart as these fields do."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = fields
        self.paths = {field.path[:end] for field in fields for end in range(len(field.path) + 1)}
        self.objects = {path[:-1] for path in self.paths if path and isinstance(path[-1], str)}
        self.anchored = {list_of(field.path) for field in fields if field.is_anchor}
        self.copying = {field.path: number for number, field in enumerate(fields) if field.probe == "span"}
        self.choosing = {field.path: number for number, field in enumerate(fields) if field.probe != "span"}
        self.known = [set(field.values) for field in fields]
        self.personal = {field.path for field in fields if field.is_personal}

    def found(self, question: str, answer: Any) -> list[list[Found]]:
        """Each field's values, as faultless probes would give them."""
        found: list[list[Found]] = [[] for _ in self.fields]
        for part in self.parts(question, answer):
            if part.span:
                number = self.copying[part.path]
                found[number].append(Found(copied(question, part.span, self.fields[number].is_number), part.span))
            if part.to_choose and part.path in self.choosing:
                number = self.choosing[part.path]
                if value := next((own for own in (part.to_choose, OPEN_VALUE) if own in self.known[number]), None):
                    found[number].append(Found(value, part.anchor))
        for field, own in zip(self.fields, found, strict=True):
            if field.probe == "span":
                own.sort(key=lambda value: value.span or ())
            elif field.probe == "some" and own:
                present = {value.value for value in own}
                own[:] = [Found(value) for value in field.values if value in present]
        return found

    def without_guesses(self, question: str, answer: Any, path: Path = ()) -> Any:
        """The answer without the values that identify someone and that the question does not have."""

        def kept(value: Any, inner: Path) -> bool:
            return inner not in self.personal or not is_plain(value) or value == "" or bool(locate(value, question))

        if not self.personal or not isinstance(answer, dict | list):
            return answer
        entries = (
            (key, self.without_guesses(question, value, inner))
            for key, value in (answer.items() if isinstance(answer, dict) else enumerate(answer))
            if kept(value, inner := self._inner(path, key))
        )
        return dict(entries) if isinstance(answer, dict) else [value for _, value in entries]

    def parts(self, question: str, answer: Any) -> list[AnswerValue]:
        """The answer's values in order. No two have spans that overlap, because a token has one tag."""
        parts = list(self._walk(self.without_guesses(question, answer), (), 0))
        to_copy = [(part, self.fields[self.copying[part.path]]) for part in parts if part.path in self.copying]
        to_copy.sort(key=lambda pair: (not pair[1].is_anchor, not list_of(pair[0].path), -len(str(pair[0].value))))
        anchors: dict[tuple[Path, int], Span] = {}
        taken: set[int] = set()
        for part, field in to_copy:
            item = list_of(part.path), part.item
            if field.is_anchor or item in anchors or item[0] not in self.anchored:
                part.span = _free_span(part.value, question, taken, anchors.get(item))
            if part.span and field.is_anchor:
                anchors[item] = part.span
                # An anchor also starts an item whose value is spelt otherwise, such as "pizzas" for "pizza".
                is_exact = copied(question, part.span, field.is_number) == as_json(part.value)
                part.to_choose = None if is_exact else as_json(part.value)
        for part in parts:
            items = list_of(part.path)
            part.anchor = anchors.get((items, part.item))
            if items in self.anchored and not part.anchor:  # the whole item is left to the backbone
                part.to_choose = OPEN_VALUE if part.path == items else None
            elif not part.span and not (part.anchor and part.path == items):
                part.to_choose = as_json(part.value)
        return parts

    def _inner(self, path: Path, key: str | int) -> Path:
        return (*path, None) if isinstance(key, int) and (*path, None) in self.paths else (*path, key)

    def _walk(self, value: Any, path: Path, item: int) -> Iterator[AnswerValue]:
        if isinstance(value, dict) and path in self.objects:
            yield AnswerValue(path, {}, item)
            for key in value:
                if (*path, key) in self.paths:
                    yield from self._walk(value[key], (*path, key), item)
            if any((*path, key) not in self.paths for key in value):
                yield AnswerValue((*path, OPEN), OPEN, item)
        elif isinstance(value, list) and self._inner(path, 0) in self.paths:
            yield AnswerValue(path, [], item)
            for position, inner in enumerate(value):
                yield from self._walk(inner, self._inner(path, position), item if None in path else position)
        else:
            yield AnswerValue(path, value, item)


def _free_span(value: Any, question: str, taken: set[int], anchor: Span | None) -> Span | None:
    """Take the value's first place that is not taken, or the one that is nearest to an anchor."""
    for spans in occurrences(value, question):
        if free := [span for span in spans if taken.isdisjoint(range(*span))]:
            span = min(free, key=lambda own: abs(gap(anchor, own))) if anchor else free[0]
            taken.update(range(*span))
            return span
    return None


class _Items(dict[_Position, Any]):
    """A list that is being filled, in any order."""


def sketch(fields: Sequence[Field], found: Sequence[Sequence[Found]], question: str) -> str:
    """The answer that has each field's `found` values. A text or a label stands bare, and the rest is JSON."""
    pairs = list(zip(fields, found, strict=True))
    anchors = {list_of(own.path): [v.span for v in values if v.span] for own, values in pairs if own.is_anchor}
    top: dict[int, Any] = {}
    for number, (field, values) in enumerate(pairs, 1):
        values = [own for own in values if not _is_guess(field, own, question)]
        items = _items_of(field, values, anchors.get(list_of(field.path), []))
        seen = set()
        for index, (own, item) in enumerate(zip(values, items, strict=True)):
            in_list, is_nested = field.path[-1:] == (None,), field.path.count(None) > 1
            if in_list and not field.repeats and (is_nested and item, own.value) in seen:
                continue
            seen.add((is_nested and item, own.value))
            positions = chain([item], repeat(index))  # in the outermost list, and in those inside it
            path: list[Any] = [
                key if isinstance(key, str) else (0, next(positions) if key is None else key) for key in field.path
            ]
            if in_list and field.probe != "item" and not (own.value in ("{}", "[]") and len(field.values) == 1):
                path[-1] = number, index
            _put(top, [0, *path], json.loads(own.value))
    whole = _finished(top.get(0, ""))
    return whole if isinstance(whole, str) else as_json(whole)


def is_answer(text: str, answer: Any) -> bool:
    """Whether a sketch is exactly this answer. The order of an object's keys is no part of it."""
    try:
        return text == answer if isinstance(answer, str) else _sorted(json.loads(text)) == _sorted(answer)
    except ValueError:
        return False


def _sorted(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _is_guess(field: Field, found: Found, question: str) -> bool:
    """Whether a probe has chosen something that identifies a person, and that the question does not have."""
    if not field.is_personal:
        return False
    needed = [key for key in field.path if is_contact(str(key))]
    if not needed and field.probe != "span" and found.value not in (*CONSTANTS, OPEN_VALUE):
        needed = [json.loads(found.value)]
    # As whole words: ann@inn.example is not in a question that has joann@inn.example.
    return not all(any(islice(occurrences(own, question), 2)) for own in needed)


def _items_of(field: Field, values: Sequence[Found], anchors: list[Span]) -> list[int]:
    """For each value, the item whose anchor it stands by. One that is left over starts an item of its own."""
    spans = [own.span for own in values if own.span]
    is_nested = field.path.count(None) > 1  # so an item has any number of these
    if not anchors or not spans:
        return [0 if is_nested else index for index in range(len(values))]
    costs = np.array([[(gap(anchor, span) - field.gap) ** 2 for anchor in anchors] for span in spans])
    costs[np.array([[anchor == span for anchor in anchors] for span in spans])] = -1
    if is_nested:
        return costs.argmin(1).tolist()
    paired, further = dict(zip(*linear_sum_assignment(costs), strict=True)), iter(range(len(anchors), len(spans)))
    return [int(paired[index]) if index in paired else next(further) for index in range(len(spans))]


def _put(parent: dict[Any, Any], path: Sequence[Any], value: Any) -> None:
    """Put a value at its path in the sketch, unless one is there already."""
    key, *rest = path
    if not rest:
        parent.setdefault(key, _Items() if value == [] else value)
        return
    empty = {} if isinstance(rest[0], str) else _Items()
    if type(child := parent.setdefault(key, empty)) is type(empty):
        _put(child, rest, value)


def _finished(value: Any) -> Any:
    if isinstance(value, _Items):
        return [_finished(value[position]) for position in sorted(value)]
    return {key: _finished(inner) for key, inner in value.items()} if isinstance(value, dict) else value
