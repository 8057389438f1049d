"""Trained methods, baselines and controls, behind one interface. A method decides the prompt, and nothing else."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from random import Random
from typing import ClassVar

import torch
from torch import Tensor

from . import rivals  # noqa: F401  (they enter MODEL_CLASSES)
from .checkpoint.pretrained import MODEL_CLASSES
from .decoding.continuous import input_device
from .decoding.local import decode_locally
from .decoding.request import Prompt, Settings
from .modeling_softcot import SoftCoTForCausalLM
from .processing.examples import prompt_ids
from .processing.reader import PromptTooLongError, check_length
from .processing.template import chat_text, decode, encode
from .prompts import HINT_INSTRUCTION, PLAIN_CHAT_TEMPLATE, format_reply, with_hint, with_instruction
from .tasks.rows import Row
from .tasks.splits import fingerprint

_MEAN_OVER = 256  # questions

Thoughts = Callable[[], Tensor]  # [sets, N, hidden], computed when the prompt's turn comes
Built = tuple[list[int], Thoughts | None]


@dataclass
class Method:
    model: SoftCoTForCausalLM
    questions: Sequence[str]  # all that are evaluated, in every process
    worked_examples: Sequence[Row]
    num_thoughts: int
    num_examples: int
    hint_tokens: int

    needs_projector: ClassVar[bool] = False  # or other trained weights; without them the bare backbone writes
    needs_assistant: ClassVar[bool] = False  # so it cannot run on a rival's model
    seeded: ClassVar[bool] = False  # whether the seed changes the prompt

    def check(self) -> None:
        """Raise before any method has run if this one cannot."""

    def prepare(self, questions: Sequence[str], batch_size: int) -> None:
        """Do at once what is slow one question at a time."""

    def build(self, question: str, seed: int) -> Built:
        """The prompt's ids, and the thoughts for its slots."""
        raise NotImplementedError

    def _slotted(self, question: str) -> list[int]:
        return prompt_ids(self.model.tokenizer, question, self.num_thoughts)


class ZeroShot(Method):
    def build(self, question: str, seed: int) -> Built:
        return prompt_ids(self.model.tokenizer, question, 0), None


class FewShot(Method):
    """Worked examples as earlier turns of the chat. The seed draws them, and none is ever the question itself."""

    seeded = True

    @cached_property
    def _pool(self) -> list[tuple[str, Row]]:
        pool = {fingerprint(row["question"]): row for row in self.worked_examples}
        tested = set(map(fingerprint, self.questions))
        untested = {key: row for key, row in pool.items() if key not in tested}
        return list((untested if len(untested) >= self.num_examples else pool).items())

    def check(self) -> None:
        tested = set(map(fingerprint, self.questions))
        if len(self._pool) - any(key in tested for key, _ in self._pool) < self.num_examples:
            raise ValueError(
                f"few-shot needs {self.num_examples} worked examples besides the question, and the rows hold too few. "
                "Give --train-data, or a lower --num-examples."
            )

    def build(self, question: str, seed: int) -> Built:
        drawn = Random(seed).sample(self._pool, min(len(self._pool), self.num_examples + 1))
        turns = []
        for row in [row for key, row in drawn if key != fingerprint(question)][: self.num_examples]:
            asked = with_instruction(self.model.config.instruction or "", row["question"])
            reply = format_reply(row["answer"], row["rationale"])
            turns += [{"role": "user", "content": asked}, {"role": "assistant", "content": reply}]
        return prompt_ids(self.model.tokenizer, question, 0, turns), None


class CoTUnk(Method):
    """The slots hold a token with no meaning: the unknown token, or else a reserved one, or else the end token."""

    needs_assistant = True  # for its N slots alone

    @cached_property
    def _token(self) -> int:
        tokenizer = self.model.tokenizer
        reserved = (i for i, token in tokenizer.added_tokens_decoder.items() if "reserved" in token.content)
        choices = (tokenizer.unk_token_id, *reserved, tokenizer.eos_token_id)
        return next(i for i in choices if i is not None and i < self.model.config.vocab_size)

    def build(self, question: str, seed: int) -> Built:
        return [self._token if i == self.model.slot_id else i for i in self._slotted(question)], None


