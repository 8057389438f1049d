"""The assistant's prompt, and the limit on the length of any prompt."""

from itertools import cycle, islice

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..configuration_softcot import SoftCoTConfig
from .template import encode, escape, special_tokens
from .texts import Separators, with_instruction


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
    """Writes out a question for the assistant to read."""

    def __init__(
        self, config: SoftCoTConfig, assistant_tokenizer: PreTrainedTokenizerBase, assistant_config: PreTrainedConfig
    ) -> None:
        self.config, self.assistant_tokenizer, self.assistant_config = config, assistant_tokenizer, assistant_config
        self._specials = special_tokens(assistant_tokenizer)
        start = assistant_tokenizer.encode("a")[:1]
        self._start = start if start == [assistant_tokenizer.bos_token_id] else []
        self._placeholder_ids()  # which refuses an empty one now

    def escape(self, text: str) -> str:
        """Keep the assistant's tokenizer from reading any of `text` as a special token."""
        return escape(text, self._specials)

    def assistant_ids(self, question: str, count: int) -> list[int]:
        """The assistant's input: its instruction, the question, and `count` placeholder tokens.

        If the question is too long for the assistant, its start is cut off. The backbone still reads all of it.
        """
        between, instruction = Separators(**self.config.layout or {}), self.config.assistant_instruction or ""
        text = with_instruction(instruction, self.escape(question), between.assistant_before_question)
        ids = encode(self.assistant_tokenizer, text + between.assistant_before_thoughts)
        start = [] if self.config.layout and ids[:1] == self._start else self._start  # a chat format has its own
        ids = [*start, *ids, *islice(cycle(self._placeholder_ids()), count)]
        if (excess := len(ids) - (context_length(self.assistant_config) or len(ids))) > 0:
            opening = len(start) + len(encode(self.assistant_tokenizer, instruction))
            if excess < len(encode(self.assistant_tokenizer, self.escape(question))):
                del ids[opening : opening + excess]
        check_length(len(ids), self.assistant_config, "assistant")
        return ids

    def _placeholder_ids(self) -> list[int]:
        if not (ids := encode(self.assistant_tokenizer, self.config.placeholder or "")):
            raise ValueError(f"The placeholder {self.config.placeholder!r} gives the assistant no token to read.")
        return ids
