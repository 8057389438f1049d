"""Prompts and training examples as text and token ids, for thinking models too."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..configuration_softcot import check_num_thoughts
from ..upstream import on_host
from ..utils.limits import check_text
from ..utils.thinking import THINKING_BLOCKS, THINKING_MARKERS, after_thinking
from .template import chat_text, decode, encode, escape, special_tokens
from .texts import SLOT_TOKEN

IGNORED = -100  # the label of a token that the loss leaves out
HOST_COPIES = "host_copies"  # in a batch, its tensors as arrays, which no data loader moves to the device
_SAMPLE_REPLY = "SOFTCOTREPLY"
_OPENINGS, _CLOSINGS = (*THINKING_BLOCKS, "<|channel|>"), tuple(THINKING_BLOCKS.values())
# Gemma 4 names its channel after the marker.
_OPENING = re.compile(rf"({'|'.join(map(re.escape, THINKING_BLOCKS))})(?:(?<=channel>)thought)?\s*")

Example = dict[str, list[int]]
Turns = Sequence[dict[str, str]]


def split_chat(question: str | Sequence[Mapping[str, Any]]) -> tuple[str, Turns]:
    """A question or a chat, as its last question and the turns before that."""
    if not isinstance(question, list | tuple):
        return question, ()  # type: ignore[return-value]  # `prompt_text` refuses what is not text
    if not question or not all(isinstance(turn, Mapping) and {"role", "content"} <= turn.keys() for turn in question):
        raise ValueError('A chat must be a list of turns such as {"role": "user", "content": "..."}.')
    *earlier, last = question
    if last["role"] != "user":
        raise ValueError(f"A chat must end with the user's turn, and this one ends with {last['role']!r}.")
    content = last["content"]
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(part["text"] for part in content)
    return content, [dict(turn) for turn in earlier]


def prompt_text(
    tokenizer: PreTrainedTokenizerBase,
    question: str,
    num_thoughts: int | None = None,
    earlier_turns: Turns = (),
    variables: Mapping[str, Any] | None = None,
) -> str:
    """Check a question, and write its prompt with the chat template, which gets any `variables`."""
    if not isinstance(question, str) or not question.strip():
        raise ValueError(f"A question must be text that is not empty, not {question!r:.80}.")
    if num_thoughts is not None:
        check_num_thoughts(num_thoughts)
    check_text(question, "the question")
    for turn in earlier_turns:
        check_text(str(turn["content"]), "an earlier turn")
    chat = [*earlier_turns, {"role": "user", "content": question}]
    return chat_text(tokenizer, chat, num_thoughts=num_thoughts, **variables or {})


def other_wording(instruction: str | None = None, examples: Sequence[Turns] | None = None) -> dict[str, Any]:
    """The `variables` for a prompt that has another instruction than the model's own, or other worked examples."""
    given = {"softcot_instruction": instruction, "softcot_examples": examples}
    return {name: value for name, value in given.items() if value is not None}


def worked_example(question: str, reply: str, earlier_turns: Turns = ()) -> Turns:
    """A question and its reply as turns of a chat. The layout puts the instruction before the question."""
    dialogue = [turn for turn in earlier_turns if turn["role"] != "system"]
    return [*dialogue, {"role": "user", "content": question}, {"role": "assistant", "content": reply}]


def check_examples(examples: Sequence[Turns]) -> None:
    """Raise unless each of a config's worked examples is a chat that ends with a question and its reply."""
    for turns in examples:
        are_turns = isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)
        if not are_turns or [turn.get("role") for turn in turns[-2:]] != ["user", "assistant"]:
            raise ValueError(f"A worked example must be turns that end with a question and its reply: {turns!r:.80}")
        for turn in turns:
            check_text(str(turn.get("content")), "a worked example")


def unpadded(ids: Tensor, mask: Tensor | None) -> list[list[int]]:
    if mask is None:
        return ids.tolist()
    return [row[keep].tolist() for row, keep in zip(on_host(ids), on_host(mask).bool(), strict=True)]


def padded(rows: Sequence[Sequence[int]], pad_id: int, least_length: int = 0) -> tuple[Tensor, Tensor]:
    """The rows as one tensor that is padded on the left, and its mask."""
    length = max(least_length, *map(len, rows))
    ids = torch.tensor([[pad_id] * (length - len(row)) + list(row) for row in rows])
    return ids, (torch.arange(length, 0, -1) <= torch.tensor(list(map(len, rows)))[:, None]).long()


