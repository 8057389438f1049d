"""Released attributes of the model that its method has taken over. The library itself uses `model.method`."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .methods import Question
from .projectors import SoftCoT
from .registry import METHODS


class EarlierNames:
    default_method: ClassVar[str]
    method: Any

    def __init_subclass__(cls: Any, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        method = METHODS[cls.default_method]
        cls.roles, cls.num_markers, cls.tunes_backbone = method.roles, method.num_markers, method.tunes_backbone
        cls.default_learning_rate = method.learning_rate
        cls.methods = {
            name: {key: setting.default for key, setting in other.settings.items()}
            for name, other in METHODS.items()
            if other is method or other.roles == method.roles == SoftCoT.roles
        }

    def sets_for(self: Any, questions: Sequence[str], count: int) -> Tensor:
        """`[len(questions), sets, count, hidden]`"""
        return self._thought_method.thoughts([Question(question) for question in questions], count)

    def thoughts_for(self, questions: Sequence[str], count: int) -> Tensor:
        """`[len(questions), count, hidden]`: the first set."""
        return self.sets_for(questions, count)[:, 0]

    def deferred_thoughts(self: Any, ids: list[int]) -> Callable[[], Tensor] | None:
        """A function that gives one prompt's sets of thoughts, or None if it has no slots."""
        if self.slot_id not in ids:
            return None
        (question,), count = self._read(torch.tensor([ids]), None)
        return self._deferred(self._with_room([question], count)[0], count)

    def remember_states(self, question: str, states: Tensor) -> None:
        if isinstance(self.method, SoftCoT):
            self.method.remember_states(question, states)

    def fit_start(self, questions: Sequence[str], thoughts: Tensor | None = None) -> None:
        self.method.fit_start(questions, thoughts)

    def pause(self) -> Tensor:
        return self.method.pause()
