"""Reading many prompts in one pass, for their last hidden states or for their keys and values."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..upstream import embed_tokens, input_device
from .attention import KeyValues, Packing, Segment, shared_length
from .kernels import inference_copy
from .spans import rows_run_together

DEFAULT_BUDGET_BYTES = 2 * 2**30
_STATE_TOKENS_PER_PASS = {False: 2048, True: 32768}  # on a CPU and elsewhere; these bound the activations
_CACHED_TOKENS_PER_PASS = 1024

Rows = Sequence[Sequence[int]]
Prompts = dict[tuple[int, ...], list[KeyValues]]  # a prompt's ids -> the keys and values of its parts, in order


def questions_at_a_time(device: torch.device) -> int:
    """How many questions an assistant reads at once. A CPU gains nothing from more, and the first answer would wait."""
    return 256 if rows_run_together(device) else 32


@torch.no_grad()
def last_states(model: PreTrainedModel, rows: Rows, count: int) -> Tensor:
    """Run a model without its head, on packed rows whose shared start is computed once, with the fastest layers.

    Args:
        model: A causal language model that `can_pack`.
        rows: Each prompt's ids.
        count: How many states to return, from the end of each prompt.

    Returns:
        The last hidden states, `[len(rows), count, hidden]`.
    """
    device = input_device(model)
    with torch.autocast(device.type, enabled=False):
        packed, states = inference_copy(model), []
        for batch in _batches(rows, _STATE_TOKENS_PER_PASS[rows_run_together(device)]):
            embeds = embed_tokens(model, torch.tensor([i for row in batch for i in row])).split(list(map(len, batch)))
            packing = Packing(_segments(embeds, [row[:-count] for row in batch]))
            ends = list(accumulate(len(segment.embeds) for segment in packing.segments))[-len(batch) :]
            indices = [index for end in ends for index in range(end - count, end)]
            states.append(packing.hidden_states(packed, indices).unflatten(0, (len(batch), count)))
        return torch.cat(states)


@torch.no_grad()
def read_prompts(packed: PreTrainedModel, embeds: Sequence[Tensor], ids: Rows) -> list[list[KeyValues]]:
    """Return each prompt's keys and values, in parts, from one pass that computes their shared start once."""
    segments = _segments(embeds, ids)
    filled = [segment for segment in segments if len(segment.embeds)]
    for segment in filled:
        segment.keep = {} if segment.keep is None else segment.keep
    if filled:
        Packing(filled).hidden_states(packed)
    return [[*segment.past, *filter(None, [segment.keep])] for segment in segments[-len(ids) :]]


def cache_prompts(backbone: PreTrainedModel, prompts: Rows, budget_bytes: int) -> Prompts:
    """Read prompts in order, in batches that depend on nothing else, until the next would not fit in the budget.

    The rounding of a batch depends on its rows. A cache that filled as training went would hold other numbers after a
    resume, whereas this one holds the same.
    """
    packed, cache = inference_copy(backbone), Prompts()
    distinct = [prompt for prompt in dict.fromkeys(map(tuple, prompts)) if prompt]
    for batch in _batches(distinct, _CACHED_TOKENS_PER_PASS):
        read = read_prompts(packed, [embed_tokens(backbone, torch.tensor(prompt)) for prompt in batch], batch)
        parts = {id(part): part for prompt_parts in read for part in prompt_parts}.values()
        budget_bytes -= sum(keys.nbytes + values.nbytes for part in parts for keys, values in part.values())
        if budget_bytes < 0:
            break
        for part in parts:  # a view may keep the queries of a fused projection alive
            part |= {layer: (keys.clone(), values.clone()) for layer, (keys, values) in part.items()}
        cache |= zip(map(tuple, batch), read, strict=True)
    return cache


def _batches(rows: Rows, max_tokens: int) -> Iterator[Rows]:
    size = max(1, max_tokens // max(map(len, rows), default=1))
    return (rows[first : first + size] for first in range(0, len(rows), size))


def _segments(embeds: Sequence[Tensor], ids: Rows) -> list[Segment]:
    """Return a segment for any start that all of `ids` share, then one for the rest of each row."""
    length = shared_length(ids) if len(ids) > 1 else 0
    start: KeyValues = {}
    rests = [Segment(row[length:], length, [start] if length else []) for row in embeds]
    return [Segment(embeds[0][:length], keep=start), *rests] if length else rests
