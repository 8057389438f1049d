"""The running chains' keys and values, in one pool for each layer, and a forward pass that reads and extends them.

Each chain owns a region of the pool, with a little room to spare. A new region starts after the last. When a region or
the pool is full, the regions are packed together again, and the pool is resized only if it is much too small or large.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from math import prod

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..upstream import to_device
from . import spans
from .attention import Packing
from .memory import POOL_SPARE, available_bytes
from .spans import Spans, attend_on_cpu, causal_mask, places

GROWTH = 64  # places that a region has to spare, so packing is needed at most once in so many steps
PIECE_TOKENS = 2048  # of one prompt in one pass, which bounds the attention's mask
_LEAST_SPARE = 1.15  # a pool with less is enlarged, or it would soon be packed again
_FREE_MEMORY_FACTOR = 3  # this many times a layer's new keys must be free, which leaves room for activations


@dataclass(eq=False, slots=True)
class Region:
    """One chain's part of the pool."""

    most: int  # the length that it can reach
    shared: int = 0  # the number of the prefix's tokens that come before it, and that it has no copy of
    start: int = 0
    length: int = 0
    room: int = 0  # 0 until it is placed

    def room_for(self, count: int) -> int:
        """The places that it gets when the pool is packed, if it is about to take so many tokens."""
        return max(self.length + count, min(self.length + count + GROWTH, self.most))


