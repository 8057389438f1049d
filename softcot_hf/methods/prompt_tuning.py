"""Prompt tuning: N learned vectors in the slots, the same for every question."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..configuration_softcot import SoftCoTConfig
from .interface import THOUGHT_SETTINGS, FrozenModels, Method, Question
from .vectors import Vectors


class PromptTuning(Method):
    """The vectors start and learn as a scaled projector's bias does, so the assistant is all that it lacks."""

    name = "prompt-tuning"
    description = "# Tuned prompt\n\nA frozen backbone reads the same learned embeddings with every question."
    settings = THOUGHT_SETTINGS

    def __init__(self, config: SoftCoTConfig, frozen: FrozenModels) -> None:
        super().__init__(config, frozen)
        self.prompt = Vectors(config.num_thoughts, self.width, self.thought_multiplier)

    def thoughts(self, questions: Sequence[Question], count: int) -> Tensor:
        self.check(questions[0], count)
        return self.prompt().expand(len(questions), 1, -1, -1)

    def check(self, question: Question, count: int) -> None:
        if count != len(self.prompt.weight):
            raise ValueError(f"This prompt has {len(self.prompt.weight)} vectors, so it cannot fill {count} slots.")

    def calibrate(self) -> None:
        start = self.frozen.first_thoughts(self.config.thought_words, self.config.num_thoughts)
        self.prompt.calibrate(start, self.frozen.embedding_size())

    @torch.no_grad()
    def fit_start(self, questions: Sequence[str], thoughts: Tensor | None) -> None:
        if thoughts is not None:
            self.prompt.weight.copy_(thoughts.to(self.prompt.gain).mean(0) / self.prompt.gain)
