"""What the model asks of a trained method, and what a method asks of its projector."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..configuration_softcot import SoftCoTConfig
from ..prompting.examples import Turns
from ..prompting.reader import QuestionReader
from ..prompting.template import encode, frame_ids
from ..prompting.texts import ASSISTANT_INSTRUCTION, CALIBRATION_QUESTIONS, NEUTRAL_TEXT, PLACEHOLDER
from ..upstream import embed_tokens
from .frame import Frame

# Adam moves each parameter by about the learning rate. At the Trainer's default of 5e-5, this gain makes that a
# quarter of a token embedding's typical entry, whatever the scale of the backbone's embeddings.
GAIN = 5000.0
# The frame changes how every question is read, and takes far smaller steps: 0.003 of a typical entry. So does all that
# learns from its own samples, where steps ten times as large make the replies collapse.
GENTLE_MULTIPLIER = 0.012

Module = TypeVar("Module", bound=nn.Module)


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
        if self.type is bool and type(value) is not bool:
            raise ValueError(f"{name} must be True or False, not {value!r}.")
        if self.minimum is None or (value is None and self.default is None):
            return
        if type(value) not in (int, self.type) or not value >= self.minimum:
            number = "a whole number" if self.type is int else "a number"
            raise ValueError(f"{name} must be {number}, at least {self.minimum}, not {value!r}.")


NUM_THOUGHTS = Setting(4, int, "The number of thoughts.", minimum=1)
THOUGHT_POSITION = Setting(
    "question", str, "Put the thoughts after the question, or at the start of the reply.", choices=("question", "reply")
)
TUNE_FRAME = Setting(False, bool, "Also learn an offset for each of the prompt's fixed tokens before the question.")
THOUGHT_WORDS = Setting(None, str, "The text that the thoughts start as, one token for each, in place of a pause.")


@dataclass(frozen=True)
class Question:
    """What thoughts are made from."""

    text: str
    ids: Sequence[int] = ()  # the backbone's prompt, up to the first slot
    earlier: str = ""  # the turns before it, for a method that reads them
    slots: int = 0  # the number that its thoughts need, if `Method.count_slots` found that it has too few
    summary: tuple[Tensor, str] | None = None  # what was read to find that out, so that it is not read again
    notes: dict[str, Any] = field(default_factory=dict, compare=False)  # left by reading it, for `Method.confidence`


@dataclass
class FrozenModels:
    """The models that a method works with. They are no part of it, so they are neither trained nor saved."""

    backbone: PreTrainedModel
    assistant: PreTrainedModel  # None, for a method that needs none
    reader: QuestionReader
    quantization: str | None = None  # applies wherever no gradient passes through them

    def embed_text(self, text: str) -> Tensor:
        """The backbone's embeddings of a text, `[tokens, hidden]`."""
        return embed_tokens(self.backbone, torch.tensor(encode(self.reader.tokenizer, text)))

    def pause(self) -> Tensor:
        """A thought that says nothing, `[hidden]`."""
        return self.embed_text(NEUTRAL_TEXT).float().mean(0)

    def first_thoughts(self, words: str | None, count: int) -> Tensor:
        """Untrained thoughts, `[count, hidden]`: the first tokens of `words`, and then pauses."""
        pauses = self.pause().expand(count, -1)
        return torch.cat([self.embed_text(words).float(), pauses])[:count] if words else pauses

    def embedding_size(self) -> Tensor:
        """The typical entry of a token's embedding, which sets the scale of a thought."""
        return self.embed_text(" ".join(CALIBRATION_QUESTIONS)).float().square().mean().sqrt()


