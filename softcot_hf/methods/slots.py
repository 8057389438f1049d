"""Reading the ids that `forward` and `generate` are given: their questions, and the slots that the thoughts fill."""

import warnings
from collections.abc import Sequence
from weakref import WeakSet

import torch
from torch import Tensor

from ..prompting.examples import IGNORED, padded, unpadded
from ..prompting.reader import check_length
from ..prompting.template import decode
from ..upstream import on_host
from .interface import Inputs, Method, Question

_warned: WeakSet[Method] = WeakSet()  # of a prompt without slots
_NO_SLOTS_FOR_THOUGHTS = "`thoughts` need slots to fill. Here the prompt has none, or the thoughts are disabled."


def read_inputs(
    method: Method, input_ids: Tensor, mask: Tensor | None, labels: Tensor | None, cached: int, with_thoughts: bool
) -> Inputs:
    """Check a batch that follows `cached` tokens. That is done on the host, so that no device is waited for later."""
    ids, shape = on_host(input_ids), (len(input_ids), cached + input_ids.shape[1])
    mask = ids.new_ones(shape) if mask is None else on_host(mask)
    if mask.shape != shape:
        raise ValueError("attention_mask must be [batch, length], and cover any cached tokens too.")
    inputs = Inputs(ids, mask_in_use(method, ids, mask[:, cached:], with_thoughts), mask[:, :cached])
    check_length(int((inputs.cached_mask.sum(1) + inputs.mask.sum(1)).max()), method.frozen.backbone.config, "backbone")

    slots, padding = ids == method.layout.slot_id, inputs.mask == 0
    if labels is not None:  # padding neither predicts nor is predicted
        inputs.labels = on_host(labels).masked_fill(slots | padding | padding.roll(1, 1), IGNORED)
    # A method that needs slots must have them, unless the input continues a cache.
    if with_thoughts and (slots.any() or (method.needs_slots and not cached)):
        inputs.questions, inputs.count = read_questions(method, unpadded(ids, inputs.mask))
    return inputs


def mask_in_use(method: Method, ids: Tensor, mask: Tensor, with_thoughts: bool) -> Tensor:
    """The mask, without the slots that get no thought. A prompt that has other settings than the model's is refused."""
    slots = (ids == method.layout.slot_id) & mask.bool()
    if not with_thoughts:
        return mask * ~slots
    method.layout.refuse_stored_form(ids, mask)
    count = int(slots[0].sum())
    surplus = count - _slots_meant(method, count)
    if surplus < 0 and not method.has_curriculum:  # whose earlier stages have fewer
        raise ValueError(
            f"The model is set to {method.config.num_thoughts} thoughts, and these input_ids have the "
            f"{count} slots of its folder's tokenizer. Build them with `model.tokenizer`."
        )
    return mask * ~(slots & (slots.cumsum(1) <= surplus))


def read_questions(method: Method, rows: list[list[int]]) -> tuple[Sequence[Question], int]:
    """The questions that these unpadded prompts hold, and the number of slots."""
    texts, count = method.layout.questions(rows)
    return [question_in(method, row, text) for row, text in zip(rows, texts, strict=True)], count


def question_in(method: Method, ids: list[int], text: str) -> Question:
    earlier = method.layout.earlier_in(ids) if method.reads_earlier_turns else ""
    return Question(text, ids[: ids.index(method.layout.slot_id)], earlier)


def refuse_too_few_slots(method: Method, questions: Sequence[Question], count: int) -> None:
    """Raise if a question's thoughts do not fit. A caller who fixed the slots would not see that some were lost."""
    if needed := max(question.slots for question in method.count_slots(questions, count)):
        raise ValueError(
            f"The thoughts of a question do not fit in {count} slots. Build the prompt with num_thoughts={needed}, or "
            "use `solve` or `generate`, which add the slots themselves."
        )


