"""Continuous batching: a finished chain leaves the batch at once, and a waiting one takes its place."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..attention import can_pack
from ..attention.packed import Segment, key_values, shared_length, use_packed_attention
from ..attention.tree import own_tree
from ..upstream import embed_tokens
from .cache import RowCache, Step
from .decoder import LocalDecoder
from .kernels import use_fast_linears
from .sampling import next_tokens
from .settings import Settings

_PROMPT_TOKENS_PER_STEP = 1024  # bounds the activations of a step


class ContinuousDecoder(LocalDecoder):
    """Row i of the cache belongs to `running[i]`."""

    cache: RowCache | None = None
    tree: PreTrainedModel | None = None

    def accepts(self, settings: Settings) -> bool:
        return can_pack(self.model) and not settings.beyond_sampling()

    def release(self) -> None:
        self.cache = self.tree = None

    @torch.inference_mode()
    def advance(self) -> None:
        cache = self.cache = self.cache or self._start()
        self._drop_stopped(cache)
        if cache.capacity < self.batch_size:
            wanted = len(self.running) + sum(map(len, self.waiting))
            cache.capacity = max(cache.capacity, min(wanted, self.batch_size))

        step = Step(cache=cache, last_tokens=self._embed([chain.tokens[-1] for chain in self.running]))
        end = len(self.running)
        logits_at = list(range(end))
        sources = logits_at.copy()  # the row of logits that each chain samples from
        copies = []  # how many chains start from each of the step's prompts
        while self._has_room() and end < cache.capacity + _PROMPT_TOKENS_PER_STEP:
            if admitted := self.admit(self.batch_size):
                chains, embeds = admitted
                if written := chains[0].tokens:  # it ran before, until memory ran out
                    embeds = torch.cat([embeds.to(step.last_tokens), self._embed(written)])
                step.segments.append(cache.segment(embeds.to(step.last_tokens)))
                copies.append(len(chains))
                sources += [len(logits_at)] * len(chains)
                end += len(step.segments[-1].embeds)
                logits_at.append(end - 1)
        if not self.running:
            return

        logits = step.run(self.tree, logits_at)
        tokens = next_tokens(logits[sources] if copies else logits, self.running)
        self.events += [chain.write([token]) for chain, token in zip(self.running, tokens, strict=True)]
        cache.lengths = [length + 1 for length in cache.lengths]
        for prompt, count in zip(step.segments, copies, strict=True):
            cache.add(prompt, count)

    def _has_room(self) -> bool:
        """Whether the first waiting group fits. Its chains start together, so that their prompt is run once."""
        return bool(self.waiting) and len(self.running) + min(len(self.waiting[0]), self.batch_size) <= self.batch_size

    def _drop_stopped(self, cache: RowCache) -> None:
        for row in reversed(range(len(self.running))):
            if self.running[row].stopped:
                cache.remove(row)
                self.running[row] = self.running[-1]
                self.running.pop()

    def _embed(self, ids: list[int]) -> Tensor:
        return embed_tokens(self.model, torch.tensor(ids, dtype=torch.long))

    def _start(self) -> RowCache:
        """An empty cache, with the common start of the waiting prompts already computed."""
        self.tree = own_tree(self.model, use_packed_attention, use_fast_linears)
        requests = [group[0].request for group in self.waiting]
        ids = requests[0].ids[: shared_length([request.ids[:-1] for request in requests])]
        if (slot_id := requests[0].settings.slot_id) in ids:  # slots have the same id, but different thoughts
            ids = ids[: ids.index(slot_id)]
        embeds = self._embed(ids)
        return RowCache(embeds, *key_values(own_tree(self.model, use_packed_attention), [Segment(embeds)]))
