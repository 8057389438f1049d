"""Coconut (Hao et al., 2024): the backbone's own last hidden state is its next input.

The slots hold a start marker, N such thoughts and an end marker. Stage k of training replaces the first k lines of the
rationale by k * c thoughts, and the last stage drops the rest.
"""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from ..backward import checkpointed_layers
from ..decoding.stock import with_cache
from ..processing.examples import IGNORED, Example, tokenize_example, unpadded
from ..projector import Vectors
from .tuned import TunedForCausalLM

_LARGEST_TUNED_WHOLE = 130_000_000  # parameters; GPT-2 has 124 million
_MARKER_PACE = 0.002  # about that of an ordinary embedding


class _Reading:
    """Rows that a model reads piece by piece. Gradients flow back through the cache."""

    def __init__(self, model: PreTrainedModel, rows: int) -> None:
        self.cache, self.mask = DynamicCache(config=model.config), torch.zeros(rows, 0, dtype=torch.long)

    def read(self, model: PreTrainedModel, embeds: Tensor, mask: Tensor | None = None) -> Any:
        new = self.mask.new_ones(embeds.shape[:2]) if mask is None else mask
        self.mask = torch.cat([self.mask, new], 1)
        positions = (self.mask.cumsum(1) - 1).clamp_min(0)[:, -new.shape[1] :]
        return model(
            inputs_embeds=embeds,
            attention_mask=self.mask.to(embeds.device),
            position_ids=positions.to(embeds.device),
            **with_cache(model, self.cache),
        )


class CoconutForCausalLM(TunedForCausalLM):
    """Tuned whole up to GPT-2's size and by LoRA above it, unless `lora_rank` says otherwise (0 for whole)."""

    methods: ClassVar = {"coconut": {"num_thoughts": 6, "thoughts_per_step": 2, "lora_rank": None}}
    num_markers = 2

    def _build(self) -> None:
        assert self.config.hidden_size
        self.markers = Vectors(self.num_markers, self.config.hidden_size, _MARKER_PACE)

    def _attach(self, models: list[PreTrainedModel], tokenizers: list[PreTrainedTokenizerBase]) -> None:
        if self.config.lora_rank is None:
            self.config.lora_rank = 16 if models[0].num_parameters() > _LARGEST_TUNED_WHOLE else 0
        super()._attach(models, tokenizers)

    @torch.no_grad()
    def _calibrate(self) -> None:
        self.markers.calibrate(*self._sample_embeddings())

    def training_examples(self, question: str, answer: str | None, rationale: str | None = None) -> list[Example]:
        count, per_step = self.config.num_thoughts, self.config.thoughts_per_step or 1
        if count % per_step:
            raise ValueError(f"num_thoughts ({count}) must be a multiple of thoughts_per_step ({per_step}).")
        steps = [line for line in (rationale or "").splitlines() if line.strip()]
        stages = [(k * per_step, steps[k:]) for k in range(count // per_step + 1)] + [(count, [])]
        return [tokenize_example(self.tokenizer, question, answer, "\n".join(left), n) for n, left in stages]

    def _unroll(self, rows: list[list[int]], count: int) -> tuple[Tensor, _Reading]:
        """What fills the `count` slots after each row, and the reading so far, which lacks the last two."""
        if count <= self.num_markers:
            raise ValueError(f"Coconut needs a slot for each marker and each thought, and this prompt has {count}.")
        ids, mask = _padded([[*row, self.slot_id] for row in rows], "left")
        start, end = self.markers().to(self.tuned.dtype)[:, None, None].expand(-1, len(rows), 1, -1)
        body, reading = self.tuned.base_model, _Reading(self.tuned, len(rows))
        thoughts = [reading.read(body, self.embed(ids, start, mask), mask).last_hidden_state[:, -1:].to(start)]
        while len(thoughts) < count - self.num_markers:
            thoughts.append(reading.read(body, thoughts[-1]).last_hidden_state.to(start))
        return torch.cat([start, *thoughts, end], 1), reading

    def soft_thoughts(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """`[batch, N + 2, hidden]`: the thoughts between their markers."""
        _, count = self._read(input_ids, attention_mask)
        return self._unroll([row[: row.index(self.slot_id)] for row in unpadded(input_ids, attention_mask)], count)[0]

    def _thoughts_for_plain(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        return self._unroll(unpadded(input_ids, mask), self.config.num_thoughts + self.num_markers)[0]

    def deferred_thoughts(self, ids: list[int]) -> partial[Tensor] | None:
        return partial(self.soft_thoughts, torch.tensor([ids])) if self.slot_id in ids else None

    def _own_loss(self, input_ids: Tensor, mask: Tensor, labels: Tensor, count: Tensor | int | None) -> Tensor | None:
        """Go on from the cache that made the thoughts, so that the question is read once."""
        if not self._thinks(input_ids) or checkpointed_layers(self.tuned):
            return None
        _, slots = self._read(input_ids, mask)
        rows, targets = unpadded(input_ids, mask), unpadded(labels, mask)
        firsts = [row.index(self.slot_id) for row in rows]
        if any(set(target[:first]) - {IGNORED} for target, first in zip(targets, firsts, strict=True)):
            return None  # the prompt has labels too
        thoughts, reading = self._unroll([row[:first] for row, first in zip(rows, firsts, strict=True)], slots)
        (ids, mask), (labels, _) = (
            _padded([row[first + slots - 2 :] for row, first in zip(table, firsts, strict=True)], "right", fill)
            for table, fill in ((rows, 0), (targets, IGNORED))
        )
        logits = reading.read(self.tuned, self.embed(ids, thoughts[:, -2:], mask), mask).logits[:, :-1]
        labels = labels[:, 1:].to(logits.device)
        total = cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
        return total / torch.as_tensor((labels != IGNORED).sum() if count is None else count).to(total.device)


def _padded(rows: list[list[int]], side: str, fill: int = 0) -> tuple[Tensor, Tensor]:
    """The rows as one tensor, and its mask."""
    tensors = [torch.tensor(row) for row in rows]
    mask = pad_sequence([torch.ones_like(row) for row in tensors], True, 0, side)
    return pad_sequence(tensors, True, fill, side), mask
