"""SoftCoT with the `probes` projector, which is ours and not the paper's.

assistant reads  the question, and every token's state is kept at several depths   `reading.py`
probes           find the values of the reply's fields, and sketch the reply       `sketcher.py`
thoughts       = [learned vectors, the sketch's embeddings, learned vectors]       `projector.py`
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from math import inf
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...configuration_softcot import SoftCoTConfig
from ...data.rows import Row
from ...engine.int8 import int8_copy
from ...prompting.examples import ExampleText, Turns, split_chat
from ...prompting.template import encode
from ...prompting.texts import CALIBRATION_QUESTIONS, with_instruction
from ...scoring import make_scorer
from ...upstream import embed_tokens
from ..interface import FrozenModels, Method, Question, Setting
from ..softcot import SoftCoT
from .confidence import SketchCalibration
from .fields import (
    AFTER_SKETCH,
    BEFORE_SKETCH,
    CLASS_KINDS,
    NEVER_REASONED,
    OPEN,
    RESPELT_KINDS,
    Field,
    Found,
    as_json,
    read_fields,
    stored_value_fields,
)
from .fitting import ProbesPlan, has_fields, refuse_examples
from .projector import CLOSING, VECTORS, ProbesProjector, room_for_sketch
from .reading import DEPTHS, Reading, Tokens, read, text_of, tokenize
from .sketch import AnswerSplitter, is_answer, sketch
from .sketcher import Sketcher

_CACHED_QUESTIONS = 2**17
# One line of a few words that ends in no number, or JSON.
_LABEL_OR_JSON = re.compile(r"(?:[^\n]{0,79}[^\d\s.]\.?|(?:```\w*\s*)?[\[{].*)", re.DOTALL)

Summary = tuple[Tensor, str]  # a question's mean state, and its sketch


class Probes(Method):
    name, roles = SoftCoT.name, SoftCoT.roles
    description = (
        "# SoftCoT projector\n\nA frozen assistant reads the question, probes on its hidden states sketch the reply, "
        "and a frozen backbone writes it from soft thoughts that hold the sketch. The projector is not the one of "
        "[Xu et al., 2025](https://arxiv.org/abs/2502.12134)."
    )
    settings: ClassVar = SoftCoT.settings | {
        "projector_init": replace(SoftCoT.settings["projector_init"], default="probes"),
        # The probes read a causal assistant as they read an encoder, with no instruction.
        "assistant_instruction": replace(SoftCoT.settings["assistant_instruction"], default=""),
        "sketch_fields": Setting(None, list),
    }
    reads_in_batches = takes_encoder = True
    gains_by_examples = False
    plan_class = ProbesPlan
    for_training: dict[str, Summary]  # by the text that is read

    def __init__(self, config: SoftCoTConfig, frozen: FrozenModels) -> None:
        super().__init__(config, frozen)
        assert frozen.reader and config.assistant_hidden_size
        self.reader, self.assistant_width = frozen.reader, config.assistant_hidden_size
        directions = (config.sketch_confidence or {}).get("directions", 0)
        sketcher = Sketcher(read_fields(config), self.assistant_width, directions)
        self.projector = ProbesProjector(self.assistant_width, self.width, sketcher)
        self._use(sketcher)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "projector" and hasattr(self, "projector"):
            raise TypeError("The projector of a model that has probes cannot be replaced. Build another model.")
        super().__setattr__(name, value)

    @classmethod
    def check_config(cls, config: SoftCoTConfig) -> None:
        super().check_config(config)
        refuse_examples(config)

    @classmethod
    def predicts_replies(cls, config: SoftCoTConfig) -> bool:
        return bool(config.sketch_fields)

    @classmethod
    def stored_values(cls, config: SoftCoTConfig) -> list[str]:
        return stored_value_fields(config)

    @classmethod
    def reason_to_choose(cls, rows: Sequence[Row], kind: str, recipe: str, is_open: Collection[str]) -> str | None:
        if (
            recipe == "gold"
            and {"placeholder", "examples"} <= set(is_open)
            and kind in NEVER_REASONED
            and has_fields(rows, kind)
        ):
            return "the answers have values that recur or that stand in their questions"
        return None

    @property
    def judges_replies(self) -> bool:
        return bool(self.config.sketch_confidence)

    def thoughts(self, questions: Sequence[Question], count: int) -> Tensor:
        """A sketch that is too long for the slots is cut, and ends in `...`."""
        is_training, room, thoughts = self.training and torch.is_grad_enabled(), room_for_sketch(count), []
        for mean, text in map(self._for_training, questions) if is_training else self._summaries(questions):
            if len(ids := self.sketch_ids(text)) > room:
                ids = (ids[: max(room - len(dots := self.sketch_ids(OPEN)), 0)] + dots)[:room]
            words = embed_tokens(self.frozen.backbone, torch.tensor(ids, dtype=torch.long))
            with torch.autocast(self.projector.weight.device.type, enabled=False):
                thoughts.append(self.projector(mean, words, count))
        return torch.stack(thoughts)[:, None]

    def sketches(self, questions: Sequence[str | Sequence[Mapping[str, Any]]]) -> list[str]:
        """What the probes alone would reply to each question or chat. `...` is what the backbone would write."""
        return [text for _, text in self._summaries([self.question(*split_chat(own)) for own in questions])]

    def training_texts(
        self, question: str, answer: str | None, rationale: str | None, earlier_turns: Turns, end: int | None = None
    ) -> list[ExampleText]:
        """The reply is spelt as its sketch is, such as a bare `yes`. The backbone never learns to guess at people."""
        kind, reply, target = self.config.kind, str(answer or rationale or ""), None
        if self.fields and kind in RESPELT_KINDS:
            target = make_scorer(kind).normalise(reply)
        elif self.splitter.personal and kind == "json":
            with suppress(ValueError):  # a reply that has more than JSON
                value = make_scorer(kind).value(reply)
                kept = self.splitter.without_guesses(text_of(self.question(question, earlier_turns or ())), value)
                target = None if kept == value else as_json(kept)
        if target:
            answer, rationale = (target, rationale) if answer and rationale else (None, target)
        return super().training_texts(question, answer, rationale, earlier_turns, end)

    def check_examples(self, examples: Iterable[Mapping[str, Any]], given_settings: Collection[str]) -> None:
        """Without fitted probes, an encoder's thoughts hold no sketch, and it learns little of labels or JSON."""
        config = self.config
        if config.sketch_fields is not None or config.training or self.frozen.assistant.can_generate():
            return
        rows = (torch.as_tensor(example["input_ids"]).tolist() for example in examples if "input_ids" in example)
        texts = list(map(self.layout.reply_in, rows))
        is_known = "kind" in given_settings or config.kind != "number"
        looks_so = not is_known and texts and all(map(_LABEL_OR_JSON.fullmatch, texts))
        if looks_so or config.kind in (*NEVER_REASONED, *CLASS_KINDS):
            raise ValueError(
                "The assistant is an encoder, and its probes were never fitted. For labels or JSON, call "
                "`fit_probes(model, rows)` before you tokenize and train. For other replies, give `from_models` their "
                "`kind`."
            )

    @torch.no_grad()
    def calibrate(self) -> None:
        start = self.frozen.pause().repeat(VECTORS, 1)
        if self.fields:
            before, after = self.frozen.embed_text(BEFORE_SKETCH), self.frozen.embed_text(AFTER_SKETCH)[:CLOSING]
            start[-CLOSING - len(before) :][: len(before) + len(after)] = torch.cat([before, after])
        self.projector.vectors.calibrate(start, self.frozen.embedding_size())
        self.projector.standardise(self._means(CALIBRATION_QUESTIONS))

    def fit_start(self, questions: Sequence[str], thoughts: Tensor | None) -> None:
        if not self.fields and len(questions) >= len(CALIBRATION_QUESTIONS):  # with fields, `fit_probes` does it
            self.projector.standardise(self._means(questions))

    def confidence(self, question: Question, reply: str) -> float | None:
        """That of the sketch, if the reply keeps to it. A reply that departs from it gets half of the lesser chance."""
        if not self.config.sketch_confidence or self.projector.sketcher.directions is None:
            return None
        [(mean, _)] = self._summaries([question])
        calibration = SketchCalibration(**self.config.sketch_confidence)
        own = question.notes["sketch"]
        chance = calibration.confidence(own.certainty, mean, self.projector.sketcher.directions)
        scorer = make_scorer(self.config.kind, self.config.labels)
        if (answer := scorer.extract(reply)) is None:
            return 0.0
        agrees = scorer.same(answer, own.text)
        with suppress(ValueError):
            agrees = agrees or self._gives(own.text, text_of(question), scorer.value(answer))
        return chance if agrees else min(chance, 1 - chance) / 2

    def sketch_ids(self, text: str) -> list[int]:
        return encode(self.layout.tokenizer, self.layout.as_in_prompt(text))

    def check(self, question: Question, count: int) -> None:
        if not question.notes:
            self._tokens(question)

    def count_slots(self, questions: Sequence[Question], count: int) -> Sequence[Question]:
        if self._longest_sketch <= room_for_sketch(count):
            return questions
        counted, around = [], len(encode(self.layout.tokenizer, BEFORE_SKETCH)) + CLOSING
        for question, (_, text) in zip(questions, self._summaries(questions), strict=True):
            length = len(self.sketch_ids(text))
            counted.append(replace(question, slots=length + around if length > room_for_sketch(count) else 0))
        return counted

    def take_fields(self, fields: Sequence[Field]) -> None:
        """Have probes for these fields, which start as the present ones. The learned vectors stay."""
        sketcher = Sketcher(fields, self.assistant_width).to(self.projector.weight.device)
        sketcher.start_from(self.projector.sketcher)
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

        sketches = self.projector.sketcher.fit(readings(), answers, progress)
        unseen = {text: own.text for text, own in sketches.items()}
        texts = map(text_of, questions)
        pairs = [(text, answer) for text, answer in zip(texts, answers, strict=True) if text in unseen]
        certainties = [sketches[text].certainty for text, _ in pairs]
        right = [self._gives(unseen[text], text, answer) for text, answer in pairs]
        others = torch.stack(self._means(CALIBRATION_QUESTIONS))
        calibration, directions = SketchCalibration.fit(certainties, right, torch.stack(list(means.values())), others)
        self.config.sketch_confidence = asdict(calibration)
        self.projector.sketcher.directions = directions.to(self.projector.weight.device)
        # A map that has learned keeps the units that it learned in.
        if len(means) >= len(CALIBRATION_QUESTIONS) and not self.projector.weight.any():
            self.projector.standardise(list(means.values()))
        self.for_training = {text: (mean, unseen[text]) for text, mean in means.items() if text in unseen}
        return unseen

    def _gives(self, text: str, question: str, answer: Any) -> bool:
        """Whether a sketch is this answer, apart from the values that it leaves to the backbone."""
        if OPEN in text:
            return text == sketch(self.fields, self.splitter.found(question, answer), question)
        return is_answer(text, self.splitter.without_guesses(question, answer))

    def _use(self, sketcher: Sketcher) -> None:
        self.projector.sketcher, self.fields, self.splitter = sketcher, sketcher.fields, AnswerSplitter(sketcher.fields)
        self.reads_earlier_turns = any(field.reads_earlier_turns for field in self.fields)
        self.for_training = {}
        # In tokens. It is known for labels alone, whose slots then need no counting.
        self._longest_sketch: float = inf
        if not any(field.path or field.probe == "span" for field in self.fields):
            labels = (sketch([field], [[Found(value)]], "") for field in self.fields for value in field.values)
            self._longest_sketch = max((len(self.sketch_ids(label)) for label in labels), default=0)

    def _for_training(self, question: Question) -> Summary:
        if (text := text_of(question)) in self.for_training:
            return self.for_training[text]
        [summary] = self._summaries([question])  # alone, so that a resumed run rounds alike
        if len(self.for_training) < _CACHED_QUESTIONS:
            self.for_training[text] = summary
        return summary

    def _summaries(self, questions: Sequence[Question]) -> list[Summary]:
        """A question keeps what was read of it, so that it is not read again."""
        unread = [question for question in questions if not question.notes]
        for question, reading in zip(unread, self._readings(unread), strict=True):
            question.notes.update(mean=_mean(reading), sketch=self.projector.sketcher(reading))
        return [(question.notes["mean"], question.notes["sketch"].text) for question in questions]

    def _means(self, texts: Sequence[str]) -> list[Tensor]:
        return list(map(_mean, self._readings(map(self.question, texts))))

    def _readings(self, questions: Iterable[Question]) -> Iterator[Reading]:
        assistant = self.frozen.assistant
        in_int8 = self.frozen.quantization and assistant.can_generate()  # an encoder is small
        return read(int8_copy(assistant) if in_int8 else assistant, map(self._tokens, questions))

    def _tokens(self, question: Question) -> Tokens:
        config, tokenizer = self.config, self.reader.assistant_tokenizer
        prefix = with_instruction(config.assistant_instruction or "", "") or config.assistant_prefix or ""
        most_tokens = config.assistant_length
        return tokenize(self.frozen.assistant, tokenizer, prefix, question.text, question.earlier, most_tokens)


def _mean(reading: Reading) -> Tensor:
    """The mean state of the question's tokens, in the last layer."""
    return reading.question_mean().chunk(DEPTHS)[-1].clone()
