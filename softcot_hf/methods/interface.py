"""What the model asks of a trained method."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..configuration_softcot import SoftCoTConfig, check_num_thoughts
from ..data.rows import Row
from ..data.tokenizing import example_text
from ..engine.architectures import can_pack
from ..engine.int8 import int8_copy
from ..engine.loss import packed_loss
from ..engine.prefill import Prompts, cache_prompts
from ..prompting.examples import ExampleText, Turns, unpadded
from ..prompting.layout import PromptLayout, common_start
from ..prompting.reader import QuestionReader
from ..prompting.template import encode
from ..prompting.texts import CALIBRATION_QUESTIONS, NEUTRAL_TEXT, THOUGHT_WORDS
from ..upstream import embed_tokens, input_device
from .frame import Frame
from .projectors import ScaledProjector
from .vectors import FRAME_MULTIPLIER, GAIN, GRPO_MULTIPLIER, Vectors

Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class Setting:
    """One of a method's settings: an argument of `from_models`, a field of the config, and a flag if it has `help`."""

    default: Any
    type: type = str
    help: str = ""
    minimum: float | None = None
    choices: Collection[str] | None = None
    advice: str = ""  # for a value that is none of the choices

    def check(self, name: str, value: Any) -> None:
        if self.choices and value not in self.choices:
            raise ValueError(f"{name} must be one of {', '.join(self.choices)}, not {value!r}.{self.advice}")
        if self.type is bool and type(value) is not bool:
            raise ValueError(f"{name} must be True or False, not {value!r}.")
        if self.minimum is None or (value is None and self.default is None):
            return
        if type(value) not in (int, self.type) or not value >= self.minimum:
            number = "a whole number" if self.type is int else "a number"
            raise ValueError(f"{name} must be {number}, at least {self.minimum}, not {value!r}.")


NUM_THOUGHTS = Setting(4, int, "The number of thoughts.", minimum=1)
# Of the methods that put learned thoughts in a frozen backbone's prompt.
THOUGHT_SETTINGS = {
    "num_thoughts": NUM_THOUGHTS,
    "thought_position": Setting(
        "question", str, "Put the thoughts after the question, or before the reply.", choices=("question", "reply")
    ),
    "tune_frame": Setting(False, bool, "Also learn an offset for each fixed token of the prompt before the question."),
    "thought_words": Setting(None, str, "The text that the thoughts start as, a token for each, in place of a pause."),
}
# A model with a tuned frame does best if its thoughts start as words, each slot's as its own.
FRAME_SETTINGS = {"tune_frame": True, "thought_words": THOUGHT_WORDS, "projector_init": "fitted"}


@dataclass(frozen=True)
class Question:
    """What thoughts are made from."""

    text: str
    ids: Sequence[int] = ()  # the backbone's prompt, up to the first slot
    earlier: str = ""  # the turns before it, for a method that reads them
    slots: int = 0  # the number that its thoughts need, if `Method.count_slots` found that it has too few
    notes: dict[str, Any] = field(default_factory=dict, compare=False)  # what a method keeps of reading it


@dataclass
class FrozenModels:
    """The models that a method works with. They are no part of it, so they are neither trained nor saved."""

    backbone: PreTrainedModel
    assistant: PreTrainedModel  # None, for a method that needs none
    layout: PromptLayout
    reader: QuestionReader | None  # None, as for the assistant
    quantization: str | None = None  # applies to decoding, and to the engine's loss and its gradients

    def quantized(self, model: PreTrainedModel) -> PreTrainedModel:
        """One of them, or a tuned copy of the backbone, in int8 if that was asked for."""
        return int8_copy(model) if self.quantization else model

    def embed_text(self, text: str) -> Tensor:
        """The backbone's embeddings of a text, `[tokens, hidden]`."""
        return embed_tokens(self.backbone, torch.tensor(encode(self.layout.tokenizer, text)))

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


@dataclass
class Inputs:
    """The arguments of one call of `forward`, after they were checked. The tensors are on the host."""

    input_ids: Tensor
    mask: Tensor  # of the `input_ids`
    cached_mask: Tensor  # of the tokens before them, which are in a cache
    labels: Tensor | None = None  # which leave out the slots and the padding
    row_weights: Tensor | None = None
    num_items: Tensor | int | None = None  # what the summed loss is divided by, if not by the number of labels
    questions: Sequence[Question] = ()  # none, if the rows have no slots
    count: int = 0  # the slots in each row


@dataclass
class MethodPlan:
    """What a method makes of the training rows, before any step."""

    kind: str
    labels: list[str] | None
    settings: dict[str, Any]  # the model takes those that are open
    reason: str | None = None  # for the choice of the projector, if the method has one

    def prepare(self, model: PreTrainedModel, rows: Sequence[Row], recipe: str, saved: Mapping[str, Any]) -> None:
        """Look at the rows, without changing the model. `saved` has the settings of a run that is being resumed."""

    def apply(self, model: PreTrainedModel) -> None:
        model.config.kind, model.config.labels = self.kind, self.labels
        model.fill_in(**self.settings)

    def fit(self, model: PreTrainedModel, rows: Sequence[Row], progress: bool) -> str | None:
        """Fit whatever takes no gradient steps, and say in a sentence how that went. A resumed run does so again."""
        return None

    def enough_steps(self, model: PreTrainedModel, rows: Sequence[Row]) -> int | None:
        """The most steps that a run of the default length should take, if the method needs only a few."""
        return None


