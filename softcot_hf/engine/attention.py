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
from . import spans
from .spans import Spans, causal_mask, places, without_cudnn_attention

KeyValues = dict[int, tuple[Tensor, Tensor]]  # layer number -> keys, values: [length, kv heads, head size]

_IMPLEMENTATION = "softcot_packed_attention"
# Models pass these on to their attention function, although they have no bearing on the result.
_IGNORED_ARGUMENTS = {"position_ids", "cache_position", "use_cache", "return_dict"}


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
        """Attend within each row. The inputs and the output are `[tokens, heads, size]`."""
        lengths, k = [len(segment.embeds) for segment in self.segments], k.to(v.dtype)
        together = spans.rows_run_together(q.device)
        if not together or any(segment.keep is not None for segment in self.segments):
            pairs = list(zip(k.split(lengths), v.split(lengths), strict=True))
            for segment, pair in zip(self.segments, pairs, strict=True):
                if segment.keep is not None:
                    segment.keep[layer] = pair
        if together:
            return self._attend_together(layer, q.to(v.dtype), k, v, scale, window)
        # A CPU's backward pass through attention takes less than half the time in fp32 that it takes in bf16.
        outputs, dtype = [], torch.promote_types(q.dtype, torch.float32) if q.requires_grad else q.dtype
        for segment, queries, (keys, values) in zip(self.segments, q.to(dtype).split(lengths), pairs, strict=True):
            if segment.past:
                keys = torch.cat([*(past[layer][0] for past in segment.past), keys])
                values = torch.cat([*(past[layer][1] for past in segment.past), values])
            if (shape := (len(queries), len(keys), window, dtype)) not in self.shared:
                self.shared[shape] = causal_mask(*shape)
            queries, keys, values = (part.to(dtype)[None].transpose(1, 2) for part in (queries, keys, values))
            mask = self.shared[shape]
            output = scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
            outputs.append(output.squeeze(0).transpose(0, 1))
        return torch.cat(outputs).to(q.dtype)

    def _attend_together(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """Gather each row's past and its own keys into one run, and attend to all the runs at once."""
        pasts = {id(past): past[layer] for segment in self.segments for past in segment.past}
        if (key := ("together", q.device)) not in self.shared:
            lengths = [len(segment.embeds) for segment in self.segments]
            sizes = lengths + [len(keys) for keys, _ in pasts.values()]
            ranges = list(zip([0, *accumulate(sizes)], sizes, strict=False))  # of the packed tokens, then each past
            of_past = dict(zip(pasts, ranges[len(lengths) :], strict=True))
            rows = [[*(of_past[id(past)] for past in own.past), ranges[n]] for n, own in enumerate(self.segments)]
            counts = [sum(size for _, size in row) for row in rows]
            order = torch.from_numpy(places(*zip(*(part for row in rows for part in row), strict=True)))
            self.shared[key] = (
                Spans(lengths, [0, *accumulate(counts)][:-1], counts),
                upstream.to_device(order, q.device),
            )
        layout, order = self.shared[key]
        if pasts:
            k = torch.cat([k, *(keys for keys, _ in pasts.values())]).to(q.dtype).index_select(0, order)
            v = torch.cat([v, *(values for _, values in pasts.values())]).to(q.dtype).index_select(0, order)
        return layout.attend(q, k, v, scale, window)

    def inputs(self) -> tuple[Sequence[Tensor], Tensor]:
        """Return the embeddings and the positions of the packed tokens."""
        parts = [segment.embeds for segment in self.segments]
        return parts, torch.from_numpy(places([segment.start for segment in self.segments], list(map(len, parts))))

    @without_cudnn_attention()
    def run(self, model: PreTrainedModel, logits_at: Sequence[int] | None = None) -> Tensor:
        """Return the logits of the tokens at the indices `logits_at`, or of all. The model uses packed attention."""
        return model(**self._arguments(), **({} if logits_at is None else upstream.logits_at(logits_at))).logits[0]

    @without_cudnn_attention()
    def hidden_states(self, model: PreTrainedModel, at: Sequence[int] | None = None) -> Tensor:
        """Return `[tokens, hidden]`. This skips the head, whose weights a CPU would copy for even one position."""
        states = model.base_model(**self._arguments()).last_hidden_state[0]
        return states if at is None else take_rows(states, at)

    def _arguments(self) -> dict[str, Any]:
        parts, positions = self.inputs()
        embeds = torch.cat(list(parts))[None]
        position_ids = upstream.to_device(positions[None], embeds.device)
        return {"inputs_embeds": embeds, "position_ids": position_ids, "use_cache": False, "packing": self}


def take_rows(tensor: Tensor, indices: Sequence[int]) -> Tensor:
    """`tensor[indices]`, which would wait for the device."""
    return tensor.index_select(0, upstream.to_device(torch.tensor(indices, dtype=torch.long), tensor.device))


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
    q, k, v = (part.squeeze(0).transpose(0, 1) for part in (q, k, v))
    return packing.attend(layer.layer_idx, q, k, v, scaling, sliding_window)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attention)