@dataclass(eq=False)
class KeyPool:
    size: int = 0  # the last place belongs to no chain, and takes the keys of rows that are only padding
    least: int = 0  # the size that it takes at once
    limit: int = sys.maxsize  # the size that memory allows. Only a lone chain may pass it
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # keys, values: [size, kv heads, head size]
    end: int = 0  # of the last region
    resizes: int = 0

    def write(self, layer: int, slots: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store new keys and values, and return all of the layer's."""
        if layer not in self.layers or self.layers[layer][0].shape[0] != self.size:
            self.layers[layer] = self._empty_layer(v)
        keys, values = self.layers[layer]
        if not k.dtype is v.dtype is keys.dtype:
            k, v = k.to(keys.dtype), v.to(keys.dtype)
        # Not `index_copy_`, which on MPS before torch 2.13 takes time for each element of the whole pool.
        return keys.index_put_((slots,), k), values.index_put_((slots,), v)

    def free_places(self, regions: Sequence[Region]) -> int:
        """How many places new chains may take. Some are left for the running ones to grow into."""
        return int(self.limit / POOL_SPARE) - sum(region.room_for(1) for region in regions)

    def overflows(self, regions: Sequence[Region]) -> bool:
        """Whether one more token for each region would take the pool past its limit."""
        is_due = any(region.length == region.room for region in regions)
        return is_due and sum(region.room_for(1) for region in regions) > self.limit

    def reserve(self, regions: Sequence[Region], counts: Sequence[int]) -> None:
        """Give each region room for so many more tokens. These are all the regions in use, oldest first."""
        short = [(region, n) for region, n in zip(regions, counts, strict=True) if region.length + n > region.room]
        if not short:
            return
        rooms = [region.room_for(count) for region, count in short]
        if not any(region.room for region, _ in short) and self.end + sum(rooms) < self.size:
            self._place([region for region, _ in short], rooms)
            return
        rooms, old_starts = list(map(Region.room_for, regions, counts)), [region.start for region in regions]
        wanted = 1 + max(sum(rooms), self.least, min(int(POOL_SPARE * sum(rooms)), self.limit))
        resized = wanted != self.size and not _LEAST_SPARE * sum(rooms) < self.size <= 2 * wanted
        if resized:
            self.size, self.resizes = wanted, self.resizes + 1
        self.end = 0
        self._place(regions, rooms)
        if (starts := [region.start for region in regions]) != old_starts or resized:
            self.copy(self, old_starts, starts, [region.length for region in regions])

    def copy(self, origin: "KeyPool", sources: Sequence[int], targets: Sequence[int], counts: Sequence[int]) -> None:
        """Copy ranges of places in every layer, from this pool or another. The ranges may overlap."""
        if any(counts):
            on_host = torch.stack([torch.from_numpy(places(starts, counts)) for starts in (sources, targets)])
            on_device = cache(partial(to_device, on_host))
            for layer, (keys, values) in origin.layers.items():
                source, target = on_device(keys.device)
                self.write(layer, target, keys[source], values[source])

    def read(self, packed: PreTrainedModel, region: Region, embeds: Tensor, prefix: "KeyPool | None" = None) -> None:
        """Extend a region by the keys and values of tokens whose logits are not needed, a piece at a time."""
        for first in range(0, len(embeds), PIECE_TOKENS):
            piece = embeds[first : first + PIECE_TOKENS]
            Step(pool=self, regions=[region], counts=[len(piece)], embeds=[piece], prefix=prefix).hidden_states(packed)
            region.length += len(piece)

    def _place(self, regions: Sequence[Region], rooms: Sequence[int]) -> None:
        for region, room in zip(regions, rooms, strict=True):
            region.start, region.room, self.end = self.end, room, self.end + room

    def _empty_layer(self, like: Tensor) -> tuple[Tensor, Tensor]:
        shape = self.size, *like.shape[1:]
        if like.is_cpu and _FREE_MEMORY_FACTOR * prod(shape) * like.itemsize > available_bytes():
            raise torch.OutOfMemoryError("The machine or container is out of memory. The cache does not fit.")
        # Zeros, because a CPU takes the memory only once it is written, too late for that check.
        if spans.rows_run_together(like.device):
            return like.new_zeros(shape), like.new_zeros(shape)
        both = like.new_zeros(2, shape[1], self.size, shape[2]).transpose(1, 2)  # a CPU reads one head at a time
        return both[0], both[1]


@dataclass(kw_only=True)
class Step(Packing):
    """One forward pass, on the next `counts[i]` tokens of each of `regions`, which have room for them."""

    pool: KeyPool
    regions: Sequence[Region]
    counts: Sequence[int]
    embeds: Sequence[Tensor]  # of those tokens, in any parts
    prefix: KeyPool | None = None  # which holds the regions' `shared` tokens. Only a CPU reads it in place

    def inputs(self) -> tuple[Sequence[Tensor], Tensor]:
        return self.embeds, torch.from_numpy(places([row.shared + row.length for row in self.regions], self.counts))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if (key := ("slots", q.device)) not in self.shared:
            slots = places([region.start + region.length for region in self.regions], self.counts)
            self.shared[key] = to_device(torch.from_numpy(slots), q.device)
        keys, values = self.pool.write(layer, self.shared[key], k, v)
        q = q if q.dtype is keys.dtype else q.to(keys.dtype)
        if spans.rows_run_together(q.device):
            return self._spans.attend(q, keys, values, scale, window)
        output, own_total = self._spans.attend_row_by_row(q, keys, values, scale, window, self.prefix is not None)
        if self.prefix is None:
            return output
        if (mask := self.shared.get(("prefix", q.dtype, window))) is None:
            mask = self.shared["prefix", q.dtype, window] = self._prefix_mask(q.dtype, window)
        before, total = attend_on_cpu(q, *self.prefix.layers[layer], (0, mask.shape[1]), mask, scale)
        # One softmax over both parts weights each part's output by its share of the exponentials.
        share = (total - own_total).sigmoid_()[..., None]
        return torch.lerp(output.to(share.dtype), before.to(share.dtype), share).to(q.dtype)

    def _prefix_mask(self, dtype: torch.dtype, window: int | None) -> Tensor:
        shared = torch.tensor([region.shared for region in self.regions]).repeat_interleave(torch.tensor(self.counts))
        mask = causal_mask(self.inputs()[1], max(int(shared.max()), 1), window, dtype)
        mask.masked_fill_(torch.arange(mask.shape[1]) >= shared[:, None], -torch.inf)
        return mask.clamp_min_(torch.finfo(dtype).min / 2)  # finite, because a token may see none of the prefix

    @cached_property
    def _spans(self) -> Spans:
        lengths = [region.length + count for region, count in zip(self.regions, self.counts, strict=True)]
        return Spans(self.counts, [region.start for region in self.regions], lengths)
