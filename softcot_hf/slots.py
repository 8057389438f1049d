"""Between questions and prompts: building a prompt with its slots, and finding the question in one."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .checkpoints.pretrained import SoftCoTPreTrainedModel
from .configuration_softcot import SoftCoTConfig
from .engine.prompts import Prompt
from .methods.interface import Question
from .methods.thought_queue import DeferredThoughts, ThoughtQueue
from .prompting.examples import Turns, unpadded
from .prompting.reader import check_length
from .prompting.template import decode


class SlottedModel(SoftCoTPreTrainedModel):
    """The part of the model that works on prompts as ids. `modeling_softcot` has what it computes from them."""

    def __init__(self, config: SoftCoTConfig) -> None:
        super().__init__(config)
        self._warned_of_plain_prompt = False
        self._thought_queue = ThoughtQueue()

    def prompt_for(
        self,
        question: str,
        earlier_turns: Turns = (),
        num_thoughts: int | None = None,
        *,
        fixed_slots: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """A question's prompt, whose thoughts are computed only when needed. A prompt that cannot work raises now.

        A sketch that needs more slots gets them. With `fixed_slots`, it ends in `...` in their place. `variables`
        go to the chat template.
        """
        return self._prompts_for([(question, earlier_turns)], num_thoughts, fixed_slots, variables)[0]

    @property
    def slot_id(self) -> int:
        assert self.config.slot_id is not None
        return self.config.slot_id

    @property
    def judges_replies(self) -> bool:
        """Whether the method itself gives a confidence, as probes do."""
        return self.method.judges_replies

    def _read(self, input_ids: Tensor, mask: Tensor | None) -> tuple[Sequence[Question], int]:
        """The questions that these prompts hold, and the number of slots."""
        rows = unpadded(input_ids, mask)
        texts, count = self.reader.questions(rows)
        return [self._question(text, row) for text, row in zip(texts, rows, strict=True)], count

    def _question(self, text: str, ids: list[int]) -> Question:
        earlier = self.reader.earlier_in(ids) if self.method.reads_earlier_turns else ""
        return Question(text, ids[: ids.index(self.slot_id)], earlier)

    def _refuse_too_few_slots(self, questions: Sequence[Question], count: int) -> Sequence[Question]:
        """Raise if a sketch does not fit. A caller who fixed the slots would not see that it had lost its end."""
        questions = self.method.count_slots(questions, count)
        if needed := max(question.slots for question in questions):
            raise ValueError(
                f"The sketch of a reply does not fit in {count} slots. Build the prompt with num_thoughts={needed}, or "
                "use `solve`, or `generate` without a cache, which add the slots themselves."
            )
        return questions

    def _thoughts_with_room(
        self, ids: Tensor, mask: Tensor, questions: Sequence[Question], count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The ids and the mask, with any more slots that a row needs, and the thoughts for all the slots in order."""
        method = self.method
        questions = method.count_slots(questions, count)
        if any(question.slots for question in questions):
            thoughts = torch.cat([method.thoughts([own], own.slots or count)[0, 0] for own in questions])
            rows = map(self._with_slots, unpadded(ids, mask), questions)
            padded = self.tokenizer.pad({"input_ids": list(rows)}, return_attention_mask=True, return_tensors="pt")
            ids, mask = padded["input_ids"].to(ids), padded["attention_mask"].to(mask)
        else:
            thoughts = method.thoughts(questions, count)[:, 0]
        check_length(int(mask.sum(1).max()) + 1, self.backbone.config, "backbone")
        return ids, mask, thoughts

    def _with_slots(self, ids: list[int], question: Question) -> list[int]:
        first, more = ids.index(self.slot_id), max(question.slots - ids.count(self.slot_id), 0)
        return [*ids[:first], *[self.slot_id] * more, *ids[first:]]

    def _prompts_for(
        self,
        chats: Sequence[tuple[str, Turns]],
        num_thoughts: int | None,
        fixed_slots: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> list[Prompt]:
        prompts = [Prompt.build(self.tokenizer, text, turns, num_thoughts, variables) for text, turns in chats]
        for prompt in prompts:
            check_length(len(prompt.ids) + 1, self.backbone.config, "backbone")
        if not prompts or not (count := prompts[0].ids.count(self.slot_id)):
            return prompts
        texts = (self.reader.as_in_prompt(text) for text, _ in chats)
        questions: Sequence[Question] = list(map(self._question, texts, (prompt.ids for prompt in prompts)))
        if not fixed_slots:
            with self._thought_queue.lock:  # a server's threads take turns, which bounds the assistant's memory
                questions = self.method.count_slots(questions, count)
        for prompt, question in zip(prompts, questions, strict=True):
            prompt.ids = self._with_slots(prompt.ids, question)
            check_length(len(prompt.ids) + 1, self.backbone.config, "backbone")
            prompt.thoughts = DeferredThoughts(self._thought_queue, self.method, question, question.slots or count)
            if self.judges_replies and not fixed_slots:
                prompt.confidence = partial(self.method.confidence, question)
        return prompts

    def _read_plain_prompts(self, input_ids: Tensor, mask: Tensor) -> list[Question]:
        if not self._warned_of_plain_prompt:
            self._warned_of_plain_prompt = True
            warnings.warn(
                "The prompt has no slots, so all of it is taken as the question and the thoughts go at its end. The "
                "projector was trained on chats: use apply_chat_template, or disable_thoughts() for the bare backbone.",
                stacklevel=4,
            )
        rows = unpadded(input_ids, mask)
        return [Question(decode(self.tokenizer, row, skip_special_tokens=True).strip(), row) for row in rows]