class AssistCoT(Method):
    """The assistant writes a short hint, greedily, and it goes where the thoughts would."""

    needs_assistant = True

    @cached_property
    def _hints(self) -> dict[str, str]:
        return {}

    def prepare(self, questions: Sequence[str], batch_size: int) -> None:
        assistant, tokenizer = self.model.assistant, self.model.reader.assistant_tokenizer
        prompts = {}
        for question in questions:
            if question not in self._hints:
                with suppress(PromptTooLongError):  # `build` raises it again, for this question alone
                    ids = self._request(question)
                    embeds = partial(
                        assistant.get_input_embeddings(), torch.tensor(ids, device=input_device(assistant))
                    )
                    prompts[question] = Prompt(ids, embeds, [0], self.hint_tokens)
        pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        no_slot = sys.maxsize // 2
        settings = Settings(assistant.generation_config, no_slot, do_sample=False, pad_token_id=pad)
        asked = list(prompts)
        for index, (hint,) in decode_locally(assistant, list(prompts.values()), settings, batch_size):
            self._hints[asked[index]] = decode(tokenizer, hint, skip_special_tokens=True).strip()

    def _request(self, question: str) -> list[int]:
        tokenizer = self.model.reader.assistant_tokenizer
        chat = [{"role": "user", "content": with_instruction(HINT_INSTRUCTION, self.model.reader.escape(question))}]
        template = None if tokenizer.chat_template else PLAIN_CHAT_TEMPLATE
        ids = encode(tokenizer, chat_text(tokenizer, chat, chat_template=template))
        check_length(len(ids) + self.hint_tokens, self.model.assistant.config, "assistant")
        return ids

    def build(self, question: str, seed: int) -> Built:
        self._request(question)
        return prompt_ids(self.model.tokenizer, with_hint(question, self._hints[question]), 0), None


class SoftCoT(Method):
    """The model's own method: SoftCoT, SoftCoT++ or a trained rival."""

    needs_projector = True

    def check(self) -> None:
        with suppress(PromptTooLongError):
            self.model.deferred_thoughts(self._slotted("?"))

    def build(self, question: str, seed: int) -> Built:
        ids = self._slotted(question)
        return ids, self.model.deferred_thoughts(ids)

    @cached_property
    def _thoughts(self) -> dict[str, Thoughts]:
        """Of each distinct question that the assistant can read."""
        found: dict[str, Thoughts] = {}
        for question in self.questions:
            with suppress(PromptTooLongError):
                if thoughts := self.model.deferred_thoughts(self._slotted(question)):
                    found[question] = thoughts
        return found


class Shuffled(SoftCoT):
    """Another question's thoughts: the next one's, in an order that the seed draws."""

    seeded = needs_assistant = True

    @cached_property
    def _partners(self) -> dict[int, dict[str, str]]:
        return {}

    def check(self) -> None:
        if len(self._thoughts) == 1:
            raise ValueError("shuffled needs at least two different questions. Give more, or name the --methods.")

    def build(self, question: str, seed: int) -> Built:
        ids, _ = super().build(question, seed)
        if seed not in self._partners:
            order = Random(seed).sample(list(self._thoughts), len(self._thoughts))
            self._partners[seed] = dict(zip(order, [*order[1:], order[0]], strict=True))
        return ids, self._thoughts[self._partners[seed][question]]


class Mean(SoftCoT):
    """The same thoughts for every question: their mean over the questions, or over a fixed sample of many."""

    needs_assistant = True

    @cached_property
    def _mean(self) -> Tensor:
        chosen = Random(0).sample(list(self._thoughts.values()), min(_MEAN_OVER, len(self._thoughts)))
        return torch.stack([thoughts() for thoughts in chosen]).mean(0)

    def build(self, question: str, seed: int) -> Built:
        return super().build(question, seed)[0], lambda: self._mean


_BASELINES = {"zero-shot": ZeroShot, "few-shot": FewShot, "cot-unk": CoTUnk, "assist-cot": AssistCoT}
_CONTROLS = {"shuffled": Shuffled, "mean": Mean}
METHODS: dict[str, type[Method]] = {**_BASELINES, "softcot": SoftCoT, **_CONTROLS}  # all that one SoftCoT model runs
ALL_METHODS: dict[str, type[Method]] = {**_BASELINES, **dict.fromkeys(MODEL_CLASSES, SoftCoT), **_CONTROLS}
