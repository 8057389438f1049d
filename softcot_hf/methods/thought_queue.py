"""Prompts whose thoughts are computed when their turn comes, together with those of the prompts that follow."""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..engine.prefill import questions_at_a_time
from ..engine.prompts import Prompt
from ..prompting.examples import Turns
from ..prompting.reader import check_length
from ..upstream import input_device
from .interface import Method, Question
from .slots import question_in, with_slots


class ThoughtQueue:
    """The prompts that have been built and not yet read, oldest first. One that is dropped leaves the queue."""

    def __init__(self) -> None:
        self.waiting: WeakValueDictionary[int, DeferredThoughts] = WeakValueDictionary()
        self.numbers, self.lock = count(), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a copy of the model has no prompts


class DeferredThoughts:
    """Calling it gives one prompt's thoughts, `[sets, count, hidden]`."""

    def __init__(self, queue: ThoughtQueue, method: Method, question: Question, count: int) -> None:
        method.check(question, count)
        self.queue, self.method, self.question, self.count = queue, method, question, count
        self.ready: Tensor | None = None
        with queue.lock:
            self.number = next(queue.numbers)
            queue.waiting[self.number] = self

    def __call__(self) -> Tensor:
        if (thoughts := self.ready) is not None:
            self.ready = None
            return thoughts
        most = questions_at_a_time(input_device(self.method.frozen.backbone))
        with self.queue.lock:
            self.queue.waiting.pop(self.number, None)
            following = map(self.queue.waiting.get, range(self.number + 1, self.number + most))
            others = [other for other in following if other and self._goes_with(other)]
            for other in others:
                del self.queue.waiting[other.number]
        own, *following_thoughts = self.method.thoughts([deferred.question for deferred in (self, *others)], self.count)
        for other, thoughts in zip(others, following_thoughts, strict=True):
            other.ready = thoughts.clone()
        return own

    def _goes_with(self, other: "DeferredThoughts") -> bool:
        alike = (other.method, other.count) == (self.method, self.count)
        return alike and self.method.reads_in_batches and not torch.is_grad_enabled()


def build_prompts(
    method: Method,
    queue: ThoughtQueue,
    chats: Sequence[tuple[str, Turns]],
    num_thoughts: int | None,
    fixed_slots: bool = False,
    variables: Mapping[str, Any] | None = None,
) -> list[Prompt]:
    """What `SoftCoTForCausalLM.prompt_for` gives, for each question and its earlier turns."""
    layout = method.layout
    layout.refresh()
    prompts = [Prompt.build(layout.tokenizer, text, turns, num_thoughts, variables) for text, turns in chats]
    for prompt in prompts:
        check_length(len(prompt.ids) + 1, method.frozen.backbone.config, "backbone")
    if not prompts or not (slots := prompts[0].ids.count(layout.slot_id)):
        return prompts

    pairs = zip(prompts, (layout.as_in_prompt(text) for text, _ in chats), strict=True)
    questions: Sequence[Question] = [question_in(method, prompt.ids, text) for prompt, text in pairs]
    if not fixed_slots:
        with queue.lock:  # a server's threads take turns, which bounds the assistant's memory
            questions = method.count_slots(questions, slots)
    for prompt, question in zip(prompts, questions, strict=True):
        prompt.ids = with_slots(method, prompt.ids, question.slots or slots)
        prompt.thoughts = DeferredThoughts(queue, method, question, question.slots or slots)
        if method.judges_replies and not fixed_slots:
            prompt.confidence = partial(method.confidence, question)
    return prompts
