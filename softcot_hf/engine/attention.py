"""Run a transformers model on rows laid end to end, with no padding.

Everything in a decoder but attention treats tokens one by one. So the rows are packed into one long sequence, and an
attention function registered with transformers keeps them apart. Training and decoding both build on this.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, PreTrainedModel

from .. import upstream

KeyValues = dict[int, tuple[Tensor, Tensor]]  # layer number -> keys, values: [kv heads, length, head size]

_IMPLEMENTATION = "softcot_packed_attention"
# Models pass these on to their attention function, although they have no bearing on the result.
_IGNORED_ARGUMENTS = {"position_ids", "cache_position", "use_cache", "return_dict"}
_MAX_PADDING_FACTOR = 4  # a padded batch may compute this many times the scores that its rows need


def rows_run_together(device: torch.device) -> bool:
    """Whether rows attend in padded batches, which saves kernel launches. A CPU is faster on one row at a time."""
    return device.type != "cpu"


@dataclass
class Segment:
    """A run of new tokens of one row, which sees itself and the keys and values in `past`."""

    embeds: Tensor  # [length, hidden]
    start: int = 0  # the position of its first token
    past: Sequence[KeyValues] = ()
    keep: KeyValues | None = None  # filled with its own keys and values, if given


@dataclass
class Packing:
    """What the attention layers need to know about one packed forward pass."""

    segments: list[Segment] = field(default_factory=list)
    shared: dict[Any, Any] = field(default_factory=dict, init=False)  # the masks and indices that layers share

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """Attend within each row. The inputs are `[heads, tokens, size]`, and the output is `[tokens, heads, size]`."""
        lengths = [len(segment.embeds) for segment in self.segments]
        pairs = list(zip(k.split(lengths, 1), v.split(lengths, 1), strict=True))
        for segment, pair in zip(self.segments, pairs, strict=True):
            if segment.keep is not None:
                segment.keep[layer] = pair
        if rows_run_together(q.device):
            return self._attend_together(layer, q, k, v, scale, window)
        # A CPU's backward pass through attention takes less than half the time in fp32 that it takes in bf16.
        outputs, dtype = [], torch.promote_types(q.dtype, torch.float32) if q.requires_grad else q.dtype
        for segment, queries, (keys, values) in zip(self.segments, q.to(dtype).split(lengths, 1), pairs, strict=True):
            if segment.past:
                keys = torch.cat([*(past[layer][0] for past in segment.past), keys], 1)
                values = torch.cat([*(past[layer][1] for past in segment.past), values], 1)
            if (shape := (queries.shape[1], keys.shape[1], window, dtype)) not in self.shared:
                visible = torch.ones(shape[:2], dtype=torch.bool).tril(segment.start)
                visible = visible.triu(segment.start - window + 1) if window else visible
                self.shared[shape] = torch.zeros(shape[:2], dtype=dtype).masked_fill_(~visible, -torch.inf)
            parts = queries[None], keys[None].to(dtype), values[None].to(dtype), self.shared[shape]
            output = scaled_dot_product_attention(*parts, scale=scale, enable_gqa=True)
            outputs.append(output.squeeze(0).transpose(0, 1))
        return torch.cat(outputs).to(q.dtype)

    def _attend_together(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """Attend in padded batches, over one pool that holds the packed tokens' keys and then each past once."""
        pasts = {id(past): past[layer] for segment in self.segments for past in segment.past}
        if (key := ("together", q.device, window)) not in self.shared:
            sizes = [len(segment.embeds) for segment in self.segments] + [keys.shape[1] for keys, _ in pasts.values()]
            runs = [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]
            past_runs = dict(zip(pasts, runs[len(self.segments) :], strict=True))
            spans = [
                _Span(run, [*(past_runs[id(past)] for past in segment.past), run])
                for segment, run in zip(self.segments, runs, strict=False)
            ]
            self.shared[key] = _PaddedBatches(spans, q.device, window)
        if pasts:
            k = torch.cat([k, *(keys for keys, _ in pasts.values())], 1)
            v = torch.cat([v, *(values for _, values in pasts.values())], 1)
        return self.shared[key].attend(q, k, v, scale)

    def inputs(self) -> tuple[list[Tensor], list[int]]:
        """Return the embeddings and the positions of the packed tokens."""
        positions = [segment.start + i for segment in self.segments for i in range(len(segment.embeds))]
        return [segment.embeds for segment in self.segments], positions

    def run(self, model: PreTrainedModel, logits_at: Sequence[int] = ()) -> Tensor:
        """Return the logits of the tokens at the indices `logits_at`. The model must use packed attention."""
        return model(**self._arguments(), **upstream.logits_at(logits_at)).logits[0]

    def hidden_states(self, model: PreTrainedModel) -> Tensor:
        """Return `[tokens, hidden]`. This skips the head, whose weights a CPU would copy for even one position."""
        return model.base_model(**self._arguments()).last_hidden_state[0]

    def _arguments(self) -> dict[str, Any]:
        parts, positions = self.inputs()
        embeds = torch.cat(parts)[None]
        position_ids = torch.tensor([positions], device=embeds.device)
        return {"inputs_embeds": embeds, "position_ids": position_ids, "use_cache": False, "packing": self}


