"""What the model asks of a trained method."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .configuration_softcot import SoftCoTConfig
from .prompting.examples import Turns
from .prompting.reader import QuestionReader
from .prompting.slots import embed_with_thoughts
from .prompting.template import encode
from .prompting.texts import CALIBRATION_QUESTIONS, NEUTRAL_TEXT

REGISTERED: dict[str, type["Method"]] = {}


@dataclass(frozen=True)
class Setting:
    """One of a method's settings: an argument of `from_models`, a field of the config, and a flag if it has `help`."""

    default: Any
    type: type = str
    help: str = ""
    minimum: float | None = None
    choices: tuple[str, ...] | None = None

    def check(self, name: str, value: Any) -> None:
        if self.choices and value not in self.choices:
            raise ValueError(f"{name} must be one of {', '.join(self.choices)}, not {value!r}.")
        if self.minimum is None or (value is None and self.default is None):
            return
        if type(value) not in (int, self.type) or not value >= self.minimum:
            number = "a whole number" if self.type is int else "a number"
            raise ValueError(f"{name} must be {number}, at least {self.minimum}, not {value!r}.")


NUM_THOUGHTS = Setting(4, int, "The number of thoughts.", minimum=1)
THOUGHT_POSITION = Setting(
    "question", str, "Put the thoughts after the question, or at the start of the reply.", choices=("question", "reply")
)


@dataclass(frozen=True)
class Question:
    """What thoughts can be made from."""

    text: str
    ids: Sequence[int] = ()  # the backbone's prompt, up to the first slot
    earlier: str = ""  # the turns before it, for a method that reads them
    slots: int = 0  # that its thoughts need, if `ThoughtMethod.measured` has found that it needs more than it has
    summary: tuple[Tensor, str] | None = None  # what was read to find that out, so that it is not read again


class Method:
    """Trained weights, and how they change what the backbone writes.

    The model registers each module in `parts` under its attribute's name, which is also its name in the stored file.
    """

    name: ClassVar[str]
    description: ClassVar[str]  # opens the model card, in Markdown
    settings: ClassVar[dict[str, Setting]]
    parts: ClassVar[tuple[str, ...]]
    order: ClassVar[int] = 100  # in tables and help
    roles: ClassVar[tuple[str, ...]] = ("backbone",)  # the frozen models that it needs
    learning_rate: ClassVar[float] = 5e-5
    tunes_backbone: ClassVar[bool] = False  # so it needs the backbone's layers on this machine
    needs_slots: ClassVar[bool] = False  # whether a prompt without any is a mistake
    has_curriculum: ClassVar[bool] = False
    takes_encoder: ClassVar[bool] = False  # as its assistant
    encoder_settings: ClassVar[dict[str, Any]] = {}  # the defaults that change with such an assistant
    num_markers: ClassVar[int] = 0  # slots that hold no thought
    auto_class: ClassVar[str] = "AutoModel"  # for the model card's example

    language_model: PreTrainedModel  # reads the prompt and writes the reply
    reader: QuestionReader
    reads_earlier_turns = False
    quantization: str | None = None  # of the frozen models, where no gradient passes through them

    def __init_subclass__(cls, registered: bool = True) -> None:
        if registered and "name" in vars(cls):
            REGISTERED[cls.name] = cls

    def __init__(self, config: SoftCoTConfig) -> None:
        """Build the parts that need no frozen model."""
        self.config = config

    @classmethod
    def variant(cls, config: SoftCoTConfig) -> type["Method"]:
        """The class that does the work for this config."""
        return cls

    @classmethod
    def check_config(cls, config: SoftCoTConfig) -> None:
        for name, setting in cls.settings.items():
            setting.check(name, getattr(config, name))

    def attach(self, reader: QuestionReader, backbone: PreTrainedModel, assistant: PreTrainedModel | None) -> None:
        self.reader, self.language_model = reader, backbone

    def modules(self) -> dict[str, nn.Module]:
        return {name: vars(self)[name] for name in self.parts if name in vars(self)}

    def calibrate(self) -> None:
        """Give new parts their first weights, in units that suit the frozen models."""

    def fit_start(self, questions: Sequence[str], thoughts: Tensor | None) -> None:
        """Fit untrained parts to the training questions, and start near their `thoughts`, if those are given."""

    def curriculum(self, answer: str | None, rationale: str | None) -> list[tuple[int | None, str | None]]:
        """For each stage of training, the number of thoughts (None for the model's own) and the rationale."""
        return [(None, rationale)]

    def reply_to_teach(self, question: str, earlier_turns: Turns, reply: str) -> str | None:
        """What to train on in place of a gold answer, or of a reply that is nothing else. None leaves it as it is."""
        return None

    def kept_weights(self) -> str | None:
        """The start of the names of any weights that `load_state_dict` leaves as they are."""
        return None

    def save_extra_files(self, folder: Path) -> None:
        """Write what other libraries need to load the model."""

    def embed(self, input_ids: Tensor, thoughts: Tensor | None = None, attention_mask: Tensor | None = None) -> Tensor:
        assert self.config.slot_id is not None
        return embed_with_thoughts(self.language_model, input_ids, self.config.slot_id, thoughts, attention_mask)

    def pause(self) -> Tensor:
        """`[hidden]`: a thought that says nothing."""
        return self._embed_text(NEUTRAL_TEXT).float().mean(0)

    def ordinary_embeddings(self) -> Tensor:
        """`[tokens, hidden]`, which give the scale of a thought."""
        return self._embed_text(" ".join(CALIBRATION_QUESTIONS))

    def _embed_text(self, text: str) -> Tensor:
        return self.embed(torch.tensor([encode(self.reader.tokenizer, text)]))[0]


