"""SoftCoT (Xu et al., 2025): the first two of its four steps. `modeling_softcot.py` has the other two.

1. The assistant reads [instruction, question, N placeholders], and gives its last hidden states at the placeholders.
2. The projector, which is one affine map, turns each state into a thought.
"""

import copy
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..configuration_softcot import SoftCoTConfig
from ..engine.architectures import can_pack
from ..engine.prefill import last_states, questions_at_a_time
from ..engine.spans import rows_run_together, without_cudnn_attention
from ..prompting.texts import ASSISTANT_INSTRUCTION, CALIBRATION_QUESTIONS, PLACEHOLDER
from ..upstream import input_device
from .interface import SPECIAL_PROJECTORS, THOUGHT_SETTINGS, FrozenModels, Method, Question, Setting, weight_shapes
from .projectors import PROJECTORS, AffineProjector, FittedProjector, ScaledProjector
from .vectors import GAIN

STATE_CACHE_BYTES = 2**29  # on the assistant's device, so that no step waits for a copy
_REGISTER = " A projector of your own needs `register_projector` first."


@without_cudnn_attention()
def assistant_states(assistant: PreTrainedModel, rows: Sequence[Sequence[int]], count: int) -> Tensor:
    """Step 1: the last hidden states at the last `count` tokens of each row, `[len(rows), count, assistant hidden]`."""
    if can_pack(assistant):  # the engine gives the same states from one pass over all the rows
        return last_states(assistant, rows, count)
    states = []
    for ids in rows:
        output = assistant.base_model(input_ids=torch.tensor([ids], device=input_device(assistant)), use_cache=False)
        states.append(output.last_hidden_state[0, -count:])
    return torch.stack(states)


class ProjectorMethod(Method):
    """A method whose thoughts come from an assistant, through a projector."""

    roles = ("backbone", "assistant")
    settings: ClassVar = THOUGHT_SETTINGS | {
        "assistant_instruction": Setting(ASSISTANT_INSTRUCTION, str, "What the assistant reads before the question."),
        "placeholder": Setting(PLACEHOLDER, str, "The text whose tokens the assistant reads, one for each thought."),
        "projector_init": Setting("scaled", str, "The projector. plain is the paper's.", None, PROJECTORS, _REGISTER),
        "layout": Setting(None, dict),
    }

    def __init__(self, config: SoftCoTConfig, frozen: FrozenModels) -> None:
        super().__init__(config, frozen)
        assert frozen.reader and config.assistant_hidden_size
        self.reader, self.assistant_width = frozen.reader, config.assistant_hidden_size
        self.projector = self._new_projector(config.projector_init)

    def thoughts(self, questions: Sequence[Question], count: int) -> Tensor:
        states = self.states(questions, count)  # step 1
        states = states.to(next(self.projector.parameters(), states))
        with torch.autocast(states.device.type, enabled=False):  # the projector is always fp32
            thoughts = self.projector(states)  # step 2
        if list(thoughts.shape) != (wanted := [*states.shape[:-1], self.width]):
            raise ValueError(f"The projector must give thoughts of the shape {wanted}, not {list(thoughts.shape)}.")
        return thoughts

    def states(self, questions: Sequence[Question], count: int) -> Tensor:
        """The assistant's states, `[len(questions), sets, count, assistant hidden]`."""
        raise NotImplementedError

    def check(self, question: Question, count: int) -> None:
        self.reader.assistant_ids("", count)  # a long question is cut, so only the rest of the prompt must fit

    @torch.no_grad()
    def calibrate(self) -> None:
        if isinstance(self.projector, ScaledProjector):
            words = self.config.thought_words
            start = self.frozen.first_thoughts(words, self.config.num_thoughts if words else 1)
            gain = self.thought_multiplier * GAIN * self.frozen.embedding_size()
            self.projector.calibrate(self._states_of(CALIBRATION_QUESTIONS), start, gain)

    @torch.no_grad()
    def fit_start(self, questions: Sequence[str], thoughts: Tensor | None) -> None:
        if isinstance(self.projector, FittedProjector) and len(questions) >= len(CALIBRATION_QUESTIONS):
            self.projector.standardise(states := self._states_of(questions))
            if thoughts is not None:
                self.projector.regress(states, thoughts)

    @torch.no_grad()
    def ignore_assistant(self, thoughts: Tensor) -> bool:
        if fits := isinstance(self.projector, FittedProjector) and self.projector.bias.shape == thoughts.shape:
            self.projector.weight.zero_()
            self.projector.bias.copy_(thoughts.to(self.projector.gain) / self.projector.gain)
        return fits

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "projector" and hasattr(self, "projector"):
            known = next((known for known, own in PROJECTORS.items() if type(value) is own), None)
            if known is None:
                raise TypeError(f"A {type(value).__name__} cannot be the projector, as it would not load.{_REGISTER}")
            self._check_projector(value.to(input_device(self.frozen.backbone), torch.float32), known)
            self.config.projector_init, self.assigned_shapes = known, weight_shapes(value, "projector.")
            value.train(self.training)
        super().__setattr__(name, value)

    def check_parts(self) -> None:
        super().check_parts()
        if not isinstance(self.projector, AffineProjector):
            self._check_projector(self.projector, self.config.projector_init)

    @torch.no_grad()
    def _check_projector(self, projector: nn.Module, name: str) -> None:
        """A saved model builds its projector from the two widths alone. That one must compute what this one does."""
        with torch.random.fork_rng([]):
            fresh = self._new_projector(name).eval()
            states = torch.randn(2, 1, self.config.num_thoughts, self.assistant_width)
        if is_alike := weight_shapes(fresh) == weight_shapes(projector):
            fresh.load_state_dict(projector.state_dict())
            own = copy.deepcopy(projector).cpu().float().eval()
            is_alike = torch.allclose(fresh(states), own(states), equal_nan=True)
        if not is_alike:
            raise ValueError(
                f"This projector differs in its layers or settings from {type(fresh).__name__}({self.assistant_width}, "
                f"{self.width}), which is how a saved model builds it again. Make those the defaults of its class."
            )

    def _new_projector(self, name: str) -> nn.Module:
        if PROJECTORS[name] is not FittedProjector:
            return PROJECTORS[name](self.assistant_width, self.width).float()
        slots = self.config.projector_slots = self.config.projector_slots or self.config.num_thoughts
        return FittedProjector(self.assistant_width, self.width, slots)

    def _states_of(self, texts: Sequence[str]) -> Tensor:
        states = self.states(list(map(self.question, texts)), self.config.num_thoughts)
        return states.to(next(self.projector.parameters()))


