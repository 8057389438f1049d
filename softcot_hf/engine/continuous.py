"""Continuous batching: a finished chain leaves the batch at once, and a waiting one takes its place.

A step on a few tokens costs little more than a step on one, because it reads the weights once. So a chain that runs
alone in fp32 also feeds in a draft of its next tokens, and keeps those that the model would have chosen anyway.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import accumulate, islice

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..upstream import embed_tokens
from . import spans
from .architectures import can_pack, has_full_precision, passes_trial, per_model, warn_of_slow_path
from .attention import shared_length, take_rows
from .choosing import next_tokens
from .decoder import LocalDecoder
from .graphs import Graphs, Output
from .kernels import inference_copy
from .pool import KeyPool, Run, Step
from .request import Settings
from .running import RunningChain
from .states import StateSums, recorded_states

_PROMPT_TOKENS_PER_STEP = {False: 1024, True: 8192}  # on a CPU and elsewhere; they bound the activations of a step
_WORTH_SHARING = 512  # tokens in all the rows' copies of the prefix, above which a CPU is faster with one for all
_JOINING_SHARE = 8  # a step with prompts cannot be replayed, so they wait for room for one in so many of the batch
_DRAFT_TOKENS = 3
_DRAFT_MATCH_LENGTHS = (3, 2)  # how many of a chain's last tokens must have occurred together before

Joining = tuple[list[RunningChain], Tensor]  # chains, and the embeddings that they all start from


class ContinuousDecoder(LocalDecoder):
    """Writes all running chains in one packed forward pass per step. `batch.runs[i]` belongs to `running[i]`."""

    def __init__(self, model: PreTrainedModel, batch_size: int | None) -> None:
        super().__init__(model, batch_size)
        self.batch: Batch | None = None
        self.sums = StateSums()

    def accepts(self, settings: Settings) -> bool:
        if options := settings.beyond_sampling():
            warn_of_slow_path(self.model, f"only `generate` implements {', '.join(options)}")
        return not options and self._can_decode

    @cached_property
    def _can_decode(self) -> bool:
        return can_pack(self.model) and _pool_works(self.model)

    def drop_batch(self) -> None:
        self.batch = None

    def free_memory(self) -> None:
        super().free_memory()
        self.sums = StateSums()

    @torch.inference_mode()
    def advance(self) -> None:
        batch = self.batch = self.batch or self._new_batch()
        if any(chain.stopped for chain in self.running):
            self.sums.drop([chain for chain in self.running if chain.stopped])
            batch.runs = [run for run, chain in zip(batch.runs, self.running, strict=True) if not chain.stopped]
            self.running = [chain for chain in self.running if not chain.stopped]
        alone = len(self.running) == 1 and not self._has_room()
        # With fewer bits, a step on several tokens rounds differently enough to change the reply.
        if alone and has_full_precision(self.model) and (draft := look_up_draft(self.running[0])):
            return self._check_draft(batch, draft)
        last_tokens = [chain.tokens[-1] for chain in self.running]
        joining = self._admit_prompts(batch)
        if self.running:
            self._write(self.running, *(batch.join(last_tokens, joining) if joining else batch.step(last_tokens)))

    def _write(self, chains: Sequence[RunningChain], logits: Tensor, states: Tensor | None) -> None:
        tokens = next_tokens(logits, chains)
        states = states if any(chain.request.wants_states for chain in chains) else None
        if states is not None:
            self.sums.add(chains, states)
        events = [chain.write([token]) for chain, token in zip(chains, tokens, strict=True)]
        if states is not None and (rows := [row for row, event in enumerate(events) if event and event.finished]):
            ended = [chains[row] for row in rows]
            vectors = self.sums.vectors(ended, take_rows(states, rows), [len(chain.tokens) for chain in ended])
            for row, vector in zip(rows, vectors, strict=True):
                if (event := events[row]) and chains[row].request.wants_states:
                    event.states = vector
        self.events += filter(None, events)

    def _admit_prompts(self, batch: "Batch") -> list[Joining]:
        joining, tokens = list[Joining](), 0
        if self.running and batch.graphs.usable:
            least = self.batch_size // _JOINING_SHARE
            if self.batch_size - len(self.running) < min(least, sum(map(len, islice(self.waiting, least)))):
                return []
        while self._has_room() and tokens < _PROMPT_TOKENS_PER_STEP[not batch.on_cpu]:
            if admitted := self.admit(self.batch_size):
                chains, embeds = admitted[0], admitted[1].to(batch.prefix_embeds)
                if written := chains[0].tokens:  # it ran before, until memory ran out
                    embeds = torch.cat([embeds, batch.embed(written)])
                joining.append((chains, embeds))
                tokens += max(len(embeds) - len(batch.prefix_embeds), len(embeds) // 4)
        return joining

    def _check_draft(self, batch: "Batch", draft: list[int]) -> None:
        """Write the one running chain's next tokens, for as long as each is the drafted one."""
        (chain,), (run,), fed = self.running, batch.runs, [self.running[0].tokens[-1], *draft]
        batch.reserve([len(fed)])
        logits, states = batch.forward([run], [len(fed)], [batch.embed(fed)])
        for position, drafted in enumerate([*draft, None]):
            self._write([chain], logits[position, None], None if states is None else states[position, None])
            run.length += 1
            if chain.stopped or chain.tokens[-1] != drafted:
                break

    def _has_room(self) -> bool:
        """Whether the first waiting group fits. Its chains start together, so that their prompt is run once."""
        return bool(self.waiting) and len(self.running) + min(len(self.waiting[0]), self.batch_size) <= self.batch_size

    def _new_batch(self) -> "Batch":
        """Return a batch with no rows, in which the common start of the waiting prompts is already computed."""
        requests, chains = [group[0].request for group in self.waiting], sum(map(len, self.waiting))
        ids = requests[0].ids[: shared_length([request.ids[:-1] for request in requests])] if chains > 1 else []
        if (slot_id := requests[0].settings.slot_id) in ids:  # slots have the same id, but different thoughts
            ids = ids[: ids.index(slot_id)]
        # The first prompt's own embeddings, which a tuned frame sets apart from those of its ids.
        embeds = requests[0].checked_embeds(self.model)[: len(ids)] if ids else None
        return Batch(self.model, embeds, len(ids) * min(chains, self.batch_size) > _WORTH_SHARING)


