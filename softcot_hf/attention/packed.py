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
from transformers import AttentionInterface, PreTrainedModel

from .. import upstream
from . import batched

KeyValues = dict[int, tuple[Tensor, Tensor]]  # layer number -> keys, values: [kv heads, length, head size]

_IMPLEMENTATION = "softcot_packed_attention"
# What models pass on to their attention function although it has no bearing on the result.
_BYSTANDERS = {"position_ids", "cache_position", "use_cache", "return_dict"}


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
        """[heads, tokens, head size] in, [tokens, heads, head size] out."""
        lengths = [len(segment.embeds) for segment in self.segments]
        own = list(zip(k.split(lengths, 1), v.split(lengths, 1), strict=True))
        for segment, pair in zip(self.segments, own, strict=True):
            if segment.keep is not None:
                segment.keep[layer] = pair
        if batched.rows_run_together(q.device):
            return self._attend_together(layer, q, k, v, scale, window)
        # A CPU's backward pass through attention takes less than half the time in fp32 that it takes in bf16.
        outputs, dtype = [], torch.promote_types(q.dtype, torch.float32) if q.requires_grad else q.dtype
        for segment, queries, (keys, values) in zip(self.segments, q.to(dtype).split(lengths, 1), own, strict=True):
            if segment.past:
                keys = torch.cat([*(past[layer][0] for past in segment.past), keys], 1)
                values = torch.cat([*(past[layer][1] for past in segment.past), values], 1)
            if (shape := (queries.shape[1], keys.shape[1], window, dtype)) not in self.shared:
                visible = torch.ones(shape[:2], dtype=torch.bool).tril(segment.start)
                visible = visible.triu(segment.start - window + 1) if window else visible
                self.shared[shape] = torch.zeros(shape[:2], dtype=dtype).masked_fill_(~visible, -torch.inf)
            parts = queries[None], keys[None].to(dtype), values[None].to(dtype), self.shared[shape]
            outputs.append(
                scaled_dot_product_attention(*parts, scale=scale, enable_gqa=True).squeeze(0).transpose(0, 1)
            )
        return torch.cat(outputs).to(q.dtype)

    def _attend_together(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """The pool of keys holds the packed tokens' own, then each past once."""
        pasts = {id(past): past[layer] for segment in self.segments for past in segment.past}
        if (key := ("together", q.device, window)) not in self.shared:
            sizes = [
                *(len(segment.embeds) for segment in self.segments),
                *(keys.shape[1] for keys, _ in pasts.values()),
            ]
            runs = [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]
            of_past = dict(zip(pasts, runs[len(self.segments) :], strict=True))
            spans = [
                batched.Span(run, [*(of_past[id(past)] for past in segment.past), run])
                for segment, run in zip(self.segments, runs, strict=False)
            ]
            self.shared[key] = batched.Batches(spans, q.device, window)
        if pasts:
            k, v = (torch.cat([own, *(pair[i] for pair in pasts.values())], 1) for i, own in enumerate((k, v)))
        return self.shared[key].attend(q, k, v, scale)

    def inputs(self) -> tuple[list[Tensor], list[int]]:
        """The embeddings and the positions of the packed tokens."""
        positions = [segment.start + i for segment in self.segments for i in range(len(segment.embeds))]
        return [segment.embeds for segment in self.segments], positions

    def run(self, tree: PreTrainedModel, logits_at: Sequence[int] = ()) -> Tensor:
        """The logits `[len(logits_at), vocabulary]` at those indices, from a tree that has `use_packed_attention`."""
        return tree(**self._arguments(), **upstream.logits_at(logits_at)).logits[0]

    def hidden_states(self, tree: PreTrainedModel) -> Tensor:
        """`[tokens, hidden]`, without the head, whose weights torch copies on a CPU for even one position's logits."""
        return tree.base_model(**self._arguments()).last_hidden_state[0]

    def _arguments(self) -> dict[str, Any]:
        parts, positions = self.inputs()
        embeds = torch.cat(parts)[None]
        position_ids = torch.tensor([positions], device=embeds.device)
        return {"inputs_embeds": embeds, "position_ids": position_ids, "use_cache": False, "packing": self}


def after_shared_start(embeds: Sequence[Tensor], ids: Sequence[Sequence[int]]) -> list[Segment]:
    """A segment for any start that all of `ids` share, then one for the rest of each row. They can run in one pass."""
    length = shared_length(ids) if len(ids) > 1 else 0
    start: KeyValues = {}
    rests = [Segment(row[length:], length, [start] if length else []) for row in embeds]
    return [Segment(embeds[0][:length], keep=start), *rests] if length else rests


def key_values(tree: PreTrainedModel, segments: list[Segment]) -> list[KeyValues]:
    """Each segment's keys and values, with no gradients. An empty segment gives none."""
    kept: list[KeyValues] = [{} for _ in segments]
    filled = [Segment(s.embeds, s.start, s.past, keep) for s, keep in zip(segments, kept, strict=True) if len(s.embeds)]
    if filled:
        with torch.no_grad():
            Packing(filled).hidden_states(tree)
    return kept


def shared_length(rows: Sequence[Sequence[int]]) -> int:
    """How many leading tokens all the rows have in common."""
    columns = zip(*rows, strict=False)
    return next((i for i, column in enumerate(columns) if len(set(column)) > 1), min(map(len, rows)))


def use_packed_attention(tree: PreTrainedModel) -> None:
    upstream.set_attention(tree, _IMPLEMENTATION)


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
        if name not in _BYSTANDERS and not name.startswith("output_") and (isinstance(value, Tensor) or value):
            raise ValueError(f"{type(layer).__name__} uses `{name}`, which packed attention does not implement.")
    scaling = q.shape[-1] ** -0.5 if scaling is None else scaling
    return packing.attend(layer.layer_idx, q[0], k[0], v[0], scaling, sliding_window)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attention)