class SoftCoT(ProjectorMethod):
    """The assistant is frozen, so in training its states are computed once for each question."""

    name = "softcot"
    description = (
        "# SoftCoT projector\n\nA frozen assistant reads the question, this projector turns its hidden states into "
        "soft thoughts, and a frozen backbone reasons from them ([Xu et al., 2025](https://arxiv.org/abs/2502.12134))."
    )
    settings: ClassVar = ProjectorMethod.settings | {
        "projector_init": replace(
            ProjectorMethod.settings["projector_init"], choices=ChainMap[str, Any](SPECIAL_PROJECTORS, PROJECTORS)
        )
    }
    reads_in_batches = True

    def __init__(self, config: SoftCoTConfig, frozen: FrozenModels) -> None:
        super().__init__(config, frozen)
        self.cached_states: dict[tuple[Any, ...], Tensor] = {}

    def states(self, questions: Sequence[Question], count: int) -> Tensor:
        keys = [self._key(question.text, count) for question in questions]
        found = {key: self.cached_states[key] for key in keys if key in self.cached_states}
        if missing := [key for key in dict.fromkeys(keys) if key not in found]:
            is_training = self.training and torch.is_grad_enabled()
            # The rounding depends on the batch, and after a resume other questions are missing. A CPU run stays exact.
            size = 1 if is_training and not rows_run_together(input_device(self.frozen.assistant)) else len(missing)
            for first in range(0, len(missing), size):
                found |= self._compute(missing[first : first + size], count, keep=is_training)
        return torch.stack([found[key].to(input_device(self.frozen.backbone)) for key in keys])[:, None]

    def read_ahead(self, questions: Sequence[str], count: int, progress: bool = False) -> None:
        keys = dict.fromkeys(self._key(self.question(text).text, count) for text in questions)
        missing = [key for key in keys if key not in self.cached_states][: self._room(count)]
        starts = range(0, len(missing), size := questions_at_a_time(input_device(self.frozen.assistant)))
        for first in tqdm(starts, "Assistant reading the questions", unit="batch", disable=not (progress and missing)):
            self._compute(missing[first : first + size], count, keep=True)

    def _key(self, question: str, count: int) -> tuple[Any, ...]:
        return question, count, self.config.assistant_instruction, self.config.placeholder, self.frozen.assistant.dtype

    def _room(self, count: int) -> int:
        """For how many more questions. A full cache keeps what it has: over shuffled epochs, evicting gains nothing."""
        size = count * self.assistant_width * self.frozen.assistant.dtype.itemsize
        return max(STATE_CACHE_BYTES // size - len(self.cached_states), 0)

    @torch.no_grad()
    def _compute(self, keys: Sequence[tuple[Any, ...]], count: int, keep: bool) -> dict[tuple[Any, ...], Tensor]:
        assistant = self.frozen.quantized(self.frozen.assistant)
        rows = [self.reader.assistant_ids(question, count) for question, *_ in keys]
        with torch.autocast(input_device(assistant).type, enabled=False):
            found = dict(zip(keys, assistant_states(assistant, rows, count), strict=True))
        if keep:
            self.cached_states |= {key: found[key] for key in keys[: self._room(count)]}
        return found
