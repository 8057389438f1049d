"""The keys and values of the chains being written, and one step's attention over them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .packed import KeyValues, Packing, Segment

_GROWTH = 64  # positions added at a time, so that the cache is seldom copied


class RowCache:
    """One buffer for each layer, written in place. The prefix that all rows share is held once, outside it."""

    def __init__(self, shared: KeyValues, shared_length: int, rows: int) -> None:
        self.shared, self.shared_length, self.rows = shared, shared_length, rows
        self.lengths: list[int] = []  # of each row in use, after the shared prefix
        self.buffers: dict[nn.Module, Tensor] = {}  # [keys and values, rows, kv heads, capacity, head size]

    def buffer(self, layer: nn.Module, like: Tensor, length: int) -> Tensor:
        """The layer's buffer, with room for `length` positions."""
        old = self.buffers.get(layer)
        if old is None or old.shape[3] < length:
            # Zeros, because a masked NaN would still spread.
            self.buffers[layer] = like.new_zeros(2, self.rows, like.shape[0], length + _GROWTH, like.shape[2])
            if old is not None:
                self.buffers[layer][:, :, :, : old.shape[3]] = old
        return self.buffers[layer]

    def add(self, prompt: KeyValues, length: int, copies: int) -> None:
        """Start `copies` rows from one prompt's keys and values."""
        rows = slice(len(self.lengths), len(self.lengths) + copies)
        for layer, (keys, values) in prompt.items():
            buffer = self.buffer(layer, values, length)
            buffer[0, rows, :, :length], buffer[1, rows, :, :length] = keys, values
        self.lengths += [length] * copies

    def remove(self, row: int) -> None:
        """Move the last row into this one's place, which keeps the rows in use together."""
        length = self.lengths.pop()
        if row < len(self.lengths):
            self.lengths[row] = length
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
        return [self.last_tokens, *embeds], [self.cache.shared_length + n for n in self.cache.lengths] + positions

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        rows = len(self.last_tokens)
        outputs = []
        if rows:
            outputs.append(self._attend_rows(layer, q[:, :rows], k[:, :rows], v[:, :rows], scale, window))
        if self.segments:
            outputs.append(super().attend(layer, q[:, rows:], k[:, rows:], v[:, rows:], scale, window))
        return torch.cat(outputs)

    def join(self, embeds: Tensor) -> KeyValues:
        """Add a prompt to this step. What is returned holds its keys and values once the step has run."""
        shared = self.cache.shared_length
        keep: KeyValues = {}
        self.segments.append(Segment(embeds[shared:], shared, [self.cache.shared] if shared else [], keep))
        return keep

    def _layout(self, device: torch.device, window: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """Row numbers, the column that each row writes, and the keys hidden from it: `[rows, 1, 1, keys]`."""
        if (device, window) not in self._layouts:
            columns = torch.tensor(self.cache.lengths, device=device)
            distance = columns[:, None] - torch.arange(
                -self.cache.shared_length, max(self.cache.lengths) + 1, device=device
            )
            hidden = (distance < 0) | (distance >= window) if window else distance < 0
            self._layouts[device, window] = torch.arange(len(columns), device=device), columns, hidden[:, None, None]
        return self._layouts[device, window]

    def _attend_rows(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        kv_heads, rows, size = k.shape
        shared, length = self.cache.shared_length, max(self.cache.lengths) + 1
        numbers, columns, hidden = self._layout(q.device, window)
        keys, values = self.cache.buffer(layer, v, length)[:, :rows, :, :length]
        keys[numbers, :, columns], values[numbers, :, columns] = k.transpose(0, 1).to(v.dtype), v.transpose(0, 1)

        def by_head(x: Tensor) -> Tensor:  # [rows, kv heads, group, n] -> [kv heads, rows * group, n]
            return x.transpose(0, 1).flatten(1, 2)

        def by_row(x: Tensor) -> Tensor:
            return x.unflatten(1, (rows, -1)).transpose(0, 1)

        # The query heads of a group read their keys together, so the keys are never repeated.
        q = q.transpose(0, 1).reshape(rows, kv_heads, -1, size) * scale
        scores = q @ keys.mT
        if shared:
            scores = torch.cat([by_row(by_head(q) @ self.cache.shared[layer][0].mT), scores], -1)
        weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype)
        output = weights[..., shared:] @ values
        if shared:
            output += by_row(by_head(weights[..., :shared]) @ self.cache.shared[layer][1])
        return output.flatten(1, 2)
