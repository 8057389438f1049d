"""Packed attention, which the engine and the training loss share.

Run the model that `checkpointing_in_eval_mode` yields: `with checkpointing_in_eval_mode(backbone, training) as model`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedModel

from .. import backward
from ..backward import checkpointed_layers, packed_loss, weighted_loss
from ..decoding.packed import can_pack

__all__ = ["can_pack", "checkpointed_layers", "checkpointing_in_eval_mode", "packed_loss", "weighted_loss"]


@contextmanager
def checkpointing_in_eval_mode(backbone: PreTrainedModel, training: bool) -> Iterator[PreTrainedModel]:
    """Yield the model to call so that activation checkpointing, if it is enabled, acts on the frozen backbone."""
    with backward.checkpointing_in_eval_mode(backbone, training):
        yield backbone
