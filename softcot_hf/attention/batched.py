"""Attention over many packed rows in one kernel, for devices on which each launch costs more than some padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

_MOST_PADDING = 4  # a batch's scores, as a multiple of those that its rows need


def rows_run_together(device: torch.device) -> bool:
    return device.type != "cpu"


@dataclass(frozen=True)
class Span:
    """One row: where its queries are among the packed tokens, and its keys in a pool of all keys, in order."""

    queries: range
    keys: Sequence[range]

    @property
    def size(self) -> tuple[int, int]:
        return len(self.queries), sum(map(len, self.keys))


class Batches:
    """The indices and masks of one forward pass, which every layer uses. One long row does not pad the short ones."""

    def __init__(self, spans: Sequence[Span], device: torch.device, window: int | None) -> None:
        self.batches: list[tuple[Tensor, Tensor, Tensor]] = []
        places, first = torch.empty(spans[-1].queries.stop, dtype=torch.long), 0
        for batch in _similar(spans):
            queries = pad_sequence([torch.tensor(span.queries) for span in batch], batch_first=True)
            keys = pad_sequence([torch.tensor([i for run in span.keys for i in run]) for span in batch], True)
            own, seen = torch.tensor([span.size for span in batch]).T[..., None]
            # A query that is padding reads what the row's last one does, so that no row of the mask is empty.
            position = seen - own + torch.arange(queries.shape[1]).minimum(own - 1)
            distance = position[..., None] - torch.arange(keys.shape[1])
            visible = (distance >= 0) & (distance < window) if window else distance >= 0
            self.batches.append((queries.to(device), keys.to(device), visible.to(device)))
            for row, span in enumerate(batch):
                places[span.queries] = first + row * queries.shape[1] + torch.arange(len(span.queries))
            first += queries.numel()
        self.places, self._masks = places.to(device), dict[tuple[int, int], Tensor]()

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """`[heads, tokens, size]` and two of `[kv heads, pool, size]` in, `[tokens, heads, size]` out."""
        outputs, group = [], len(q) // len(keys)
        for number, (at, seen, visible) in enumerate(self.batches):
            if (number, group) not in self._masks:
                mask = torch.zeros_like(visible, dtype=q.dtype).masked_fill_(~visible, -torch.inf)
                self._masks[number, group] = mask.repeat(1, group, 1)[:, None]
            # The query heads of a group go in as one longer row: with a mask, `enable_gqa` takes CUDA's slowest kernel.
            queries = q[:, at].unflatten(0, (-1, group)).permute(2, 0, 1, 3, 4).flatten(2, 3)
            own = keys[:, seen].transpose(0, 1), values[:, seen].transpose(0, 1)
            output = scaled_dot_product_attention(queries, *own, self._masks[number, group], scale=scale)
            outputs.append(output.unflatten(2, (group, -1)).permute(0, 3, 1, 2, 4).reshape(-1, len(q), q.shape[-1]))
        return (torch.cat(outputs) if outputs[1:] else outputs[0])[self.places]


def _similar(spans: Sequence[Span]) -> list[list[Span]]:
    batches: list[list[Span]] = []
    for span in sorted(spans, key=lambda span: span.size, reverse=True):
        sizes = [own.size for own in (*(batches[-1] if batches else ()), span)]
        padded = len(sizes) * max(queries for queries, _ in sizes) * max(keys for _, keys in sizes)
        if batches and padded <= _MOST_PADDING * sum(queries * keys for queries, keys in sizes):
            batches[-1].append(span)
        else:
            batches.append([span])
    return batches
