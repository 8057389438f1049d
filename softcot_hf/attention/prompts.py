"""The keys and values of what comes before the first slot, which are the same in every epoch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..upstream import embed_tokens
from .packed import KeyValues, Packing, after_shared_start, use_packed_attention
from .tree import own_tree

DEFAULT_BUDGET_BYTES = 2 * 2**30
_TOKENS_PER_PASS = 1024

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
    tree, cache = own_tree(backbone, use_packed_attention), Prompts()
    distinct = [prompt for prompt in dict.fromkeys(map(tuple, prompts)) if prompt]
    size = max(1, _TOKENS_PER_PASS // max(map(len, distinct), default=1))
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
