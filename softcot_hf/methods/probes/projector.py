"""The `probes` projector, which is ours and not the paper's.

assistant reads  the question, and every token's state is kept at several depths   `reading.py`
probes           find the values of the reply's fields, and sketch the reply       `sketcher.py`
thoughts       = [learned vectors, the sketch's embeddings, learned vectors]       `ProbesProjector.forward`
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...configuration_softcot import SoftCoTConfig
from ...engine.int8 import int8_copy
from ...prompting.examples import Turns, split_chat
from ...prompting.template import encode
from ...prompting.texts import AFTER_SKETCH, BEFORE_SKETCH, CALIBRATION_QUESTIONS, with_instruction
from ...scoring import make_scorer
from ...upstream import embed_tokens
from ..interface import FrozenModels, Projector, Question, Vectors, spread_of
from .confidence import Doubt
from .fields import OPEN, Field, Found, as_json, read_fields
from .reading import DEPTHS, Reading, Tokens, chat_as_text, read, tokenize
from .sketch import Gold, is_answer, sketch
from .sketcher import Sketcher

# The probes read a causal assistant as they read an encoder, with no instruction.
PROBES_SETTINGS = {"projector_init": "probes", "assistant_instruction": ""}
CLASS_KINDS = ("label", "yes_no", "choice")  # whose answers are one of a set, and with probes the whole reply
RESPELT_KINDS = ("yes_no", "choice", "labels")  # whose answers are sketched and taught in one spelling
CLOSING = 2  # learned vectors after the sketch
_VECTORS = 64  # learned in all. They fill the slots from the end, and more slots repeat the first
_PACE = 0.2  # with a sketch, the vectors start as words that nearly work, and large steps would lose that
_CACHED_QUESTIONS = 2**17

Summary = tuple[Tensor, str]  # a question's mean state, and its sketch


@dataclass
class Summaries:
    """What the probes make of a batch of questions that have `count` slots each."""

    each: list[Summary]
    count: int


class ProbesProjector(Projector):
    """The learned vectors around the sketch also move with the question, by a linear map of its mean state."""

    centre: Tensor
    spread: Tensor
    for_training: dict[str, Summary]  # by the text that is read

    def __init__(self, config: SoftCoTConfig, frozen: FrozenModels) -> None:
        super().__init__(config, frozen)
        self._use(Sketcher(read_fields(config), self.in_features, self.doubt.directions if self.doubt else 0))
        self.vectors = Vectors(_VECTORS, self.out_features, _PACE if self.fields else 1)
        self.weight = nn.Parameter(torch.zeros(self.out_features, self.in_features, dtype=torch.float32))
        self.register_buffer("centre", torch.zeros(self.in_features, dtype=torch.float32))
        self.register_buffer("spread", torch.ones(self.in_features, dtype=torch.float32))

    @property
    def doubt(self) -> Doubt | None:
        return Doubt(**self.config.sketch_confidence) if self.config.sketch_confidence else None

    def confidence(self, question: Question, reply: str) -> float | None:
        """That of the sketch, if the reply keeps to it. A reply that departs from it gets half of the lesser chance."""
        if not (doubt := self.doubt) or self.sketcher.directions is None:
            return None
        if not question.notes:
            next(self._summaries([question]))
        own, mean = question.notes["sketch"], question.notes["mean"]
        chance = doubt.confidence(own.certainty, mean, self.sketcher.directions)
        scorer = make_scorer(self.config.kind, self.config.labels)
        if (answer := scorer.extract(reply)) is None:
            return 0.0
        agrees = scorer.same(answer, own.text)
        with suppress(ValueError):
            agrees = agrees or self._gives(own.text, text_of(question), scorer.value(answer))
        return chance if agrees else min(chance, 1 - chance) / 2

    def read(self, questions: Sequence[Question], count: int) -> Summaries:
        is_training = self.training and torch.is_grad_enabled()
        return Summaries(list(map(self._for_training, questions) if is_training else self._summaries(questions)), count)

    def forward(self, summaries: Summaries) -> Tensor:
        """`[questions, 1, count, hidden]`. A sketch pushes the first vectors out, and ends in `...` if it is cut."""
        count, room, thoughts = summaries.count, _room(summaries.count), []
        for mean, text in summaries.each:
            if len(ids := self.sketch_ids(text)) > room:
                ids = (ids[: max(room - len(dots := self.sketch_ids(OPEN)), 0)] + dots)[:room]
            words = embed_tokens(self.frozen.backbone, torch.tensor(ids, dtype=torch.long))
            shift = self.weight @ ((mean.to(self.centre) - self.centre) / (self.spread * self.in_features))
            learned = self.vectors()[torch.arange(-count, 0).clamp_min(-_VECTORS)] + self.vectors.gain * shift
            thoughts.append(torch.cat([learned[len(words) : room], words.to(learned), learned[room:]]))
        return torch.stack(thoughts)[:, None]

    def sketches(self, questions: Sequence[Any]) -> list[str]:
        return [text for _, text in self._summaries([self.question(*split_chat(own)) for own in questions])]

    def question(self, text: str, earlier_turns: Turns = ()) -> Question:
        """The question as the probes read it in a prompt."""
        earlier = self.frozen.reader.earlier_as_in_prompt(earlier_turns) if self.reads_earlier_turns else ""
        return Question(self.frozen.reader.as_in_prompt(text), earlier=earlier)

    def sketch_ids(self, text: str) -> list[int]:
        return encode(self.frozen.reader.tokenizer, self.frozen.reader.as_in_prompt(text))

    def check(self, question: Question, count: int) -> None:
        if question.summary is None:
            self._tokens(question)

    def count_slots(self, questions: Sequence[Question], count: int) -> Sequence[Question]:
        if self._always_fits(count):
            return questions
        counted, around = [], len(encode(self.frozen.reader.tokenizer, BEFORE_SKETCH)) + CLOSING
        for question, summary in zip(questions, self._summaries(questions), strict=True):
            length = len(self.sketch_ids(summary[1]))
            counted.append(replace(question, slots=length + around if length > _room(count) else 0, summary=summary))
        return counted

    def reply_to_teach(self, question: str, earlier_turns: Turns, reply: str) -> str | None:
        """The reply is spelt as its sketch is, such as a bare `yes`. The backbone never learns to guess at people."""
        kind = self.config.kind
        if self.fields and kind in RESPELT_KINDS:
            return make_scorer(kind).normalise(reply)
        if self.gold.personal and kind == "json":
            with suppress(ValueError):  # a reply that has more than JSON
                answer = make_scorer(kind).value(reply)
                taught = self.gold.without_guesses(text_of(self.question(question, earlier_turns)), answer)
                return None if taught == answer else as_json(taught)
        return None

    def calibrate(self, states: Summaries) -> None:
        start = self.frozen.pause().repeat(_VECTORS, 1)
        if self.fields:
            before, after = self.frozen.embed_text(BEFORE_SKETCH), self.frozen.embed_text(AFTER_SKETCH)[:CLOSING]
            start[-CLOSING - len(before) :][: len(before) + len(after)] = torch.cat([before, after])
        self.vectors.calibrate(start, self.frozen.embedding_size())
        self.fit_start(states, None)

    def fit_start(self, states: Summaries, thoughts: Tensor | None) -> None:
        self._standardise([mean for mean, _ in states.each])

    def take_fields(self, fields: Sequence[Field]) -> None:
        """Have probes for these fields, which start as the present ones. The learned vectors stay."""
        sketcher = Sketcher(fields, self.in_features).to(self.weight.device)
        sketcher.start_from(self.sketcher)
        self.config.sketch_fields, self.config.sketch_confidence = [field.stored() for field in fields], None
        self._use(sketcher)

    def fit_probes(self, questions: Sequence[Question], answers: Sequence[Any], progress: bool) -> dict[str, str]:
        """Fit to rows in a random order. Gives, by `text_of`, the sketches of probes that did not see that question."""
        means: dict[str, Tensor] = {}

        def readings() -> Iterator[Reading]:
            for reading in self._readings(questions):
                if len(means) < _CACHED_QUESTIONS:
                    means[reading.tokens.text] = _mean(reading)
                yield reading

        sketches = self.sketcher.fit(readings(), answers, progress)
        unseen = {text: own.text for text, own in sketches.items()}
        pairs = [
            (text, answer) for text, answer in zip(map(text_of, questions), answers, strict=True) if text in unseen
        ]
        certainties = [sketches[text].certainty for text, _ in pairs]
        right = [self._gives(unseen[text], text, answer) for text, answer in pairs]
        others = torch.stack(list(map(_mean, self._readings(map(self.question, CALIBRATION_QUESTIONS)))))
        doubt, directions = Doubt.fit(certainties, right, torch.stack(list(means.values())), others)
        self.config.sketch_confidence, self.sketcher.directions = asdict(doubt), directions.to(self.weight.device)
        # A map that has learned keeps the units that it learned in.
        if len(means) >= len(CALIBRATION_QUESTIONS) and not self.weight.any():
            self._standardise(list(means.values()))
        self.for_training = {text: (mean, unseen[text]) for text, mean in means.items() if text in unseen}
        return unseen

    def _gives(self, text: str, question: str, answer: Any) -> bool:
        """Whether a sketch is this answer, apart from the values that it leaves to the backbone."""
        if OPEN in text:
            return text == sketch(self.fields, self.gold.found(question, answer), question)
        return is_answer(text, self.gold.without_guesses(question, answer))

    def _use(self, sketcher: Sketcher) -> None:
        self.sketcher, self.fields, self.gold = sketcher, sketcher.fields, Gold(sketcher.fields)
        self.reads_earlier_turns = any(field.reads_earlier_turns for field in self.fields)
        self.fits_start = not self.fields  # with any, `fit_probes` does it
        self.for_training = {}
        self._longest_label: int | None = None  # in tokens

    def _standardise(self, means: list[Tensor]) -> None:
        self.centre.copy_(torch.stack(means).mean(0))
        self.spread.copy_(spread_of(torch.stack(means)))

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
        readings = self._readings(question for question in questions if question.summary is None)
        for question in questions:
            if question.summary is None:
                reading = next(readings)
                question.notes.update(mean=_mean(reading), sketch=self.sketcher(reading))
            yield question.summary or (question.notes["mean"], question.notes["sketch"].text)

    def _readings(self, questions: Iterable[Question]) -> Iterator[Reading]:
        assistant = self.frozen.assistant
        in_int8 = self.frozen.quantization and assistant.can_generate()  # an encoder is small
        return read(int8_copy(assistant) if in_int8 else assistant, map(self._tokens, questions))

    def _tokens(self, question: Question) -> Tokens:
        config, tokenizer = self.config, self.frozen.reader.assistant_tokenizer
        prefix = with_instruction(config.assistant_instruction or "", "") or config.assistant_prefix or ""
        return tokenize(
            self.frozen.assistant, tokenizer, prefix, question.text, question.earlier, config.assistant_length
        )


def text_of(question: Question) -> str:
    """The whole text that the probes read: any earlier turns, then the question."""
    return chat_as_text(question.earlier, question.text)


def _room(count: int) -> int:
    """The tokens of a sketch that fit in so many slots."""
    return count - min(CLOSING, count // 2)


def _mean(reading: Reading) -> Tensor:
    """The mean state of the question's tokens, in the last layer."""
    return reading.question_mean().chunk(DEPTHS)[-1].clone()
