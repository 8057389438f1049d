"""Putting thoughts in the slots of a prompt."""

from torch import Tensor
from transformers import PreTrainedModel

from ..upstream import embed_tokens


def embed_with_thoughts(
    language_model: PreTrainedModel,
    input_ids: Tensor,
    slot_id: int,
    thoughts: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """`[batch, length, hidden]`: the embeddings of `input_ids`, with `thoughts` in the slots' places."""
    slots = input_ids == slot_id
    # The slot has no row in the table, so any id stands in for the look-up.
    embeds = embed_tokens(language_model, input_ids.masked_fill(slots, 0))
    if thoughts is None:
        return embeds
    if attention_mask is not None:
        slots = slots & attention_mask.bool()
    return embeds.masked_scatter(slots[..., None].to(embeds.device), thoughts.to(embeds))
