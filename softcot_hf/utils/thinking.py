"""How thinking models mark the start and the end of their thinking."""

import re

# What opens a block of thinking, and what closes it.
THINKING_BLOCKS = {
    "<think>": "</think>",  # Qwen3, DeepSeek, SmolLM3
    "<|channel>": "<channel|>",  # Gemma 4
    "[THINK]": "[/THINK]",  # Magistral
    "<seed:think>": "</seed:think>",  # Seed-OSS
}
# Decoded text must keep these, even where the tokenizer counts them as special tokens. The last four are gpt-oss's.
THINKING_MARKERS = (*THINKING_BLOCKS, *THINKING_BLOCKS.values(), "<|start|>", "<|channel|>", "<|message|>", "<|end|>")
_FINAL_CHANNEL = re.compile(r"<\|channel\|>\s{0,3}final\b.{0,60}?<\|message\|>")
_END_OF_MESSAGE = re.compile(r"<\|(?:end|return)\|>")


def after_thinking(reply: str) -> str | None:
    """Remove a reply's thinking: a block, which the prompt may have opened, or gpt-oss's other channels.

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
    for closing in THINKING_BLOCKS.values():
        if closing in reply:
            reply = reply.rpartition(closing)[2].lstrip()
    if any(opening in reply for opening in THINKING_BLOCKS):
        return None
    return _END_OF_MESSAGE.split(reply, maxsplit=1)[0]
