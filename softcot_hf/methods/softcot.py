"""SoftCoT (Xu et al., 2025).

assistant reads  [assistant instruction, question, N placeholders]       `SoftCoT.states`
thoughts       = projector(its last hidden states at the placeholders)   `AssistedMethod.thoughts`
"""

import torch
from torch import Tensor

from ..configuration_softcot import SoftCoTConfig
from ..upstream import input_device
from .assisted import DESCRIPTION, AssistedMethod

STATE_CACHE_BYTES = 2**30


class SoftCoT(AssistedMethod):
    """The assistant is frozen, so in training its states are computed once for each question."""

    name, order = "softcot", 0
    description = f"# SoftCoT projector\n\n{DESCRIPTION}"
    parts = ("projector",)

    def __init__(self, config: SoftCoTConfig) -> None:
        super().__init__(config)
        self.cached_states: dict[tuple[tuple[int, ...], int, torch.dtype], Tensor] = {}

    def states(self, question: str, count: int) -> Tensor:
        # One question at a time: not even the rounding then depends on the batch, so a resumed run is exact.
        read = self.reader.assistant_ids(question, count)
        if (known := self.cached_states.get((tuple(read), count, self.assistant.dtype))) is not None:
            return known
        ids = torch.tensor([read], device=input_device(self.assistant))
        with torch.no_grad(), torch.autocast(ids.device.type, enabled=False):
            # Without its head, whose weights torch copies on a CPU for even one position's logits.
            states = self.assistant.base_model(input_ids=ids, use_cache=False).last_hidden_state[:, -count:]
        if self.projector.training and torch.is_grad_enabled():
            self.remember_states(question, states)
        return states

    def remember_states(self, question: str, states: Tensor) -> None:
        """A full cache keeps what it has: over shuffled epochs, evicting would gain nothing."""
        if len(self.cached_states) * states.nbytes < STATE_CACHE_BYTES:
            read = self.reader.assistant_ids(question, count := states.shape[1])
            self.cached_states[tuple(read), count, self.assistant.dtype] = states.to("cpu", copy=True)
