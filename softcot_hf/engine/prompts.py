"""A prompt as the solver takes it, and the tokens with which its reply may be made to begin."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..prompting.examples import (
    ExampleText,
    Turns,
    end_of_turn_id,
    opened_thinking,
    prompt_text,
    reply_as_written,
    reply_ids,
)
from ..prompting.layout import common_start
from ..prompting.template import decode, encode
from .constraints import Choices

Thoughts = Callable[[], Tensor]  # [sets, N, hidden], computed when the prompt's turn comes
Confidence = Callable[[str], float | None]  # the chance that a reply to one question is right
Opening = tuple[list[int], Choices | None]  # the tokens that are added to a prompt, and the labels that may follow

_ANY_REPLIES = ("A", "{}")  # what these have in common comes before every reply


@dataclass
class Prompt:
    """A prompt for the backbone, as token ids with a slot for each thought."""

    ids: list[int]
    thoughts: Thoughts | None = None  # these fill the slots
    opened_thinking: str = ""  # the end of the prompt, if it leaves a thinking block open
    system_turns: Turns = ()  # these may turn thinking on or off
    variables: Mapping[str, Any] = field(default_factory=dict)  # of the chat template, and so may these
    framed: bool = True  # whether it gets the offsets of a tuned frame, if it has thoughts
    confidence: Confidence | None = None  # from a method that can tell by itself

    @classmethod
    def build(
        cls,
        tokenizer: PreTrainedTokenizerBase,
        question: str,
        turns: Turns,
        num_thoughts: int | None,
        variables: Mapping[str, Any] | None = None,
    ) -> Self:
        text = prompt_text(tokenizer, question, num_thoughts, turns, variables)
        return cls.of_text(tokenizer, text, turns, variables or {})

    @classmethod
    def of_text(cls, tokenizer: PreTrainedTokenizerBase, text: str, turns: Turns, variables: Mapping[str, Any]) -> Self:
        system_turns = [turn for turn in turns if turn["role"] == "system"]
        return cls(encode(tokenizer, text), None, opened_thinking(text), system_turns, variables)

    def written(self, tokenizer: PreTrainedTokenizerBase, replies: Sequence[str], space: str = "") -> list[list[int]]:
        """Each reply's ids as training writes them, which for a thinking model is after an empty thinking block.

        With `space`, each ends in exactly that white space.
        """
        prompt, end = prompt_text(tokenizer, "?", 0, self.system_turns, self.variables), end_of_turn_id(tokenizer)
        chat, end_text = [*self.system_turns, {"role": "user", "content": "?"}], decode(tokenizer, [end])
        texts = (reply_as_written(tokenizer, chat, reply, end_text, self.variables) for reply in replies)
        examples = [ExampleText(prompt, text.rstrip() + space if space else text, end) for text in texts]
        return [ids for _, ids in reply_ids(tokenizer, examples)]

    def skipping_thinking(self, tokenizer: PreTrainedTokenizerBase, labels: Sequence[str] = ()) -> Opening:
        """What a thinking model writes before a reply that has no thinking, and then the labels' own tokens."""
        *of_labels, one, other = self.written(tokenizer, [*labels, *_ANY_REPLIES])
        ids = common_start([one, other, *(label[:-1] for label in of_labels)])
        ids = ids if decode(tokenizer, ids).strip() else []  # a space alone is part of the first word
        rests, as_text = [label[len(ids) :] for label in of_labels], partial(decode, tokenizer)
        return ids, Choices(list(map(as_text, rests)), rests, as_text) if rests else None

    def begun(self, ids: list[int], opened_thinking: str = "") -> Self:
        """With the start of its reply."""
        return replace(self, ids=self.ids + ids, opened_thinking=opened_thinking) if ids else self
