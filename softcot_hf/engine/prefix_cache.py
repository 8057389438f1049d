"""The keys and values of the starts that prompts have in common, which are computed once and copied from then on."""

from collections import deque
from collections.abc import Sequence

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

Match = tuple[KeyPool | None, int]  # a prefix, and how many of its tokens a prompt starts with


class PrefixCache:
    """The latest few prefixes. A prompt is matched by its embeddings, because a tuned frame changes those alone."""

    def __init__(self) -> None:
        self.embeds: dict[KeyPool, Tensor] = {}  # of each prefix, with the last one used at the end
        self.recent: deque[list[int]] = deque(maxlen=NEIGHBOURS)

    def match(self, packed: PreTrainedModel, request: Request, embeds: Tensor, waiting: Sequence[Request]) -> Match:
        """Return the longest start of a prompt that is held. What it shares with its neighbours is computed first."""
        prefix, known = self._longest(embeds[:-1])  # the last token is always read, for its logits
        ids, slot_id, least = request.ids, request.settings.slot_id, known + _WORTH_A_PASS if self.embeds else 1
        others = [other for other in [*self.recent, *(own.ids for own in waiting)] if other is not ids]
        self.recent.append(ids)
        common = max((len(common_start([ids, other])) for other in others), default=0)
        if not others and not self.embeds and (waiting or len(request.seeds) > 1):  # all the chains are one question's
            common = len(ids)
        common = min(common, ids.index(slot_id) if slot_id in ids else len(ids) - 1)  # slots differ in their thoughts
        if common >= least:
            self.add(packed, embeds[:common], prefix, 0, known)
            return self._longest(embeds[:-1])
        return prefix, known

    def guess(self, packed: PreTrainedModel, embeds: Tensor, pool: KeyPool, region: Region) -> None:
        """If there is no prefix yet, keep the start of a prompt that has just been read, for those that come later."""
        if not self.embeds:
            self.add(packed, embeds[:_LONGEST_GUESS], pool, region.start, min(len(embeds), _LONGEST_GUESS))

    def add(self, packed: PreTrainedModel, embeds: Tensor, origin: KeyPool | None, start: int, known: int) -> None:
        """Copy a new prefix's first `known` tokens from `start` in another pool, and compute the others."""
        prefix = KeyPool(len(embeds))
        if origin:
            prefix.copy(origin, [start], [0], [known])
        prefix.read(packed, Region(len(embeds), length=known), embeds[known:])
        # Attention spreads NaN even from masked places, so one prompt's overflow would reach every other.
        if all(part.isfinite().all() for part in prefix.layers[max(prefix.layers)]):
            self.embeds = dict([*self.embeds.items(), (prefix, embeds.clone())][-_MOST_PREFIXES:])

    def drop_long(self) -> None:
        self.embeds = {prefix: own for prefix, own in self.embeds.items() if len(own) <= _LONGEST_WHILE_IDLE}

    def _longest(self, embeds: Tensor) -> Match:
        if not self.embeds:
            return None, 0
        equal = ((own[: len(embeds)] == embeds[: len(own)]).all(1) for own in self.embeds.values())
        lengths = dict(zip(self.embeds, torch.stack([own.cumprod(0).sum() for own in equal]).tolist(), strict=True))
        prefix = max(reversed(lengths), key=lengths.__getitem__)
        self.embeds[prefix] = self.embeds.pop(prefix)
        return prefix, lengths[prefix]
