"""The kinds `json` and `labels`."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .hedges import DENIAL, LISTS_VALUES, REJECTION
from .scorer import Scorer
from .statements import STATEMENT, WINDOW, last, reply_parts, statements
from .text import FENCE, unfenced

MAX_DEPTH = 100

_OPENING = re.compile(r'\{\s*+["}]|\[\s*+(?:[\[\]{"\d-]|true|false|null)')
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[\[\]{}]')
_CITATION = re.compile(r"\[\d{1,3}\]")
_DENIED, _REJECTED = re.compile(rf"{DENIAL}[\s:]*+\Z"), re.compile(REJECTION)
_WRAPPING = re.compile(r"```\w*|[`*$}]|\\boxed\{|\\[()]| answer is\b")


class _Span(NamedTuple):
    text: str
    depth: int
    before: str  # the text since the span before


def _spans(text: str) -> Iterator[_Span]:
    """Each outermost object or array, then an empty span. One that is cut off runs to the end, so no piece counts."""
    position = 0
    while opening := _OPENING.search(text, position):
        before, depth, deepest, position = text[position : opening.start()], 0, 0, len(text)
        for token in _STRING_OR_BRACKET.finditer(text, opening.start()):
            depth += (token[0] in "[{") - (token[0] in "]}")
            deepest = max(deepest, depth)
            if depth == 0:
                position = token.end()
                break
        yield _Span(text[opening.start() : position], deepest, before)
    yield _Span("", 0, text[position:])


def _number(written: str) -> int | float:
    number = float(written)
    return int(number) if number.is_integer() else number


def _canonical(text: str) -> str | None:
    """The one spelling of a JSON value, or None if `text` is not one."""
    if any(span.depth > MAX_DEPTH for span in _spans(text)):
        return None
    try:
        written = json.dumps(json.loads(text, parse_float=_number), sort_keys=True, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return written.encode(errors="backslashreplace").decode()  # a lone surrogate stays an escape


def _is_taken_back(answer: str, spans: list[_Span]) -> bool:
    """Whether the answer is denied, or listed beside another value, where it last stands."""
    values = [_canonical(span.text) for span in spans]
    if (index := last(index for index, value in enumerate(values) if value == answer)) is None:
        return False
    before, after = (_WRAPPING.sub("", span.before) for span in spans[index : index + 2])
    neighbours = (values[index - 1], before), (values[index + 1], after)
    listed = any(
        v not in (None, answer) and not _CITATION.fullmatch(v or "") and LISTS_VALUES.fullmatch(gap)
        for v, gap in neighbours
    )
    return bool(listed or _DENIED.search(before[-WINDOW:]) or _REJECTED.match(after))


def json_fields(value: Any, path: tuple[str | None, ...] = ()) -> Iterator[tuple[tuple[str | None, ...], str]]:
    """Each plain value, with the keys that lead to it. A list's items share a path, so their order does not count."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from json_fields(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from json_fields(item, (*path, None))
    else:
        yield path, json.dumps(value)


class JsonScorer(Scorer):
    """Answers are equal as values: spacing, the order of keys and 1 against 1.0 do not matter."""

    name = "json"
    advice = f"Write valid JSON, with double quotes and at most {MAX_DEPTH} levels, or choose the kind text."

    def find(self, text: str) -> str | None:
        if whole := _canonical(text):
            return whole
        for part in reply_parts(text):
            spans = list(_spans(part))
            if answer := self._in_prose(part, spans):
                return None if _is_taken_back(answer, spans) else answer
        return None

    def _in_prose(self, text: str, spans: list[_Span]) -> str | None:
        # A statement counts only outside the JSON, whose keys and strings may say "answer" too.
        position, stated_at = 0, None
        for own in spans:
            stated_at = last(STATEMENT.finditer(text, position, position + len(own.before))) or stated_at
            position += len(own.before + own.text)
        if stated_at:
            rest = text[stated_at.end() :].lstrip(" \n:*")
            fence, span = FENCE.match(rest), next(_spans(rest)).text
            scalar = statements(text[stated_at.start() :])[-1].text.strip().partition("\n")[0].strip(" .*`")
            if answer := _canonical(fence[1] if fence else span if span and rest.startswith(span) else scalar):
                return answer
        fenced = last(filter(None, (_canonical(fence[1]) for fence in FENCE.finditer(text))))
        found = [answer for own in spans if (answer := _canonical(own.text))]
        return fenced or last(answer for answer in found if not _CITATION.fullmatch(answer)) or last(found)

    def normalise(self, answer: str) -> str | None:
        return _canonical(unfenced(answer))

    def fits(self, answers: Sequence[str]) -> bool:
        return any(answer.startswith(("{", "[", "```")) for answer in answers) and super().fits(answers)

    def reply(self, answer: str, rationale: str | None) -> str:
        return f"{rationale.strip()}\nAnswer: {answer}" if rationale and rationale.strip() else answer

    def value(self, answer: str) -> Any:
        return json.loads(unfenced(answer))

    def instruction(self) -> str:
        return "Answer in JSON."

    def figures(self, pairs: Sequence[tuple[str | None, str]]) -> dict[str, Any]:
        if not pairs:
            return {}
        shared = total = 0
        for pair in pairs:
            found, expected = (
                Counter(json_fields(json.loads(value)) if text and (value := self.normalise(text)) else ())
                for text in pair
            )
            shared += (found & expected).total()
            total += found.total() + expected.total()
        if not total:  # nothing but empty objects and lists
            return {"field_f1": sum(bool(self.same(answer or "", gold)) for answer, gold in pairs) / len(pairs)}
        return {"field_f1": 2 * shared / total}


class LabelsScorer(JsonScorer):
    """Lists are equal if they have the same items, in any order."""

    name = "labels"
    advice = 'Write a JSON list, such as ["billing", "repair"], or choose another kind.'

    def normalise(self, answer: str) -> str | None:
        written = super().normalise(answer)
        if written is None or not isinstance(items := json.loads(written), list):
            return None
        return f"[{', '.join(sorted({json.dumps(item, ensure_ascii=False) for item in items}))}]"

    def fits(self, answers: Sequence[str]) -> bool:
        return False  # the answers alone do not show that order is free, so the reader of the data sets this kind

    def instruction(self) -> str:
        return "Answer with a JSON list of labels."
