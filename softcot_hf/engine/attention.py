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

_IMPLEMENTATION = "softcot_packed_attention"
# Models pass these on to their attention function, although they have no bearing on the result.
_IGNORED_ARGUMENTS = {"position_ids", "cache_position", "use_cache", "return_dict"}


@dataclass(eq=False)
class Segment:
    """A run of tokens, which sees itself and the segments before it in its row.

    Rows that start alike come after one segment, which is computed once for all of them: in their own pass, or in an
    earlier one that kept its keys and values.
    """

    embeds: Tensor  # [length, hidden]
    after: "Segment | None" = None

    def __post_init__(self) -> None:
        self.start: int = self.after.end if self.after else 0  # the position of its first token
        self.end: int = self.start + len(self.embeds)
        self.kept: dict[int, tuple[Tensor, Tensor]] = {}  # layer number -> keys, values: [length, kv heads, head size]

    def continued(self, row: Tensor) -> "Segment":
        """Return the rest of a row of embeddings that starts as this segment's row does."""
        return Segment(row[self.end :], self)

    def parts(self) -> list["Segment"]:
        """Return the segments of its row up to itself, without any that are empty."""
        before = self.after.parts() if self.after else []
        return [*before, self] if self.end > self.start else before


@dataclass
class Packing:
    """One packed forward pass. It computes `segments`, and those before them whose keys have not been kept."""

    segments: Sequence[Segment] = ()
    shared: dict[Any, Any] = field(default_factory=dict, init=False)  # the masks and indices that layers share
    keeps: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        parts = dict.fromkeys(part for segment in self.segments for part in segment.parts())
        self.new, self.earlier = [part for part in parts if not part.kept], [part for part in parts if part.kept]
        # Where each segment's keys lie, if those from earlier passes are put after this one's.
        self.ranges, first = dict[Segment, range](), 0
        for part in self.new + self.earlier:
            self.ranges[part] = range(first, first + part.end - part.start)
            first = self.ranges[part].stop

    def indices(self, segment: Segment) -> list[int]:
        """Return the indices in this pass of the tokens of a segment's row, without those of an earlier pass."""
        return [index for part in segment.parts() if not part.kept for index in self.ranges[part]]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """Attend within each row. The inputs and the output are `[tokens, heads, size]`."""
        lengths, k = [len(self.ranges[part]) for part in self.new], k.to(v.dtype)
        if self.keeps:
            for part, keys, values in zip(self.new, k.split(lengths), v.split(lengths), strict=True):
                part.kept[layer] = keys, values
        if spans.rows_run_together(q.device):
            return self._attend_together(layer, q.to(v.dtype), k, v, scale, window)
        pairs = {part: part.kept[layer] for part in self.earlier}
        pairs |= zip(self.new, zip(k.split(lengths), v.split(lengths), strict=True), strict=True)
        # A CPU's backward pass through attention takes less than half the time in fp32 that it takes in bf16.
        outputs, dtype = [], torch.promote_types(q.dtype, torch.float32) if q.requires_grad else q.dtype
        for segment, queries in zip(self.new, q.to(dtype).split(lengths), strict=True):
            keys, values = map(torch.cat, zip(*(pairs[part] for part in segment.parts()), strict=True))
            if (shape := (len(queries), len(keys), window, dtype)) not in self.shared:
                self.shared[shape] = causal_mask(*shape)
            q_row, k_row, v_row = (part.to(dtype)[None].transpose(1, 2) for part in (queries, keys, values))
            output = scaled_dot_product_attention(q_row, k_row, v_row, self.shared[shape], scale=scale, enable_gqa=True)
            outputs.append(output.squeeze(0).transpose(0, 1))
        return torch.cat(outputs).to(q.dtype)

    def _attend_together(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """Gather all the keys that each segment sees into one run, and attend to all the runs at once."""
        if (key := ("together", q.device)) not in self.shared:
            seen = [self.ranges[part] for segment in self.new for part in segment.parts()]
            order = torch.from_numpy(places([span.start for span in seen], list(map(len, seen))))
            counts = [segment.end for segment in self.new]
            layout = Spans([len(self.ranges[part]) for part in self.new], [0, *accumulate(counts)][:-1], counts)
            self.shared[key] = layout, upstream.to_device(order, q.device)
        layout, order = self.shared[key]
        if any(segment.start for segment in self.new):
            k = torch.cat([k, *(part.kept[layer][0].to(k) for part in self.earlier)]).index_select(0, order)
            v = torch.cat([v, *(part.kept[layer][1].to(v) for part in self.earlier)]).index_select(0, order)
        return layout.attend(q, k, v, scale, window)

    def inputs(self) -> tuple[Sequence[Tensor], Tensor]:
        """Return the embeddings and the positions of the packed tokens."""
        parts = [segment.embeds for segment in self.new]
        return parts, torch.from_numpy(places([segment.start for segment in self.new], list(map(len, parts))))

    def keep(self, model: PreTrainedModel) -> None:
        """Run the pass for its segments' keys and values, so that later passes need not compute them."""
        if self.new:
            self.keeps = True
            self.hidden_states(model)
            self.keeps = False  # checkpointing runs the layers again, and those activations must be freed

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
