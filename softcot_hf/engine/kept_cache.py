"""A cache of keys and values that the caller keeps from one call to the next, as in a chat.

transformers assumes that such a cache holds the start of the new prompt. Here it often does not, because only a chat's
last question has the instruction, the frame's offsets and the slots. So a cache notes which embeddings it was filled
from, and is cut back to those that the new prompt still starts with.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel

_NOTED_WIDTH = 8  # entries of each embedding, which tell it from any other
_NO_RECORD: Any = None, None


def cache_among(arguments: dict[str, Any]) -> Cache | None:
    """transformers 5.17 calls it `past_key_values`."""
    return next((arguments[name] for name in ("cache", "past_key_values") if arguments.get(name) is not None), None)


def note_inputs(cache: Cache | None, model: PreTrainedModel, embeds: Tensor, mask: Tensor, start: int = 0) -> None:
    """Record that `model` has read these embeddings into the cache, from the position `start` on."""
    if cache is None:
        return
    reader, noted = getattr(cache, "softcot_inputs", _NO_RECORD)
    if not start:
        cache.softcot_inputs = id(model), _noted(embeds, mask)
    elif reader is not None:
        noted = noted[:, :start]  # the caller may have cropped the cache
        if reader == id(model) and noted.shape[:2] == (len(embeds), start):
            noted = torch.cat([noted, _noted(embeds, mask)], 1)
        cache.softcot_inputs = reader, noted


def cut_to_prompt(cache: Cache, model: PreTrainedModel, embeds: Tensor, mask: Tensor, plain_length: int) -> None:
    """Keep only the start of the cache that this prompt has too. Its last token is left to be read, for the logits.

    A cache that has no record was filled by the bare backbone, which reads the first `plain_length` tokens alike.
    """
    cached, (reader, noted) = int(cache.get_seq_length()), getattr(cache, "softcot_inputs", _NO_RECORD)
    kept = plain_length if reader is None else 0
    if reader == id(model) and len(noted) in (1, len(embeds)):
        length = min(noted.shape[1], embeds.shape[1])
        kept = int((noted[:, :length] == _noted(embeds, mask)[:, :length]).all(2).all(0).cumprod(0).sum())
    kept = min(kept, cached, embeds.shape[1] - 1)
    if 0 < kept < cached and getattr(cache, "is_croppable", False):
        with suppress(RuntimeError, ValueError, AttributeError):  # a sliding window or a recurrent state cannot go back
            cache.crop(kept - cached)
            return
    if kept < cached and isinstance(cache, DynamicCache):
        cache.layers = DynamicCache(config=model.config).layers  # in transformers 5.17, `reset` keeps their length
    elif kept < cached:
        cache.reset()


def _noted(embeds: Tensor, mask: Tensor) -> Tensor:
    return embeds.detach()[..., :_NOTED_WIDTH].float() * mask[..., None].to(embeds.device)
