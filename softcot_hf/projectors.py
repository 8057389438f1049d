"""SoftCoT (Xu et al., 2025): the assistant's states, and the projector that turns them into thoughts.

assistant reads  [assistant instruction, question, N placeholders]       `SoftCoT.states`
thoughts       = projector(its last hidden states at the placeholders)   `AssistedMethod.thoughts`
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .configuration_softcot import SoftCoTConfig
from .engine import attention as batched
from .engine.int8 import int8_copy
from .engine.kernels import use_fast_linears, use_lean_layers
from .engine.prefill import last_states
from .methods import NUM_THOUGHTS, THOUGHT_POSITION, Method, Question, Setting, ThoughtMethod
from .prompting.reader import QuestionReader
from .prompting.texts import ASSISTANT_INSTRUCTION, CALIBRATION_QUESTIONS, PLACEHOLDER
from .upstream import input_device

# Adam moves each parameter by about the learning rate. At the Trainer's default of 5e-5, this gain makes that a
# quarter of a token embedding's typical entry, whatever the scale of the backbone's embeddings.
_GAIN = 5000.0
_RIDGE = 0.3  # for each state, in units of its variance; the best of 0.1 to 10 on validation rows of ASDiv


def spread_of(states: Tensor) -> Tensor:
    """Of `[samples, ..., width]`. Half the variance is pooled over the width, so no still dimension is blown up."""
    variance = states.float().var(0, correction=0)
    return ((variance + variance.mean(-1, keepdim=True)) / 2).sqrt().clamp_min(1e-6)


class ScaledProjector(nn.Linear):
    """`gain * (weight @ standardised state / width + bias)`: affine, in units that one learning rate suits.

    Raw states are far larger than token embeddings and nearly the same for every question, so a plain `Linear` starts
    with thoughts that the backbone cannot read and learns slowly what sets a question apart.
    """

    centre: Tensor
    spread: Tensor
    gain: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, dtype=torch.float32)
        self.register_buffer("centre", torch.zeros(in_features, dtype=torch.float32))
        self.register_buffer("spread", torch.ones(in_features, dtype=torch.float32))
        self.register_buffer("gain", torch.ones((), dtype=torch.float32))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    @torch.no_grad()
    def calibrate(self, states: Tensor, neutral: Tensor, embeddings: Tensor) -> None:
        """Fit the units to sample `states` and token `embeddings`, and start every thought at `neutral`."""
        self.centre.copy_(states.float().mean(0))
        self.spread.copy_(spread_of(states))
        self.gain.copy_(_GAIN * embeddings.float().square().mean().sqrt())
        self.bias.copy_(neutral.to(self.bias) / self.gain)

    @torch.no_grad()
    def regress(self, states: Tensor, thoughts: Tensor) -> None:
        """Become the ridge regression from `states` to `thoughts`, both `[..., slots, width]`."""
        inputs, targets = (states.to(self.centre) - self.centre) / self.spread, thoughts.to(self.gain) / self.gain
        inputs, targets = (part.cpu().reshape(-1, *self.bias.shape[:-1], part.shape[-1]) for part in (inputs, targets))
        x, y = ((part - part.mean(0)).flatten(0, -2) for part in (inputs, targets))
        weight = torch.linalg.solve(x.T @ x + _RIDGE * len(x) * torch.eye(self.in_features), x.T @ y)
        self.weight.copy_(weight.T * self.in_features)
        self.bias.copy_(targets.mean(0) - inputs.mean(0) @ weight)

    def forward(self, states: Tensor) -> Tensor:
        return self.gain * super().forward((states - self.centre) / (self.spread * self.in_features))


class FittedProjector(ScaledProjector):
    """A scaled projector whose centre, spread and bias are each slot's own. More slots than it has repeat them.

    Most of the states' variance is between the placeholders. With that taken out, the weight learns from the question.
    """

    def __init__(self, in_features: int, out_features: int, slots: int) -> None:
        super().__init__(in_features, out_features)
        self.resize(slots)

    def resize(self, slots: int) -> None:
        """Keep the first so many slots, repeated if there are too few."""
        own = [torch.atleast_2d(tensor.detach()) for tensor in (self.centre, self.spread, self.bias)]
        self.centre, self.spread, bias = (tensor[torch.arange(slots) % len(tensor)] for tensor in own)
        self.bias = nn.Parameter(bias)

    @torch.no_grad()
    def calibrate(self, states: Tensor, neutral: Tensor, embeddings: Tensor) -> None:
        super().calibrate(states, neutral, embeddings)
        self.standardise(states.unflatten(0, (-1, len(self.bias))))

    @torch.no_grad()
    def standardise(self, states: Tensor) -> None:
        """From `[questions, slots, width]`."""
        if states.shape[1] != len(self.bias):
            self.resize(states.shape[1])
        self.centre.copy_(states.float().mean(0))
        self.spread.copy_(spread_of(states))

    def forward(self, states: Tensor) -> Tensor:
        slots = torch.arange(states.shape[-2], device=states.device) % len(self.bias)
        standard = (states - self.centre[slots]) / (self.spread[slots] * self.in_features)
        return self.gain * (standard @ self.weight.T + self.bias[slots])


class Vectors(nn.Module):
    """Learned embeddings, `gain * weight`. At a `pace` of 1 they learn as fast as a scaled projector's bias."""

    gain: Tensor

    def __init__(self, count: int, width: int, pace: float = 1) -> None:
        super().__init__()
        self.pace = pace
        self.weight = nn.Parameter(torch.zeros(count, width, dtype=torch.float32))
        self.register_buffer("gain", torch.ones((), dtype=torch.float32))

    @torch.no_grad()
    def calibrate(self, start: Tensor, embeddings: Tensor) -> None:
        """Fit the units to sample token `embeddings`, and begin at `start`."""
        self.gain.copy_(self.pace * _GAIN * embeddings.float().square().mean().sqrt())
        self.weight.copy_(start.to(self.weight) / self.gain)

    def forward(self) -> Tensor:
        return self.gain * self.weight


