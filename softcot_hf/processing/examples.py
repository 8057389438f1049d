"""Prompts and training examples as token ids."""

from collections.abc import Sequence

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..prompts import SLOT_TOKEN, format_reply
from .template import chat_text, encode, escape, special_tokens

IGNORED = -100
_PROBE = "SOFTCOTREPLY"

Example = dict[str, list[int]]


def prompt_ids(
    tokenizer: PreTrainedTokenizerBase,
    question: str,
    num_thoughts: int | None = None,
    earlier_turns: Sequence[dict[str, str]] = (),
) -> list[int]:
    if not isinstance(question, str) or not question.strip():
        raise ValueError(f"A question must be text that is not empty, not {question!r}.")
    if num_thoughts is not None and (type(num_thoughts) is not int or num_thoughts < 0):
        raise ValueError(f"num_thoughts must be a whole number, at least 0, not {num_thoughts!r}.")
    messages = [*earlier_turns, {"role": "user", "content": question}]
    return encode(tokenizer, chat_text(tokenizer, messages, num_thoughts=num_thoughts))


def unpadded(ids: Tensor, mask: Tensor | None) -> list[list[int]]:
    if mask is None:
        return ids.tolist()
    return [row[keep].tolist() for row, keep in zip(ids.cpu(), mask.bool().cpu(), strict=True)]


def end_of_turn_id(tokenizer: PreTrainedTokenizerBase) -> int:
    """The special token that the chat template puts after a reply, or else the end token."""
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
    after = chat_text(tokenizer, chat, add_generation_prompt=False).rpartition(_PROBE)[2]
    added = tokenizer.added_tokens_decoder
    return next((i for i in encode(tokenizer, after) if i in added and added[i].special), tokenizer.eos_token_id)


def tokenize_example(
    tokenizer: PreTrainedTokenizerBase,
    question: str,
    answer: str | None,
    rationale: str | None = None,
    num_thoughts: int | None = None,
) -> Example:
    """`input_ids`, `attention_mask` and `labels` for one training row.

    The prompt is exactly what inference sees, and the labels cover the reply and its end-of-turn token. With
    `answer=None` the rationale is the whole reply.
    """
    if SLOT_TOKEN not in (tokenizer.chat_template or ""):
        raise ValueError("This tokenizer places no slots. Use `model.tokenizer`, not the backbone's own.")
    reply = escape(format_reply(answer, rationale), special_tokens(tokenizer))
    if not reply:
        raise ValueError("A training example needs an answer or a rationale.")
    prompt = prompt_ids(tokenizer, question, num_thoughts)
    # Some tokenizers write the start of a text differently, so the reply is read in its place where that is possible.
    chat = [{"role": "user", "content": question}]
    whole = encode(tokenizer, chat_text(tokenizer, chat, num_thoughts=num_thoughts) + reply)
    labels = whole[len(prompt) :] if whole[: len(prompt)] == prompt else encode(tokenizer, reply)
    labels.append(end_of_turn_id(tokenizer))
    ids = prompt + labels
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [IGNORED] * len(prompt) + labels}
