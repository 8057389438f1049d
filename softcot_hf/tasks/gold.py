"""Gold answers: aliases, JSON, and the answer that a worked solution states."""

import re
from collections.abc import Mapping
from typing import Any

from . import names
from .values import ClassName, as_json, as_text, is_list, is_nested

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