class ThoughtMethod(Method, ABC):
    """A method that fills the slots of a prompt."""

    needs_slots = True
    reads_in_batches: ClassVar[bool] = False  # whether `thoughts` is much faster for many questions at once

    def read_ahead(self, questions: Sequence[str], count: int) -> None:
        """Do now, for questions that will be trained on, whatever stays the same in every epoch."""

    @abstractmethod
    def thoughts(self, questions: Sequence[Question], count: int) -> Tensor:
        """`[len(questions), sets, count, hidden]`. Chain i of a question reads its set i mod `config.num_sets`."""

    def measured(self, questions: Sequence[Question], count: int) -> Sequence[Question]:
        """The questions, each with the `slots` that it needs if `count` are too few."""
        return questions

    def check(self, question: Question, count: int) -> None:
        """Raise now if `thoughts` would."""

    def training_thoughts(
        self, questions: Sequence[Question], count: int, labels: Tensor | None, num_items_in_batch: Tensor | int | None
    ) -> tuple[Tensor, Tensor | None]:
        """`[len(questions), count, hidden]`, and any term that the method adds to the loss."""
        return self.thoughts(questions, count)[:, 0], None

    def method_loss(
        self, input_ids: Tensor, mask: Tensor, labels: Tensor, count: int, num_items_in_batch: Tensor | int | None
    ) -> Tensor | None:
        """The next-token loss, if the method has a faster way to it than the model's."""
        return None


_QUESTIONS_AT_A_TIME = 32  # which bounds the memory of thoughts that wait


class ThoughtQueue:
    """The prompts that have been built and not yet read, oldest first. One that is dropped leaves the queue."""

    def __init__(self) -> None:
        self.waiting: WeakValueDictionary[int, DeferredThoughts] = WeakValueDictionary()
        self.numbers, self.lock = count(), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a copy of the model has no prompts


class DeferredThoughts:
    """Call it for `[sets, count, hidden]`."""

    def __init__(self, queue: ThoughtQueue, method: ThoughtMethod, question: Question, count: int) -> None:
        method.check(question, count)
        self.queue, self.method, self.question, self.count = queue, method, question, count
        self.ready: Tensor | None = None
        with queue.lock:
            self.number = next(queue.numbers)
            queue.waiting[self.number] = self

    def __call__(self) -> Tensor:
        if (thoughts := self.ready) is not None:
            self.ready = None
            return thoughts
        with self.queue.lock:
            self.queue.waiting.pop(self.number, None)
            following = map(self.queue.waiting.get, range(self.number + 1, self.number + _QUESTIONS_AT_A_TIME))
            others = [other for other in following if other and self._goes_with(other)]
            for other in others:
                del self.queue.waiting[other.number]
        own, *rest = self.method.thoughts([deferred.question for deferred in (self, *others)], self.count)
        for other, thoughts in zip(others, rest, strict=True):
            other.ready = thoughts.clone()
        return own

    def _goes_with(self, other: "DeferredThoughts") -> bool:
        alike = (other.method, other.count) == (self.method, self.count)
        return alike and self.method.reads_in_batches and not torch.is_grad_enabled()
