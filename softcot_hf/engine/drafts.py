"""Guessing a chain's next tokens from its own prompt and reply.

A step on a few tokens costs little more than a step on one, because it reads the weights once. So when one chain runs
alone, its guesses go in with its last token, and those that the model would have chosen anyway are kept.
"""

import torch
from transformers import PreTrainedModel

from .decoder import Chain

_MOST_TOKENS = 3
_MATCHES = (3, 2)  # how many of the last tokens must have stood together before


def drafts_are_exact(model: PreTrainedModel) -> bool:
    """With fewer bits, a step on several tokens rounds differently enough to change the reply."""
    return model.dtype in (torch.float32, torch.float64) and not getattr(model, "is_quantized", False)


def look_up_draft(chain: Chain) -> list[int]:
    """What followed the last time that the chain's latest tokens occurred."""
    request, text = chain.request, [*chain.request.ids, *chain.tokens]
    ends = [end for end in range(len(text) - 1, 1, -1) if text[end - 1] == text[-1]]
    for size in _MATCHES:
        for end in ends:
            if end >= size and text[end - size : end] == text[-size:]:
                draft = text[end : end + min(_MOST_TOKENS, request.max_new_tokens - len(chain.tokens) - 1)]
                return draft[: draft.index(request.settings.slot_id)] if request.settings.slot_id in draft else draft
    return []
