"""Trained methods, baselines and controls, behind one interface. Each decides the prompt, and nothing else."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from random import Random
from typing import ClassVar

import torch
from torch import Tensor

from ..data.rows import Row
from ..data.splits import row_key
from ..engine import Request, Settings, open_engine
from ..engine.prompts import Prompt, Thoughts
from ..methods import METHODS as TRAINED_METHODS
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.examples import Turns, other_wording, worked_example
from ..prompting.reader import PromptTooLongError, check_length
from ..prompting.template import chat_text, dated_template, decode, encode
from ..prompting.texts import HINT_INSTRUCTION, with_hint, with_instruction
from ..scoring.row_scorers import RowScorers
from ..upstream import embed_tokens
from .verdict import UNTUNED

ANY_QUESTION = "YOUR QUESTION"
NO_INSTRUCTION, NO_FRAME = "no-instruction", "no-frame"
WORDING = "wording"  # the key of a row that is asked with `other_wording` of its own
_MEAN_OVER = 256  # questions
_KEPT_THOUGHTS_BYTES = 2**30


@dataclass
class EvaluatedMethod:
    """A way to prompt the backbone, which gets one row in an evaluation's table."""

    model: SoftCoTForCausalLM
    rows: Sequence[Row]  # all the rows of the evaluation, and not only this process's share
    scorers: RowScorers
    num_thoughts: int
    worked_examples: Sequence[Row] = ()
    num_examples: int = 0
    hint_tokens: int = 0
    kept_thoughts: dict[tuple[int, ...], Tensor] | None = None  # by prompt, for controls and later seeds to share
    instruction: str | None = None  # for the bare backbone, in place of the model's

    needs_projector: ClassVar[bool] = False  # or other trained weights; without them the bare backbone writes
    needs_assistant: ClassVar[bool] = False
    needs_slots: ClassVar[bool] = False
    seeded: ClassVar[bool] = False  # whether the seed changes the prompt

    def check(self) -> None:
        """Raise if this method cannot run, before any other has."""

    def prepare(self, rows: Sequence[Row], batch_size: int | None) -> None:
        """Do in batches the work that would be slow for one row at a time."""

    def prompt(self, row: Row, seed: int) -> Prompt:
        """The question with the scorer's instruction, so that a trained method cannot win on format alone."""
        return self._untrained_prompt(row, row["question"], examples=self.examples(row, seed))

    def examples(self, row: Row, seed: int) -> list[Turns]:
        return []

    def _untrained_prompt(self, row: Row, question: str, count: int = 0, examples: Sequence[Turns] = ()) -> Prompt:
        told = with_instruction(self.scorers.instruction(row), question)
        wording = other_wording(self.instruction, examples) | row.get(WORDING, {})
        return Prompt.build(self.model.tokenizer, told, _turns(row), count, wording)


class ZeroShot(EvaluatedMethod):
    """The question alone."""

    def chat(self, seed: int) -> list[Mapping[str, str]]:
        """The messages that ask the bare backbone any question in this way, through its own chat template."""
        config, system = self.model.config, [turn for turn in _turns(self.rows[0]) if turn["role"] == "system"]
        if config.system_prompt and not system:
            system = [{"role": "system", "content": config.system_prompt}]
        row, chat = self.rows[0] | {"question": ANY_QUESTION, "earlier_turns": system}, list[Mapping[str, str]](system)
        asked = with_instruction(self.scorers.instruction(row), ANY_QUESTION)
        for *dialogue, question, reply in [*self.examples(row, seed), worked_example(asked, "")]:
            told = with_instruction(config.instruction or "", question["content"])
            chat += [*dialogue, question | {"content": told}, reply]
        return chat[:-1]


class Untuned(ZeroShot):
    """The model's own prompt as plain text, with its worked examples."""

    def check(self) -> None:
        if not self.model.config.examples:
            raise ValueError(f"{UNTUNED} goes with a model that has worked examples. For this one it is zero-shot.")

    def examples(self, row: Row, seed: int) -> list[Turns]:
        return list(self.model.config.examples or ())


