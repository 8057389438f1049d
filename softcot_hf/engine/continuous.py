"""Continuous batching: a finished chain leaves the batch at once, and a waiting one takes its place.

A step on a few tokens costs little more than a step on one, because it reads the weights once. So a chain that runs
alone in fp32 also feeds in a draft of its next tokens, and keeps those that the model would have chosen anyway.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import accumulate, compress, islice
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..upstream import embed_tokens, weights_state
from . import spans
from .architectures import can_pack, has_full_precision, passes_trial, per_model, warn_of_slow_path
from .attention import take_rows
from .choosing import next_tokens
from .decoder import LocalDecoder
from .graphs import Graphs, Output
from .kernels import inference_copy
from .memory import most_tokens
from .pool import GROWTH, PIECE_TOKENS, KeyPool, Region, Step
from .prefix_cache import NEIGHBOURS, Prefix, PrefixCache
from .request import Settings
from .running import RunningChain
from .states import StateSums, recorded_states

_PROMPT_TOKENS_PER_STEP = {False: 1024, True: 8192}  # on a CPU and elsewhere; they bound the activations of a step
_WORTH_SHARING = 512  # tokens in all the rows' copies of the prefix, above which a CPU is faster with one for all
_JOINING_SHARE = 8  # a step with prompts cannot be replayed, so they wait for room for one in so many of the batch
_DRAFT_TOKENS = 3
_DRAFT_MATCH_LENGTHS = (3, 2)  # how many of a chain's last tokens must have occurred together before


class Joining(NamedTuple):
    """Chains that start from the same embeddings. The first `known` of those are in `prefix`."""

    chains: list[RunningChain]
    embeds: Tensor
    prefix: Prefix | None
    known: int


class ContinuousDecoder(LocalDecoder):
    """Writes all running chains in one packed forward pass per step. `batch.regions[i]` belongs to `running[i]`."""

    def __init__(self, model: PreTrainedModel, batch_size: int | None) -> None:
        super().__init__(model, batch_size)
        self.batch: Batch | None = None
        self.sums, self.prefixes = StateSums(), PrefixCache()

    def accepts(self, settings: Settings) -> bool:
        if options := settings.beyond_sampling():
            warn_of_slow_path(self.model, f"only `generate` implements {', '.join(options)}")
        return not options and self._can_decode

    @cached_property
    def _can_decode(self) -> bool:
        return _pool_works(self.model)

    def drop_batch(self) -> None:
        self.batch = None

    def drop_prefixes(self) -> None:
        self.prefixes = PrefixCache()

    def free_memory(self) -> None:
        if self.batch:
            self.batch.graphs.keep()
        super().free_memory()
        self.sums = StateSums()
        self.prefixes.drop_long()

    @torch.inference_mode()
    def advance(self) -> None:
        if not (batch := self.batch):
            batch = self.batch = Batch(self.model, self.batch_size)
            if (weights := weights_state(batch.packed, with_values=True)) != self.prefixes.weights:
                self.prefixes = PrefixCache(weights)
        if any(chain.stopped for chain in self.running):
            batch.regions = list(compress(batch.regions, [not chain.stopped for chain in self.running]))
            self.running = [chain for chain in self.running if not chain.stopped]
        while len(self.running) > 1 and batch.pool.overflows(batch.regions):  # the newest has the least to read again
            batch.regions.pop()
            self.waiting.appendleft([self.running.pop()])
        last_tokens = [chain.tokens[-1] for chain in self.running]
        if joining := self._admit_prompts(batch):
            expected_rows = min(len(self.running) + len(self.waiting), self.batch_size)
            self._write(self.running, *batch.join(last_tokens, joining, expected_rows))
        # With fewer bits, a step on several tokens rounds differently enough to change the reply.
        elif len(self.running) == 1 and has_full_precision(self.model) and (draft := look_up_draft(self.running[0])):
            self._check_draft(batch, draft)
        elif self.running:
            self._write(self.running, *batch.step(last_tokens))

    def _write(self, chains: Sequence[RunningChain], logits: Tensor, states: Tensor | None) -> None:
        tokens = next_tokens(logits, chains)
        states = states if any(chain.request.wants_states for chain in chains) else None
        if states is not None:
            self.sums.add(chains, states)
        ended = {}  # by row, the last events of the chains that want their states
        for row, (chain, token) in enumerate(zip(chains, tokens, strict=True)):
            if event := chain.write([token]):
                self.events.append(event)
                if event.finished and chain.request.wants_states:
                    ended[row] = event
        if states is not None and ended:
            vectors = self.sums.vectors([chains[row] for row in ended], take_rows(states, list(ended)))
            for event, vector in zip(ended.values(), vectors, strict=True):
                event.states = vector

    def _admit_prompts(self, batch: "Batch") -> list[Joining]:
        """Start waiting groups in order, while the batch and the pool have room. A group's prompt is read once."""
        if not self.waiting or len(self.running) >= self.batch_size:
            return []
        joining, tokens, free = list[Joining](), 0, batch.pool.free_places(batch.regions)
        least = len(self.running) // _JOINING_SHARE if batch.graphs.usable else 0
        least = min(least, sum(map(len, islice(self.waiting, least))))
        while self.waiting and tokens < _PROMPT_TOKENS_PER_STEP[not batch.on_cpu]:
            request, written = self.waiting[0][0].request, self.waiting[0][0].tokens  # it has some if it was put back
            places = len(request.ids) + min(len(written) + GROWTH, request.max_new_tokens)
            room = min(self.batch_size - len(self.running), free // places)
            if self.running and room < max(len(self.waiting[0]), 0 if joining else least):
                break
            if admitted := self.admit(max(room, 1)):
                (chains, prompt), reply = admitted, batch.embed(written)
                embeds = torch.cat([prompt.to(reply), reply])
                waiting = [group[0].request for group in islice(self.waiting, NEIGHBOURS)]
                prefix, known = self.prefixes.match(batch.packed, request, embeds[: len(prompt)], waiting)
                joining.append(Joining(chains, embeds, prefix, known))
                tokens, free = tokens + max(len(embeds) - known, len(embeds) // 4), free - places * len(chains)
        return joining

    def _check_draft(self, batch: "Batch", draft: list[int]) -> None:
        """Write the one running chain's next tokens, for as long as each is the drafted one."""
        (chain,), (region,), fed = self.running, batch.regions, [self.running[0].tokens[-1], *draft]
        batch.pool.reserve([region], [len(fed)])
        logits, states = batch.forward([region], [len(fed)], [batch.embed(fed)])
        for position, drafted in enumerate([*draft, None]):
            self._write([chain], logits[position, None], None if states is None else states[position, None])
            region.length += 1
            if chain.stopped or chain.tokens[-1] != drafted:
                break


class Batch:
    """The keys and values of the running chains.

    A chain gets a copy of its prefix, so that a step's attention is a single kernel. But on a CPU, many chains are
    faster if they read one `prefix` in place, as far as their prompts agree with it.
    """

    def __init__(self, model: PreTrainedModel, batch_size: int) -> None:
        self.packed, self.regions = inference_copy(model), list[Region]()
        self.graphs = Graphs(model, self.packed, most_tokens(model, batch_size))
        self.pool = self.graphs.pool
        self.prefix: Prefix | None = None
        self.on_cpu = not any(map(spans.rows_run_together, {weight.device for weight in model.parameters()}))

    @property
    def apart(self) -> bool:
        """Whether any chain reads `prefix` in place."""
        return any(region.shared for region in self.regions)

    def embed(self, ids: list[int]) -> Tensor:
        return embed_tokens(self.packed, torch.tensor(ids, dtype=torch.long))

    def forward(
        self, regions: list[Region], counts: list[int], embeds: list[Tensor], logits_at: Sequence[int] | None = None
    ) -> Output:
        """The logits and states at some of the new tokens, or else at all. The regions' lengths stay as they are."""
        prefix = self.prefix if self.apart else None
        step = Step(pool=self.pool, regions=regions, counts=counts, embeds=embeds, prefix=prefix)
        with recorded_states() as states_at:
            return step.run(self.packed, logits_at), states_at(logits_at)

    def step(self, tokens: list[int]) -> Output:
        """Feed each chain one token."""
        counts = [1] * len(tokens)
        self.pool.reserve(self.regions, counts)
        output = self.graphs.step(
            tokens, self.regions, lambda: self.forward(self.regions, counts, [self.embed(tokens)])
        )
        for region in self.regions:
            region.length += 1
        return output

    def join(self, tokens: list[int], joining: Sequence[Joining], expected_rows: int) -> Output:
        """Feed each chain one token, and in the same pass read each prompt, once for all its chains."""
        old, groups = list(self.regions), self._add_regions(joining, expected_rows)
        firsts, rests = [group[0] for group in groups], [prompt.embeds[prompt.known :] for prompt in joining]
        for region, rest in zip(firsts, rests, strict=True):  # only the last piece of a long prompt joins the pass
            self.pool.read(self.packed, region, rest[:-PIECE_TOKENS], self.prefix if region.shared else None)
        rests = [rest[-PIECE_TOKENS:] for rest in rests]
        regions, counts = old + firsts, [1] * len(old) + list(map(len, rests))
        ends = [end - 1 for end in accumulate(counts)]
        logits, states = self.forward(regions, counts, [self.embed(tokens), *rests], ends)
        for region, count in zip(regions, counts, strict=True):
            region.length += count
        if len(regions) == len(self.regions):
            return logits, states
        self._copy(self.pool, [(first.start, other, first.length) for first, *others in groups for other in others])
        rows = [*range(len(old)), *(len(old) + n for n, group in enumerate(groups) for _ in group)]
        return take_rows(logits, rows), None if states is None else take_rows(states, rows)

    def _add_regions(self, joining: Sequence[Joining], expected_rows: int) -> list[list[Region]]:
        """Give each new chain a region. The first of each group also gets the start of its prompt that is known."""
        if self.on_cpu and not self.apart:
            self.prefix = next((prompt.prefix for prompt in joining if prompt.prefix), None)
        groups, counts, copies = list[list[Region]](), [1] * len(self.regions), defaultdict(list)
        for chains, embeds, prefix, known in joining:
            common = int(self.prefix.overlap(embeds[:known])) if self.prefix and expected_rows > 1 else 0
            shared = common if common * expected_rows > _WORTH_SHARING else 0
            left = chains[0].request.max_new_tokens - len(chains[0].tokens)
            groups.append([Region(len(embeds) - shared + left - 1, shared) for _ in chains])
            self.regions += groups[-1]
            counts += [len(embeds) - shared] * len(chains)
            if prefix:
                copies[prefix].append((shared, groups[-1][0], known - shared))
        self.pool.reserve(self.regions, counts)
        for prefix, starts in copies.items():
            self._copy(prefix, starts)
        return groups

    def _copy(self, origin: KeyPool, copies: list[tuple[int, Region, int]]) -> None:
        """Start each of these regions with so many tokens from a place in `origin`."""
        sources, targets, lengths = zip(*copies, strict=True)
        self.pool.copy(origin, sources, [region.start for region in targets], lengths)
        for region, length in zip(targets, lengths, strict=True):
            region.length = length


@per_model
def _pool_works(model: PreTrainedModel) -> bool:
    how = "when it decodes from one pool of keys"
    return can_pack(model) and passes_trial(model, partial(_decode_in_pool, inference_copy(model)), how)


def _decode_in_pool(packed: PreTrainedModel, row: Tensor, other: Tensor, known: int) -> Tensor:
    """Read the start of a row, and then the rest of it in one pass with another row."""
    pool, regions = KeyPool(), [Region(len(other)), Region(len(row))]
    pool.reserve(regions, [len(other), len(row)])
    pool.read(packed, regions[1], row[:known])
    step = Step(pool=pool, regions=regions, counts=[len(other), len(row) - known], embeds=[other, row[known:]])
    return step.run(packed)[len(other) :]


def look_up_draft(chain: RunningChain) -> list[int]:
    """Guess the next tokens: those that followed the chain's latest tokens the last time that they occurred."""
    request, text = chain.request, [*chain.request.ids, *chain.tokens]
    ends = [end for end in range(len(text) - 1, 1, -1) if text[end - 1] == text[-1]]
    for size in _DRAFT_MATCH_LENGTHS:
        for end in ends:
            if end >= size and text[end - size : end] == text[-size:]:
                draft = text[end : end + min(_DRAFT_TOKENS, request.max_new_tokens - len(chain.tokens) - 1)]
                return draft[: draft.index(request.settings.slot_id)] if request.settings.slot_id in draft else draft
    return []
