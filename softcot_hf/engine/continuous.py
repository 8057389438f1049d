"""Continuous batching: a finished chain leaves the batch at once, and a waiting one takes its place.

A step on a few tokens costs little more than a step on one, because it reads the weights once. So when one chain runs
alone, its guesses go in with its last token, and those that the model would have chosen anyway are kept.
"""

from functools import cached_property
from itertools import islice

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..upstream import embed_tokens
from . import attention as batched
from .architectures import can_pack, tell_of_slow_path
from .attention import Segment, key_values, shared_length, use_packed_attention
from .cache import RowCache, Step
from .decoder import LocalDecoder, RunningChain, next_tokens
from .kernels import use_fast_linears, use_lean_layers
from .module_copies import module_copy
from .request import Settings

_PROMPT_TOKENS_PER_STEP = 1024  # bounds the activations of a step
_LONG_PREFIX = 64  # tokens, above which a copy for each row costs a CPU more than the extra kernels of sharing one


class ContinuousDecoder(LocalDecoder):
    """Row i of the cache belongs to `running[i]`."""

    cache: RowCache | None = None
    tree: PreTrainedModel | None = None

    def accepts(self, settings: Settings) -> bool:
        if options := settings.beyond_sampling():
            tell_of_slow_path(self.model, f"only `generate` implements {', '.join(options)}")
        return not options and self._can_pack

    @cached_property
    def _can_pack(self) -> bool:
        return can_pack(self.model)

    def release(self) -> None:
        self.cache = self.tree = None

    @torch.inference_mode()
    def advance(self) -> None:
        cache = self.cache = self.cache or self._start()
        self._drop_stopped(cache)
        # The last few chains are often the longest, and must not make room for a whole batch of their length.
        cache.capacity = min(len(self.running) + sum(map(len, islice(self.waiting, self.batch_size))), self.batch_size)
        alone = len(self.running) == 1 and not cache.shared[0] and not self._has_room()
        if alone and drafts_are_exact(self.model) and (draft := look_up_draft(self.running[0])):
            return self._check_draft(cache, draft)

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

    def _check_draft(self, cache: RowCache, draft: list[int]) -> None:
        """Write the one running chain's next tokens, for as long as each is the drafted one."""
        (chain,), fed = self.running, [self.running[0].tokens[-1], *draft]
        logits = Step(cache=cache, last_tokens=self._embed(fed)).run(self.tree, range(len(fed)))
        for scores, drafted in zip(logits, [*draft, None], strict=True):
            self.events.append(chain.write(next_tokens(scores[None], [chain])))
            cache.lengths[0] += 1
            if chain.stopped or chain.tokens[-1] != drafted:
                break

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
        self.tree = module_copy(self.model, use_packed_attention, use_fast_linears, use_lean_layers)
        requests = [group[0].request for group in self.waiting]
        ids = requests[0].ids[: shared_length([request.ids[:-1] for request in requests])]
        if not requests[1:] and len(self.waiting[0]) == 1:  # one chain shares nothing, and saves a pass
            ids = []
        if (slot_id := requests[0].settings.slot_id) in ids:  # slots have the same id, but different thoughts
            ids = ids[: ids.index(slot_id)]
        embeds = self._embed(ids)
        (prefix,) = key_values(self.tree, [Segment(embeds)])
        return RowCache(embeds, prefix, apart=len(ids) > _LONG_PREFIX and not batched.rows_run_together(embeds.device))


_MOST_TOKENS = 3
_MATCHES = (3, 2)  # how many of the last tokens must have stood together before


def drafts_are_exact(model: PreTrainedModel) -> bool:
    """With fewer bits, a step on several tokens rounds differently enough to change the reply."""
    return model.dtype in (torch.float32, torch.float64) and not getattr(model, "is_quantized", False)


def look_up_draft(chain: RunningChain) -> list[int]:
    """What followed the last time that the chain's latest tokens occurred."""
    request, text = chain.request, [*chain.request.ids, *chain.tokens]
    ends = [end for end in range(len(text) - 1, 1, -1) if text[end - 1] == text[-1]]
    for size in _MATCHES:
        for end in ends:
            if end >= size and text[end - size : end] == text[-size:]:
                draft = text[end : end + min(_MOST_TOKENS, request.max_new_tokens - len(chain.tokens) - 1)]
                return draft[: draft.index(request.settings.slot_id)] if request.settings.slot_id in draft else draft
    return []