class Method(nn.Module):
    """The trained weights, and how they change what the backbone writes. Its `state_dict()` is what is saved."""

    name: ClassVar[str]
    description: ClassVar[str]  # opens the model card, in Markdown
    settings: ClassVar[dict[str, Setting]]
    roles: ClassVar[tuple[str, ...]] = ("backbone",)  # the frozen models that it needs
    learning_rate: ClassVar[float] = 5e-5
    grpo_rate_multiplier: ClassVar[float] = (
        GENTLE_MULTIPLIER  # the share of that rate at which `grpo` moves all weights but the frame
    )
    needs_slots: ClassVar[bool] = True  # whether a prompt without any is a mistake
    num_markers: ClassVar[int] = 0  # slots that hold no thought
    tunes_backbone: ClassVar[bool] = False  # so it needs the backbone's layers on this machine
    has_curriculum: ClassVar[bool] = False
    reads_in_batches: ClassVar[bool] = False  # whether `thoughts` is much faster for many questions at once
    auto_class: ClassVar[str] = "AutoModel"  # for the model card's example

    def __init__(self, config: SoftCoTConfig, frozen: FrozenModels) -> None:
        super().__init__()
        self.config, self.frozen = config, frozen
        self.frame: Frame | None = None
        if config.tune_frame:
            assert config.hidden_size
            self.frame = Frame(*frame_ids(frozen.reader.tokenizer), config.hidden_size)
            self.frame.gain.copy_(GENTLE_MULTIPLIER * GAIN * frozen.embedding_size().detach())

    @classmethod
    def check_config(cls, config: SoftCoTConfig) -> None:
        for name, setting in cls.settings.items():
            setting.check(name, getattr(config, name))

    @property
    def language_model(self) -> PreTrainedModel:
        """The model that reads the prompt and writes the reply."""
        return self.frozen.backbone

    @property
    def reads_earlier_turns(self) -> bool:
        return False

    @property
    def judges_replies(self) -> bool:
        return bool(self.config.sketch_confidence)

    def confidence(self, question: Question, reply: str) -> float | None:
        """The chance that a reply is right, for a method that `judges_replies`."""
        return None

    def thoughts(self, questions: Sequence[Question], count: int) -> Tensor:
        """`[len(questions), sets, count, hidden]`. Chain i of a question reads its set i mod `config.num_sets`."""
        raise ValueError(f"{self.name} has no thoughts, so its prompts take no slots. Leave out num_thoughts.")

    def check(self, question: Question, count: int) -> None:
        """Raise now if `thoughts` would raise later."""

    def count_slots(self, questions: Sequence[Question], count: int) -> Sequence[Question]:
        """Give the questions back, each with the `slots` that it needs if `count` are too few."""
        return questions

    def calibrate(self) -> None:
        """Set the first weights, in units that suit the frozen models."""

    def fit_start(self, questions: Sequence[str], thoughts: Tensor | None) -> None:
        """Fit the first weights to the training questions, and start near their `thoughts` if those are given."""

    def read_ahead(self, questions: Sequence[str], count: int, progress: bool = False) -> None:
        """Compute now, for questions that will be trained on, whatever stays the same in every epoch."""

    def curriculum(self, answer: str | None, rationale: str | None) -> list[tuple[int | None, str | None]]:
        """For each stage of training, the number of thoughts (None for the model's own) and the rationale."""
        return [(None, rationale)]

    def reply_to_teach(self, question: str, earlier_turns: Turns, reply: str) -> str | None:
        """What to train on in place of a gold answer, or None to leave it as it is."""
        return None

    def training_thoughts(
        self, questions: Sequence[Question], count: int, labels: Tensor | None, num_items_in_batch: Tensor | int | None
    ) -> tuple[Tensor, Tensor | None]:
        """`[len(questions), count, hidden]`, and any term that the method adds to the loss."""
        return self.thoughts(questions, count)[:, 0], None

    def fast_loss(
        self, input_ids: Tensor, mask: Tensor, labels: Tensor, count: int, num_items_in_batch: Tensor | int | None
    ) -> Tensor | None:
        """The next-token loss, if the method has a faster way to it than the model's."""
        return None

    def save_extra_files(self, folder: Path) -> None:
        """Write what other libraries need to load the model."""

    def train(self, mode: bool = True) -> Self:
        return set_training_mode(self, mode)


def set_training_mode(module: Module, mode: bool) -> Module:
    """`nn.Module.train`, except that language models stay in eval mode, so that their dropout stays off."""
    module.training = mode
    for part in module.children():
        if not isinstance(part, PreTrainedModel):
            part.train(mode)
        elif part.training:
            part.eval()
    return module


