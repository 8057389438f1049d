"""From a question and its gold answer to a training example."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..prompting.examples import (
    Example,
    ExampleText,
    Turns,
    end_of_turn_id,
    prompt_text,
    reply_as_written,
    tokenize_texts,
    worked_example,
)
from ..prompting.template import decode
from ..prompting.texts import SLOT_TOKEN
from ..scoring import gold_reply
from ..scoring.scorer import format_reply
from ..utils.limits import check_text
from .splits import shared_system_prompt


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
    text = example_text(tokenizer, question, answer, rationale, num_thoughts, earlier_turns, kind)
    return tokenize_texts(tokenizer, [text])[0]


def example_text(
    tokenizer: PreTrainedTokenizerBase,
    question: str,
    answer: str | None,
    rationale: str | None,
    num_thoughts: int | None,
    earlier_turns: Turns,
    kind: str | None,
    end: int | None = None,
) -> ExampleText:
    """What `tokenize_example` tokenizes. `end` is the `end_of_turn_id`, which many rows can share."""
    if SLOT_TOKEN not in (tokenizer.chat_template or ""):
        raise ValueError("This tokenizer places no slots. Use `model.tokenizer`, not the backbone's own.")
    reply = format_reply(None, rationale) if answer in (None, "") else gold_reply(str(answer), rationale, kind)
    if not reply:
        raise ValueError("A training example needs an answer or a rationale.")
    check_text(reply, "the reply")
    prompt = prompt_text(tokenizer, question, num_thoughts, earlier_turns or ())
    chat = [*(earlier_turns or ()), {"role": "user", "content": question}]
    end = end_of_turn_id(tokenizer) if end is None else end
    return ExampleText(prompt, reply_as_written(tokenizer, chat, reply, decode(tokenizer, [end])), end)


def example_settings(rows: Sequence[Mapping[str, Any]], system_prompt: str | None) -> dict[str, Any]:
    """The config's fields for rows as worked examples. A system turn that they share is the default system prompt."""
    examples = [worked_example(row["question"], solution_of(row), row.get("earlier_turns") or ()) for row in rows]
    system = shared_system_prompt(rows) if system_prompt is None else system_prompt
    return {"examples": examples, "system_prompt": system}


def solution_of(row: Mapping[str, Any]) -> str:
    """The reply that `gold` learns."""
    return row.get("completion") or gold_reply(row["answer"], row["rationale"], row["kind"])
