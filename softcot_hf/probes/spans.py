"""Where a question has a value, and the value that a span of a question gives."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .fields import Span

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,99})(\.\d{1,99})?", re.ASCII)
_LETTER = re.compile(r"[^\W_\u0e00-\U0010ffff]")  # or digit, of the scripts that put spaces between words


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def is_plain(value: Any) -> bool:
    """Whether this is a string or a number, which a question can hold."""
    return type(value) in (str, int, float)


def occurrences(value: Any, question: str) -> Iterator[list[Span]]:
    """The value's places, from the best sort down: as whole words, as whole words in any case, and inside words."""
    if is_plain(value) and (text := re.escape(str(value).strip())):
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