def prompts_in(
    tokenizer: PreTrainedTokenizerBase, ids: Tensor | None, mask: Tensor | None, labels: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The prompts that `generate` is given, and their mask. A training example is cut where its `labels` start."""
    if ids is None or ids.ndim != 2 or not ids.numel():
        raise ValueError("generate needs `input_ids` of shape [batch, length], which hold the question.")
    if mask is None:  # as in transformers, a pad token that is also the end token counts as text
        is_end = tokenizer.pad_token_id == tokenizer.eos_token_id
        mask = torch.ones_like(ids) if is_end else ids != tokenizer.pad_token_id
    if labels is None:
        return ids, mask
    if labels.shape != ids.shape:
        raise ValueError("`labels` must have the shape of `input_ids`, as in a batch of training examples.")
    before_reply = (mask * (labels != IGNORED)).cumsum(1) == 0
    rows = unpadded(ids, mask * before_reply)
    if not all(rows):
        raise ValueError("These `labels` cover the prompt, so the gold reply cannot be cut off. Use tokenize_example.")
    prompts, mask = padded(rows, tokenizer.pad_token_id)
    return prompts.to(ids), mask.to(ids)


def end_of_turn_id(tokenizer: PreTrainedTokenizerBase) -> int:
    """The special token that the chat template puts after a reply, or else the end token."""
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _SAMPLE_REPLY}]
    after = chat_text(tokenizer, chat, add_generation_prompt=False).rpartition(_SAMPLE_REPLY)[2]
    added = tokenizer.added_tokens_decoder
    return next((i for i in encode(tokenizer, after) if i in added and added[i].special), tokenizer.eos_token_id)


@dataclass(frozen=True)
class ExampleText:
    """A prompt and its reply as the chat template writes them, and the token that ends the turn."""

    prompt: str
    reply: str
    end: int


def reply_ids(tokenizer: PreTrainedTokenizerBase, texts: Sequence[ExampleText]) -> list[tuple[list[int], list[int]]]:
    """The ids of each prompt, and those of its reply without the end token, from one call to the tokenizer."""
    # Some tokenizers write the start of a text differently, so the reply is read in its place where that is possible.
    strings = [string for text in texts for string in (text.prompt, text.prompt + text.reply)]
    found = tokenizer(strings, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
    return [
        (ids, whole[len(ids) :] if whole[: len(ids)] == ids else encode(tokenizer, text.reply))
        for text, ids, whole in zip(texts, found[::2], found[1::2], strict=True)
    ]


def tokenize_texts(tokenizer: PreTrainedTokenizerBase, texts: Sequence[ExampleText]) -> list[Example]:
    return [
        {
            "input_ids": [*prompt, *reply, text.end],
            "attention_mask": [1] * (len(prompt) + len(reply) + 1),
            "labels": [IGNORED] * len(prompt) + [*reply, text.end],
        }
        for text, (prompt, reply) in zip(texts, reply_ids(tokenizer, texts), strict=True)
    ]


def opened_thinking(prompt: str) -> str:
    """The end of `prompt` if it leaves a thinking block open, as DeepSeek's does. Otherwise the empty string."""
    start = max(map(prompt.rfind, THINKING_BLOCKS))
    ending = prompt[start:].replace(SLOT_TOKEN, "") if start >= 0 else ""
    return ending if _OPENING.fullmatch(ending) else ""


def reply_as_written(
    tokenizer: PreTrainedTokenizerBase,
    chat: list[dict[str, str]],
    reply: str,
    end: str,
    variables: Mapping[str, Any] | None = None,
) -> str:
    """What follows the prompt for `chat` when the backbone gives `reply`, up to the token `end`."""
    prompt = chat_text(tokenizer, chat, num_thoughts=0, **variables or {})
    opened = _OPENING.match(opened_thinking(prompt))
    if reply.startswith(_OPENINGS):
        # Templates drop or refuse thinking inside a message, so a reply that has its own stays as it is.
        reply = escape(reply, [token for token in special_tokens(tokenizer) if token not in THINKING_MARKERS])
        if prompt.rstrip().endswith(_CLOSINGS):  # thinking is turned off
            return after_thinking(reply) or reply
        return reply.removeprefix(opened[1]).removeprefix(opened[0].removeprefix(opened[1])) if opened else reply
    answered = [*chat, {"role": "assistant", "content": reply}]
    whole = chat_text(tokenizer, answered, num_thoughts=0, add_generation_prompt=False, **variables or {})
    written, ended, _ = whole.removeprefix(prompt).partition(end)
    if whole.startswith(prompt) and ended:
        return written
    # The template writes a finished turn without the thinking block that its prompt opens.
    closing = THINKING_BLOCKS[opened[1]] if opened else ""
    if opened and opened[1] == "<think>" and opened[0].endswith("\n"):
        closing = f"\n{closing}\n\n"
    return closing + escape(reply, special_tokens(tokenizer))


class ReplyDecoder:
    """Decodes a reply. Special tokens are dropped, except those that mark where the thinking starts and ends."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        specials = {token.content: i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        thinks = any(marker in specials for marker in (*_OPENINGS, *_CLOSINGS))
        self._dropped = {i for text, i in specials.items() if text not in THINKING_MARKERS} if thinks else None

    def __call__(self, ids: Sequence[int]) -> str:
        if self._dropped is None:
            return decode(self.tokenizer, list(ids), skip_special_tokens=True)
        return decode(self.tokenizer, [i for i in ids if i not in self._dropped])
