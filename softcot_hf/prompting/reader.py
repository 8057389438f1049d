"""Finding the question in the backbone's prompt, and tokenizing it for the assistant."""

from collections.abc import Sequence
from functools import cached_property
from itertools import cycle, islice

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..configuration_softcot import SoftCoTConfig
from .examples import Turns, prompt_ids
from .template import decode, encode, escape, question_end, question_marker, special_tokens, turn_separators
from .texts import Layout, with_instruction


class PromptTooLongError(ValueError):
    """A prompt does not fit in the backbone's or the assistant's context."""


def context_length(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def check_length(length: int, config: PreTrainedConfig, role: str) -> None:
    if (limit := context_length(config)) and length > limit:
        raise PromptTooLongError(
            f"The prompt is too long for the {role}: it needs {length} tokens and the limit is {limit}. "
            f"Shorten it, or choose another {role} with a longer context."
        )


class QuestionReader:
    """Finds the question in a prompt, and writes it out for the assistant if there is one."""

    def __init__(
        self,
        config: SoftCoTConfig,
        tokenizer: PreTrainedTokenizerBase,
        assistant_tokenizer: PreTrainedTokenizerBase = None,
        assistant_config: PreTrainedConfig = None,
        escaped: Sequence[str] = (),
    ) -> None:
        """`escaped` holds the texts that the chat template escapes inside a question."""
        self.config, self.tokenizer, self._escaped = config, tokenizer, escaped
        self.assistant_tokenizer, self.assistant_config = assistant_tokenizer, assistant_config
        self._marker, self._end = question_marker(tokenizer), question_end(tokenizer)
        if assistant_tokenizer is None:
            return
        self._specials = special_tokens(assistant_tokenizer)
        self._placeholder = encode(assistant_tokenizer, config.placeholder or "")
        if not self._placeholder:
            raise ValueError(f"The placeholder {config.placeholder!r} gives the assistant no token to read.")
        start = assistant_tokenizer.encode("a")[:1]
        self._start = start if start == [assistant_tokenizer.bos_token_id] else []

    def questions(self, rows: list[list[int]]) -> tuple[list[str], int]:
        """Each unpadded row's question, and the number of slots, which all the rows must share."""
        slot = self.config.slot_id
        counts = sorted({row.count(slot) for row in rows if slot is not None})
        if counts == [0]:
            raise ValueError(
                "The input has no slots for the thoughts. Build it with the model's tokenizer (`apply_chat_template` "
                "or `tokenize_example`), and see that truncation leaves the slots in. Give trl chats, and "
                "`processing_class=model.tokenizer`. To run the bare backbone, use `with model.disable_thoughts():`."
            )
        if len(counts) > 1:
            raise ValueError(f"Every row of a batch needs the same number of slots, and these have {counts}.")
        return [self._question(row, counts[0]) for row in rows], counts[0]

    def _question(self, row: list[int], count: int) -> str:
        first = next(i for i, token in enumerate(row) if token == self.config.slot_id)
        if len(set(row[first : first + count])) > 1:
            raise ValueError("A row's slots must stand together, after its one question. Examples cannot be packed.")
        text = decode(self.tokenizer, row[:first]).rstrip().removesuffix(self._end)
        _, found, question = text.rpartition(self._marker)
        if not found:
            raise ValueError(
                f"The start of the question ({self._marker!r}) is not in the input: it was truncated away, or the "
                "prompt did not come from this model's chat template. Shorten the question instead of truncating."
            )
        return question.strip()

    def earlier_in(self, row: list[int]) -> str:
        """The turns before a prompt's question, one after another, without the system prompt and the roles."""
        end = next(i for i, token in enumerate(row) if token == self.config.slot_id)
        text = decode(self.tokenizer, row[:end]).rstrip().removesuffix(self._end).rpartition(self._marker)[0]
        before_user, _, after_reply = self._separators
        if (start := text.find(before_user)) < 0:
            return ""
        text = text[start:].rstrip().removesuffix(after_reply)
        for separator in sorted(filter(None, [*self._separators, *special_tokens(self.tokenizer)]), key=len)[::-1]:
            text = text.replace(separator, "\0")
        return "\n".join(filter(None, map(str.strip, text.split("\0"))))

    def earlier_as_in_prompt(self, turns: Turns) -> str:
        """The text that `earlier_in` finds in any prompt that has these turns before its question."""
        return self.earlier_in(prompt_ids(self.tokenizer, "?", 1, turns)) if turns else ""

    @cached_property
    def _separators(self) -> tuple[str, str, str]:
        return turn_separators(self.tokenizer, self._marker)

    def as_in_prompt(self, question: str) -> str:
        """The question as a prompt holds it, so that the assistant reads the same in `solve` as in training."""
        return escape(question, self._escaped).strip()

    def guess_mask(self, input_ids: Tensor) -> Tensor:
        """Infer an attention mask. As in `generate`, a pad token that is also the end token counts as text."""
        if self.tokenizer.pad_token_id == self.tokenizer.eos_token_id:
            return torch.ones_like(input_ids)
        return (input_ids != self.tokenizer.pad_token_id).long()

    def escape(self, text: str) -> str:
        """Keep the assistant's tokenizer from reading any of `text` as a special token."""
        return escape(text, self._specials)

    def assistant_ids(self, question: str, count: int) -> list[int]:
        """The assistant's input: its instruction, the question, and `count` placeholder tokens.

        If the question is too long for the assistant, its start is cut off. The backbone still reads all of it.
        """
        layout, instruction = Layout(**self.config.layout or {}), self.config.assistant_instruction or ""
        text = with_instruction(instruction, self.escape(question), layout.assistant_before_question)
        ids = encode(self.assistant_tokenizer, text + layout.assistant_before_thoughts)
        start = [] if self.config.layout and ids[:1] == self._start else self._start  # a chat format has its own
        ids = [*start, *ids, *islice(cycle(self._placeholder), count)]
        if (excess := len(ids) - (context_length(self.assistant_config) or len(ids))) > 0:
            opening = len(start) + len(encode(self.assistant_tokenizer, instruction))
            if excess < len(encode(self.assistant_tokenizer, self.escape(question))):
                del ids[opening : opening + excess]
        check_length(len(ids), self.assistant_config, "assistant")
        return ids
