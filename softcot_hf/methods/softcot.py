"""SoftCoT (Xu et al., 2025): the first two of its four steps. `modeling_softcot.py` has the other two.

1. The assistant reads [instruction, question, N placeholders], and gives its last hidden states at the placeholders.
2. The projector, which is one affine map, turns each state into a thought.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..configuration_softcot import SoftCoTConfig
from ..engine.architectures import can_pack
from ..engine.int8 import int8_copy
from ..engine.prefill import last_states, questions_at_a_time
from ..engine.spans import rows_run_together, without_cudnn_attention
from ..upstream import input_device
from .interface import GAIN, FrozenModels, Projector, ProjectorMethod, Question, Setting, spread_of
from .probes.projector import ProbesProjector

STATE_CACHE_BYTES = 2**29  # on the assistant's device, so that no step waits for a copy
_RIDGE = 0.3  # for each state, in units of its variance; the best of 0.1 to 10 on validation rows of ASDiv


@without_cudnn_attention()
def assistant_states(assistant: PreTrainedModel, rows: Sequence[Sequence[int]], count: int) -> Tensor:
    """Step 1: the last hidden states at the last `count` tokens of each row, `[len(rows), count, assistant hidden]`."""
    states = []
    for ids in rows:
        output = assistant.base_model(input_ids=torch.tensor([ids], device=input_device(assistant)), use_cache=False)
        states.append(output.last_hidden_state[0, -count:])
    return torch.stack(states)


class PlainProjector(Projector):
    """The paper's projector. The assistant is frozen, so in training its states are computed once for each question."""

    def __init__(self, config: SoftCoTConfig, frozen: FrozenModels) -> None:
        super().__init__(config, frozen)
        layer = nn.Linear(self.in_features, self.out_features, dtype=torch.float32)
        self.weight, self.bias = layer.weight, layer.bias
        self.cached_states: dict[tuple[Any, ...], Tensor] = {}

    def forward(self, states: Tensor) -> Tensor:
        """Step 2: `[..., assistant hidden]` to `[..., backbone hidden]`."""
        return linear(states, self.weight, self.bias)

    def read(self, questions: Sequence[Question], count: int) -> Tensor:
        """The assistant's states, `[len(questions), 1, count, assistant hidden]`."""
        keys = [self._key(question.text, count) for question in questions]
        found = {key: self.cached_states[key] for key in keys if key in self.cached_states}
        if missing := [key for key in dict.fromkeys(keys) if key not in found]:
            is_training = self.training and torch.is_grad_enabled()
            # The rounding depends on the batch, and after a resume other questions are missing. A CPU run stays exact.
            size = 1 if is_training and not rows_run_together(input_device(self.frozen.assistant)) else len(missing)
            for first in range(0, len(missing), size):
                found |= self._compute(missing[first : first + size], count, keep=is_training)
        return torch.stack([found[key].to(self.weight) for key in keys])[:, None]

    def read_ahead(self, questions: Sequence[str], count: int, progress: bool) -> None:
        keys = dict.fromkeys(self._key(question, count) for question in questions)
        missing = [key for key in keys if key not in self.cached_states][: self._room(count)]
        starts = range(0, len(missing), size := questions_at_a_time(input_device(self.frozen.assistant)))
        for first in tqdm(starts, "Assistant reading the questions", unit="batch", disable=not (progress and missing)):
            self._compute(missing[first : first + size], count, keep=True)

    def check(self, question: Question, count: int) -> None:
        self.frozen.reader.assistant_ids(question.text, count)

    def _key(self, question: str, count: int) -> tuple[Any, ...]:
        return question, count, self.config.assistant_instruction, self.config.placeholder, self.frozen.assistant.dtype

    def _room(self, count: int) -> int:
        """For how many more questions. A full cache keeps what it has: over shuffled epochs, evicting gains nothing."""
        size = count * self.in_features * self.frozen.assistant.dtype.itemsize
        return max(STATE_CACHE_BYTES // size - len(self.cached_states), 0)

    @torch.no_grad()
    def _compute(self, keys: Sequence[tuple[Any, ...]], count: int, keep: bool) -> dict[tuple[Any, ...], Tensor]:
        assistant = int8_copy(self.frozen.assistant) if self.frozen.quantization else self.frozen.assistant
        rows = [self.frozen.reader.assistant_ids(question, count) for question, *_ in keys]
        with torch.autocast(input_device(assistant).type, enabled=False):
            if can_pack(assistant):  # the same states, with the rows in one pass
                states = last_states(assistant, rows, count)
            else:
                states = assistant_states(assistant, rows, count)
        found = dict(zip(keys, states, strict=True))
        if keep:
            self.cached_states |= {key: found[key] for key in keys[: self._room(count)]}
        return found


class ScaledProjector(PlainProjector):
    """The same affine map, in units that one learning rate suits.

    Raw states are far larger than token embeddings and nearly the same for every question, so a plain `Linear` starts
    with thoughts that the backbone cannot read, and learns slowly what sets a question apart.
    """

    centre: Tensor
    spread: Tensor
    gain: Tensor

    def __init__(self, config: SoftCoTConfig, frozen: FrozenModels) -> None:
        super().__init__(config, frozen)
        nn.init.zeros_(self.weight)
        self.register_buffer("centre", torch.zeros(self.in_features, dtype=torch.float32))
        self.register_buffer("spread", torch.ones(self.in_features, dtype=torch.float32))
        self.register_buffer("gain", torch.ones((), dtype=torch.float32))

    def forward(self, states: Tensor) -> Tensor:
        standardised = (states - self.centre) / (self.spread * self.in_features)
        return self.gain * linear(standardised, self.weight, self.bias)

    def calibrate(self, states: Tensor) -> None:
        """Fit the units to these states and to the backbone's embeddings, and start the thoughts as words or pauses."""
        self.standardise(states)
        self.gain.copy_(GAIN * self.frozen.embedding_size())
        start = self.frozen.first_thoughts(self.config.thought_words, self.config.num_thoughts).to(self.bias)
        if self.bias.ndim == 1:  # all the slots share it
            start = start.mean(0) if self.config.thought_words else start[0]
        self.bias.copy_(start / self.gain)

    def standardise(self, states: Tensor) -> None:
        samples = states.reshape(-1, *self.centre.shape)
        self.centre.copy_(samples.mean(0))
        self.spread.copy_(spread_of(samples))

    def regress(self, states: Tensor, thoughts: Tensor) -> None:
        """Become the ridge regression from `states` to `thoughts`, both `[..., slots, width]`."""
        inputs, targets = (states - self.centre) / self.spread, thoughts.to(self.gain) / self.gain
        inputs, targets = (part.cpu().reshape(-1, *self.bias.shape[:-1], part.shape[-1]) for part in (inputs, targets))
        x, y = ((part - part.mean(0)).flatten(0, -2) for part in (inputs, targets))
        weight = torch.linalg.solve(x.T @ x + _RIDGE * len(x) * torch.eye(self.in_features), x.T @ y)
        self.weight.copy_(weight.T * self.in_features)
        self.bias.copy_(targets.mean(0) - inputs.mean(0) @ weight)


class FittedProjector(ScaledProjector):
    """A scaled projector whose centre, spread and bias are each slot's own. More slots than it has repeat them.

    Most of the states' variance is between the placeholders. With that taken out, the weight learns from the question.
    """

    fits_start = True

    def __init__(self, config: SoftCoTConfig, frozen: FrozenModels) -> None:
        super().__init__(config, frozen)
        slots = config.projector_slots = config.projector_slots or config.num_thoughts
        self.centre, self.spread = self.centre.repeat(slots, 1), self.spread.repeat(slots, 1)
        self.bias = nn.Parameter(self.bias.detach().repeat(slots, 1))

    def forward(self, states: Tensor) -> Tensor:
        slots = torch.arange(states.shape[-2], device=states.device) % len(self.bias)
        standardised = (states - self.centre[slots]) / (self.spread[slots] * self.in_features)
        return self.gain * (standardised @ self.weight.T + self.bias[slots])

    def fit_start(self, states: Tensor, thoughts: Tensor | None) -> None:
        self.standardise(states)
        if thoughts is not None:
            self.regress(states, thoughts)


PROJECTORS: dict[str, type[Projector]] = {
    "scaled": ScaledProjector,
    "fitted": FittedProjector,
    "plain": PlainProjector,
    "probes": ProbesProjector,
}


class SoftCoT(ProjectorMethod):
    name = "softcot"
    description = (
        "# SoftCoT projector\n\nA frozen assistant reads the question, this projector turns its hidden states into "
        "soft thoughts, and a frozen backbone reasons from them ([Xu et al., 2025](https://arxiv.org/abs/2502.12134))."
    )
    settings: ClassVar = ProjectorMethod.settings | {
        "projector_init": replace(ProjectorMethod.settings["projector_init"], choices=tuple(PROJECTORS)),
        "sketch_fields": Setting(None, list),
    }
    reads_in_batches = True

    def __init__(self, config: SoftCoTConfig, frozen: FrozenModels) -> None:
        super().__init__(config, frozen)
        self.projector = PROJECTORS[config.projector_init](config, frozen)

    def thoughts(self, questions: Sequence[Question], count: int) -> Tensor:
        states = self.projector.read(questions, count)
        with torch.autocast(self.projector.weight.device.type, enabled=False):  # the projector is always fp32
            return self.projector(states)

    def read_ahead(self, questions: Sequence[str], count: int, progress: bool = False) -> None:
        self.projector.read_ahead(questions, count, progress)

    def sketches(self, questions: Sequence[str | Sequence[Mapping[str, Any]]]) -> list[str]:
        """Give what the probes alone would reply.

        Args:
            questions: Each is a string, or a chat that ends with the user's turn.

        Returns:
            A label, a text or JSON for each. `...` stands for what the backbone would have to write.
        """
        return self.projector.sketches(questions)
