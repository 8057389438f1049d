"""From the values of the fields to a sketch of the reply."""

import json
from collections.abc import Sequence
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from ..data.personal import is_contact
from .fields import CONSTANTS, OPEN_VALUE, Field, Found, Span, list_of
from .spans import as_json, gap, occurrences

_Position = tuple[int, int]  # in a list: 0 or else the number of the field that appends the value, and an index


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
    """What is there already stays."""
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
