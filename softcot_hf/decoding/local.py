"""Decoding on this machine."""

import warnings
from collections.abc import Sequence

from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from transformers import PreTrainedModel

from .continuous import decode_continuously
from .packed import can_pack
from .request import Finished, Prompt, Settings
from .stock import decode_in_batches


def decode_locally(
    backbone: PreTrainedModel, prompts: Sequence[Prompt], settings: Settings, batch_size: int
) -> Finished:
    """Decode by the fastest way that is right. Out of memory, go on with half the batch."""
    decode = decode_continuously if can_pack(backbone) and not settings.beyond_sampling() else decode_in_batches
    pending = dict(enumerate(prompts))
    while pending:
        indices = list(pending)
        batch_size = min(batch_size, sum(len(prompt.seeds) for prompt in pending.values()))
        try:
            for i, chains in decode(backbone, list(pending.values()), settings, batch_size):
                del pending[indices[i]]
                yield indices[i], chains
        except RuntimeError as error:
            if batch_size == 1 or not should_reduce_batch_size(error):
                raise
            batch_size //= 2
            warnings.warn(f"Out of memory: going on with batch_size={batch_size}.", stacklevel=2)
        if pending:  # outside the handler, whose traceback holds the failed batch's tensors
            clear_device_cache(garbage_collection=True)
