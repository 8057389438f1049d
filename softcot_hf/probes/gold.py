"""From an answer to the values that the probes should find for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .fields import OPEN, OPEN_VALUE, Field, Found, Path, Span, list_of
from .spans import as_json, copied, gap, is_plain, locate, occurrences


@dataclass
class Part:
    """One value of an answer. An object or a list whose content has fields of its own is written empty."""

    path: Path
    value: Any
    item: int  # its place in the outermost list
    span: Span | None = None  # where a span field copies it from
    anchor: Span | None = None  # of its item
    to_choose: str | None = None  # as JSON, if no span gives it


class Gold:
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
                held = {value.value for value in own}
                own[:] = [Found(value) for value in field.values if value in held]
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

    def parts(self, question: str, answer: Any) -> list[Part]:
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
                # An anchor also marks an item whose value is spelt otherwise, such as "pizzas" for "pizza".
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

    def _walk(self, value: Any, path: Path, item: int) -> Iterator[Part]:
        if isinstance(value, dict) and path in self.objects:
            yield Part(path, {}, item)
            for key in value:
                if (*path, key) in self.paths:
                    yield from self._walk(value[key], (*path, key), item)
            if any((*path, key) not in self.paths for key in value):
                yield Part((*path, OPEN), OPEN, item)
        elif isinstance(value, list) and self._inner(path, 0) in self.paths:
            yield Part(path, [], item)
            for position, inner in enumerate(value):
                yield from self._walk(inner, self._inner(path, position), item if None in path else position)
        else:
            yield Part(path, value, item)


def _free_span(value: Any, question: str, taken: set[int], anchor: Span | None) -> Span | None:
    """Take the value's first place that is not taken, or the one that is nearest to an anchor."""
    for spans in occurrences(value, question):
        if free := [span for span in spans if taken.isdisjoint(range(*span))]:
            span = min(free, key=lambda own: abs(gap(anchor, own))) if anchor else free[0]
            taken.update(range(*span))
            return span
    return None
