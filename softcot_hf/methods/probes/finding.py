"""Finding the fields of a task's answers from its rows alone, and comparing them with a model's earlier fields."""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from statistics import median_low
from typing import Any, NamedTuple, TypeVar

from .fields import CONSTANTS, OPEN, OPEN_VALUE, Field, Path, as_json, copied, gap, is_plain, last_key, list_of, locate
from .personal import are_names, is_contact, personal_if_quoted
from .sketch import AnswerSplitter, AnswerValue

Item = TypeVar("Item", bound=Hashable)

_RARE, _USUAL, _NEARLY_ALL = 0.1, 0.5, 0.9  # shares of a field's values
_Keys = tuple[str, ...]
_Fact = tuple[_Keys, str | None]  # keys, and a value as JSON. None is any value


class _Use(NamedTuple):
    value: Any
    question: str


def find_fields(questions: Sequence[str], answers: Sequence[Any], labels: bool = False) -> list[Field]:
    """The answers' fields, in the order that the answers have them. With `labels`, each answer is one of a set."""
    uses = list(map(_Use, answers, questions))
    if labels and not ((span := _span_field((), uses)) and span.is_personal):
        return [Field((), "one", tuple(value for value, _ in Counter(map(as_json, answers)).most_common()))]
    outline = _Outline().fields((), uses)
    splitter = AnswerSplitter(outline)
    rows: dict[Path, list[tuple[str, list[AnswerValue]]]] = defaultdict(list)  # by path, each row's question and parts
    for question, answer in zip(questions, answers, strict=True):
        by_path = defaultdict(list)
        for part in splitter.parts(question, answer):
            by_path[part.path].append(part)
        for path, parts in by_path.items():
            rows[path].append((question, parts))
    fields = [own for field in outline for own in _filled_in(field, rows[field.path], splitter)]
    return [] if all(field.values == (OPEN_VALUE,) for field in fields) else fields


class _Outline:
    """Which paths the answers are taken apart into, and which of them are copied. It gives one field for each."""

    def __init__(self) -> None:
        self.uses: dict[Path, list[_Use]] = {}

    def fields(self, path: Path, uses: list[_Use]) -> list[Field]:
        self.uses[path] = uses
        objects, lists = ([use for use in uses if isinstance(use.value, sort) and use.value] for sort in (dict, list))
        own = _span_field(path, uses) or Field(path, "one")
        return [own, *(self._keys(path, objects) if objects else ()), *(self._items(path, lists) if lists else ())]

    def _keys(self, path: Path, objects: list[_Use]) -> list[Field]:
        by_key = defaultdict(list)
        for value, question in objects:
            for key, inner in value.items():
                by_key[key].append(_Use(inner, question))
        quoted = _share(locate(key, use.question) for key, uses in by_key.items() for use in uses)
        are_data = quoted >= _USUAL and all(len(uses) < _NEARLY_ALL * len(objects) for uses in by_key.values())
        often_new = sum(len(uses) == 1 for uses in by_key.values()) > _RARE * len(objects)
        known = {key for key, uses in by_key.items() if (len(uses) > 1 or not often_new) and not is_contact(key)}
        if are_data and are_names(by_key):
            known = set()
        keys = _in_order([key for key in use.value if key in known] for use in objects)
        fields = [field for key in keys for field in self.fields((*path, key), by_key[key])]
        fields = [replace(field, has_data_key=True) for field in fields] if are_data else fields
        return fields + [Field((*path, OPEN), "one")] * (len(known) < len(by_key) and OPEN not in known)

    def _items(self, path: Path, lists: list[_Use]) -> list[Field]:
        """A list is a row of spans, a row of anchored items, a set of values, or else a field for each position."""
        inner, items = (*path, None), [_Use(item, use.question) for use in lists for item in use.value]
        has_one_length = len({len(use.value) for use in lists}) == 1
        if None in path and has_one_length and path == list_of(path):  # such as ["Lima", "city"] in a list of pairs
            return self._positions(path, lists)
        are_flat = not any(isinstance(use.value, dict | list) for use in items)
        if are_flat and (span := _span_field(inner, items)):
            return [span]
        if None in path:  # a list inside an item is otherwise one value
            return []
        if not are_flat and (anchored := self._anchored(inner, items)):
            return anchored
        written = [list(map(as_json, use.value)) for use in lists]
        if _are_closed([item for own in written for item in own]):
            rank = {value: number for number, value in enumerate(_in_order(written))}
            in_order = all(rank[first] < rank[second] for own in written for first, second in pairwise(own))
            is_set = in_order if has_one_length else _share(len(set(own)) < len(own) for own in written) <= _RARE
        else:
            is_set = are_flat and not has_one_length
        return [Field(inner, "some")] if is_set else self._positions(path, lists)

    def _positions(self, path: Path, lists: list[_Use]) -> list[Field]:
        by_position = defaultdict(list)
        for value, question in lists:
            for position, item in enumerate(value):
                by_position[position].append(_Use(item, question))
        return [field for position, uses in by_position.items() for field in self.fields((*path, position), uses)]

    def _anchored(self, path: Path, items: list[_Use]) -> list[Field]:
        """The items' fields, if one of them usually stands in the question. That one is the anchor."""

        def merit(field: Field) -> tuple[int, bool, int]:
            uses = self.uses.get(field.path, []) if field.path[len(path) :] and field.path.count(None) == 1 else []
            quoted = [use.value for use in uses if locate(*use)]
            return len(quoted), isinstance(next(iter(quoted), None), str), len(set(quoted))

        fields = self.fields(path, items)
        anchor = max(fields, key=merit)
        if merit(anchor)[0] < _USUAL * len(items):
            return []
        as_span = replace(anchor, probe="span", is_anchor=True, is_number=_are_numbers(self.uses[anchor.path]))
        return [as_span if field is anchor else field for field in fields]