@dataclass(frozen=True)
class _Span:
    """The places of one row's queries among the packed tokens, and of its keys in the pool of all keys."""

    queries: range
    keys: Sequence[range]

    @property
    def size(self) -> tuple[int, int]:
        return len(self.queries), sum(map(len, self.keys))


class _PaddedBatches:
    """Padded batches of rows of similar size. Every layer of a forward pass reuses their indices and masks."""

    def __init__(self, spans: Sequence[_Span], device: torch.device, window: int | None) -> None:
        self.batches: list[tuple[Tensor, Tensor, Tensor]] = []
        places, first = torch.empty(spans[-1].queries.stop, dtype=torch.long), 0
        for batch in _batches_by_size(spans):
            queries = pad_sequence([torch.tensor(span.queries) for span in batch], batch_first=True)
            keys = pad_sequence([torch.tensor([i for run in span.keys for i in run]) for span in batch], True)
            num_queries, num_keys = torch.tensor([span.size for span in batch]).T[..., None]
            # A query that is padding reads what the row's last one does, so that no row of the mask is empty.
            position = num_keys - num_queries + torch.arange(queries.shape[1]).minimum(num_queries - 1)
            distance = position[..., None] - torch.arange(keys.shape[1])
            visible = (distance >= 0) & (distance < window) if window else distance >= 0
            self.batches.append((queries.to(device), keys.to(device), visible.to(device)))
            for row, span in enumerate(batch):
                places[span.queries] = first + row * queries.shape[1] + torch.arange(len(span.queries))
            first += queries.numel()
        self.places, self._masks = places.to(device), dict[tuple[int, int], Tensor]()

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Attend from `[heads, tokens, size]` to `[kv heads, pool, size]`, and return `[tokens, heads, size]`."""
        outputs, group = [], len(q) // len(keys)
        for number, (query_indices, key_indices, visible) in enumerate(self.batches):
            if (number, group) not in self._masks:
                mask = torch.zeros_like(visible, dtype=q.dtype).masked_fill_(~visible, -torch.inf)
                self._masks[number, group] = mask.repeat(1, group, 1)[:, None]
            # The query heads of a group go in as one longer row: with a mask, `enable_gqa` takes CUDA's slowest kernel.
            queries = q[:, query_indices].unflatten(0, (-1, group)).permute(2, 0, 1, 3, 4).flatten(2, 3)
            gathered = keys[:, key_indices].transpose(0, 1), values[:, key_indices].transpose(0, 1)
            output = scaled_dot_product_attention(queries, *gathered, self._masks[number, group], scale=scale)
            outputs.append(output.unflatten(2, (group, -1)).permute(0, 3, 1, 2, 4).reshape(-1, len(q), q.shape[-1]))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[self.places]


def _batches_by_size(spans: Sequence[_Span]) -> list[list[_Span]]:
    batches: list[list[_Span]] = []
    for span in sorted(spans, key=lambda span: span.size, reverse=True):
        sizes = [member.size for member in (*(batches[-1] if batches else ()), span)]
        padded = len(sizes) * max(queries for queries, _ in sizes) * max(keys for _, keys in sizes)
        if batches and padded <= _MAX_PADDING_FACTOR * sum(queries * keys for queries, keys in sizes):
            batches[-1].append(span)
        else:
            batches.append([span])
    return batches


def shared_length(rows: Sequence[Sequence[int]]) -> int:
    """Count the leading tokens that all the rows have in common."""
    columns = zip(*rows, strict=False)
    return next((i for i, column in enumerate(columns) if len(set(column)) > 1), min(map(len, rows)))


def use_packed_attention(model: PreTrainedModel) -> None:
    """A change for `module_copy`, after which the copy runs only through a `Packing`."""
    upstream.set_attention(model, _IMPLEMENTATION)


def _attention(
    layer: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    *,
    packing: Packing,
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool = True,
    **others: Any,
) -> tuple[Tensor, None]:
    others |= {"attention_mask": attention_mask, "is_causal=False": not is_causal}
    for name, value in others.items():
        if name not in _IGNORED_ARGUMENTS and not name.startswith("output_") and (isinstance(value, Tensor) or value):
            raise ValueError(f"{type(layer).__name__} uses `{name}`, which packed attention does not implement.")
    scaling = q.shape[-1] ** -0.5 if scaling is None else scaling
    return packing.attend(layer.layer_idx, q[0], k[0], v[0], scaling, sliding_window)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attention)
