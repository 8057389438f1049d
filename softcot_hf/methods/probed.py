"""SoftCoT with the `probes` projector, which is ours and not the paper's.

assistant reads  the question, and every token's state is kept at several depths   `probing/reading.py`
probes           find the values of the reply's fields, and sketch the reply       `probing/sketcher.py`
thoughts       = [learned vectors, the sketch's embeddings, learned vectors]       `ProbingProjector`
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..configuration_softcot import SoftCoTConfig
from ..engine.int8 import int8_copy
from ..probing.fields import OPEN, Field, Found, read_fields
from ..probing.gold import Gold
from ..probing.reading import DEPTHS, Reading, Tokens, chat_as_text, read, tokenize
from ..probing.sketch import sketch
from ..probing.sketcher import Sketcher
from ..probing.spans import as_json
from ..processing.examples import Turns, split_chat
from ..processing.reader import QuestionReader
from ..processing.template import encode
from ..prompts import AFTER_SKETCH, BEFORE_SKETCH, CALIBRATION_QUESTIONS
from ..scoring import make_scorer
from .assisted import SOFTCOT_SETTINGS
from .base import Question, ThoughtMethod
from .projector import Vectors, spread_of

CLASS_KINDS = ("label", "yes_no", "choice")  # whose answers are one of a set, and with probes the whole reply
RESPELT_KINDS = ("yes_no", "choice", "labels")  # whose answers are sketched and taught in one spelling
CLOSING = 2  # learned vectors after the sketch
_VECTORS = 64  # learned in all. They fill the slots from the end, and more slots repeat the first
_PACE = 0.2  # with a sketch, the vectors start as words that nearly work, and large steps would lose that
_CACHED_QUESTIONS = 2**17

Summary = tuple[Tensor, str]  # a question's mean state, and its sketch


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

    def forward(self, mean: Tensor, words: Tensor, count: int) -> Tensor:
        """`[count, hidden]`. The sketch's `words` push the first vectors out."""
        shift = self.weight @ ((mean.to(self.centre) - self.centre) / (self.spread * len(self.centre)))
        learned = self.vectors()[torch.arange(-count, 0).clamp_min(-_VECTORS)] + self.vectors.gain * shift
        return torch.cat([learned[len(words) : _room(count)], words.to(learned), learned[_room(count) :]])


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
        self.projector = ProbingProjector(read_fields(config), config.assistant_hidden_size, config.hidden_size)
        self._note_fields()

    def attach(self, reader: QuestionReader, backbone: PreTrainedModel, assistant: PreTrainedModel | None) -> None:
        super().attach(reader, backbone, assistant)
        self.assistant: PreTrainedModel = assistant

    def take_fields(self, fields: Sequence[Field]) -> None:
        """Have probes for these fields, which start as the present ones. The learned vectors stay."""
        sketcher = Sketcher(fields, self.projector.weight.shape[1]).to(self.projector.weight.device)
        sketcher.start_from(self.projector.sketcher)
        self.projector.sketcher, self.config.sketch_fields = sketcher, [field.stored() for field in fields]
        self._note_fields()

    def _note_fields(self) -> None:
        self.fields = self.projector.sketcher.fields
        self.gold, self.reads_earlier_turns = Gold(self.fields), any(own.reads_earlier_turns for own in self.fields)
        self.for_training: dict[str, Summary] = {}  # by the text that is read
        self.keeps_probes = False  # whether this run's rows are too few to fit them to
        self._longest_label: int | None = None  # in tokens

    def kept_weights(self) -> str | None:
        """A checkpoint's probes may be for other fields, or the same in another order, and no step changes them."""
        return "projector.sketcher." if self.projector.sketcher.has_weights else None

    def thoughts(self, questions: Sequence[Question], count: int) -> Tensor:
        return self._project(self._summaries(questions), count)[:, None]

    def training_thoughts(
        self, questions: Sequence[Question], count: int, labels: Tensor | None, num_items_in_batch: Tensor | int | None
    ) -> tuple[Tensor, Tensor | None]:
        return self._project(map(self._for_training, questions), count), None

    def measured(self, questions: Sequence[Question], count: int) -> Sequence[Question]:
        if self._always_fits(count):
            return questions
        measured = []
        for question, summary in zip(questions, self._summaries(questions), strict=True):
            length = len(self.sketch_ids(summary[1]))
            slots = self.slots_for(length) if length > _room(count) else 0
            measured.append(replace(question, slots=slots, summary=summary))
        return measured

    def slots_for(self, length: int) -> int:
        """For a sketch of so many tokens, with the learned vectors that start as the words before it."""
        return len(encode(self.reader.tokenizer, BEFORE_SKETCH)) + length + CLOSING

    def check(self, question: Question, count: int) -> None:
        if question.summary is None:
            self._tokens(question)

    def sketches(self, questions: Sequence[str | Sequence[Mapping[str, Any]]]) -> list[str]:
        """What the probes alone would reply.

        Args:
            questions: Each is a string, or a chat that ends with the user's turn.

        Returns:
            A label, a text or JSON for each. `...` stands for what the backbone would have to write.
        """
        return [text for _, text in self._summaries([self.question(*split_chat(own)) for own in questions])]

    def question(self, text: str, earlier_turns: Turns = ()) -> Question:
        """As the probes read it in a prompt."""
        earlier = self.reader.earlier_as_in_prompt(earlier_turns) if self.reads_earlier_turns else ""
        return Question(self.reader.as_in_prompt(text), earlier=earlier)

    def sketch_ids(self, text: str) -> list[int]:
        return encode(self.reader.tokenizer, self.reader.as_in_prompt(text))

    def reply_to_teach(self, question: str, earlier_turns: Turns, reply: str) -> str | None:
        """The reply as its sketch spells it, such as a bare `yes`, and without guesses at who someone is."""
        kind = self.config.kind
        if self.fields and kind in RESPELT_KINDS:
            return make_scorer(kind).normalise(reply)
        if self.gold.personal and kind == "json":
            with suppress(ValueError):  # a reply that has more than JSON
                answer = make_scorer(kind).value(reply)
                taught = self.gold.without_guesses(text_of(self.question(question, earlier_turns)), answer)
                return None if taught == answer else as_json(taught)
        return None

    @torch.no_grad()
    def calibrate(self) -> None:
        start = self.pause().repeat(_VECTORS, 1)
        if self.fields:
            before, after = self._embed_text(BEFORE_SKETCH), self._embed_text(AFTER_SKETCH)[:CLOSING]
            start[-CLOSING - len(before) :][: len(before) + len(after)] = torch.cat([before, after])
        self.projector.vectors.calibrate(start, self.ordinary_embeddings())
        self.projector.standardise(torch.stack(list(map(_mean, self._read(map(Question, CALIBRATION_QUESTIONS))))))

    @torch.no_grad()
    def fit_start(self, questions: Sequence[str], thoughts: Tensor | None) -> None:
        if not self.fields and len(questions) >= len(CALIBRATION_QUESTIONS):
            self.projector.standardise(torch.stack(list(map(_mean, self._read(map(self.question, questions))))))

    def fit_probes(self, questions: Sequence[Question], answers: Sequence[Any], progress: bool) -> dict[str, str]:
        """Fit to rows in a random order. Gives, by `text_of`, the sketches of probes that did not see that question."""
        means: dict[str, Tensor] = {}

        def readings() -> Iterator[Reading]:
            for reading in self._read(questions):
                if len(means) < _CACHED_QUESTIONS:
                    means[reading.tokens.text] = _mean(reading)
                yield reading

        unseen = self.projector.sketcher.fit(readings(), answers, progress)
        # A map that has learned keeps the units that it learned in.
        if len(means) >= len(CALIBRATION_QUESTIONS) and not self.projector.weight.any():
            self.projector.standardise(torch.stack(list(means.values())))
        self.for_training = {text: (mean, unseen[text]) for text, mean in means.items() if text in unseen}
        return unseen

    def _always_fits(self, count: int) -> bool:
        """Whether that is known without reading a question, as it is for labels."""
        if any(field.path or field.probe == "span" for field in self.fields):
            return False
        if self._longest_label is None:
            labels = (sketch([field], [[Found(value)]], "") for field in self.fields for value in field.values)
            self._longest_label = max((len(self.sketch_ids(label)) for label in labels), default=0)
        return self._longest_label <= _room(count)

    def _for_training(self, question: Question) -> Summary:
        if (text := text_of(question)) in self.for_training:
            return self.for_training[text]
        summary = next(self._summaries([question]))  # alone, so that a resumed run rounds alike
        if len(self.for_training) < _CACHED_QUESTIONS:
            self.for_training[text] = summary
        return summary

    def _summaries(self, questions: Sequence[Question]) -> Iterator[Summary]:
        readings = self._read(question for question in questions if question.summary is None)
        unread = ((_mean(reading), self.projector.sketcher(reading)) for reading in readings)
        return (question.summary or next(unread) for question in questions)

    def _project(self, summaries: Iterable[Summary], count: int) -> Tensor:
        thoughts = []
        for mean, text in summaries:
            if len(ids := self.sketch_ids(text)) > (room := _room(count)):
                ids = (ids[: max(room - len(rest := self.sketch_ids(OPEN)), 0)] + rest)[:room]
            embeds = self.embed(torch.tensor([ids], dtype=torch.long))[0]
            with torch.autocast(self.projector.weight.device.type, enabled=False):
                thoughts.append(self.projector(mean, embeds, count))
        return torch.stack(thoughts)

    def _read(self, questions: Iterable[Question]) -> Iterator[Reading]:
        in_int8 = self.quantization and self.assistant.can_generate()  # an encoder is small
        return read(int8_copy(self.assistant) if in_int8 else self.assistant, map(self._tokens, questions))

    def _tokens(self, question: Question) -> Tokens:
        instruction = self.config.assistant_instruction or ""
        return tokenize(self.assistant, self.reader.assistant_tokenizer, instruction, question.text, question.earlier)


def text_of(question: Question) -> str:
    """All that the probes read."""
    return chat_as_text(question.earlier, question.text)


def _room(count: int) -> int:
    """The tokens of a sketch that fit in so many slots."""
    return count - min(CLOSING, count // 2)


def _mean(reading: Reading) -> Tensor:
    """Of the last layer."""
    return reading.question_mean().chunk(DEPTHS)[-1].clone()
