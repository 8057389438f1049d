"""Run a transformers model on rows laid end to end, with no padding.

Everything in a decoder but attention treats tokens one by one. So the rows are packed into one long sequence, and an
attention function registered with transformers keeps them apart. Training and decoding both build on this.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from .. import upstream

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

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """[heads, tokens, head size] in, [tokens, heads, head size] out."""
        lengths = [len(segment.embeds) for segment in self.segments]
        outputs = []
        parts = zip(self.segments, q.split(lengths, 1), k.split(lengths, 1), v.split(lengths, 1), strict=True)
        for segment, queries, keys, values in parts:
            if segment.keep is not None:
                segment.keep[layer] = keys, values
            keys = torch.cat([*(past[layer][0] for past in segment.past), keys], 1)
            values = torch.cat([*(past[layer][1] for past in segment.past), values], 1)
            visible = torch.ones(queries.shape[1], keys.shape[1], dtype=torch.bool, device=q.device).tril(segment.start)
            if window:
                visible = visible.triu(segment.start - window + 1)
            output = scaled_dot_product_attention(
                queries[None], keys[None], values[None], visible, scale=scale, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)

    def inputs(self) -> tuple[list[Tensor], list[int]]:
        """The embeddings and the positions of the packed tokens."""
        positions = [segment.start + i for segment in self.segments for i in range(len(segment.embeds))]
        return [segment.embeds for segment in self.segments], positions

    def run(self, tree: PreTrainedModel, logits_at: Sequence[int] = ()) -> Tensor:
        """The logits `[len(logits_at), vocabulary]` at those indices, from a tree that has `use_packed_attention`."""
        parts, positions = self.inputs()
        embeds = torch.cat(parts)
        output = tree(
            inputs_embeds=embeds[None],
            position_ids=torch.tensor([positions], device=embeds.device),
            use_cache=False,
            packing=self,
            **upstream.logits_at(logits_at),
        )
        return output.logits[0]


def key_values(tree: PreTrainedModel, segments: list[Segment]) -> list[KeyValues]:
    """Each segment's keys and values, with no gradients. An empty segment gives none."""
    kept: list[KeyValues] = [{} for _ in segments]
    filled = [Segment(s.embeds, s.start, s.past, keep) for s, keep in zip(segments, kept, strict=True) if len(s.embeds)]
    if filled:
        with torch.no_grad():
            Packing(filled).run(tree)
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
    scaling: float,
    sliding_window: int | None = None,
    is_causal: bool = True,
    **others: Any,
) -> tuple[Tensor, None]:
    others |= {"attention_mask": attention_mask, "is_causal=False": not is_causal}
    for name, value in others.items():
        if name not in _BYSTANDERS and not name.startswith("output_") and (isinstance(value, Tensor) or value):
            raise ValueError(f"{type(layer).__name__} uses `{name}`, which packed attention does not implement.")
    return packing.attend(layer.layer_idx, q[0], k[0], v[0], scaling, sliding_window)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attention)