class FewShot(ZeroShot):
    """Worked examples as earlier turns of the chat. The seed draws them, and none is ever the question itself."""

    seeded = True

    @cached_property
    def _tested(self) -> set[str]:
        return set(map(row_key, self.rows))

    @cached_property
    def _pool(self) -> list[tuple[str, Row]]:
        pool = {row_key(row): row for row in self.worked_examples if row["answer"]}
        untested = {key: row for key, row in pool.items() if key not in self._tested}
        return list((untested if len(untested) >= self.num_examples else pool).items())

    def check(self) -> None:
        if len(self._pool) - any(key in self._tested for key, _ in self._pool) < self.num_examples:
            raise ValueError(
                f"few-shot needs {self.num_examples} worked examples with answers, besides the question, and the rows "
                "hold too few. Give --train-data, or a lower --num-examples."
            )

    def examples(self, row: Row, seed: int) -> list[Turns]:
        drawn = Random(seed).sample(self._pool, min(len(self._pool), self.num_examples + 1))
        return [
            worked_example(own["question"], own.get("completion") or self.scorers.reply(own), _turns(own))
            for own in [own for key, own in drawn if key != row_key(row)][: self.num_examples]
        ]


@dataclass
class NoInstruction(EvaluatedMethod):
    """Zero-shot without the model's instruction, which shows what that adds."""

    def __post_init__(self) -> None:
        self.instruction = ""


class CoTUnk(EvaluatedMethod):
    """The slots hold a token with no meaning: the unknown token, or else a reserved one, or else the end token."""

    needs_slots = True

    @cached_property
    def _token(self) -> int:
        tokenizer = self.model.tokenizer
        reserved = (i for i, token in tokenizer.added_tokens_decoder.items() if "reserved" in token.content)
        choices = (tokenizer.unk_token_id, *reserved, tokenizer.eos_token_id)
        return next(i for i in choices if i is not None and i < self.model.config.vocab_size)

    def prompt(self, row: Row, seed: int) -> Prompt:
        prompt = self._untrained_prompt(row, row["question"], self.num_thoughts)
        return replace(prompt, ids=[self._token if i == self.model.slot_id else i for i in prompt.ids])


@dataclass
class AssistCoT(EvaluatedMethod):
    """The assistant writes a short hint, greedily, and it goes where the thoughts would."""

    needs_assistant = True
    _hints: dict[str, str] = field(default_factory=dict, init=False)

    def check(self) -> None:
        if not self.model.assistant.can_generate():
            raise ValueError("assist-cot needs an assistant that can write, and this one is an encoder.")

    def prepare(self, rows: Sequence[Row], batch_size: int | None) -> None:
        assistant, tokenizer = self.model.assistant, self.model.reader.assistant_tokenizer
        pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        no_slot = sys.maxsize // 2
        settings = Settings(assistant.generation_config, no_slot, do_sample=False, pad_token_id=pad)
        requests = {}
        for question in (row["question"] for row in rows if row["question"] not in self._hints):
            with suppress(PromptTooLongError):  # `prompt` raises it again, for this question alone
                ids = self._request(question)
                embeds = partial(embed_tokens, assistant, torch.tensor(ids))
                requests[question] = Request(ids, embeds, [0], self.hint_tokens, settings)
        asked = list(requests)
        for index, (hint,) in open_engine(assistant, batch_size).decode(list(requests.values())):
            self._hints[asked[index]] = decode(tokenizer, hint.token_ids, skip_special_tokens=True).strip()

    def _request(self, question: str) -> list[int]:
        tokenizer = self.model.reader.assistant_tokenizer
        chat = [{"role": "user", "content": with_instruction(HINT_INSTRUCTION, self.model.reader.escape(question))}]
        template = dated_template(tokenizer, self.model.config.prompt_date)
        # A hint has no room for thinking.
        ids = encode(tokenizer, chat_text(tokenizer, chat, chat_template=template, enable_thinking=False))
        check_length(len(ids) + self.hint_tokens, self.model.assistant.config, "assistant")
        return ids

    def prompt(self, row: Row, seed: int) -> Prompt:
        self._request(row["question"])
        return self._untrained_prompt(row, with_hint(row["question"], self._hints[row["question"]]))


