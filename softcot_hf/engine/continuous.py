"""Continuous batching: a finished chain leaves the batch at once, and a waiting one takes its place.

A step on a few tokens costs little more than a step on one, because it reads the weights once. So a chain that runs
alone in fp32 also feeds in a draft of its next tokens, and keeps those that the model would have chosen anyway.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from math import prod

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from ..upstream import embed_tokens
from . import attention
from .architectures import can_pack, has_full_precision, warn_of_slow_path
from .attention import KeyValues, Packing, Segment, shared_length
from .decoder import LocalDecoder, RunningChain, add_states, available_bytes, next_tokens
from .kernels import inference_copy
from .prefill import read_prompts
from .request import Settings
from .states import recorded_states

_PROMPT_TOKENS_PER_STEP = 1024  # bounds the activations of a step
_LONG_PREFIX = 64  # tokens, above which a copy for each row costs a CPU more than the extra kernels of sharing one
_DRAFT_TOKENS = 3
_DRAFT_MATCH_LENGTHS = (3, 2)  # how many of a chain's last tokens must have occurred together before
_CACHE_GROWTH = 64  # positions added at a time, so that the cache is seldom copied
_FREE_MEMORY_FACTOR = 2  # this many times a new buffer's size must be free, which leaves room for activations
_KEYS_AT_A_TIME = 2**19  # numbers that a CPU converts to fp32 at a time, so that they stay in its cache
_KEYS_IN_A_CALL = 2**15  # numbers that a CPU's attention reads in the time that one more call to it takes


class ContinuousDecoder(LocalDecoder):
    """Writes all running chains in one packed forward pass per step. Row i of the cache belongs to `running[i]`."""

    cache: "RowCache | None" = None
    packed: PreTrainedModel | None = None

    def accepts(self, settings: Settings) -> bool:
        if options := settings.beyond_sampling():
            warn_of_slow_path(self.model, f"only `generate` implements {', '.join(options)}")
        return not options and self._can_pack

    @cached_property
    def _can_pack(self) -> bool:
        return can_pack(self.model)

    def drop_batch(self) -> None:
        self.cache = self.packed = None

    @torch.inference_mode()
    def advance(self) -> None:
        cache = self.cache = self.cache or self._new_cache()
        self._drop_stopped(cache)
        # The last few chains are often the longest, and must not make room for a whole batch of their length.
        cache.capacity = min(len(self.running) + sum(map(len, islice(self.waiting, self.batch_size))), self.batch_size)
        alone = len(self.running) == 1 and not cache.shared[0] and not self._has_room()
        # With fewer bits, a step on several tokens rounds differently enough to change the reply.
        if alone and has_full_precision(self.model) and (draft := look_up_draft(self.running[0])):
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

        with recorded_states() as states_at:
            logits = step.run(self.packed, logits_at)
        tokens = next_tokens(logits[sources] if copies else logits, self.running)
        if any(chain.request.wants_states for chain in self.running):
            add_states(self.running, states_at([logits_at[source] for source in sources]))
        self.events += [chain.write([token]) for chain, token in zip(self.running, tokens, strict=True)]
        cache.lengths = [length + 1 for length in cache.lengths]
        for prompt, count in zip(step.segments, copies, strict=True):
            cache.add(prompt, count)

    def _check_draft(self, cache: "RowCache", draft: list[int]) -> None:
        """Write the one running chain's next tokens, for as long as each is the drafted one."""
        (chain,), fed = self.running, [self.running[0].tokens[-1], *draft]
        with recorded_states() as states_at:
            logits = Step(cache=cache, last_tokens=self._embed(fed)).run(self.packed, range(len(fed)))
        for position, (scores, drafted) in enumerate(zip(logits, [*draft, None], strict=True)):
            chosen = next_tokens(scores[None], [chain])
            if chain.request.wants_states:
                add_states([chain], states_at([position]))
            self.events.append(chain.write(chosen))
            cache.lengths[0] += 1
            if chain.stopped or chain.tokens[-1] != drafted:
                break

    def _has_room(self) -> bool:
        """Whether the first waiting group fits. Its chains start together, so that their prompt is run once."""
        return bool(self.waiting) and len(self.running) + min(len(self.waiting[0]), self.batch_size) <= self.batch_size

    def _drop_stopped(self, cache: "RowCache") -> None:
        for row in reversed(range(len(self.running))):
            if self.running[row].stopped:
                cache.remove(row)
                self.running[row] = self.running[-1]
                self.running.pop()

    def _embed(self, ids: list[int]) -> Tensor:
        return embed_tokens(self.model, torch.tensor(ids, dtype=torch.long))

    def _new_cache(self) -> "RowCache":
        """Return a cache with no rows, in which the common start of the waiting prompts is already computed."""
        self.packed = inference_copy(self.model)
        requests = [group[0].request for group in self.waiting]
        ids = requests[0].ids[: shared_length([request.ids[:-1] for request in requests])]
        if len(requests) == 1 and len(self.waiting[0]) == 1:  # one chain shares nothing, and saves a pass
            ids = []
        if (slot_id := requests[0].settings.slot_id) in ids:  # slots have the same id, but different thoughts
            ids = ids[: ids.index(slot_id)]
        # The first prompt's own embeddings, which a tuned frame sets apart from those of its ids.
        embeds = self._embed(ids)
        embeds = requests[0].checked_embeds(self.model)[: len(ids)].to(embeds) if ids else embeds
        prefix = read_prompts(self.packed, [embeds], [ids])[0][0] if ids else {}
        apart = len(ids) > _LONG_PREFIX and not attention.rows_run_together(embeds.device)
        return RowCache(embeds, prefix, apart)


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