class Projector(nn.Module):
    """Has the assistant read questions (`read`), and turns what it read into thoughts (`forward`).

    The other functions are those of `Method`, which hands them on.
    """

    weight: Tensor
    reads_earlier_turns = False
    fits_start = False  # whether `fit_start` does anything, which makes it worth reading the training questions

    def __init__(self, config: SoftCoTConfig, frozen: FrozenModels) -> None:
        super().__init__()
        assert config.assistant_hidden_size and config.hidden_size
        self.config, self.frozen = config, frozen
        self.in_features, self.out_features = config.assistant_hidden_size, config.hidden_size

    def read(self, questions: Sequence[Question], count: int) -> Any:
        raise NotImplementedError

    def calibrate(self, states: Any) -> None:
        """`states` is what `read` gave for a dozen built-in questions."""

    def fit_start(self, states: Any, thoughts: Tensor | None) -> None:
        """`states` is what `read` gave for the training questions."""

    def check(self, question: Question, count: int) -> None: ...

    def read_ahead(self, questions: Sequence[str], count: int, progress: bool) -> None: ...

    def count_slots(self, questions: Sequence[Question], count: int) -> Sequence[Question]:
        return questions

    def reply_to_teach(self, question: str, earlier_turns: Turns, reply: str) -> str | None:
        return None

    def confidence(self, question: Question, reply: str) -> float | None:
        return None

    def sketches(self, questions: Sequence[Any]) -> list[str]:
        raise ValueError(f"Only the projector `probes` sketches replies, and this is `{self.config.projector_init}`.")


class ProjectorMethod(Method):
    """A method whose thoughts come from an assistant, through a projector."""

    roles = ("backbone", "assistant")
    settings: ClassVar = {
        "num_thoughts": NUM_THOUGHTS,
        "assistant_instruction": Setting(ASSISTANT_INSTRUCTION, str, "What the assistant reads before the question."),
        "placeholder": Setting(PLACEHOLDER, str, "The text whose tokens the assistant reads, one for each thought."),
        "projector_init": Setting(
            "scaled",
            str,
            "The projector. plain is the paper's, and probes sketch the reply.",
            choices=("scaled", "fitted", "plain"),
        ),
        "thought_position": THOUGHT_POSITION,
        "tune_frame": TUNE_FRAME,
        "thought_words": THOUGHT_WORDS,
        "layout": Setting(None, dict),
    }
    projector: Projector

    @property
    def reads_earlier_turns(self) -> bool:
        return self.projector.reads_earlier_turns

    def read(self, questions: Sequence[Question], count: int) -> Any:
        return self.projector.read(questions, count)

    def check(self, question: Question, count: int) -> None:
        self.projector.check(question, count)

    def count_slots(self, questions: Sequence[Question], count: int) -> Sequence[Question]:
        return self.projector.count_slots(questions, count)

    def reply_to_teach(self, question: str, earlier_turns: Turns, reply: str) -> str | None:
        return self.projector.reply_to_teach(question, earlier_turns, reply)

    def confidence(self, question: Question, reply: str) -> float | None:
        return self.projector.confidence(question, reply)

    @torch.no_grad()
    def calibrate(self) -> None:
        self.projector.calibrate(self._read_texts(CALIBRATION_QUESTIONS))

    @torch.no_grad()
    def fit_start(self, questions: Sequence[str], thoughts: Tensor | None) -> None:
        if self.projector.fits_start and len(questions) >= len(CALIBRATION_QUESTIONS):
            self.projector.fit_start(self._read_texts(questions), thoughts)

    def _read_texts(self, questions: Sequence[str]) -> Any:
        as_in_prompts = [Question(self.frozen.reader.as_in_prompt(text)) for text in questions]
        return self.read(as_in_prompts, self.config.num_thoughts)


class Vectors(nn.Module):
    """Learned embeddings, `gain * weight`. At a `pace` of 1 they learn as fast as a scaled projector's bias."""

    gain: Tensor

    def __init__(self, count: int, width: int, pace: float = 1) -> None:
        super().__init__()
        self.pace = pace
        self.weight = nn.Parameter(torch.zeros(count, width, dtype=torch.float32))
        self.register_buffer("gain", torch.ones((), dtype=torch.float32))

    @torch.no_grad()
    def calibrate(self, start: Tensor, embedding_size: Tensor) -> None:
        """Fit the units to the typical entry of a token's embedding, and begin at `start`."""
        self.gain.copy_(self.pace * GAIN * embedding_size)
        self.weight.copy_(start.to(self.weight) / self.gain)

    def forward(self) -> Tensor:
        return self.gain * self.weight


def spread_of(states: Tensor) -> Tensor:
    """The spread of `[samples, ..., width]`. Half the variance is pooled, so no still dimension is blown up."""
    variance = states.float().var(0, correction=0)
    return ((variance + variance.mean(-1, keepdim=True)) / 2).sqrt().clamp_min(1e-6)
