"""SoftCoT (Xu et al., 2025).

assistant reads  [assistant instruction, question, N placeholders]       `SoftCoT.states`
thoughts       = projector(its last hidden states at the placeholders)   `AssistedMethod.thoughts`
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from ..attention import batched
from ..attention.states import last_states
from ..configuration_softcot import SoftCoTConfig
from ..engine.int8 import int8_copy
from ..engine.kernels import use_fast_linears
from ..engine.lean import use_lean_layers
from ..upstream import input_device
from .assisted import DESCRIPTION, PROBES, SOFTCOT_SETTINGS, AssistedMethod
from .base import Method
from .probed import ProbedSoftCoT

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