class RowCache:
    """The running chains' keys and values: one buffer for each layer, and a prefix that is computed once for all rows.

    A row takes as much of the prefix as its own prompt starts with, which may be none of it. A prefix that is held
    `apart` is stored once too. Otherwise each row gets a copy, and a step's attention is then a single kernel.
    """

    def __init__(self, prefix_embeds: Tensor, prefix: KeyValues, apart: bool = True) -> None:
        self.prefix_embeds, self.apart = prefix_embeds, apart
        self.prefix = {layer: (keys.contiguous(), values.contiguous()) for layer, (keys, values) in prefix.items()}
        self.capacity = 0  # rows, which a buffer takes on when it next has to grow
        self.shared: list[int] = []  # for each row in use, how much of the prefix it reads
        self.lengths: list[int] = []  # and how many positions of its own follow
        self.buffers: dict[int, Tensor] = {}  # layer -> [keys and values, rows, kv heads, positions, head size]

    def segment(self, embeds: Tensor) -> Segment:
        """Return the part of a prompt that the prefix does not cover. It always has the last token, for the logits."""
        length = min(len(embeds) - 1, len(self.prefix_embeds))
        shared = int((embeds[:length] == self.prefix_embeds[:length]).all(1).cumprod(0).sum())
        past = {layer: (keys[:, :shared], values[:, :shared]) for layer, (keys, values) in self.prefix.items()}
        return Segment(embeds[shared:], shared, [past] if shared else [], keep={})

    def buffer(self, layer: int, like: Tensor, length: int) -> Tensor:
        """Return the layer's buffer, with room for `length` positions."""
        old = self.buffers.get(layer)
        if old is None or old.shape[3] < length or old.shape[1] < self.capacity:
            positions = length + _CACHE_GROWTH if old is None or old.shape[3] < length else old.shape[3]
            shape = 2, self.capacity, like.shape[0], positions, like.shape[2]
            if like.is_cpu and _FREE_MEMORY_FACTOR * prod(shape) * like.itemsize > available_bytes():
                raise torch.OutOfMemoryError("The machine or container is out of memory. The cache does not fit.")
            self.buffers[layer] = like.new_zeros(shape)  # zeros, because a masked NaN would still spread
            if old is not None:
                self.buffers[layer][:, : old.shape[1], :, : old.shape[3]] = old[:, : self.capacity]
        return self.buffers[layer]

    def add(self, prompt: Segment, copies: int) -> None:
        """Start `copies` rows from a prompt that has been run."""
        copied = 0 if self.apart else prompt.start
        rows, length = slice(len(self.lengths), len(self.lengths) + copies), copied + len(prompt.embeds)
        for layer, (keys, values) in (prompt.keep or {}).items():
            buffer = self.buffer(layer, values, length)
            buffer[0, rows, :, copied:length], buffer[1, rows, :, copied:length] = keys, values
            if copied:
                buffer[0, rows, :, :copied], buffer[1, rows, :, :copied] = prompt.past[0][layer]
        self.shared += [prompt.start - copied] * copies
        self.lengths += [length] * copies

    def remove(self, row: int) -> None:
        """Move the last row into this one's place, which keeps the rows in use together."""
        shared, length = self.shared.pop(), self.lengths.pop()
        if row < len(self.lengths):
            self.shared[row], self.lengths[row] = shared, length
            for buffer in self.buffers.values():
                buffer[:, row, :, :length] = buffer[:, len(self.lengths), :, :length]


