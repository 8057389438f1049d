"""Gold answers: aliases, JSON, sets of labels, and the answer that a worked solution states."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ..scoring import label_set, make_scorer
from . import names
from .names import is_number
from .values import ClassName, as_json, as_python, as_text, is_list, is_nested, located, quoted

_FINAL_ANSWER = re.compile(r"^#### ?(?=[^#\n]+\Z)", re.MULTILINE)  # as in GSM8K
_CALCULATOR_NOTE = re.compile(r"<<([^<>\n]{0,200})>>")
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s?\{|\s([^\s$]{1,40})\$)")
_LAST_SENTENCE = re.compile(
    r"(?:(?:^|(?<=[.!?] ))(?:(?:so|thus|therefore|hence),? )?|\b(?=the ))\**(?:the )?(?:final |correct )?answer"
    r"(?: is\b:?|\**:)\** *(?P<answer>[^\n]{1,200})\Z",
    re.IGNORECASE | re.MULTILINE,
)
_ANSWER_TAGS = re.compile(r"<answer>\s*(?P<answer>[^<]{1,200})</answer>\Z")


def right_answers(value: Any) -> list[str]:
    """The answers in a list, in `{"text": [...]}` or in `{"value": ..., "aliases": [...]}`, the main one first."""
    if isinstance(value, Mapping):
        parts = [value[key] for key in names.find_all(("text", "value", "aliases"), value)]
    elif is_list(value):
        parts = list(value)
    else:
        return [value] if isinstance(value, ClassName) else list(filter(None, [as_text(value, "answer")]))
    return list(dict.fromkeys(answer for part in parts for answer in right_answers(part)))


def is_structured(value: Any) -> bool:
    """Whether a value is one answer with parts, where `right_answers` takes several spellings of a plain one."""
    if isinstance(value, Mapping):
        keys = set(map(names.bare_name, value))
        is_span = "text" in keys and ("answerstart" in keys or (keys == {"text"} and is_list(value.get("text"))))
        known = is_span or {"value", "aliases"} <= keys
        parts = [value[key] for key in names.find_all(("text", "value", "aliases"), value)]
        return not known or any(isinstance(part, Mapping) or is_structured(part) for part in parts)
    return is_list(value) and any(is_list(item) or is_structured(item) for item in value)


def json_answer(value: Any) -> list[str]:
    return right_answers(as_json(value) if is_nested(value) else value)


def split_marked(text: str) -> tuple[str, str] | None:
    """The steps and the answer of a solution that ends in `#### answer`."""
    *worked, answer = _FINAL_ANSWER.split(text)
    if not worked:
        return None
    # No chat model writes calculator notes. A rationale that is nothing else keeps their sums.
    return _CALCULATOR_NOTE.sub("", worked[0]).strip() or _CALCULATOR_NOTE.sub(r"\1", worked[0]).strip(), answer


def split_boxed(text: str) -> tuple[str, str] | None:
    """The solution itself and what its last `\\boxed{}` holds."""
    if not (boxes := list(_BOX.finditer(text))):
        return None
    if boxes[-1][1]:
        return text, boxes[-1][1]
    start, depth = boxes[-1].end(), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            has_steps = (text[: boxes[-1].start()] + text[start + brace.end() :]).strip("$. ")
            answer = text[start : start + brace.start()].strip()
            return (text if has_steps else "", answer) if answer else None
    return None


def split_stated(text: str) -> tuple[str, str] | None:
    """The steps and the answer of a solution that states its answer in any way."""
    if split := split_marked(text) or split_boxed(text):
        return split
    tail = max(0, len(text) - 300)
    if match := _ANSWER_TAGS.search(text, tail) or _LAST_SENTENCE.search(text, tail):
        answer = match["answer"].strip("* ").removesuffix(".").strip("* ")
        # Two sentences are more than an answer.
        if answer and not re.search(r"\w{3}[.!?] [A-Z]", answer):
            return text[: match.start()].strip(), answer
    return None


_SEPARATORS = ("#", "|", ";", ",")
_MARKS_IN_NAMES = ("/", "+", "&", " ")  # these are more often part of one label, as in Sci/Tech


def label_sets(cells: list[Any], places: list[str], separator: str | None, is_json: bool) -> list[Any] | None:
    """Read a column of labels as sets.

    Args:
        cells: The column's values.
        places: Where each value stands, for a message.
        separator: The mark between labels that the user named, if any.
        is_json: Whether the user asked for JSON, so that a lone label is a set of one.

    Returns:
        Each row's labels as a sorted list, or None if the column holds single labels or lists whose order counts.
    """
    lists = _listed(cells) if any(map(is_nested, cells)) else _split(cells, places, separator, is_json)
    if lists is None:
        return None
    # As with single labels, `Repair` and `repair` are one, and take the commoner spelling.
    words = [label for labels in lists for label in labels or () if isinstance(label, str)]
    scorer = make_scorer("label", label_set(words))
    spelled = {word: scorer.normalise(word) or word for word in set(words)}
    return [labels and sorted({spelled.get(label, label) for label in labels}) for labels in lists]


def _split(cells: list[Any], places: list[str], separator: str | None, is_json: bool) -> list[Any] | None:
    texts = []
    for cell, place in zip(cells, places, strict=True):
        with located(place):
            texts.append(as_text(cell, "answer"))
    if separator is not None:
        return [_parts(text, separator) for text in texts]
    if separator := _find_separator(texts, places, is_json):
        return [_parts(text, separator) or None for text in texts]
    return [[text] if text else None for text in texts] if is_json else None


def _listed(cells: list[Any]) -> list[Any] | None:
    lists = [list(cell) if is_list(cell) else [cell] for cell in cells if is_list(cell) or cell not in (None, "")]
    if any(is_nested(item) for items in lists for item in items):
        return None
    lists = [[str(item) if isinstance(item, ClassName) else as_python(item) for item in items] for items in lists]
    types = {type(item) for items in lists for item in items}
    is_vector = types == {int} and len(set(map(len, lists))) == 1  # such as [0, 1], where the position is the label
    has_repeats = any(len(set(items)) < len(items) for items in lists)  # such as a tag for each word
    if types not in ({str}, {int}) or is_vector or has_repeats:
        return None
    remaining = iter(lists)
    return [next(remaining) if is_list(cell) or cell not in (None, "") else None for cell in cells]


def _parts(text: str, separator: str) -> list[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]


def _find_separator(texts: list[str], places: list[str], is_json: bool) -> str | None:
    """The mark that joins labels, if each of them also stands alone. Weaker signs of one stop the load."""
    different = set(texts)
    for mark in (*_SEPARATORS, *_MARKS_IN_NAMES):
        joined = {text: parts for text in different if len(parts := _parts(text, mark)) > 1}
        positions = defaultdict(set)
        for parts in joined.values():
            for position, part in enumerate(parts):
                positions[part].add(position)
        if mark in _MARKS_IN_NAMES:
            doubtful = {text for text, parts in joined.items() if set(parts) <= different}
        elif joined and set(positions) <= different and not any(map(is_number, joined)):
            return mark
        else:
            labels = {part for part in positions if is_json or part in different or len(positions[part]) > 1}
            doubtful = {text for text, parts in joined.items() if labels.intersection(parts)}
        for text, place in zip(texts, places, strict=True):
            if text in doubtful:
                raise ValueError(
                    f"{place}: {quoted(text)} may be one label, or several joined by {mark!r}. "
                    f"Give --label-separator {mark!r} for several, or --kind label for one."
                )
    return None
