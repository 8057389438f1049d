"""The keys and values of the chains being written, and one step's attention over them."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import proclimits
import psutil
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from . import attention as batched
from .attention import KeyValues, Packing, Segment

_GROWTH = 64  # positions added at a time, so that the cache is seldom copied
_SPARE = 2  # times a new buffer's size must be free, which leaves room for a step's activations
_KEYS_AT_A_TIME = 2**19  # numbers that a CPU converts to fp32 at a time, so that they stay in its cache
_KEYS_IN_A_CALL = 2**15  # numbers that a CPU's attention reads in the time that one more call to it takes


class RowCache:
    """One buffer for each layer, written in place, and a prefix that was computed once for all rows.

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
        """The part of a prompt that the prefix does not cover. That includes its last token, which gives logits."""
        length = min(len(embeds) - 1, len(self.prefix_embeds))
        shared = int((embeds[:length] == self.prefix_embeds[:length]).all(1).cumprod(0).sum())
        past = {layer: (keys[:, :shared], values[:, :shared]) for layer, (keys, values) in self.prefix.items()}
        return Segment(embeds[shared:], shared, [past] if shared else [], keep={})

    def buffer(self, layer: int, like: Tensor, length: int) -> Tensor:
        """The layer's buffer, with room for `length` positions."""
        old = self.buffers.get(layer)
        if old is None or old.shape[3] < length or old.shape[1] < self.capacity:
            positions = length + _GROWTH if old is None or old.shape[3] < length else old.shape[3]
            shape = 2, self.capacity, like.shape[0], positions, like.shape[2]
            if like.is_cpu and _SPARE * prod(shape) * like.itemsize > available_bytes():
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
        return len(self.last_tokens) // max(1, len(self.cache.lengths))

    @cached_property
    def _longest(self) -> tuple[int, int]:
        """The most positions that a row reads in the prefix held apart, and in its buffer."""
        return max(self.cache.shared), max(self.cache.lengths) + self._width

    @cached_property
    def _padding(self) -> int:
        """The positions that the rows lack, in all, to be as long as the longest."""
        return max(self.cache.lengths) * len(self.cache.lengths) - sum(self.cache.lengths)

    def _layout(self, q: Tensor, group: int, window: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """The row and column that each token writes, and the mask for its scores: `[rows, 1, queries, keys]`."""
        if (key := (q.device, q.dtype, group, window)) not in self.shared:
            shared, lengths = torch.tensor([self.cache.shared, self.cache.lengths])[..., None, None]
            columns, (prefix, own) = lengths + torch.arange(self._width)[:, None], map(torch.arange, self._longest)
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
        if self._padding * kv_heads * size > rows * _KEYS_IN_A_CALL and not batched.rows_run_together(q.device):
            output = self._attend_row_by_row(q, keys, values, scale, window)
        else:
            output = scaled_dot_product_attention(q, keys, values, mask, scale=scale)
        return output.reshape(rows, heads, -1, size).transpose(1, 2).reshape(tokens, heads, size)

    def _attend_row_by_row(self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        """Each row's one token reads only that row's positions, so that a long chain does not slow the others."""
        outputs = []
        for length, query, *own in zip(self.cache.lengths, q.split(1), keys.split(1), values.split(1), strict=True):
            start = max(0, length + 1 - window) if window else 0
            own_keys, own_values = (part.narrow(2, start, length + 1 - start) for part in own)
            outputs.append(scaled_dot_product_attention(query, own_keys, own_values, scale=scale))
        return torch.cat(outputs)

    def _attend_one(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """One token of one row needs no mask and no indices."""
        (length,), size = self.cache.lengths, q.shape[-1]
        buffer = self.cache.buffer(layer, v, length + 1)[:, :1]
        buffer[:, 0, :, length : length + 1] = torch.stack([k, v])
        keys, values = buffer[:, :, :, : length + 1]
        return scaled_dot_product_attention(q.reshape(1, len(k), -1, size), keys, values, scale=scale).reshape(
            1, -1, size
        )

    def _attend_after_prefix(self, layer: int, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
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
    """In fp32: with keys as large as Qwen2.5's, scores reach the hundreds, where bf16 has no fractions."""
    if keys.dtype == torch.float32:
        return queries @ keys.float().mT
    rows = max(1, _KEYS_AT_A_TIME // keys[0].numel())
    return torch.cat([q @ k.float().mT for q, k in zip(queries.split(rows), keys.split(rows), strict=True)])


def available_bytes() -> int:
    """The machine's free memory, or what its container's limit leaves if that is less. Idle page cache is free."""
    machine, container = psutil.virtual_memory().available, proclimits.get_memory_budget()
    return min(machine, container.available) if container else machine
