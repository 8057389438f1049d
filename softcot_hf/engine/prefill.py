"""Reading many prompts in one pass, for their last states or for their keys and values."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..upstream import embed_tokens, input_device
from .architectures import can_pack
from .attention import KeyValues, Packing, after_shared_start, use_packed_attention
from .module_copies import Change, module_copy

_TOKENS_PER_PASS = 2048  # bounds the activations


@torch.no_grad()
def last_states(model: PreTrainedModel, rows: Sequence[Sequence[int]], count: int, *changes: Change) -> Tensor:
    """Run a model without its head, with the rows packed and their shared start computed once.

    Args:
        model: A causal language model.
        rows: Each prompt's ids.
        count: How many states to give, from the end of each prompt.
        *changes: For the model's tree, such as faster kernels.

    Returns:
        `[len(rows), count, hidden]`.
    """
    device = input_device(model)
    with torch.autocast(device.type, enabled=False):
        if not can_pack(model):
            outputs = (model.base_model(input_ids=torch.tensor([row], device=device), use_cache=False) for row in rows)
            return torch.cat([output.last_hidden_state[:, -count:] for output in outputs])
        tree, states = module_copy(model, use_packed_attention, *changes), []
        size = max(1, _TOKENS_PER_PASS // max(map(len, rows)))
        for part in (rows[first : first + size] for first in range(0, len(rows), size)):
            embeds = embed_tokens(model, torch.tensor([i for row in part for i in row])).split(list(map(len, part)))
            packing = Packing(after_shared_start(embeds, [row[:-count] for row in part]))
            ends = list(accumulate(len(segment.embeds) for segment in packing.segments))[-len(part) :]
            at = [end - back for end in ends for back in range(count, 0, -1)]
            states.append(packing.hidden_states(tree)[at].unflatten(0, (len(part), count)))
        return torch.cat(states)


DEFAULT_BUDGET_BYTES = 2 * 2**30
_PROMPT_TOKENS_PER_PASS = 1024

Prompts = dict[tuple[int, ...], list[KeyValues]]  # a prompt's ids -> the keys and values of its parts, in order


@torch.no_grad()
def read_prompts(
    tree: PreTrainedModel, embeds: Sequence[Tensor], ids: Sequence[Sequence[int]]
) -> list[list[KeyValues]]:
    """Each prompt's keys and values, from one pass in which their shared start is computed once."""
    segments = after_shared_start(embeds, ids)
    for segment in (filled := [segment for segment in segments if len(segment.embeds)]):
        segment.keep = {} if segment.keep is None else segment.keep
    if filled:
        Packing(filled).hidden_states(tree)
    return [[*segment.past, *filter(None, [segment.keep])] for segment in segments[-len(ids) :]]


def cache_prompts(backbone: PreTrainedModel, prompts: Sequence[Sequence[int]], budget_bytes: int) -> Prompts:
    """Read prompts in order, in batches that depend on nothing else, until the next would not fit in the budget.

    The rounding of a batch depends on its rows. So a cache that filled as training went would hold other numbers after
    a resume, and this one holds the same.
    """
    tree, cache = module_copy(backbone, use_packed_attention), Prompts()
    distinct = [prompt for prompt in dict.fromkeys(map(tuple, prompts)) if prompt]
    size = max(1, _PROMPT_TOKENS_PER_PASS // max(map(len, distinct), default=1))
    for part in (distinct[first : first + size] for first in range(0, len(distinct), size)):
        read = read_prompts(tree, [embed_tokens(backbone, torch.tensor(prompt)) for prompt in part], part)
        pieces = {id(piece): piece for own in read for piece in own}.values()
        budget_bytes -= sum(keys.nbytes + values.nbytes for piece in pieces for keys, values in piece.values())
        if budget_bytes < 0:
            break
        for piece in pieces:  # a view may keep the queries of a fused projection alive
            piece |= {layer: (keys.contiguous(), values.contiguous()) for layer, (keys, values) in piece.items()}
        cache |= zip(part, read, strict=True)
    return cache
