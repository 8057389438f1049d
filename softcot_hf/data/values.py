"""Reading the value of one cell: as text, as JSON or as a chat."""

import ast
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from ..scoring.scorer import shown
from ..utils.limits import MAX_TEXT_CHARACTERS, check_text

MAX_DEPTH = 100
TOO_DEEP = f"lists or objects are nested more than {MAX_DEPTH} deep, which is the limit."

# NumPy prints a list with no commas, which Python would read as one long string: ['a' 'b'].
_LISTED_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.]++)(\s++(?=['"\w-]))?""")

Record = dict[str, Any]  # a row as its source has it
Row = dict[str, Any]  # a row as the model reads it
Records = Iterator[tuple[str, Any]]  # where a record stands, in words for a message, and the record
Turn = dict[str, str]
T = TypeVar("T")

_ROLES = (
    dict.fromkeys(("system", "developer"), "system")
    | dict.fromkeys(("user", "human"), "user")
    | dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant")
)
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_NOT_A_CHAT = "a chat must be a list of turns, each with a role and content."


class JsonNumber(str):
    """A number in a JSON file, spelled as it was typed: `1.50` stays `1.50`."""


class ClassName(str):
    """The name of a `datasets.ClassLabel`, which the data stores as `number`."""

    number: int


class ArrowStruct(dict[str, Any]):
    """An object from Parquet or `datasets`. These add the keys that only other rows have, with the value None."""


JSON_DECODER = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber, strict=False)


def numbered(records: Iterable[Any]) -> Records:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Put `place` before the message of any ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def read_each(read: Callable[..., T], places: Iterable[str], *columns: Iterable[Any]) -> list[T]:
    """Like `map`, but a ValueError names the place of the row that raised it."""
    results = []
    for place, *cells in zip(places, *columns, strict=True):
        with errors_at(place):
            results.append(read(*cells))
    return results


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def is_nested(value: Any) -> bool:
    return is_list(value) or isinstance(value, Mapping)


def is_sentence(text: str) -> bool:
    return len(text.split()) > 5 or text.rstrip().endswith(("?", "？", "。")) or bool(re.search(r"[a-z]{2}[.!]$", text))


def single_values(value: Any, depth: int = 0) -> Iterator[Any]:
    """The value itself, or everything in it that is not a list or an object."""
    if not is_nested(value):
        yield value
    elif depth < MAX_DEPTH:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from single_values(item, depth + 1)


def as_text(value: Any, role: str) -> str:
    """A single value as checked text. A missing one gives ""."""
    if is_nested(value) or isinstance(value, bytes):
        raise ValueError(f"the {role} must be text or a number, not a {type(value).__name__}.")
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
        return ""
    check_text(text := str(value).strip(), f"the {role}")
    return text


def as_lines(value: Any, role: str) -> str:
    """Any value as text: a line for each item of a plain list, and JSON for what is nested further."""
    if is_list(value) and not any(map(is_nested, value)):
        check_text(lines := "\n".join(as_text(item, role) for item in value), f"the {role}")
        return lines
    return as_text(as_json(value) if is_nested(value) else value, role)


def as_json(value: Any) -> str:
    """Compact JSON with sorted keys, so that every file format gives the same text."""
    plain = as_python(value, keep_padding=False)
    return json.dumps(plain, ensure_ascii=False, separators=(",", ":"), sort_keys=True, default=str)


def as_python(value: Any, keep_padding: bool = True, depth: int = 0) -> Any:
    """The value in Python's own types, with numbers as numbers. The padding is the None in an `ArrowStruct`."""
    if depth > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if isinstance(value, Mapping):
        is_padded = isinstance(value, ArrowStruct) and not keep_padding
        keys = [key for key in value if not (is_padded and value[key] is None)]
        return {str(key): as_python(value[key], keep_padding, depth + 1) for key in keys}
    if is_list(value):
        return [as_python(item, keep_padding, depth + 1) for item in value]
    if isinstance(value, JsonNumber):
        return json.loads(value)
    if isinstance(value, ClassName):
        return value.number
    if isinstance(value, np.floating):
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value


def parse_cell(value: Any) -> Any:
    """The list or object that a table's cell spells in JSON or as pandas writes it. Any other value is returned."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")) and len(value) <= MAX_TEXT_CHARACTERS:
        for parse in (JSON_DECODER.decode, _python_value):
            try:
                return parse(value.strip())
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
    return value


def _python_value(text: str) -> Any:
    value = ast.literal_eval(_LISTED_ITEM.sub(lambda item: item[1] + ", " * bool(item[2]), text))
    return sorted(value) if isinstance(value, set) else value


def is_chat(value: Any) -> bool:
    keys = set(value[0]) if is_list(value) and len(value) and isinstance(value[0], Mapping) else set()
    return {"role", "content"} <= keys or {"role", "tool_calls"} <= keys or {"from", "value"} <= keys


def read_turns(value: Any) -> list[Turn]:
    """The turns of `messages`, of ShareGPT's `conversations`, or of a history of `[question, reply]` pairs."""
    value = parse_cell(value)
    if not is_list(value):
        if not isinstance(value, Mapping) and not as_text(value, "chat"):
            return []
        raise ValueError(_NOT_A_CHAT)
    turns = []
    for item in value:
        if is_list(item) and len(item) == 2:
            turns += [_read_turn("user", item[0]), _read_turn("assistant", item[1])]
        elif isinstance(item, Mapping):
            turns.append(_read_message(item, is_last=item is value[-1]))
        else:
            raise ValueError(_NOT_A_CHAT)
    return [turn for turn in turns if turn["content"] or turn["role"] != "system"]


def _read_message(message: Mapping[str, Any], is_last: bool) -> Turn:
    if any(message.get(key) for key in ("tool_calls", "function_call")):
        raise ValueError("a turn holds a tool call, which cannot be read. To train on it, write it as text.")
    content = message["value"] if message.get("content") is None and "value" in message else message.get("content")
    turn = _read_turn(message.get("role") or message.get("from"), content)
    if is_last and turn["role"] == "assistant":  # chat templates leave out the reasoning of earlier turns
        if as_text(message.get("weight"), "weight") in ("0", "0.0"):
            raise ValueError("the last reply has the weight 0, so it must not be imitated. Remove this row.")
        reasoning = next(filter(None, (as_text(message.get(key), "reasoning") for key in _REASONING_KEYS)), "")
        turn["content"] = with_thinking(turn["content"], reasoning)
    return turn


def prompt_texts(chat: Any) -> list[str]:
    """What the system and the user say in a chat. Other turns are skipped unread."""
    roles = [str(turn.get("role") or turn.get("from")).lower() if isinstance(turn, Mapping) else "" for turn in chat]
    said = [turn for turn, role in zip(chat, roles, strict=True) if _ROLES.get(role) in ("system", "user")]
    return [turn["content"] for turn in read_turns(said)]


def with_thinking(reply: str, reasoning: str) -> str:
    """A reply that opens with its reasoning, as a thinking model writes it. One that has it already is kept."""
    return f"<think>\n{reasoning}\n</think>\n\n{reply}" if reply and reasoning not in reply else reply


def _read_turn(role: Any, content: Any) -> Turn:
    role = as_text(role, "role")
    if role.lower() not in _ROLES:
        raise ValueError(f"a turn has the role {shown(role)}. Only system, user and assistant turns can be read.")
    if is_list(content):
        if not all(isinstance(part, Mapping) and part.get("type", "text") == "text" for part in content):
            raise ValueError("a turn holds something other than text, such as an image or a tool call.")
        content = "\n".join(as_text(part.get("text"), "turn") for part in content)
    return {"role": _ROLES[role.lower()], "content": as_text(content, f"{role} turn")}


def last_exchange(turns: list[Turn]) -> tuple[list[Turn], str, str]:
    """The earlier turns, the last thing that the user said, and the reply to it ("" if there is none)."""
    reply = ""
    if turns and turns[-1]["role"] == "assistant":
        turns, reply = turns[:-1], turns[-1]["content"]
    if not turns or turns[-1]["role"] != "user":
        raise ValueError("the chat must end with a user's turn, or with one reply to it.")
    return turns[:-1], turns[-1]["content"], reply
