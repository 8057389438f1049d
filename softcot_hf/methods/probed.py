"""SoftCoT with the `probes` projector, which is ours and not the paper's.

assistant reads  the question, and every token's state is kept at several depths   `probing/reading.py`
probes           find the values of the reply's fields, and sketch the reply       `probing/sketcher.py`
thoughts       = [learned vectors, the sketch's embeddings, learned vectors]       `ProbingProjector`
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..configuration_softcot import SoftCoTConfig
from ..engine.int8 import int8_copy
from ..probing.fields import Field, shorter, values_of
from ..probing.reading import DEPTHS, Reading, Tokens, read, tokenize
from ..probing.sketcher import Sketcher
from ..processing.reader import QuestionReader
from ..processing.template import encode
from ..prompts import AFTER_SKETCH, BEFORE_SKETCH, CALIBRATION_QUESTIONS
from .assisted import SOFTCOT_SETTINGS
from .base import Question, ThoughtMethod
from .projector import Vectors, spread_of

CLOSING = 2  # learned vectors after the sketch
_VECTORS = 64  # learned in all. They fill the slots from the end, and more slots repeat the first
_PACE = 0.2  # with a sketch, the vectors start as words that nearly work, and large steps would lose that
_CACHED_QUESTIONS = 2**17


class ProbingProjector(nn.Module):
    """The learned vectors also move with the question, by a linear map of its mean state."""

    centre: Tensor
    spread: Tensor

    def __init__(self, fields: Sequence[Field], in_features: int, out_features: int) -> None:
        super().__init__()
        self.sketcher = Sketcher(fields, in_features)
        self.vectors = Vectors(_VECTORS, out_features, _PACE if fields else 1)
        self.weight = nn.Parameter(torch.zeros(out_features, in_features, dtype=torch.float32))
        self.register_buffer("centre", torch.zeros(in_features, dtype=torch.float32))
        self.register_buffer("spread", torch.ones(in_features, dtype=torch.float32))

    @torch.no_grad()
    def standardise(self, means: Tensor) -> None:
        self.centre.copy_(means.mean(0))
        self.spread.copy_(spread_of(means))

    def forward(self, mean: Tensor, sketch: Tensor, count: int) -> Tensor:
        """`[count, hidden]`. The sketch pushes the first vectors out, and then loses its own end."""
        shift = self.weight @ ((mean.to(self.centre) - self.centre) / (self.spread * len(self.centre)))
        learned = self.vectors()[torch.arange(-count, 0).clamp_min(-_VECTORS)] + self.vectors.gain * shift
        closing = min(CLOSING, count // 2)
        sketch = sketch[: count - closing].to(learned)
        return torch.cat([learned[len(sketch) : count - closing], sketch, learned[count - closing :]])


class ProbedSoftCoT(ThoughtMethod, registered=False):
    """`SoftCoT` hands over to this class, by the config's `projector_init`."""

    name = "softcot"
    description = (
        "# SoftCoT projector\n\nA frozen assistant reads the question, probes on its hidden states sketch the reply, "
        "and a frozen backbone writes it from soft thoughts that hold the sketch. The projector is not the one of "
        "[Xu et al., 2025](https://arxiv.org/abs/2502.12134)."
    )
    roles, parts = ("backbone", "assistant"), ("projector",)
    reads_in_batches = takes_encoder = True
    settings: ClassVar = SOFTCOT_SETTINGS

    def __init__(self, config: SoftCoTConfig) -> None:
        super().__init__(config)
        assert config.assistant_hidden_size and config.hidden_size
        self.fields = [Field.from_stored(field) for field in config.sketch_fields or ()]
        self.projector = ProbingProjector(self.fields, config.assistant_hidden_size, config.hidden_size)
        self.for_training: dict[str, tuple[Tensor, str]] = {}  # by question, its mean state and its sketch

    def attach(self, reader: QuestionReader, backbone: PreTrainedModel, assistant: PreTrainedModel | None) -> None:
        super().attach(reader, backbone, assistant)
        self.assistant: PreTrainedModel = assistant

    def thoughts(self, questions: Sequence[Question], count: int) -> Tensor:
        return self._project(map(self._summary, self._read(own.text for own in questions)), count)[:, None]

    def training_thoughts(
        self, questions: Sequence[Question], count: int, labels: Tensor | None, num_items_in_batch: Tensor | int | None
    ) -> tuple[Tensor, Tensor | None]:
        return self._project(map(self._for_training, (own.text for own in questions)), count), None

    def check(self, question: Question, count: int) -> None:
        self._tokens(question.text)

    def sketches(self, questions: Sequence[str]) -> list[str]:
        """What the probes alone would reply."""
        return [self.projector.sketcher(reading) for reading in self._read(map(self.reader.as_in_prompt, questions))]

    def sketch_ids(self, sketch: str, count: int) -> list[int]:
        """For `count` slots. The backbone would copy JSON that is cut off, so that loses whole values instead."""
        while len(ids := encode(self.reader.tokenizer, self.reader.as_in_prompt(sketch))) > count - CLOSING:
            if not (less := shorter(sketch)):
                break
            sketch = less
        return ids

    @torch.no_grad()
    def calibrate(self) -> None:
        start = self.pause().repeat(_VECTORS, 1)
        if self.fields:
            before, after = self._embed_text(BEFORE_SKETCH), self._embed_text(AFTER_SKETCH)[:CLOSING]
            start[-CLOSING - len(before) :][: len(before) + len(after)] = torch.cat([before, after])
        self.projector.vectors.calibrate(start, self.ordinary_embeddings())
        self.projector.standardise(torch.stack(list(map(_mean, self._read(CALIBRATION_QUESTIONS)))))

    @torch.no_grad()
    def fit_start(self, questions: Sequence[str], thoughts: Tensor | None) -> None:
        if not self.fields and len(questions) >= len(CALIBRATION_QUESTIONS):
            readings = self._read(map(self.reader.as_in_prompt, questions))
            self.projector.standardise(torch.stack(list(map(_mean, readings))))

    def fit_probes(self, questions: Sequence[str], answers: Sequence[Any]) -> dict[str, str]:
        """Fit to rows in a random order. Gives, by question, the sketches of probes that did not see that question."""
        means: dict[str, Tensor] = {}

        def readings() -> Iterator[Reading]:
            for reading in self._read(map(self.reader.as_in_prompt, questions)):
                means[reading.tokens.question] = _mean(reading)
                yield reading

        unseen = self.projector.sketcher.fit(readings(), list(map(values_of, answers)))
        if len(means) >= len(CALIBRATION_QUESTIONS):
            self.projector.standardise(torch.stack(list(means.values())))
        self.for_training = {question: (means[question], sketch) for question, sketch in unseen.items()}
        return unseen

    def _for_training(self, question: str) -> tuple[Tensor, str]:
        if question in self.for_training:
            return self.for_training[question]
        summary = self._summary(next(self._read([question])))  # alone, so that a resumed run rounds alike
        if len(self.for_training) < _CACHED_QUESTIONS:
            self.for_training[question] = summary
        return summary

    def _summary(self, reading: Reading) -> tuple[Tensor, str]:
        return _mean(reading), self.projector.sketcher(reading)

    def _project(self, summaries: Iterable[tuple[Tensor, str]], count: int) -> Tensor:
        thoughts = []
        for mean, sketch in summaries:
            embeds = self.embed(torch.tensor([self.sketch_ids(sketch, count)], dtype=torch.long))[0]
            with torch.autocast(self.projector.weight.device.type, enabled=False):
                thoughts.append(self.projector(mean, embeds, count))
        return torch.stack(thoughts)

    def _read(self, questions: Iterable[str]) -> Iterator[Reading]:
        in_int8 = self.quantization and self.assistant.can_generate()  # an encoder is small
        return read(int8_copy(self.assistant) if in_int8 else self.assistant, list(map(self._tokens, questions)))

    def _tokens(self, question: str) -> Tokens:
        instruction = self.config.assistant_instruction or ""
        return tokenize(self.assistant, self.reader.assistant_tokenizer, instruction, question)


def _mean(reading: Reading) -> Tensor:
    """Of the last layer."""
    return reading.states.mean(0).chunk(DEPTHS)[-1].clone()
