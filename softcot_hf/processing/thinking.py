"""Replies of thinking models: what a training example holds, and what a written reply keeps."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from ..prompts import SLOT_TOKEN
from ..scoring import THINKING_MARKERS
from .template import chat_text, decode, escape, special_tokens

_OPEN, _CLOSE, _CHANNEL = "<think>", "</think>", "<|channel|>"


def opened_thinking(prompt: str) -> str:
    """The end of `prompt` if it leaves a thinking block open, as DeepSeek's does. Otherwise the empty string."""
    _, opened, after = prompt.rpartition(_OPEN)
    after = after.replace(SLOT_TOKEN, "")
    return opened + after if opened and not after.strip() else ""


def reply_as_written(tokenizer: PreTrainedTokenizerBase, chat: list[dict[str, str]], reply: str, end: str) -> str:
    """What follows the prompt for `chat` when the backbone gives `reply`, up to the token `end`."""
    prompt, specials = chat_text(tokenizer, chat, num_thoughts=0), special_tokens(tokenizer)
    opened = opened_thinking(prompt)
    if reply.startswith((_OPEN, _CHANNEL)):
        # Templates drop or refuse thinking inside a message, so a reply that has its own stays as it is.
        reply = escape(reply, [token for token in specials if token not in THINKING_MARKERS])
        if prompt.rstrip().endswith(_CLOSE):  # thinking is turned off
            return reply.rpartition(_CLOSE)[2].lstrip()
        return reply.removeprefix(_OPEN).removeprefix(opened.removeprefix(_OPEN)) if opened else reply
    answered = [*chat, {"role": "assistant", "content": reply}]
    whole = chat_text(tokenizer, answered, num_thoughts=0, add_generation_prompt=False)
    written, ended, _ = whole.removeprefix(prompt).partition(end)
    if whole.startswith(prompt) and ended:
        return written
    # The template writes a finished turn without the thinking block that its prompt opens.
    closing = f"\n{_CLOSE}\n\n" if opened.endswith("\n") else _CLOSE if opened else ""
    return closing + escape(reply, specials)


class ReplyDecoder:
    """Ids to text, without special tokens but for those that mark where the thinking starts and ends."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        specials = {token.content: i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        thinks = any(marker in specials for marker in (_OPEN, _CLOSE, _CHANNEL))
        self._dropped = {i for text, i in specials.items() if text not in THINKING_MARKERS} if thinks else None

    def __call__(self, ids: Sequence[int]) -> str:
        if self._dropped is None:
            return decode(self.tokenizer, list(ids), skip_special_tokens=True)
        return decode(self.tokenizer, [i for i in ids if i not in self._dropped])
