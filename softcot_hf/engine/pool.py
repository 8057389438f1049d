"""The running chains' keys and values, in one pool for each layer, and a forward pass that reads and extends them.

Each chain owns a run of the pool, with a little room to spare. A new run starts after the last. When a run or the pool
is full, the runs are packed together again, and the pool is resized only if it has become much too small or too large.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import torch
from torch import Tensor

from .. import upstream
from ..upstream import to_device
from . import spans
from .attention import Packing
from .memory import POOL_SPARE, available_bytes
from .spans import Spans, distance_mask, places

_GROWTH = 64  # places that a run has to spare, so packing is needed at most once in so many steps
_LEAST_SPARE = 1.15  # a pool with less is enlarged, or it would soon be packed again
_SMALL_POOL = 2048  # places that are taken at once, since a resized pool needs new CUDA graphs
_FREE_MEMORY_FACTOR = 2  # this many times a layer's new size must be free, which leaves room for activations


@dataclass(eq=False, slots=True)
class Run:
    """One chain's part of the pool."""

    most: int  # the length that it can reach
    shared: int = 0  # the number of the prefix's tokens that come before it, and that it has no copy of
    start: int = 0
    length: int = 0
    room: int = 0  # 0 until it is placed


@dataclass
class KeyPool:
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # keys, values: [size, kv heads, head size]
    size: int = 0  # the last place belongs to no run, and takes the keys of rows that are only padding
    end: int = 0  # of the last run
    resizes: int = 0

    def write(self, layer: int, slots: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store new keys and values, and return all of the layer's."""
        if layer not in self.layers:
            self.layers[layer] = self._empty(v), self._empty(v)
        keys, values = self.layers[layer]
        if not k.dtype is v.dtype is keys.dtype:
            k, v = k.to(keys.dtype), v.to(keys.dtype)
        return keys.index_copy_(0, slots, k), values.index_copy_(0, slots, v)

    def reserve(self, runs: Sequence[Run], counts: Sequence[int]) -> None:
        """Give each run room for so many more tokens. These are all the runs in use, oldest first."""
        if not (short := [own for own in zip(runs, counts, strict=True) if own[0].length + own[1] > own[0].room]):
            return
        rooms = [_room(run, count) for run, count in short]
        if not any(run.room for run, _ in short) and self.end + sum(rooms) < self.size:
            self._place([run for run, _ in short], rooms)
            return
        rooms, old_starts, old_size = list(map(_room, runs, counts)), [run.start for run in runs], self.size
        wanted = 1 + max(int(POOL_SPARE * sum(rooms)), min(sum(run.most for run in runs), _SMALL_POOL))
        if not _LEAST_SPARE * sum(rooms) < self.size <= 2 * wanted:
            self.size, self.resizes = wanted, self.resizes + 1
        self.end = 0
        self._place(runs, rooms)
        self.copy(old_starts, [run.start for run in runs], [run.length for run in runs], self.size != old_size)

    def copy(self, sources: Sequence[int], targets: Sequence[int], counts: Sequence[int], new: bool = False) -> None:
        """Copy ranges of places in every layer, into `new` tensors or the same ones. The ranges may overlap."""
        if not new and (not any(counts) or sources == targets):
            return
        on_host = torch.stack([torch.from_numpy(places(starts, counts)) for starts in (sources, targets)])
        moves = {device: to_device(on_host, device) for device in {keys.device for keys, _ in self.layers.values()}}
        for layer, parts in self.layers.items():
            source, target = moves[parts[0].device]
            keys, values = ((self._empty(part) if new else part).index_copy_(0, target, part[source]) for part in parts)
            self.layers[layer] = keys, values

    def _place(self, runs: Sequence[Run], rooms: Sequence[int]) -> None:
        for run, room in zip(runs, rooms, strict=True):
            run.start, run.room, self.end = self.end, room, self.end + room

    def _empty(self, like: Tensor) -> Tensor:
        shape = self.size, *like.shape[1:]
        if like.is_cpu and _FREE_MEMORY_FACTOR * prod(shape) * like.itemsize > available_bytes():
            raise torch.OutOfMemoryError("The machine or container is out of memory. The cache does not fit.")
        # Zeros, because a CPU takes the memory only once it is written, too late for that check.
        if spans.rows_run_together(like.device):
            return like.new_zeros(shape)
        return like.new_zeros(shape[1], self.size, shape[2]).transpose(0, 1)  # a CPU reads one head at a time


def _room(run: Run, count: int) -> int:
    return max(run.length + count, min(run.length + count + _GROWTH, run.most))


@dataclass(kw_only=True)
class Step(Packing):
    """One forward pass, on the next `counts[i]` tokens of each of `runs`, which have room for them."""

    pool: KeyPool
    runs: Sequence[Run]
    counts: Sequence[int]
    embeds: Sequence[Tensor]  # of those tokens, in any parts
    prefix: Run | None = None  # which only a CPU reads apart from the runs

    def inputs(self) -> tuple[Sequence[Tensor], Tensor]:
        return self.embeds, torch.from_numpy(places([run.shared + run.length for run in self.runs], self.counts))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if (key := ("slots", q.device)) not in self.shared:
            slots = places([run.start + run.length for run in self.runs], self.counts)
            self.shared[key] = to_device(torch.from_numpy(slots), q.device)
        keys, values = self.pool.write(layer, self.shared[key], k, v)
        q = q if q.dtype is keys.dtype else q.to(keys.dtype)
        if spans.rows_run_together(q.device):
            return self._spans.attend(q, keys, values, scale, window)
        output, own_total = self._spans.attend_row_by_row(q, keys, values, scale, window, self._reads_prefix)
        if own_total is None:
            return output
        before, total = self._attend_to_prefix(q, keys, values, scale, window)
        # One softmax over both parts weights each part's output by its share of the exponentials.
        share = (total - own_total).sigmoid_()[..., None]
        return torch.lerp(output.to(share.dtype), before.to(share.dtype), share).to(q.dtype)

    def _attend_to_prefix(
        self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None
    ) -> tuple[Tensor, Tensor]:
        assert self.prefix
        if (key := ("prefix", q.dtype, window)) not in self.shared:
            shared = torch.tensor([run.shared for run in self.runs]).repeat_interleave(torch.tensor(self.counts))
            columns = torch.arange(self.prefix.length)
            distance = torch.where(columns < shared[:, None], self.inputs()[1][:, None] - columns, -1)
            # The mask is finite, because a token may see none of the prefix.
            self.shared[key] = distance_mask(distance, window, q.dtype).clamp_min_(torch.finfo(q.dtype).min / 2)
        own = [part.narrow(0, self.prefix.start, self.prefix.length) for part in (keys, values)]
        q, keys, values = (part.transpose(0, 1)[None] for part in (q, *own))
        output, total = upstream.cpu_attention(q, keys, values, attn_mask=self.shared[key], scale=scale)
        return output[0].transpose(0, 1), total[0].T

    @cached_property
    def _reads_prefix(self) -> bool:
        return any(run.shared for run in self.runs)

    @cached_property
    def _spans(self) -> Spans:
        lengths = [run.length + count for run, count in zip(self.runs, self.counts, strict=True)]
        return Spans(self.counts, [run.start for run in self.runs], lengths)
