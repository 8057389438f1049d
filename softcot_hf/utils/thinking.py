"""The markers at the start and the end of a thinking model's thinking."""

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
_OPENING = re.compile("|".join(map(re.escape, THINKING_BLOCKS)))
_CLOSING = re.compile("|".join(map(re.escape, THINKING_BLOCKS.values())))
_FINAL_CHANNEL = re.compile(r"<\|channel\|>\s{0,3}final\b.{0,60}?<\|message\|>")
_END_OF_MESSAGE = re.compile(r"<\|(?:end|return)\|>")
# Quotes where JSON could have a string: after a line's start, a marker or its punctuation, and before the like.
_JSON_STRING = re.compile(r'(?<![^\n>\]\[{:,])[ \t]*+"(?:[^"\\\n]|\\.)*+"(?=[ \t]*+(?:[\r\n\]}:,]|$))')


def after_thinking(reply: str) -> str | None:
    """What follows a reply's thinking: all of a reply that has none, and None if the thinking never ends.

    Thinking is a block, which the prompt may have opened, or gpt-oss's other channels. The reply must still have its
    `THINKING_MARKERS`. One that a JSON string quotes is only text.
    """
    unquoted = _JSON_STRING.sub(lambda string: "_" * len(string[0]), reply)
    finals = list(_FINAL_CHANNEL.finditer(unquoted))
    start = max((found.end() for found in (*finals, *_CLOSING.finditer(unquoted))), default=0)
    if _OPENING.search(unquoted, start) or ("<|channel|>" in unquoted and not finals):
        return None
    end = _END_OF_MESSAGE.search(unquoted, start)
    answer = reply[start : end.start() if end else None]
    return answer.lstrip() if start else answer
