"""What a run asks of a recipe. A recipe has one stage or several, each with a `Trainer` of its own."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import ceil, floor
from pathlib import Path
from typing import Any, ClassVar

from transformers import TrainingArguments

from ...data.rows import Row
from ...data.splits import sample_rows
from ...data.tokenizing import tokenize_example
from ...methods.interface import Method
from ...methods.tokenized_rows import Rows
from ...prompting.examples import Example
from ...prompting.reader import context_length
from ..arguments import TrainingOptions
from ..run_folder import SAMPLES_FOLDER, RunFolder
from ..sampling import Sampler
from ..time_limit import TimeLimit
from ..trainer import ProjectorTrainer

_FEW_QUESTIONS, _FEW_SHARE = 100, 0.1  # a rule of thumb, not a measured limit
_FIT_QUESTIONS = 256
_FIT_STATES = 16384  # which bounds the memory of the fit


class Recipe(ABC):
    """What a run trains on. `examples` holds each row's gold example for each stage of the method's curriculum.

    `first_stage` is the number of the run's stages that come before this recipe's, `most_steps` caps a stage of the
    default length, and `before_rewards` says that the next recipe learns by reward. A recipe reads the run's `args`,
    and never changes them.
    """

    name: ClassVar[str]
    model_settings: ClassVar[dict[str, Any]] = {}  # that it trains best with
    option_names: ClassVar[tuple[str, ...]] = ()  # the options that decide what it learns
    usable: ClassVar[str] = ""  # what a row needs, if some are left out
    imitates_gold: ClassVar[bool] = False  # so it needs answers, and the held-out loss measures what it trains
    follows_curriculum: ClassVar[bool] = False
    learns_by_reward: ClassVar[bool] = False  # so the run chooses its prompt, and validation penalises length too
    is_warm_up = False  # whether it takes the time that it needs, and ends early if it gains nothing

    def __init__(
        self,
        sampler: Sampler,
        data: Rows,
        folder: RunFolder,
        first_stage: int,
        most_steps: int | None,
        before_rewards: bool,
    ) -> None:
        self.model, self.sampler, self.options, self.args = sampler.model, sampler, sampler.options, folder.args
        self.rows, self.examples = data.rows, list(data.examples)
        self.folder, self.first_stage, self.most_steps, self.stages = folder, first_stage, most_steps, 1
        self.before_rewards = before_rewards
        self.own_samples = folder.path / SAMPLES_FOLDER
        self.shared_samples = Path(self.options.samples_dir or self.own_samples).expanduser()  # the bare backbone's
        self.facts: dict[str, Any] = {}  # for the model card
        if self.model.method.has_curriculum and not self.follows_curriculum:
            raise ValueError(f"{self.model.config.method} has a curriculum of rationales, so it needs --recipe gold.")
        if self.imitates_gold and not all(row["answer"] for row in self.rows):
            raise ValueError(f"{self.name} learns from answers, and some rows have none. Use grpo or self-distill.")
        self.prepare()

    @classmethod
    def suits(cls, rows: Sequence[Row], method: type[Method]) -> str | None:
        """Why this recipe should be the default for these rows, or None if it should not."""
        return None

    @classmethod
    def shared_chains(cls, rows: Sequence[Row]) -> float:
        """For each row, the chains that the bare backbone writes by default before training, which runs can share."""
        return 0

    @classmethod
    def rows_in_step(cls, args: TrainingArguments, options: TrainingOptions) -> int:
        """The examples that one process learns from in a step."""
        return args.train_batch_size * args.gradient_accumulation_steps

    def prepare(self) -> None:  # noqa: B027 (it is optional)
        """Look at the rows, and refuse what the recipe cannot train."""

    @abstractmethod
    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        """What a stage trains on. Unless `resuming` from within it, the model is as the stage before left it."""

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self.options, name) for name in self.option_names}

    def steps(self, examples: int) -> int:
        """The length of a stage that has this many examples."""
        args = self.args
        batches = (floor if args.dataloader_drop_last else ceil)(examples / (args.train_batch_size * args.world_size))
        in_epoch = max(ceil(batches / args.gradient_accumulation_steps), 1)
        steps = args.max_steps if args.max_steps > 0 else ceil(args.num_train_epochs * in_epoch)
        return min(steps, self.most_steps or steps)

    def least_seconds(self) -> float:
        """The time below which it is left out, if an earlier recipe has trained."""
        return 0

    def questions(self) -> list[str]:
        """All the questions that may be trained on."""
        return [row["question"] for row in self.rows]

    def held_out(self, data: Rows) -> list[list[Example]]:
        """What the held-out loss is measured on, given the held-out rows."""
        return data.examples

    def start(self) -> None:
        """Give an untrained model its first weights. Beside a frame the projector matters less, and a sample does."""
        if self.model.method.frame or self.learns_by_reward:
            self.model.method.fit_start([row["question"] for row in sample_rows(self.rows, _FIT_QUESTIONS)], None)
        else:
            self.model.method.fit_start(self.questions()[: self.fit_size], None)

    def finish(self, kept_step: int, held_out: Sequence[Row]) -> None:  # noqa: B027 (it is optional)
        """Add to the model whatever comes last, if this recipe ends the run. It has the weights of `kept_step`."""

    def trainer(self, args: TrainingArguments, limit: TimeLimit | None, **parts: Any) -> ProjectorTrainer:
        return ProjectorTrainer(self.model, args, **parts)

    def describe(self) -> list[str]:
        """Sentences on the rows that it learned from."""
        return [f"{self.facts['usable_rows']} of them {self.usable}."] if self.usable else []

    @property
    def fit_size(self) -> int:
        return _FIT_STATES // max(self.model.config.num_thoughts, 1)

    def fits(self, example: Example) -> bool:
        limit = context_length(self.model.backbone.config)
        return not limit or len(example["input_ids"]) <= limit

    def imitating(self, row: Row, chains: Sequence[str]) -> list[Example]:
        """An example for each of the chains that fits. One that was written without slots may not fit with them."""
        tokenizer, turns = self.model.tokenizer, row.get("earlier_turns") or ()
        examples = (tokenize_example(tokenizer, row["question"], None, chain, earlier_turns=turns) for chain in chains)
        return list(filter(self.fits, examples))

    def count_usable(self, usable: int, remedy: str) -> None:
        said = f"{usable} of {len(self.rows)} questions {self.usable}"
        if not usable:
            raise ValueError(f"{said}, so there is nothing to learn from. {remedy}")
        if usable < max(_FEW_QUESTIONS, _FEW_SHARE * len(self.rows)):
            if usable == len(self.rows):
                said, remedy = f"{usable} questions are left for training", "Give more rows."
            warnings.warn(f"Only {said}. That is probably too few to learn from. {remedy}", stacklevel=3)
        self.facts["usable_rows"] = usable
