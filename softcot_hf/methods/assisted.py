"""What SoftCoT and SoftCoT++ share: thoughts are the projected states of an assistant that has read the question."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..configuration_softcot import SoftCoTConfig
from ..processing.reader import QuestionReader
from ..prompts import ASSISTANT_INSTRUCTION, CALIBRATION_QUESTIONS, PLACEHOLDER
from .base import NUM_THOUGHTS, THOUGHT_POSITION, Question, Setting, ThoughtMethod
from .projector import FittedProjector, ScaledProjector, build_projector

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
