"""The last hidden states of many prompts, in one pass."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..upstream import embed_tokens, input_device
from .architectures import can_pack
from .packed import Packing, after_shared_start, use_packed_attention
from .tree import Change, own_tree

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
        tree, states = own_tree(model, use_packed_attention, *changes), []
        size = max(1, _TOKENS_PER_PASS // max(map(len, rows)))
        for part in (rows[first : first + size] for first in range(0, len(rows), size)):
            embeds = embed_tokens(model, torch.tensor([i for row in part for i in row])).split(list(map(len, part)))
            packing = Packing(after_shared_start(embeds, [row[:-count] for row in part]))
            ends = list(accumulate(len(segment.embeds) for segment in packing.segments))[-len(part) :]
            at = [end - back for end in ends for back in range(count, 0, -1)]
            states.append(packing.hidden_states(tree)[at].unflatten(0, (len(part), count)))
        return torch.cat(states)