def fill_slots(
    method: Method, prompt: Tensor, mask: Tensor, thoughts: Tensor | None, with_thoughts: bool, is_continued: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """For `generate`, the ids with the slots that are to be filled, their mask, and the thoughts, unless given.

    `is_continued` says that a cache holds some tokens already.
    """
    layout, given_rows = method.layout, unpadded(prompt, mask)
    check_length(max(map(len, given_rows)) + 1, method.frozen.backbone.config, "backbone")
    if with_thoughts:
        layout.refuse_stored_form(prompt, mask)
    if with_thoughts and (method.config.num_thoughts or any(layout.slot_id in row for row in given_rows)):
        if is_continued and layout.slot_id not in given_rows[0]:
            raise ValueError("A `cache` (`past_key_values`) needs the whole prompt as input_ids, with its slots.")
        rows, thoughts = _rows_and_thoughts(method, given_rows, thoughts)
    elif thoughts is not None:
        raise ValueError(_NO_SLOTS_FOR_THOUGHTS)
    else:
        rows = [[token for token in row if token != layout.slot_id] for row in given_rows]

    # Decoding needs the padding on the left. But a cache may hold a start that the padding comes after.
    if is_continued and rows == given_rows:
        return prompt, mask.long(), thoughts
    ids, mask = padded(rows, layout.tokenizer.pad_token_id, prompt.shape[1])
    return ids.to(prompt.device), mask.to(prompt.device), thoughts


def _rows_and_thoughts(method: Method, rows: list[list[int]], given: Tensor | None) -> tuple[list[list[int]], Tensor]:
    """The unpadded prompts with the slots that they need, and the thoughts for all those slots in order."""
    layout = method.layout
    if any(layout.slot_id in row for row in rows):
        questions, count = read_questions(method, rows)
    else:
        if method not in _warned:
            _warned.add(method)
            warnings.warn(
                "The prompt has no slots, so all of it is taken as the question and the thoughts go at its end. The "
                "projector was trained on chats: use apply_chat_template, or disable_thoughts() for the bare backbone.",
                stacklevel=5,
            )
        questions = [Question(decode(layout.tokenizer, row, skip_special_tokens=True).strip(), row) for row in rows]
        count = method.config.num_thoughts + method.num_markers if given is None else given.shape[-2]
        rows = [[*row, layout.slot_id] for row in rows]

    if given is not None:
        return [with_slots(method, row, count) for row in rows], checked_thoughts(given, len(rows), count, method.width)
    count = _slots_meant(method, count)
    questions = method.count_slots(questions, count)
    rows = [with_slots(method, row, own.slots or count) for row, own in zip(rows, questions, strict=True)]
    if any(question.slots for question in questions):
        return rows, torch.cat([method.thoughts([own], own.slots or count)[0, 0] for own in questions])
    return rows, method.thoughts(questions, count)[:, 0]


def with_slots(method: Method, ids: list[int], count: int) -> list[int]:
    """The prompt with `count` slots in place of its own. It must leave the backbone room for a reply."""
    slot_id = method.layout.slot_id
    first = ids.index(slot_id)
    ids = [*ids[:first], *[slot_id] * count, *ids[first + ids.count(slot_id) :]]
    check_length(len(ids) + 1, method.frozen.backbone.config, "backbone")
    return ids


def checked_thoughts(thoughts: Tensor, rows: int, count: int, width: int) -> Tensor:
    """A caller's thoughts as `[rows, count, width]`. One set of them serves every row."""
    if not count:
        raise ValueError(_NO_SLOTS_FOR_THOUGHTS)
    if not isinstance(thoughts, Tensor):
        raise TypeError(f"thoughts must be a tensor, not a {type(thoughts).__name__}.")
    if thoughts.shape not in ((rows, count, width), (1, count, width), (count, width)):
        raise ValueError(
            f"thoughts must have the shape [batch, slots, hidden], which is {[rows, count, width]} for these "
            f"input_ids, not {list(thoughts.shape)}. `apply_chat_template(..., num_thoughts=N)` gives N slots."
        )
    return thoughts.expand(rows, -1, -1)


def _slots_meant(method: Method, count: int) -> int:
    """A tokenizer from the model's folder writes the stored number of slots, which stands for the model's own."""
    is_stored = 0 < count == method.layout.stored_slots
    return method.config.num_thoughts + method.num_markers if is_stored and method.config.num_thoughts else count
