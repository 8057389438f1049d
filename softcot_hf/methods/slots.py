"""The slots of a prompt: which question they are for, and how many of them there must be."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from ..engine.prompts import Prompt
from ..prompting.examples import Turns, unpadded
from ..prompting.reader import check_length
from ..prompting.template import decode
from .interface import Method, Question
from .thought_queue import DeferredThoughts, ThoughtQueue

_warned: WeakSet[Method] = WeakSet()  # of a prompt without slots


def read_questions(method: Method, input_ids: Tensor, mask: Tensor | None) -> tuple[Sequence[Question], int]:
    """The questions that these prompts hold, and the number of slots."""
    rows = unpadded(input_ids, mask)
    texts, count = method.layout.questions(rows)
    return [_question(method, text, row) for text, row in zip(texts, rows, strict=True)], count


def refuse_too_few_slots(method: Method, questions: Sequence[Question], count: int) -> None:
    """Raise if a question's thoughts do not fit. A caller who fixed the slots would not see that some were lost."""
    if needed := max(question.slots for question in method.count_slots(questions, count)):
        raise ValueError(
            f"The thoughts of a question do not fit in {count} slots. Build the prompt with num_thoughts={needed}, or "
            "use `solve` or `generate`, which add the slots themselves."
        )


def build_prompts(
    method: Method,
    queue: ThoughtQueue,
    chats: Sequence[tuple[str, Turns]],
    num_thoughts: int | None,
    fixed_slots: bool = False,
    variables: Mapping[str, Any] | None = None,
) -> list[Prompt]:
    """What `SoftCoTForCausalLM.prompt_for` gives, for each question and its earlier turns."""
    layout, config = method.layout, method.frozen.backbone.config
    layout.refresh()
    prompts = [Prompt.build(layout.tokenizer, text, turns, num_thoughts, variables) for text, turns in chats]
    for prompt in prompts:
        check_length(len(prompt.ids) + 1, config, "backbone")
    if not prompts or not (count := prompts[0].ids.count(layout.slot_id)):
        return prompts

    pairs = zip(chats, prompts, strict=True)
    questions: Sequence[Question] = [_question(method, layout.as_in_prompt(text), own.ids) for (text, _), own in pairs]
    if not fixed_slots:
        with queue.lock:  # a server's threads take turns, which bounds the assistant's memory
            questions = method.count_slots(questions, count)
    for prompt, question in zip(prompts, questions, strict=True):
        prompt.ids = _with_slots(prompt.ids, layout.slot_id, question.slots or count)
        check_length(len(prompt.ids) + 1, config, "backbone")
        prompt.thoughts = DeferredThoughts(queue, method, question, question.slots or count)
        if method.judges_replies(method.config) and not fixed_slots:
            prompt.confidence = partial(method.confidence, question)
    return prompts


def fill_slots(
    method: Method, rows: list[list[int]], count: int | None, given: Tensor | None
) -> tuple[list[list[int]], Tensor]:
    """For `generate`, give unpadded prompts the slots that they need, and compute their thoughts unless `given`.

    Each gets `count` slots, or else keeps its own. Returns the rows, and the thoughts for all their slots in order.
    """
    layout, slot_id = method.layout, method.layout.slot_id
    if any(slot_id in row for row in rows):
        texts, own_count = layout.questions(rows)
        questions: Sequence[Question] = [_question(method, text, row) for text, row in zip(texts, rows, strict=True)]
    else:
        if method not in _warned:
            _warned.add(method)
            warnings.warn(
                "The prompt has no slots, so all of it is taken as the question and the thoughts go at its end. The "
                "projector was trained on chats: use apply_chat_template, or disable_thoughts() for the bare backbone.",
                stacklevel=4,
            )
        questions = [Question(decode(layout.tokenizer, row, skip_special_tokens=True).strip(), row) for row in rows]
        own_count = method.config.num_thoughts + method.num_markers if given is None else given.shape[-2]
        rows = [[*row, *[slot_id] * own_count] for row in rows]

    count = count or own_count
    questions = method.count_slots(questions, count) if given is None else questions
    if given is not None:
        thoughts = checked_thoughts(given, len(rows), count, method.width)
    elif any(question.slots for question in questions):
        thoughts = torch.cat([method.thoughts([own], own.slots or count)[0, 0] for own in questions])
    else:
        thoughts = method.thoughts(questions, count)[:, 0]
    return [_with_slots(row, slot_id, own.slots or count) for row, own in zip(rows, questions, strict=True)], thoughts


def checked_thoughts(thoughts: Tensor, rows: int, count: int, width: int) -> Tensor:
    """A caller's thoughts as `[rows, count, width]`. One set of them serves every row."""
    if not isinstance(thoughts, Tensor):
        raise TypeError(f"thoughts must be a tensor, not a {type(thoughts).__name__}.")
    if thoughts.shape not in ((rows, count, width), (1, count, width), (count, width)):
        raise ValueError(
            f"thoughts must have the shape [batch, slots, hidden], which is {[rows, count, width]} for these "
            f"input_ids, not {list(thoughts.shape)}. `apply_chat_template(..., num_thoughts=N)` gives N slots."
        )
    return thoughts.expand(rows, -1, -1)


def _question(method: Method, text: str, ids: list[int]) -> Question:
    earlier = method.layout.earlier_in(ids) if method.reads_earlier_turns else ""
    return Question(text, ids[: ids.index(method.layout.slot_id)], earlier)


def _with_slots(ids: list[int], slot_id: int, count: int) -> list[int]:
    first = ids.index(slot_id)
    return [*ids[:first], *[slot_id] * count, *ids[first + ids.count(slot_id) :]]