class Trained(EvaluatedMethod):
    """The model's own method."""

    needs_projector = True
    fixed_slots: ClassVar[bool] = False  # otherwise a question gets more slots if its thoughts need them

    def check(self) -> None:
        with suppress(PromptTooLongError):
            self.model.prompt_for("?", (), self.num_thoughts)

    def prompt(self, row: Row, seed: int) -> Prompt:
        prompt = self.model.prompt_for(row["question"], _turns(row), self.num_thoughts, fixed_slots=self.fixed_slots)
        if prompt.thoughts and self.kept_thoughts is not None:
            prompt.thoughts = partial(_compute_once, self.kept_thoughts, tuple(prompt.ids), prompt.thoughts)
        return prompt


class NoFrame(Trained):
    """The trained thoughts without the frame's offsets, which shows what each of the two adds."""

    def check(self) -> None:
        if not self.model.config.tune_frame:
            raise ValueError(f"{NO_FRAME} goes with a model that has a tuned frame, and this one has none.")

    def prompt(self, row: Row, seed: int) -> Prompt:
        return replace(super().prompt(row, seed), framed=False)


class Control(Trained):
    """The trained prompt, with other thoughts than the question's own."""

    needs_assistant = fixed_slots = True  # so that any question's thoughts fit any prompt

    @cached_property
    def thoughts(self) -> dict[str, Thoughts]:
        """The thoughts of each different question that fits the models."""
        found: dict[str, Thoughts] = {}
        for row in self.rows:
            with suppress(PromptTooLongError):
                if thoughts := Trained.prompt(self, row, 0).thoughts:
                    found[row["question"]] = thoughts
        return found


@dataclass
class Shuffled(Control):
    """Another question's thoughts: the next one's, in an order that the seed draws."""

    seeded = True
    _partners: dict[int, dict[str, str]] = field(default_factory=dict, init=False)

    def check(self) -> None:
        if len(self.thoughts) == 1:
            raise ValueError("shuffled needs at least two different questions. Give more, or name the --methods.")

    def prompt(self, row: Row, seed: int) -> Prompt:
        prompt = super().prompt(row, seed)
        if seed not in self._partners:
            order = Random(seed).sample(list(self.thoughts), len(self.thoughts))
            self._partners[seed] = dict(zip(order, [*order[1:], order[0]], strict=True))
        return replace(prompt, thoughts=self.thoughts[self._partners[seed][row["question"]]])


class Mean(Control):
    """The same thoughts for every question: their mean over the questions, or over a fixed sample of many."""

    @cached_property
    def averaged(self) -> list[Thoughts]:
        return Random(0).sample(list(self.thoughts.values()), min(_MEAN_OVER, len(self.thoughts)))

    @cached_property
    def mean(self) -> Tensor:
        return torch.stack([thoughts() for thoughts in self.averaged]).mean(0)

    def prompt(self, row: Row, seed: int) -> Prompt:
        return replace(super().prompt(row, seed), thoughts=lambda: self.mean)


def _turns(row: Row) -> Turns:
    return row.get("earlier_turns") or ()


def _compute_once(kept: dict[tuple[int, ...], Tensor], key: tuple[int, ...], compute: Thoughts) -> Tensor:
    thoughts = kept[key] if key in kept else compute().cpu()
    if len(kept) * thoughts.nbytes < _KEPT_THOUGHTS_BYTES:
        kept[key] = thoughts
    return thoughts


ALL_METHODS: dict[str, type[EvaluatedMethod]] = {
    "zero-shot": ZeroShot,
    NO_INSTRUCTION: NoInstruction,
    "few-shot": FewShot,
    UNTUNED: Untuned,
    "cot-unk": CoTUnk,
    "assist-cot": AssistCoT,
    **dict.fromkeys(TRAINED_METHODS, Trained),
    "shuffled": Shuffled,
    "mean": Mean,
    NO_FRAME: NoFrame,
}