def build_projector(init: str, in_features: int, out_features: int, slots: int) -> nn.Linear:
    if init == "scaled":
        return ScaledProjector(in_features, out_features)
    if init == "fitted":
        return FittedProjector(in_features, out_features, slots)
    if init == "plain":
        return nn.Linear(in_features, out_features, dtype=torch.float32)
    raise ValueError(f"projector_init must be 'scaled', 'fitted' or 'plain', not {init!r}.")


DESCRIPTION = (
    "A frozen assistant reads the question, this projector turns its hidden states into soft thoughts, and a "
    "frozen backbone reasons from them ([Xu et al., 2025](https://arxiv.org/abs/2502.12134))."
)
PROBES = "probes"
_AFFINE = ("scaled", "fitted", "plain")
_PROJECTOR = Setting(
    "scaled", str, "The projector. plain is the paper's, and probes sketch the reply.", choices=_AFFINE
)
_SETTINGS = {
    "num_thoughts": NUM_THOUGHTS,
    "assistant_instruction": Setting(ASSISTANT_INSTRUCTION, str, "What the assistant reads before the question."),
    "placeholder": Setting(PLACEHOLDER, str, "The text whose tokens the assistant reads, one for each thought."),
    "projector_init": _PROJECTOR,
    "thought_position": THOUGHT_POSITION,
    "layout": Setting(None, dict),
}
SOFTCOT_SETTINGS = _SETTINGS | {
    "projector_init": replace(_PROJECTOR, choices=(*_AFFINE, PROBES)),
    "sketch_fields": Setting(None, list),
}


