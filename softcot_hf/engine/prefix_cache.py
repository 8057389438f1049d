"""The keys and values of the starts that prompts have in common, which are computed once and copied from then on."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..prompting.layout import common_start
from .pool import KeyPool, Region
from .request import Request

NEIGHBOURS = 4  # a prompt is compared with so many before it, and so many after it
_MOST_PREFIXES = 4  # a server may have several frames or system prompts in use
_WORTH_A_PASS = 32  # tokens that a further prefix has to add
_LONGEST_GUESS, _LONGEST_WHILE_IDLE = 1024, 4096


@dataclass(eq=False, kw_only=True)
class Prefix(KeyPool):
    """The keys and values of a prompt's start, and the embeddings that they were computed from."""

    embeds: Tensor

    def overlap(self, embeds: Tensor) -> Tensor:
        """How many of its tokens these embeddings start with."""
        return (self.embeds[: len(embeds)] == embeds[: len(self.embeds)]).all(1).cumprod(0).sum()


Match = tuple[Prefix | None, int]  # a prefix, and how many of its tokens a prompt starts with


class PrefixCache:
    """The latest few prefixes. A prompt is matched by its embeddings, because a tuned frame changes those alone."""

    def __init__(self, weights: Any = None) -> None:
        self.weights = weights  # the `weights_state` that its keys and values belong to
        self.kept: list[Prefix] = []  # with the last one used at the end
        self.recent: deque[list[int]] = deque(maxlen=NEIGHBOURS)

    def match(self, packed: PreTrainedModel, request: Request, embeds: Tensor, waiting: Sequence[Request]) -> Match:
        """Return the longest start of a prompt that is kept. What it shares with its neighbours is computed first."""
        prefix, known = self._longest(embeds[:-1])  # the last token is always read, for its logits
        length = self._common_length(request, waiting)
        self.recent.append(request.ids)
        if length < (known + _WORTH_A_PASS if self.kept else 1):
            return prefix, known
        self._add(packed, embeds[:length], prefix, known)
        return self._longest(embeds[:-1])

    def drop_long(self) -> None:
        self.kept = [prefix for prefix in self.kept if len(prefix.embeds) <= _LONGEST_WHILE_IDLE]

    def _common_length(self, request: Request, waiting: Sequence[Request]) -> int:
        """How many of a prompt's first tokens other prompts are likely to have. Slots differ in their thoughts."""
        ids, slot_id = request.ids, request.settings.slot_id
        # Its own repeats do not count, or they would be read in other pieces than it was, and round differently.
        others = [other for other in [*self.recent, *(later.ids for later in waiting)] if other != ids]
        if others or self.kept:
            length = max((len(common_start([ids, other])) for other in others), default=0)
        else:  # the first prompt serves its question's other chains, and is a guess at what later prompts start with
            length = len(ids) if waiting or len(request.seeds) > 1 else _LONGEST_GUESS
        return min(length, ids.index(slot_id) if slot_id in ids else len(ids) - 1)

    def _add(self, packed: PreTrainedModel, embeds: Tensor, origin: Prefix | None, known: int) -> None:
        """Copy a new prefix's first `known` tokens from another, and compute the others."""
        prefix = Prefix(len(embeds), embeds=embeds.clone())
        if origin:
            prefix.copy(origin, [0], [0], [known])
        prefix.read(packed, Region(len(embeds), length=known), embeds[known:])
        # Attention spreads NaN even from masked places, so one prompt's overflow would reach every other.
        if all(part.isfinite().all() for part in prefix.layers[max(prefix.layers)]):
            self.kept = [*self.kept, prefix][-_MOST_PREFIXES:]

    def _longest(self, embeds: Tensor) -> Match:
        if not self.kept:
            return None, 0
        lengths = dict(zip(self.kept, torch.stack([own.overlap(embeds) for own in self.kept]).tolist(), strict=True))
        prefix = max(reversed(lengths), key=lengths.__getitem__)
        self.kept.remove(prefix)
        self.kept.append(prefix)
        return prefix, lengths[prefix]
