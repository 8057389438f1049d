"""The keys and values of the chains being written, and one step's attention over them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..attention.packed import KeyValues, Packing, Segment

_GROWTH = 64  # positions added at a time, so that the cache is seldom copied
_KEYS_AT_A_TIME = 2**19  # numbers that a CPU converts to fp32 at a time, so that they stay in its cache


class RowCache:
    """One buffer for each layer, written in place. A prefix that rows share is held once, outside it.

    A row reads as much of the prefix as its own prompt starts with, which may be none of it.
    """

    def __init__(self, prefix_embeds: Tensor, prefix: KeyValues) -> None:
        self.prefix_embeds = prefix_embeds
        self.prefix = {layer: (keys.contiguous(), values.contiguous()) for layer, (keys, values) in prefix.items()}
        self.capacity = 0  # rows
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
            # Zeros, because a masked NaN would still spread.
            self.buffers[layer] = like.new_zeros(2, self.capacity, like.shape[0], positions, like.shape[2])
            if old is not None:
                self.buffers[layer][:, : old.shape[1], :, : old.shape[3]] = old
        return self.buffers[layer]

    def add(self, prompt: Segment, copies: int) -> None:
        """Start `copies` rows from a prompt that has been run."""
        rows, length = slice(len(self.lengths), len(self.lengths) + copies), len(prompt.embeds)
        for layer, (keys, values) in (prompt.keep or {}).items():
            buffer = self.buffer(layer, values, length)
            buffer[0, rows, :, :length], buffer[1, rows, :, :length] = keys, values
        self.shared += [prompt.start] * copies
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
    """One forward pass: the last token of every row in the cache, then the prompts that join."""

    cache: RowCache
    last_tokens: Tensor  # [rows, hidden]
    _layouts: dict[tuple[torch.device, int | None], tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)

    def inputs(self) -> tuple[list[Tensor], list[int]]:
        embeds, positions = super().inputs()
        last = [shared + length for shared, length in zip(self.cache.shared, self.cache.lengths, strict=True)]
        return [self.last_tokens, *embeds], last + positions

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        rows = len(self.last_tokens)
        outputs = []
        if rows:
            with torch.autocast(q.device.type, enabled=False):
                outputs.append(self._attend_rows(layer, q[:, :rows], k[:, :rows], v[:, :rows], scale, window))
        if self.segments:
            outputs.append(super().attend(layer, q[:, rows:], k[:, rows:], v[:, rows:], scale, window))
        return torch.cat(outputs)

    def _layout(self, device: torch.device, window: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """Row numbers, the column that each row writes, and the keys hidden from it: `[rows, 1, 1, keys]`."""
        if (device, window) not in self._layouts:
            shared, columns = torch.tensor([self.cache.shared, self.cache.lengths], device=device)[..., None]
            prefix = torch.arange(max(self.cache.shared), device=device)
            own = torch.arange(max(self.cache.lengths) + 1, device=device)
            distance = torch.cat([torch.where(prefix < shared, shared + columns - prefix, -1), columns - own], 1)
            hidden = (distance < 0) | (distance >= window) if window else distance < 0
            numbers = torch.arange(len(columns), device=device)
            self._layouts[device, window] = numbers, columns[:, 0], hidden[:, None, None]
        return self._layouts[device, window]

    def _attend_rows(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        kv_heads, rows, size = k.shape
        shared, length = max(self.cache.shared), max(self.cache.lengths) + 1
        numbers, columns, hidden = self._layout(q.device, window)
        keys, values = self.cache.buffer(layer, v, length)[:, :rows, :, :length]
        keys[numbers, :, columns], values[numbers, :, columns] = k.transpose(0, 1).to(v.dtype), v.transpose(0, 1)

        def by_head(x: Tensor) -> Tensor:  # [rows, kv heads, group, n] -> [kv heads, rows * group, n]
            return x.transpose(0, 1).flatten(1, 2)

        def by_row(x: Tensor) -> Tensor:
            return x.unflatten(1, (rows, -1)).transpose(0, 1)

        # The query heads of a group read their keys together, so the keys are never repeated.
        q = q.transpose(0, 1).reshape(rows, kv_heads, -1, size).float() * scale
        scores = _scores(q, keys)
        if shared:
            prefix_keys, prefix_values = (part[:, :shared] for part in self.cache.prefix[layer])
            scores = torch.cat([by_row(by_head(q) @ prefix_keys.float().mT), scores], -1)
        weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1).to(v.dtype)
        output = weights[..., shared:] @ values
        if shared:
            output += by_row(by_head(weights[..., :shared]) @ prefix_values)
        return output.flatten(1, 2)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """In fp32: with keys as large as Qwen2.5's, scores reach the hundreds, where bf16 has no fractions."""
    if keys.dtype == torch.float32 or not keys.is_cpu:
        return queries @ keys.float().mT
    rows = max(1, _KEYS_AT_A_TIME // keys[0].numel())
    return torch.cat([q @ k.float().mT for q, k in zip(queries.split(rows), keys.split(rows), strict=True)])