class AssistedMethod(ThoughtMethod):
    roles = ("backbone", "assistant")
    settings: ClassVar = _SETTINGS

    def __init__(self, config: SoftCoTConfig) -> None:
        super().__init__(config)
        assert config.assistant_hidden_size and config.hidden_size
        sizes = config.assistant_hidden_size, config.hidden_size, config.num_thoughts
        self.projector = build_projector(config.projector_init, *sizes)

    def attach(self, reader: QuestionReader, backbone: PreTrainedModel, assistant: PreTrainedModel | None) -> None:
        super().attach(reader, backbone, assistant)
        self.assistant: PreTrainedModel = assistant

    @abstractmethod
    def states(self, questions: Sequence[str], count: int) -> Tensor:
        """`[len(questions), sets, count, assistant hidden]`: the assistant's last hidden states at the placeholders."""

    def thoughts(self, questions: Sequence[Question], count: int) -> Tensor:
        weight = self.projector.weight
        states = self.states([question.text for question in questions], count).to(weight)
        with torch.autocast(weight.device.type, enabled=False):
            return self.projector(states)

    def check(self, question: Question, count: int) -> None:
        self.reader.assistant_ids(question.text, count)

    @torch.no_grad()
    def calibrate(self) -> None:
        if isinstance(self.projector, ScaledProjector):
            states = self.states(CALIBRATION_QUESTIONS, self.config.num_thoughts)
            self.projector.calibrate(states.flatten(0, 2), self.pause(), self.ordinary_embeddings())
            self.start_at(states, None)

    @torch.no_grad()
    def fit_start(self, questions: Sequence[str], thoughts: Tensor | None) -> None:
        if isinstance(self.projector, FittedProjector) and len(questions) >= len(CALIBRATION_QUESTIONS):
            states = self.states(questions, self.config.num_thoughts).cpu()
            self.projector.standardise(states.flatten(0, 1))
            self.start_at(states, thoughts)

    def start_at(self, states: Tensor, thoughts: Tensor | None) -> None:
        """Fit a projector in scaled units to `thoughts`, `[questions, count, hidden]`. With none it stays a pause."""
        if thoughts is not None:
            assert isinstance(self.projector, ScaledProjector)
            self.projector.regress(states, thoughts)


STATE_CACHE_BYTES = 2**30
_AT_A_TIME = 32

_Key = tuple[tuple[int, ...], int, torch.dtype]  # the assistant's ids, the number of placeholders, and its dtype


class SoftCoT(AssistedMethod):
    """The assistant is frozen, so in training its states are computed once for each question."""

    name, order = "softcot", 0
    description = f"# SoftCoT projector\n\n{DESCRIPTION}"
    parts = ("projector",)
    reads_in_batches = True
    settings: ClassVar = SOFTCOT_SETTINGS
    encoder_settings: ClassVar = {"projector_init": PROBES, "assistant_instruction": ""}

    def __init__(self, config: SoftCoTConfig) -> None:
        super().__init__(config)
        self.cached_states: dict[_Key, Tensor] = {}

    @classmethod
    def variant(cls, config: SoftCoTConfig) -> type[Method]:
        from .probes.projector import ProbedSoftCoT

        return ProbedSoftCoT if config.projector_init == PROBES else cls

    def states(self, questions: Sequence[str], count: int) -> Tensor:
        keys = [self._key(question, count) for question in questions]
        found = {key: self.cached_states[key] for key in keys if key in self.cached_states}
        if missing := list(dict.fromkeys(key for key in keys if key not in found)):
            training = self.projector.training and torch.is_grad_enabled()
            # The rounding depends on the batch, and after a resume other questions are missing. A CPU run stays exact.
            size = 1 if training and not batched.rows_run_together(input_device(self.assistant)) else len(missing)
            for part in (missing[first : first + size] for first in range(0, len(missing), size)):
                found |= zip(part, self._read([key[0] for key in part], count), strict=True)
            for key in missing if training else ():
                self._remember(key, found[key])
        return torch.stack([found[key].to(self.projector.weight.device) for key in keys])

    def read_ahead(self, questions: Sequence[str], count: int) -> None:
        keys = dict.fromkeys(self._key(question, count) for question in questions)
        missing = [key for key in keys if key not in self.cached_states]
        for part in (missing[first : first + _AT_A_TIME] for first in range(0, len(missing), _AT_A_TIME)):
            if not all(map(self._remember, part, self._read([key[0] for key in part], count))):
                return

    def remember_states(self, question: str, states: Tensor) -> None:
        self._remember(self._key(question, states.shape[1]), states)

    def _read(self, rows: Sequence[Sequence[int]], count: int) -> Tensor:
        assistant = int8_copy(self.assistant) if self.quantization else self.assistant
        return last_states(assistant, rows, count, use_fast_linears, use_lean_layers)[:, None]

    def _key(self, question: str, count: int) -> _Key:
        return tuple(self.reader.assistant_ids(question, count)), count, self.assistant.dtype

    def _remember(self, key: _Key, states: Tensor) -> bool:
        """A full cache keeps what it has: over shuffled epochs, evicting would gain nothing."""
        if has_room := len(self.cached_states) * states.nbytes < STATE_CACHE_BYTES:
            self.cached_states[key] = states.to("cpu", copy=True)
        return has_room
