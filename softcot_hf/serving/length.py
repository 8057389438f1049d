"""Refusing a prompt that is far too long, without tokenizing all of it."""

from transformers import PreTrainedTokenizerBase

from ..processing.reader import PromptTooLongError
from ..processing.template import encode

# Tokenizing takes hundreds of bytes of memory for each character, which matters from about this many on.
LONG_CHARACTERS = 2**14
# A cut changes only the tokens next to it. This is several times as many as the longest token could be split into.
_SPARE_TOKENS = 1024


def refuse_long_text(tokenizer: PreTrainedTokenizerBase, text: str, limit: int) -> None:
    """Tokenize ever longer starts of a prompt, and raise once one of them is well past the limit.

    Counting characters would not do: one token may stand for hundreds of them, and a tokenizer may drop some.

    Args:
        tokenizer: The one that the prompt is for.
        text: The prompt as the chat template writes it, which may be much shorter than its messages.
        limit: The most tokens allowed. A text that passes may still have more, so the caller counts them.
    """
    length = LONG_CHARACTERS
    while length < len(text):
        if len(encode(tokenizer, text[:length])) > limit + _SPARE_TOKENS:
            raise PromptTooLongError(f"The prompt has more than {limit} tokens, and the limit is {limit}.")
        length *= 2
