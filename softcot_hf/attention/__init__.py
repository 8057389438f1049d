"""Packed attention, which the engine and the training loss share."""

from .architectures import can_pack
from .checkpointing import checkpointed_layers, checkpointing_in_eval_mode
from .loss import packed_loss, packs_loss, weighted_loss

__all__ = [
    "can_pack",
    "checkpointed_layers",
    "checkpointing_in_eval_mode",
    "packed_loss",
    "packs_loss",
    "weighted_loss",
]