class Batch:
    """What has been computed for the running chains, and for a prefix that is computed once for all of them.

    A run takes as much of the prefix as its own prompt starts with, which may be none of it. On a CPU, a prefix that is
    held `apart` is stored once too. Otherwise each run gets a copy, and a step's attention is then a single kernel.
    """

    def __init__(self, model: PreTrainedModel, prefix_embeds: Tensor | None = None, apart: bool = False) -> None:
        self.packed, self.pool, self.runs = inference_copy(model), KeyPool(), list[Run]()
        self.graphs = Graphs(model, self.packed, self.pool)
        self.on_cpu = not any(map(spans.rows_run_together, {weight.device for weight in model.parameters()}))
        self.apart, self.prefix_embeds = apart and self.on_cpu, self.embed([])
        self.wants_states = False  # once any chain does
        self.prefix = Run(0 if prefix_embeds is None else len(prefix_embeds))
        if prefix_embeds is not None:
            self.prefix_embeds, counts = prefix_embeds.to(self.prefix_embeds), [self.prefix.most]
            self.pool.reserve([self.prefix], counts)
            step = Step(pool=self.pool, runs=[self.prefix], counts=counts, embeds=[self.prefix_embeds])
            step.hidden_states(self.packed)
            self.prefix.length = self.prefix.most

    def embed(self, ids: list[int]) -> Tensor:
        return embed_tokens(self.packed, torch.tensor(ids, dtype=torch.long))

    def reserve(self, counts: list[int]) -> None:
        self.pool.reserve([self.prefix, *self.runs], [0, *counts])

    def forward(
        self, runs: list[Run], counts: list[int], embeds: list[Tensor], logits_at: Sequence[int] | None = None
    ) -> Output:
        """The logits and states at some of the new tokens, or else at all. The runs' lengths stay as they are."""
        step = Step(pool=self.pool, runs=runs, counts=counts, embeds=embeds, prefix=self.prefix)
        with recorded_states() as states_at:
            return step.run(self.packed, logits_at), states_at(logits_at) if self.wants_states else None

    def step(self, tokens: list[int]) -> Output:
        """Feed each run one token."""
        self.reserve(counts := [1] * len(tokens))

        def plain_step() -> Output:
            return self.forward(self.runs, counts, [self.embed(tokens)])

        output = self.graphs.step(tokens, self.runs, plain_step) if self.graphs.usable else plain_step()
        for run in self.runs:
            run.length += 1
        return output

    def join(self, tokens: list[int], joining: Sequence[Joining]) -> Output:
        """Feed each run one token, and in the same pass read each prompt, once for all its chains."""
        old, groups, wanted = list(self.runs), list[list[Run]](), [1] * len(tokens)
        known = self._known_starts([embeds for _, embeds in joining])
        for (chains, embeds), start in zip(joining, known, strict=True):
            shared, left = start * self.apart, chains[0].request.max_new_tokens - len(chains[0].tokens)
            groups.append([Run(len(embeds) - shared + left - 1, shared) for _ in chains])
            self.runs += groups[-1]
            self.wants_states |= chains[0].request.wants_states
            wanted += [len(embeds) - shared] * len(chains)
        self.reserve(wanted)
        firsts = [group[0] for group in groups]
        self._copy([self.prefix] * len(firsts), firsts, [0] * len(firsts) if self.apart else known)

        rests = [embeds[start:] for (_, embeds), start in zip(joining, known, strict=True)]
        runs, counts = old + firsts, [1] * len(old) + list(map(len, rests))
        logits, states = self.forward(runs, counts, [self.embed(tokens), *rests], [n - 1 for n in accumulate(counts)])
        for run, count in zip(runs, counts, strict=True):
            run.length += count
        if len(runs) == len(self.runs):
            return logits, states
        sources = [group[0] for group in groups for _ in group[1:]]
        self._copy(sources, [run for group in groups for run in group[1:]], [run.length for run in sources])
        rows = [*range(len(old)), *(len(old) + n for n, group in enumerate(groups) for _ in group)]
        return take_rows(logits, rows), None if states is None else take_rows(states, rows)

    def _known_starts(self, prompts: list[Tensor]) -> list[int]:
        """How much of each prompt the prefix covers. That leaves at least the last token, for the logits."""
        if not self.prefix.length:
            return [0] * len(prompts)
        starts = (prompt[:-1][: self.prefix.length] for prompt in prompts)
        return torch.stack([(own == self.prefix_embeds[: len(own)]).all(1).cumprod(0).sum() for own in starts]).tolist()

    def _copy(self, sources: list[Run], targets: list[Run], lengths: list[int]) -> None:
        self.pool.copy([run.start for run in sources], [run.start for run in targets], lengths)
        for run, length in zip(targets, lengths, strict=True):
            run.length = length


@per_model
def _pool_works(model: PreTrainedModel) -> bool:
    return passes_trial(model, partial(_decode_in_pool, inference_copy(model)), "when it decodes from one pool of keys")


def _decode_in_pool(packed: PreTrainedModel, row: Tensor, other: Tensor, known: int) -> Tensor:
    """Read two prompts, and then the rest of one in the next step."""
    pool, runs = KeyPool(), [Run(len(other)), Run(len(row))]
    pool.reserve(runs, counts := [len(other), known])
    Step(pool=pool, runs=runs, counts=counts, embeds=[other, row[:known]]).hidden_states(packed)
    runs[1].length = known
    return Step(pool=pool, runs=runs[1:], counts=[len(row) - known], embeds=[row[known:]]).run(packed)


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