def _span_field(path: Path, uses: list[_Use]) -> Field | None:
    """A field that copies these values from their questions, if that suits them."""
    plain = [use for use in uses if is_plain(use.value) and use.value != ""]
    spans, texts, is_number = [locate(*use) for use in plain], [str(use.value) for use in plain], _are_numbers(plain)
    if _share(spans) < _USUAL:
        return None
    is_personal = personal_if_quoted(last_key(path), texts)
    if not is_personal and _are_closed(texts):  # so a choice among them would do too, and needs no copy to be exact
        pairs = zip(plain, spans, strict=True)
        exact = _share(span and copied(use.question, span, is_number) == as_json(use.value) for use, span in pairs)
        if exact < (_USUAL if are_names(texts) else _NEARLY_ALL):
            return None
    return Field(path, "span", is_number=is_number, is_personal=is_personal)


def _filled_in(field: Field, rows: list[tuple[str, list[AnswerValue]]], splitter: AnswerSplitter) -> list[Field]:
    """The fields for one path: any that copies, and one that chooses among the values that are not copied."""
    to_choose = [[part.to_choose for part in parts if part.to_choose] for _, parts in rows]
    varying = [value for own in to_choose for value in own if value not in CONSTANTS]
    texts = [str(json.loads(value)) for value in varying]
    if field.is_personal or not _are_closed(varying) or (field.probe == "span" and are_names(texts)):
        kept = {*CONSTANTS, '""'}
        to_choose = [[value if value in kept else OPEN_VALUE for value in own] for own in to_choose]
    chooser = Field(field.path, "one", tuple(_in_order(to_choose)), has_data_key=field.has_data_key)
    if items := list_of(field.path):
        chooser = replace(chooser, probe="item" if items in splitter.anchored and field.path != items else "some")
    choosers = [chooser] if chooser.values else []
    if field.probe != "span":
        return choosers
    gaps = [gap(part.anchor, part.span) for _, parts in rows for part in parts if part.anchor and part.span]
    spans = [(question, sorted(part.span for part in parts if part.span)) for question, parts in rows]
    field = replace(
        field,
        gap=median_low(gaps or [0]),
        repeats=any(len({(p.anchor, as_json(p.value)) for p in parts}) < len(parts) for _, parts in rows),
        touches=any(not question[a[1] : b[0]].strip() for question, own in spans for a, b in pairwise(own)),
    )
    return [*choosers, field] if field.is_anchor else [field, *choosers]  # the first to give a value wins


def _are_closed(values: Sequence[str]) -> bool:
    """Whether few occur only once. Their share estimates how often a new value comes."""
    return sum(count == 1 for count in Counter(values).values()) <= _RARE * len(values)


def _are_numbers(uses: list[_Use]) -> bool:
    return not any(isinstance(use.value, str) for use in uses)


def _share(flags: Iterable[object]) -> float:
    truths = list(map(bool, flags))
    return sum(truths) / max(len(truths), 1)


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


def lacking(fields: Sequence[Field], answers: Sequence[Any]) -> list[str]:
    """The labels, values and keys that the probes know and that none of the answers has, in words."""
    seen = {fact for answer in answers for fact in _facts(answer, ())}
    seen |= {(keys[:end], None) for keys, _ in seen for end in range(len(keys) + 1)}
    missing = (fact for fact in _known(fields) if fact not in seen and OPEN not in fact[0])
    return [": ".join(filter(None, [".".join(keys), value])) for keys, value in missing]


def adds_values(fields: Sequence[Field], answers: Sequence[Any]) -> bool:
    """Whether an answer has a label, a value or a key that the probes cannot give."""
    known = _known(fields)

    def is_known(keys: _Keys, value: str | None) -> bool:
        around = (own for end in range(len(keys) + 1) for own in (keys[:end], (*keys[:end], OPEN)))
        return (keys, value) in known or any((own, None) in known for own in around)

    return not all(is_known(*fact) for answer in answers for fact in _facts(answer, ()))


def _known(fields: Sequence[Field]) -> dict[_Fact, None]:
    facts: list[_Fact] = []
    for field in fields:
        keys = tuple(key for key in field.path if isinstance(key, str))
        if field.probe == "span" or field.is_personal or OPEN_VALUE in field.values:
            facts.append((keys, None))
        else:
            facts += [fact for value in field.values for fact in _facts(json.loads(value), keys)]
    return dict.fromkeys(facts)


def _facts(value: Any, keys: _Keys) -> Iterator[_Fact]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _facts(inner, (*keys, key))
    elif isinstance(value, list):
        for inner in value:
            yield from _facts(inner, keys)
    else:
        yield keys, as_json(value)
