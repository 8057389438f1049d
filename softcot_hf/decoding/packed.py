"""Run a transformers model on rows laid end to end, with no padding.

Everything in a decoder but attention treats tokens one by one. So the rows are packed into one long sequence, and an
attention function registered with transformers keeps them apart. Training and decoding both build on this.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

# Architectures whose only exchange between tokens is softmax attention, full or windowed. Each is tested against the
# stock path. The others (soft-capped scores, attention sinks, recurrent layers) take the stock path itself.
ARCHITECTURES = frozenset({"gemma", "gemma3_text", "gpt2", "llama", "mistral", "qwen2", "qwen3"})

KeyValues = dict[nn.Module, tuple[Tensor, Tensor]]  # attention layer -> keys, values: [kv heads, length, head size]

_IMPLEMENTATION = "softcot_packed"
_switch = threading.RLock()


def can_pack(model: PreTrainedModel) -> bool:
    rope = getattr(model.config, "rope_parameters", None) or {}
    # These rotations depend on the longest row in the call.
    return model.config.model_type in ARCHITECTURES and rope.get("rope_type") not in ("dynamic", "longrope")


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

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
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

    def run(self, model: PreTrainedModel, logits_at: Sequence[int] = ()) -> Tensor:
        """The logits `[len(logits_at), vocabulary]` at those indices of the packed sequence."""
        parts, positions = self.inputs()
        embeds = torch.cat(parts)
        with attention_implementation(model, _IMPLEMENTATION):
            output = model(
                inputs_embeds=embeds[None],
                position_ids=torch.tensor([positions], device=embeds.device),
                logits_to_keep=torch.tensor(logits_at, dtype=torch.long),
                use_cache=False,
                packing=self,
            )
        return output.logits[0]


def key_values(model: PreTrainedModel, segments: list[Segment]) -> list[KeyValues]:
    """Each segment's keys and values, with no gradients. An empty segment gives none."""
    kept: list[KeyValues] = [{} for _ in segments]
    filled = [Segment(s.embeds, s.start, s.past, keep) for s, keep in zip(segments, kept, strict=True) if len(s.embeds)]
    if filled:
        with torch.no_grad():
            Packing(filled).run(model)
    return kept


def shared_length(rows: Sequence[Sequence[int]]) -> int:
    """How many leading tokens all the rows have in common."""
    columns = zip(*rows, strict=False)
    return next((i for i, column in enumerate(columns) if len(set(column)) > 1), min(map(len, rows)))


@contextmanager
def attention_implementation(model: PreTrainedModel, name: str) -> Iterator[None]:
    """Switch the model's attention for one call: it may be the caller's own object, in use elsewhere."""
    with _switch:
        previous = model.config._attn_implementation
        model.config._attn_implementation = name
        try:
            yield
        finally:
            model.config._attn_implementation = previous


def _attention(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, *, scaling: float, **kwargs: Any
) -> tuple[Tensor, None]:
    if "packing" not in kwargs:
        raise RuntimeError("Another thread is training or solving with this backbone. Give each thread its own model.")
    return kwargs["packing"].attend(layer, q[0], k[0], v[0], scaling, kwargs.get("sliding_window"))[None], None


AttentionInterface.register(_IMPLEMENTATION, _attention)
