"""Choosing the next token."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopPLogitsWarper

from .request import Prompt, Settings


@dataclass
class Row:
    """A chain being written. It has its own random numbers, so its batch does not change what it samples."""

    index: int
    chain: int
    prompt: Prompt
    random: Random
    tokens: list[int] = field(default_factory=list)


def next_tokens(logits: Tensor, rows: Sequence[Row], settings: Settings) -> list[int]:
    """One token for each row of `logits`, by the rules of `generate`."""
    logits = logits.float()
    logits[:, settings.slot_id : settings.slot_id + 1] = -torch.inf  # an empty slice if it is past the vocabulary
    if settings.repetition_penalty != 1:
        penalise = RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty))
        for i, row in enumerate(rows):
            seen = list({*row.prompt.ids, *row.tokens} - {settings.slot_id})
            logits[i] = penalise(torch.tensor([seen], device=logits.device), logits[i : i + 1])[0]
    if not settings.do_sample:
        return logits.argmax(-1).tolist()

    candidates = None
    if 0 < settings.top_k < logits.shape[-1]:
        logits, candidates = logits.topk(settings.top_k)
    logits = logits / settings.temperature
    if settings.top_p < 1:
        logits = TopPLogitsWarper(settings.top_p)(None, logits)
    cumulative = logits.softmax(-1).cumsum(-1)
    draws = torch.tensor([[1 - row.random.random()] for row in rows], device=logits.device)  # in (0, 1]
    chosen = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
    return (chosen if candidates is None else candidates.gather(1, chosen))[:, 0].tolist()
