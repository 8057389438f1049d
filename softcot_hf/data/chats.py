"""Chats in the forms that data sets have them, as lists of `{"role", "content"}`."""

from collections.abc import Mapping
from typing import Any

from .values import as_text, is_list, quoted, unpacked

Turn = dict[str, str]

_ROLES = (
    dict.fromkeys(("system", "developer"), "system")
    | dict.fromkeys(("user", "human"), "user")
    | dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant")
)
_REASONING = ("reasoning_content", "reasoning", "thinking")


def is_chat(value: Any) -> bool:
    keys = set(value[0]) if is_list(value) and len(value) and isinstance(value[0], Mapping) else set()
    return {"role", "content"} <= keys or {"role", "tool_calls"} <= keys or {"from", "value"} <= keys


def read_turns(value: Any) -> list[Turn]:
    """The turns of `messages`, of ShareGPT's `conversations`, or of a history of `[question, reply]` pairs."""
    value = unpacked(value)
    if not is_list(value):
        if not isinstance(value, Mapping) and not as_text(value, "chat"):
            return []
        raise ValueError("a chat must be a list of turns, each with a role and content.")
    turns = []
    for item in value:
        if is_list(item) and len(item) == 2:
            turns += [_turn("user", item[0]), _turn("assistant", item[1])]
        elif isinstance(item, Mapping):
            turns.append(_message(item, is_last=item is value[-1]))
        else:
            raise ValueError("a chat must be a list of turns, each with a role and content.")
    return [turn for turn in turns if turn["content"] or turn["role"] != "system"]


def _message(message: Mapping[str, Any], is_last: bool) -> Turn:
    if any(message.get(key) for key in ("tool_calls", "function_call")):
        raise ValueError(
            "a turn holds a tool call, which cannot be read. To train on it, write it as the reply's text."
        )
    content = message["value"] if message.get("content") is None and "value" in message else message.get("content")
    turn = _turn(message.get("role") or message.get("from"), content)
    if is_last and turn["role"] == "assistant":  # chat templates leave out the reasoning of earlier turns
        if as_text(message.get("weight"), "weight") in ("0", "0.0"):
            raise ValueError("the last reply has the weight 0, so it must not be imitated. Remove this row.")
        reasoning = next(filter(None, (as_text(message.get(key), "reasoning") for key in _REASONING)), "")
        turn["content"] = with_thinking(turn["content"], reasoning)
    return turn


def with_thinking(reply: str, reasoning: str) -> str:
    """A reply that opens with its reasoning, as a thinking model writes it. One that has it already is kept."""
    return f"<think>\n{reasoning}\n</think>\n\n{reply}" if reply and reasoning not in reply else reply


def _turn(role: Any, content: Any) -> Turn:
    role = as_text(role, "role")
    if role.lower() not in _ROLES:
        raise ValueError(f"a turn has the role {quoted(role)}. Only system, user and assistant turns can be read.")
    if is_list(content):
        if not all(isinstance(part, Mapping) and part.get("type", "text") == "text" for part in content):
            raise ValueError("a turn holds something other than text, such as an image or a tool call.")
        content = "\n".join(as_text(part.get("text"), "turn") for part in content)
    return {"role": _ROLES[role.lower()], "content": as_text(content, f"{role} turn")}


def split_chat(turns: list[Turn]) -> tuple[list[Turn], str, str]:
    """The earlier turns, the last thing that the user said, and the reply to it ("" if there is none)."""
    reply = ""
    if turns and turns[-1]["role"] == "assistant":
        turns, reply = turns[:-1], turns[-1]["content"]
    if not turns or turns[-1]["role"] != "user":
        raise ValueError("the chat must end with a user's turn, or with one reply to it.")
    return turns[:-1], turns[-1]["content"], reply
