"""Turning prompts, given as embeddings, into new tokens. Nothing here knows of the assistant or the projector."""

from .architectures import check_embeddings
from .generation import generate_from_embeds, refuse_unsupported
from .request import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_MAX_NEW_TOKENS,
    Choices,
    Event,
    Request,
    Settings,
    UnconstrainedReplyError,
    Written,
    portable_defaults,
)
from .scheduler import ENGINES, Engine, open_engine

__all__ = [
    "DEFAULT_BATCH_SIZE",
    "DEFAULT_MAX_NEW_TOKENS",
    "ENGINES",
    "Choices",
    "Engine",
    "Event",
    "Request",
    "Settings",
    "UnconstrainedReplyError",
    "Written",
    "check_embeddings",
    "generate_from_embeds",
    "open_engine",
    "portable_defaults",
    "refuse_unsupported",
]
