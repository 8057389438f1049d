"""Replies of thinking models: what a training example holds, and what a written reply keeps."""

import re
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from ..prompts import SLOT_TOKEN
from ..scoring.thinking import THINKING_BLOCKS, THINKING_MARKERS, after_thinking
from .template import chat_text, decode, escape, special_tokens

_OPENINGS, _CLOSINGS = (*THINKING_BLOCKS, "<|channel|>"), tuple(THINKING_BLOCKS.values())
# Gemma 4 names its channel after the marker.
_OPENING = re.compile(rf"({'|'.join(map(re.escape, THINKING_BLOCKS))})(?:(?<=channel>)thought)?\s*")


def opened_thinking(prompt: str) -> str:
    """The end of `prompt` if it leaves a thinking block open, as DeepSeek's does. Otherwise the empty string."""
    start = max(map(prompt.rfind, THINKING_BLOCKS))
    ending = prompt[start:].replace(SLOT_TOKEN, "") if start >= 0 else ""
    return ending if _OPENING.fullmatch(ending) else ""


def reply_as_written(tokenizer: PreTrainedTokenizerBase, chat: list[dict[str, str]], reply: str, end: str) -> str:
    """What follows the prompt for `chat` when the backbone gives `reply`, up to the token `end`."""
    prompt, specials = chat_text(tokenizer, chat, num_thoughts=0), special_tokens(tokenizer)
    opened = _OPENING.match(opened_thinking(prompt))
    if reply.startswith(_OPENINGS):
        # Templates drop or refuse thinking inside a message, so a reply that has its own stays as it is.
        reply = escape(reply, [token for token in specials if token not in THINKING_MARKERS])
        if prompt.rstrip().endswith(_CLOSINGS):  # thinking is turned off
            return after_thinking(reply) or reply
        return reply.removeprefix(opened[1]).removeprefix(opened[0].removeprefix(opened[1])) if opened else reply
    answered = [*chat, {"role": "assistant", "content": reply}]
    whole = chat_text(tokenizer, answered, num_thoughts=0, add_generation_prompt=False)
    written, ended, _ = whole.removeprefix(prompt).partition(end)
    if whole.startswith(prompt) and ended:
        return written
    # The template writes a finished turn without the thinking block that its prompt opens.
    closing = THINKING_BLOCKS[opened[1]] if opened else ""
    if opened and opened[1] == "<think>" and opened[0].endswith("\n"):
        closing = f"\n{closing}\n\n"
    return closing + escape(reply, specials)


class ReplyDecoder:
    """Ids to text, without special tokens but for those that mark where the thinking starts and ends."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        specials = {token.content: i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        thinks = any(marker in specials for marker in (*_OPENINGS, *_CLOSINGS))
        self._dropped = {i for text, i in specials.items() if text not in THINKING_MARKERS} if thinks else None

    def __call__(self, ids: Sequence[int]) -> str:
        if self._dropped is None:
            return decode(self.tokenizer, list(ids), skip_special_tokens=True)
        return decode(self.tokenizer, [i for i in ids if i not in self._dropped])