class Method(nn.Module):
    """The trained weights, and how they change what the backbone writes. Its `state_dict()` is what is saved."""

    name: ClassVar[str]
    description: ClassVar[str]  # opens the model card, in Markdown
    settings: ClassVar[dict[str, Setting]]
    roles: ClassVar[tuple[str, ...]] = ("backbone",)  # the frozen models that it needs
    learning_rate: ClassVar[float] = 5e-5
    grpo_rate_multiplier: ClassVar[float] = GRPO_MULTIPLIER  # of that rate in `grpo`, for weights in no known units
    gains_by_examples: ClassVar[bool] = True  # whether a run may choose worked examples, and a frame, unasked
    needs_slots: ClassVar[bool] = True  # whether a prompt without any is a mistake
    num_markers: ClassVar[int] = 0  # slots that hold no thought
    tunes_backbone: ClassVar[bool] = False  # so it needs the backbone's layers on this machine
    has_curriculum: ClassVar[bool] = False
    reads_in_batches: ClassVar[bool] = False  # whether `thoughts` is much faster for many questions at once
    takes_encoder: ClassVar[bool] = False  # as its assistant
    auto_class: ClassVar[str] = "AutoModel"  # for the model card's example
    plan_class: ClassVar[type[MethodPlan]] = MethodPlan
    reads_earlier_turns = False

    def __init__(self, config: SoftCoTConfig, frozen: FrozenModels) -> None:
        super().__init__()
        assert config.hidden_size
        self.config, self.frozen, self.layout, self.width = config, frozen, frozen.layout, config.hidden_size
        self.cached_prompts: dict[tuple[torch.dtype, torch.device], Prompts] = {}
        self.assigned_shapes: dict[str, torch.Size] = {}  # of the stored weights in a part that the user has assigned
        self.question_noise: Tensor | None = None  # its standard deviation, which applies in training mode
        self.frame: Frame | None = None
        self.thought_multiplier = FRAME_MULTIPLIER if config.tune_frame else 1  # of the thoughts' learning rate
        if config.tune_frame:
            self.frame = Frame(self.layout, self.width, FRAME_MULTIPLIER * GAIN * frozen.embedding_size())

    # What can be told from a config, before any model is loaded.

    @classmethod
    def check_config(cls, config: SoftCoTConfig) -> None:
        for name, setting in cls.settings.items():
            setting.check(name, getattr(config, name))
        check_num_thoughts(config.num_thoughts)

    @classmethod
    def predicts_replies(cls, config: SoftCoTConfig) -> bool:
        """Whether the thoughts hold a prediction of the reply, so that the model cannot do without its assistant."""
        return False

    @classmethod
    def stored_values(cls, config: SoftCoTConfig) -> list[str]:
        """The fields of which it stores values from the training rows. They are not published unless that is asked."""
        return []

    # Answering.

    @property
    def language_model(self) -> PreTrainedModel:
        """The model that reads the prompt and writes the reply."""
        return self.frozen.backbone

    @property
    def judges_replies(self) -> bool:
        """Whether it has a `confidence` of its own."""
        return False

    def question(self, text: str, earlier_turns: Turns = ()) -> Question:
        """A question as this method would read it from a prompt."""
        earlier = self.layout.earlier_as_in_prompt(earlier_turns) if self.reads_earlier_turns else ""
        return Question(self.layout.as_in_prompt(text), earlier=earlier)

    def thoughts(self, questions: Sequence[Question], count: int) -> Tensor:
        """`[len(questions), sets, count, hidden]`. Chain i of a question reads its set i mod `config.num_sets`."""
        raise ValueError(f"{self.name} has no thoughts, so its prompts take no slots. Leave out num_thoughts.")

    def check(self, question: Question, count: int) -> None:
        """Raise now if `thoughts` would raise later."""

    def count_slots(self, questions: Sequence[Question], count: int) -> Sequence[Question]:
        """Give the questions back, each with the `slots` that it needs if `count` are too few."""
        return questions

    def confidence(self, question: Question, reply: str) -> float | None:
        """The chance that a reply is right, for a method that `judges_replies`."""
        return None

    def shared_length(self, rows: Sequence[list[int]]) -> int:
        """Count the leading tokens whose embeddings are the same in all these unpadded rows."""
        start = common_start(rows)
        length = start.index(self.layout.slot_id) if self.layout.slot_id in start else len(start)
        first, *others = map(self.layout.frame_places, rows) if self.frame else [{}]
        return min([length, *(place for other in others for place, _ in first.items() ^ other.items())])

    # Training.

    @classmethod
    def reason_to_choose(cls, rows: Sequence[Row], kind: str, recipe: str, is_open: Collection[str]) -> str | None:
        """For one of `SPECIAL_PROJECTORS`, why it should be the default for these rows, or None if it should not."""
        return None

    def grpo_rate_multipliers(self) -> list[float]:
        """One for each trained weight. Those in the embeddings' units take the same step, whatever gain was stored."""
        gain = GRPO_MULTIPLIER * GAIN * float(self.frozen.embedding_size())
        parts = (part for part in self.children() if isinstance(part, Frame | Vectors | ScaledProjector))
        known = {id(weight): gain / float(part.gain) for part in parts for weight in part.parameters()}
        return [known.get(id(own), self.grpo_rate_multiplier) for own in self.parameters() if own.requires_grad]

    def calibrate(self) -> None:
        """Set the first weights, in units that suit the frozen models."""

    def fit_start(self, questions: Sequence[str], thoughts: Tensor | None) -> None:
        """Fit the first weights to the training questions, and start near their `thoughts` if those are given."""

    def ignore_assistant(self, thoughts: Tensor) -> bool:
        """Change the weights to give these thoughts, `[slots, hidden]`, for every question. False if they cannot."""
        return False

    def read_ahead(self, questions: Sequence[str], count: int, progress: bool = False) -> None:
        """Compute now, for questions that will be trained on, whatever stays the same in every epoch."""

    def check_examples(self, examples: Iterable[Mapping[str, Any]], given_settings: Collection[str]) -> None:
        """Raise, as a `Trainer` starts, if the method is not ready to learn these."""

    def curriculum(self, answer: str | None, rationale: str | None) -> list[tuple[int | None, str | None]]:
        """For each stage of training, the number of thoughts (None for the model's own) and the rationale."""
        return [(None, rationale)]

    def training_texts(
        self, question: str, answer: str | None, rationale: str | None, earlier_turns: Turns, end: int | None = None
    ) -> list[ExampleText]:
        """A row's example for each stage, as text. `end` is as for `example_text`."""
        stages, shared = self.curriculum(answer, rationale), (earlier_turns, self.config.kind, end)
        return [example_text(self.layout.tokenizer, question, answer, text, count, *shared) for count, text in stages]

    def thoughts_and_penalty(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """The thoughts for a call of `forward`, `[batch, count, hidden]`, and any term that is added to the loss."""
        return self.thoughts(inputs.questions, inputs.count)[:, 0], None

    @torch.compiler.disable
    def fast_loss(self, inputs: Inputs, embeds: Tensor) -> Tensor | None:
        """The backbone's next-token loss by the engine's faster way, or None if the backbone cannot take that."""
        if inputs.labels is None or not can_pack(model := self.language_model):
            return None
        # With no tuned frame, the embeddings before the first slot are the tokens' own, and need no gradient.
        first_trained = self.layout.slot_id if inputs.count and not self.frame else None
        cached = self.cached_prompts.get((model.dtype, embeds.device))
        batch = embeds, inputs.input_ids, inputs.mask, inputs.labels
        shared = self.shared_length(unpadded(inputs.input_ids, inputs.mask))
        model = self.frozen.quantized(model)
        return packed_loss(model, *batch, first_trained, inputs.num_items, inputs.row_weights, cached, shared)

    def cache_prompts(self, rows: list[list[int]], budget_bytes: int) -> None:
        """Keep what no step changes of these rows, which have slots, in place of what was kept before."""
        self.cached_prompts, model, slot_id = {}, self.language_model, self.layout.slot_id
        if rows and not self.tunes_backbone:
            self.read_ahead([self.layout.questions([ids])[0][0] for ids in rows], rows[0].count(slot_id))
            if input_device(model).type == "cpu" and can_pack(model) and not self.frame:
                starts = [ids[: ids.index(slot_id)] for ids in rows]
                prompts = cache_prompts(self.frozen.quantized(model), starts, budget_bytes)
                self.cached_prompts[model.dtype, input_device(model)] = prompts

    # Saving.

    def check_parts(self) -> None:
        """Raise if a part has been changed in a way that saving and loading would lose."""
        if self.frame:
            self.frame.check_tokens(self.frame.tokens)

    def save_extra_files(self, folder: Path) -> None:
        """Write what other libraries need to load the model."""

    def train(self, mode: bool = True) -> Self:
        return set_training_mode(self, mode)


# A projector that reads the assistant in a way of its own has a class of its own, which stands in for its method's.
SPECIAL_PROJECTORS: dict[str, type[Method]] = {}


def weight_shapes(module: nn.Module, prefix: str = "") -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in module.state_dict(prefix=prefix).items()}


def set_training_mode(module: Module, mode: bool) -> Module:
    """`nn.Module.train`, except that language models stay in eval mode, so that their dropout stays off."""
    module.training = mode
    for part in module.children():
        if not isinstance(part, PreTrainedModel):
            part.train(mode)
        elif part.training:
            part.eval()
    return module
