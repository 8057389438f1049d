"""Coconut (Hao et al., 2024): the backbone's own last hidden state is its next input.

The slots hold a start marker, N such thoughts and an end marker. Stage k of training replaces the first k lines of the
rationale by k * c thoughts, and the last stage drops the rest.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedModel

from ..configuration_softcot import SoftCoTConfig
from ..engine.loss import checkpointed_layers, weighted_loss
from ..engine.spans import without_cudnn_attention
from ..prompting.examples import IGNORED, padded, unpadded
from ..upstream import embed_tokens, with_cache
from .interface import NUM_THOUGHTS, FrozenModels, Inputs, Question, Setting
from .lora import TunedMethod
from .vectors import Vectors

_LARGEST_TUNED_WHOLE = 130_000_000  # parameters; GPT-2 has 124 million
_MARKER_MULTIPLIER = 0.002  # about that of an ordinary embedding


class _Reading:
    """Rows that a model reads piece by piece. Gradients flow back through the cache."""

    def __init__(self, model: PreTrainedModel, rows: int) -> None:
        self.cache, self.mask = DynamicCache(config=model.config), torch.zeros(rows, 0, dtype=torch.long)

    @without_cudnn_attention()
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


class Coconut(TunedMethod):
    name = "coconut"
    description = "# Coconut model\n\nThe backbone was tuned to read its own hidden states as thoughts."
    settings: ClassVar = {
        "num_thoughts": replace(NUM_THOUGHTS, default=6),
        "thoughts_per_step": Setting(2, int, "Thoughts for each line of the rationale.", minimum=1),
        "lora_rank": Setting(None, int, "0 tunes every weight, the default up to GPT-2's size.", minimum=0),
    }
    has_curriculum = True  # whose first stage has no slots
    gains_by_examples = False
    num_markers = 2

    def __init__(self, config: SoftCoTConfig, frozen: FrozenModels) -> None:
        super().__init__(config, frozen)
        if config.lora_rank is None:
            config.lora_rank = 16 if frozen.backbone.num_parameters() > _LARGEST_TUNED_WHOLE else 0
        self.markers = Vectors(self.num_markers, self.width, _MARKER_MULTIPLIER)
        self.copy_backbone()

    def calibrate(self) -> None:
        self.markers.calibrate(self.frozen.pause(), self.frozen.embedding_size())

    def curriculum(self, answer: str | None, rationale: str | None) -> list[tuple[int | None, str | None]]:
        count, per_step = self.config.num_thoughts, self.config.thoughts_per_step or 1
        if count % per_step:
            raise ValueError(f"num_thoughts ({count}) must be a multiple of thoughts_per_step ({per_step}).")
        steps = [line for line in (rationale or "").splitlines() if line.strip()]
        kept = [steps.pop()] if answer is None and steps else []  # a whole reply's last line is its answer
        stages = [(k * per_step, steps[k:]) for k in range(count // per_step + 1)] + [(count, [])]
        return [(thoughts, "\n".join([*left, *kept])) for thoughts, left in stages]

    def thoughts(self, questions: Sequence[Question], count: int) -> Tensor:
        """The thoughts between their markers, which `count` includes."""
        if not all(question.ids for question in questions):
            raise ValueError("Coconut's thoughts come from the whole prompt. Use model.soft_thoughts(input_ids).")
        return self._unroll([question.ids for question in questions], count)[0][:, None]

    def _unroll(self, rows: Sequence[Sequence[int]], count: int) -> tuple[Tensor, _Reading]:
        """What fills the `count` slots after each row, and the reading so far, which lacks the last two."""
        if count <= self.num_markers:
            raise ValueError(f"Coconut needs a slot for each marker and each thought, and this prompt has {count}.")
        ids, mask = padded([[*row, 0] for row in rows], 0)  # the start marker takes the last place
        start, end = self.markers().to(self.tuned.dtype)[:, None, None].expand(-1, len(rows), 1, -1)
        body, reading = self.tuned.base_model, _Reading(self.tuned, len(rows))
        embeds = torch.cat([embed_tokens(self.tuned, ids[:, :-1]), start], 1)
        thoughts = [reading.read(body, embeds, mask).last_hidden_state[:, -1:].to(start)]
        while len(thoughts) < count - self.num_markers:
            thoughts.append(reading.read(body, thoughts[-1]).last_hidden_state.to(start))
        return torch.cat([start, *thoughts, end], 1), reading

    def thoughts_and_penalty(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        thoughts, reading = self._unroll([question.ids for question in inputs.questions], inputs.count)
        inputs.questions[0].notes["reading"] = reading
        return thoughts, None

    def fast_loss(self, inputs: Inputs, embeds: Tensor) -> Tensor | None:
        """Go on from the cache that made the thoughts, so that the question is read once."""
        reading = inputs.questions[0].notes.pop("reading", None) if inputs.questions else None
        if not reading or inputs.labels is None or inputs.row_weights is not None or checkpointed_layers(self.tuned):
            return super().fast_loss(inputs, embeds)
        targets = unpadded(inputs.labels, inputs.mask)
        starts = [len(question.ids) + inputs.count - 2 for question in inputs.questions]  # of what it has not read
        if any(set(target[:start]) - {IGNORED} for target, start in zip(targets, starts, strict=True)):
            return super().fast_loss(inputs, embeds)  # the prompt has labels too

        rest_labels = [torch.tensor(row[start:]) for row, start in zip(targets, starts, strict=True)]
        labels = pad_sequence(rest_labels, batch_first=True, padding_value=IGNORED)
        mask = pad_sequence(list(map(torch.ones_like, rest_labels)), batch_first=True)
        rests = [row[real.bool()][start:] for row, real, start in zip(embeds, inputs.mask, starts, strict=True)]
        logits = reading.read(self.tuned, pad_sequence(rests, batch_first=True), mask).logits
        return weighted_loss(logits, labels, torch.ones(len(rests)), inputs.num_items)