@dataclass(kw_only=True)
class Step(Packing):
    """One forward pass: the last token of every row in the cache, then the prompts that join.

    A row that is alone, with no prefix held apart, may have drafted tokens after its last.
    """

    cache: RowCache
    last_tokens: Tensor  # [rows * tokens of each, hidden]

    def inputs(self) -> tuple[list[Tensor], list[int]]:
        embeds, positions = super().inputs()
        starts = [shared + length for shared, length in zip(self.cache.shared, self.cache.lengths, strict=True)]
        return [self.last_tokens, *embeds], [start + i for start in starts for i in range(self._width)] + positions

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if not self.segments:
            return self._attend_rows(layer, q, k, v, scale, window)
        count = len(self.last_tokens)
        prompts = super().attend(layer, q[:, count:], k[:, count:], v[:, count:], scale, window)
        if not count:
            return prompts
        return torch.cat([self._attend_rows(layer, q[:, :count], k[:, :count], v[:, :count], scale, window), prompts])

    @cached_property
    def _width(self) -> int:
        """The number of new tokens in each row, which is 1 unless there is a draft."""
        return len(self.last_tokens) // max(1, len(self.cache.lengths))

    @cached_property
    def _longest(self) -> tuple[int, int]:
        """The most positions that a row reads in the prefix held apart, and in its buffer."""
        return max(self.cache.shared), max(self.cache.lengths) + self._width

    @cached_property
    def _padding(self) -> int:
        """The total number of positions by which the rows are shorter than the longest."""
        return max(self.cache.lengths) * len(self.cache.lengths) - sum(self.cache.lengths)

    def _layout(self, q: Tensor, group: int, window: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the buffer's row and column for each token, and the attention mask, `[rows, 1, queries, keys]`."""
        if (key := (q.device, q.dtype, group, window)) not in self.shared:
            shared, lengths = torch.tensor([self.cache.shared, self.cache.lengths])[..., None, None]
            columns = lengths + torch.arange(self._width)[:, None]
            prefix, own = map(torch.arange, self._longest)
            distance = torch.cat([torch.where(prefix < shared, shared + columns - prefix, -1), columns - own], -1)
            hidden = (distance < 0) | (distance >= window) if window else distance < 0
            mask = torch.zeros(hidden.shape, dtype=q.dtype).masked_fill_(hidden, -torch.inf)
            mask = mask.repeat(1, group, 1) if self._width > 1 else mask
            rows = torch.arange(len(columns)).repeat_interleave(self._width)
            self.shared[key] = tuple(part.to(q.device) for part in (rows, columns.flatten(), mask[:, None]))
        return self.shared[key]

    def _attend_rows(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if self.cache.shared == [0] and q.shape[1] == 1 and not window and q.dtype is k.dtype is v.dtype:
            return self._attend_one(layer, q, k, v, scale)
        (heads, tokens, size), kv_heads, rows = q.shape, len(k), len(self.cache.lengths)
        q, (shared, length) = q.to(v.dtype), self._longest
        numbers, columns, mask = self._layout(q, heads // kv_heads, window)
        keys, values = self.cache.buffer(layer, v, length)[:, :rows, :, :length]
        keys[numbers, :, columns], values[numbers, :, columns] = k.transpose(0, 1).to(v.dtype), v.transpose(0, 1)
        # The query heads of a group go in as one longer row, so their keys are read once and never repeated.
        q = q.unflatten(1, (rows, -1)).transpose(0, 1).reshape(rows, kv_heads, -1, size)
        if shared:
            with torch.autocast(q.device.type, enabled=False):
                return self._attend_after_prefix(layer, q.float() * scale, keys, values, mask)
        if self._padding * kv_heads * size > rows * _KEYS_IN_A_CALL and not attention.rows_run_together(q.device):
            output = self._attend_row_by_row(q, keys, values, scale, window)
        else:
            output = scaled_dot_product_attention(q, keys, values, mask, scale=scale)
        return output.reshape(rows, heads, -1, size).transpose(1, 2).reshape(tokens, heads, size)

    def _attend_row_by_row(self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        """Attend to each row's own positions without padding, so that a long chain does not slow the others."""
        outputs = []
        for length, query, *own in zip(self.cache.lengths, q.split(1), keys.split(1), values.split(1), strict=True):
            start = max(0, length + 1 - window) if window else 0
            own_keys, own_values = (part.narrow(2, start, length + 1 - start) for part in own)
            outputs.append(scaled_dot_product_attention(query, own_keys, own_values, scale=scale))
        return torch.cat(outputs)

    def _attend_one(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Attend from the one token of the only row, which needs no mask and no indices."""
        (length,), size = self.cache.lengths, q.shape[-1]
        buffer = self.cache.buffer(layer, v, length + 1)[:, :1]
        buffer[:, 0, :, length : length + 1] = torch.stack([k, v])
        keys, values = buffer[:, :, :, : length + 1]
        output = scaled_dot_product_attention(q.reshape(1, len(k), -1, size), keys, values, scale=scale)
        return output.reshape(1, -1, size)

    def _attend_after_prefix(self, layer: int, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """Attend to the prefix that is held apart and to each row's own positions, under one softmax."""
        rows, shared = len(q), self._longest[0]

        def by_head(x: Tensor) -> Tensor:  # [rows, kv heads, group, n] -> [kv heads, rows * group, n]
            return x.transpose(0, 1).flatten(1, 2)

        def by_row(x: Tensor) -> Tensor:
            return x.unflatten(1, (rows, -1)).transpose(0, 1)

        prefix_keys, prefix_values = (part[:, :shared] for part in self.cache.prefix[layer])
        scores = torch.cat([by_row(by_head(q) @ prefix_keys.float().mT), _scores(q, keys)], -1)
        weights = scores.add_(mask).softmax(-1).to(values.dtype)
        output = weights[..., shared:] @ values + by_row(by_head(weights[..., :shared]) @ prefix_values)
        return output.flatten(1, 2)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Compute scores in fp32. With keys as large as Qwen2.5's they reach the hundreds, where bf16 has no fractions."""
    if keys.dtype == torch.float32:
        return queries @ keys.mT
    rows = max(1, _KEYS_AT_A_TIME // keys[0].numel())
    return torch.cat([q @ k.float().mT for q, k in zip(queries.split(rows), keys.split(rows), strict=True)])
