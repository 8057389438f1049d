"""What each recipe trains on. A run is a series of stages, each with a `Trainer` of its own."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from transformers import Trainer, TrainingArguments

from ..answers import same_answer
from ..evaluation.verdict import BASELINE
from ..modeling_softcot import SoftCoTForCausalLM
from ..processing.examples import Example, tokenize_example
from ..processing.reader import context_length
from ..results import ResultFolder
from ..tasks.rows import Row
from .answering import GivenRows, answer
from .arguments import RecipeOptions
from .grpo import GroupTrainer

_FEW_QUESTIONS, _FEW_SHARE = 100, 0.1  # a rule of thumb, not a measured limit


@dataclass
class Recipe:
    model: SoftCoTForCausalLM
    name: str  # of the data
    rows: Sequence[Row]
    examples: Sequence[list[Example]]  # each row's, with the gold reply, for each stage of the method's curriculum
    args: TrainingArguments
    options: RecipeOptions

    settings: ClassVar[tuple[str, ...]] = ()  # the options that decide what is learned

    def __post_init__(self) -> None:
        """Refuse what the recipe cannot train."""

    @property
    def stages(self) -> int:
        return 1

    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        """Unless `resuming` from within the stage, the model is as the stage before left it."""
        raise NotImplementedError

    def trainer(self, args: TrainingArguments, **parts: Any) -> Trainer:
        return Trainer(self.model, args, **parts)

    def _refuse_curriculum(self) -> None:
        if len(self.examples[0]) > 1:
            raise ValueError(f"{self.model.config.method} has a curriculum of rationales, so it needs --recipe gold.")


class Gold(Recipe):
    """The paper's: imitate the data's rationales."""

    def __post_init__(self) -> None:
        if not any(row["rationale"] for row in self.rows):
            warnings.warn(
                "No row has a rationale, so the backbone learns to answer without reasoning, which often lowers "
                "accuracy. If the rationales' column has another name, give --rationale-column.",
                stacklevel=4,
            )

    @property
    def stages(self) -> int:
        return len(self.examples[0])

    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        return [examples[stage] for examples in self.examples]


class SelfDistill(Recipe):
    """Imitate sampled chains that finished with the right answer: the bare backbone's, then the trained model's."""

    settings = ("num_samples", "temperature", "keep", "rounds", "max_new_tokens")

    def __post_init__(self) -> None:
        self._refuse_curriculum()

    @property
    def stages(self) -> int:
        return self.options.rounds

    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        samples = {sample["id"]: sample for sample in self._samples(stage, resuming).samples()}
        chosen = [self._examples(row, samples[row["id"]]["chains"]) for row in self.rows]
        usable, facts = sum(map(bool, chosen)), self.model.config.training
        said = f"{usable} of {len(self.rows)} questions gave a chain that finished with the right answer"
        remedy = "Raise --num-samples or --max-new-tokens, or give more or easier questions, or a stronger backbone."
        if not usable:
            raise ValueError(f"{said}, so there is nothing to learn from. {remedy}")
        if usable < max(_FEW_QUESTIONS, _FEW_SHARE * len(self.rows)):
            warnings.warn(f"Only {said}. That is probably too few to learn from. {remedy}", stacklevel=2)
        assert facts is not None
        facts["usable_rows"] = usable
        return [example for examples in chosen for example in examples]

    def _samples(self, stage: int, resuming: bool) -> ResultFolder:
        folder = Path(self.args.output_dir, "_samples", f"round-{stage + 1}")
        if stage and resuming:  # the weights that wrote them are gone
            if not folder.is_dir():
                raise FileNotFoundError(f"This round was trained on the samples in {folder}, which is not there.")
            return ResultFolder(folder)
        options = self.options.decoding() | {"progress": not self.args.disable_tqdm, "seeds": [self.args.seed + stage]}
        options |= {"num_chains": self.options.num_samples, "temperature": self.options.temperature, "do_sample": True}
        rows = GivenRows(self.name, given=self.rows)
        if stage:
            return answer(self.model, rows, self.model.config.method, folder, **options)
        # N has no effect here, and is fixed so that runs with any N can share the samples.
        shared = Path(self.options.samples_dir or folder).expanduser()
        return answer(self.model, rows, BASELINE, shared, num_thoughts=1, **options)

    def _examples(self, row: Row, chains: list[dict[str, Any]]) -> list[Example]:
        right = [c for c in chains if not c["truncated"] and same_answer(c["answer"], row["answer"], row["kind"])]
        texts = dict.fromkeys(chain["text"] for chain in sorted(right, key=lambda chain: chain["tokens"]))
        examples = [tokenize_example(self.model.tokenizer, row["question"], None, text) for text in texts]
        limit = context_length(self.model.backbone.config)  # which a chain written without slots may now pass
        examples = [example for example in examples if not limit or len(example["input_ids"]) <= limit]
        return examples[:1] if self.options.keep == "shortest" else examples


class GRPO(Recipe):
    """Make the chains that beat the others of their question more likely."""

    settings = ("num_samples", "length_penalty", "max_new_tokens")

    def __post_init__(self) -> None:
        self._refuse_curriculum()
        if self.model.config.num_sets > 1:
            raise ValueError("grpo trains one set of thoughts. For softcot++, use gold or self-distill.")
        if self.options.num_samples < 2:
            raise ValueError("grpo compares a question's chains, so num_samples must be at least 2.")

    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        return [examples[0] | {"row": index} for index, examples in enumerate(self.examples)]

    def trainer(self, args: TrainingArguments, **parts: Any) -> Trainer:
        return GroupTrainer(self.model, args, self.rows, self.options, **parts)
