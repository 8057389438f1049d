"""Separating a thinking model's reply from its thinking."""

import re

# Decoded text must keep these, even where the tokenizer counts them as special tokens.
THINKING_MARKERS = ("<think>", "</think>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>")

_FINAL_CHANNEL = re.compile(r"<\|channel\|>\s{0,3}final\b.{0,60}?<\|message\|>")
_END_OF_MESSAGE = re.compile(r"<\|(?:end|return)\|>")


def after_thinking(reply: str) -> str | None:
    """Remove a reply's thinking: a `<think>` block, which the prompt may have opened, or gpt-oss's other channels.

    Args:
        reply: The reply, with its `THINKING_MARKERS`.

    Returns:
        What follows the thinking, or None if the thinking never ends. A reply with no thinking is returned whole.
    """
    if "<|channel|>" in reply:
        _, *finals = _FINAL_CHANNEL.split(reply)
        if not finals:
            return None
        reply = finals[-1].lstrip()
    elif "</think>" in reply:
        reply = reply.rpartition("</think>")[2].lstrip()
    return None if "<think>" in reply else _END_OF_MESSAGE.split(reply, maxsplit=1)[0]
