"""Prompts and training examples as text and token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..prompts import SLOT_TOKEN, format_reply
from ..scoring import gold_reply
from ..tasks.rows import check_text
from .template import chat_text, decode, encode
from .thinking import reply_as_written

IGNORED = -100
_PROBE = "SOFTCOTREPLY"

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
    tokenizer: PreTrainedTokenizerBase, question: str, num_thoughts: int | None = None, earlier_turns: Turns = ()
) -> str:
    if not isinstance(question, str) or not question.strip():
        raise ValueError(f"A question must be text that is not empty, not {question!r:.80}.")
    if num_thoughts is not None and (type(num_thoughts) is not int or num_thoughts < 0):
        raise ValueError(f"num_thoughts must be a whole number, at least 0, not {num_thoughts!r}.")
    check_text(question, "the question")
    for turn in earlier_turns:
        check_text(str(turn["content"]), "an earlier turn")
    return chat_text(tokenizer, [*earlier_turns, {"role": "user", "content": question}], num_thoughts=num_thoughts)


def prompt_ids(
    tokenizer: PreTrainedTokenizerBase, question: str, num_thoughts: int | None = None, earlier_turns: Turns = ()
) -> list[int]:
    return encode(tokenizer, prompt_text(tokenizer, question, num_thoughts, earlier_turns))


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


def reply_ids(
    tokenizer: PreTrainedTokenizerBase, prompt: str, chat: list[dict[str, str]], reply: str, end: int
) -> tuple[list[int], list[int]]:
    """The ids of `prompt`, which is that of `chat`, and those of `reply` after it, without the token `end`."""
    written, ids = reply_as_written(tokenizer, chat, reply, decode(tokenizer, [end])), encode(tokenizer, prompt)
    # Some tokenizers write the start of a text differently, so the reply is read in its place where that is possible.
    whole = encode(tokenizer, prompt + written)
    return ids, whole[len(ids) :] if whole[: len(ids)] == ids else encode(tokenizer, written)


def tokenize_example(
    tokenizer: PreTrainedTokenizerBase,
    question: str,
    answer: str | None,
    rationale: str | None = None,
    num_thoughts: int | None = None,
    *,
    earlier_turns: Turns = (),
    kind: str | None = None,
) -> Example:
    """Tokenize one training row: the prompt that inference sees, then the reply as the chat template writes it.

    Args:
        tokenizer: `model.tokenizer`, which places the slots.
        question: The last user turn.
        answer: The gold answer. With None, `rationale` is the whole reply, and nothing is added to it.
        rationale: The reasoning that comes before the answer.
        num_thoughts: The number of slots. Default: the model's.
        earlier_turns: The system prompt and the turns before the question, as in a chat.
        kind: The kind of answer. A `text`, `label` or `json` answer with no rationale is the whole reply, and any
            other is stated as `The answer is X.` Default: judged from the answer, as it is for `number` too.

    Returns:
        `input_ids`, `attention_mask` and `labels`. The labels cover the reply and its end-of-turn token.
    """
    if SLOT_TOKEN not in (tokenizer.chat_template or ""):
        raise ValueError("This tokenizer places no slots. Use `model.tokenizer`, not the backbone's own.")
    reply = format_reply(None, rationale) if answer in (None, "") else gold_reply(str(answer), rationale, kind)
    if not reply:
        raise ValueError("A training example needs an answer or a rationale.")
    check_text(reply, "the reply")
    text, end = prompt_text(tokenizer, question, num_thoughts, earlier_turns or ()), end_of_turn_id(tokenizer)
    prompt, labels = reply_ids(
        tokenizer, text, [*(earlier_turns or ()), {"role": "user", "content": question}], reply, end
    )
    ids = [*prompt, *labels, end]
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [IGNORED] * len(prompt) + [*labels, end]}
