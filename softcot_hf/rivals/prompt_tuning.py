"""Prompt tuning: N learned vectors in the slots, the same for every question."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from ..modeling_softcot import SoftCoTForCausalLM
from ..projector import Vectors


class PromptTuningForCausalLM(SoftCoTForCausalLM):
    """The vectors start and learn as a scaled projector's bias does, so the assistant is all that it lacks."""

    methods: ClassVar = {"prompt-tuning": {"num_thoughts": 4, "thought_position": "question"}}
    roles = ("backbone",)

    def _build(self) -> None:
        assert self.config.hidden_size
        self.prompt = Vectors(self.config.num_thoughts, self.config.hidden_size)

    @torch.no_grad()
    def _calibrate(self) -> None:
        self.prompt.calibrate(*self._sample_embeddings())

    @torch.no_grad()
    def fit_start(self, questions: Sequence[str], thoughts: Tensor | None = None) -> None:
        if thoughts is not None:
            self.prompt.weight.copy_(thoughts.to(self.prompt.gain).mean(0) / self.prompt.gain)

    def sets_for(self, questions: Sequence[str], count: int) -> Tensor:
        self._check_question("", count)
        return self.prompt().expand(len(questions), 1, -1, -1)

    def _check_question(self, question: str, count: int) -> None:
        if count != len(self.prompt.weight):
            raise ValueError(f"This prompt has {len(self.prompt.weight)} vectors, so it cannot fill {count} slots.")
