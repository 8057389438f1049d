"""What each recipe trains on. A run is a series of stages, each with a `Trainer` of its own."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import Trainer, TrainingArguments

from ..answers import same_answer
from ..evaluation.verdict import BASELINE
from ..modeling_softcot import SoftCoTForCausalLM
from ..processing.examples import IGNORED, Example, tokenize_example
from ..processing.reader import context_length
from ..processing.template import encode
from ..prompts import ANSWER_PLACEHOLDER
from ..results import ResultFolder
from ..tasks.rows import Row
from .answering import GivenRows, answer
from .arguments import RecipeOptions
from .clock import Clock
from .equations import MAX_NUMBERS, find_equations, operations
from .general import general_examples, general_questions
from .grpo import GroupTrainer

_FEW_QUESTIONS, _FEW_SHARE = 100, 0.1  # a rule of thumb, not a measured limit
_REPLY_TOKENS = 150  # a guess at the bare backbone's, for the time left
_FIT_STATES = 16384  # which bounds the memory of the fit
_MOST = 2 / 3  # where equations fit fewer rows, the problems need more steps than they teach


@dataclass
class Recipe:
    model: SoftCoTForCausalLM
    name: str  # of the data
    rows: Sequence[Row]
    examples: Sequence[list[Example]]  # each row's, with the gold reply, for each stage of the method's curriculum
    args: TrainingArguments
    options: RecipeOptions
    clock: Clock = field(default_factory=Clock)

    model_settings: ClassVar[dict[str, Any]] = {}  # for `from_models`: what `softcot train` uses unless told
    usable: ClassVar[str] = ""  # what a row needs, if some are left out
    settings: ClassVar[tuple[str, ...]] = ()  # the options that decide what is learned

    def __post_init__(self) -> None:
        """Refuse what the recipe cannot train."""

    @property
    def stages(self) -> int:
        return 1

    def taught(self) -> list[int]:
        """The rows that may be trained on."""
        return list(range(len(self.rows)))

    def questions(self) -> list[str]:
        """All that may be trained on."""
        return [self.rows[i]["question"] for i in self.taught()]

    def held_out(self, rows: Sequence[Row], examples: list[list[Example]]) -> list[list[Example]]:
        """What the held-out loss is measured on, given those rows and their gold examples."""
        return examples

    def start(self) -> None:
        """Give an untrained model its first weights."""
        self.model.fit_start(self.questions()[: self._fit_size])

    @property
    def _fit_size(self) -> int:
        return _FIT_STATES // max(self.model.config.num_thoughts, 1)

    def tokens(self) -> dict[str, float]:
        """Rough counts for the time left: a `prompt`, a trained `reply`, a `bare` one, and a row's in a `step`."""
        labels = [self.examples[i][-1]["labels"] for i in self.taught()]
        prompt, reply = (
            fmean(row.count(IGNORED) for row in labels),
            fmean(len(row) - row.count(IGNORED) for row in labels),
        )
        bare = min(_REPLY_TOKENS, self.options.max_new_tokens)
        return self._tokens(prompt, reply, bare) | {"prompt": prompt, "bare": bare}

    def _tokens(self, prompt: float, reply: float, bare: float) -> dict[str, float]:
        return {"reply": reply, "step": prompt + 2 * reply}  # a backward pass costs as much again

    def steps(self, examples: int | None = None) -> int:
        """Of one stage."""
        args, examples = self.args, examples or len(self.questions())
        batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        return args.max_steps if args.max_steps > 0 else ceil(args.num_train_epochs * ceil(examples / batch))

    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        """Unless `resuming` from within the stage, the model is as the stage before left it."""
        raise NotImplementedError

    def trainer(self, args: TrainingArguments, **parts: Any) -> Trainer:
        return Trainer(self.model, args, **parts)

    def _check_usable(self, usable: int, remedy: str) -> None:
        said = f"{usable} of {len(self.rows)} questions {self.usable}"
        if not usable:
            raise ValueError(f"{said}, so there is nothing to learn from. {remedy}")
        if usable < max(_FEW_QUESTIONS, _FEW_SHARE * len(self.rows)):
            warnings.warn(f"Only {said}. That is probably too few to learn from. {remedy}", stacklevel=3)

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


class Equations(Recipe):
    """Imitate equations that lead from the question's numbers to its answer. The thoughts start as their operations."""

    usable = "had equations that lead to the answer"
    settings = ("general_share",)
    model_settings: ClassVar = {
        "assistant_instruction": "",
        "placeholder": ANSWER_PLACEHOLDER,
        "projector_init": "fitted",
        "thought_position": "reply",
    }

    def __post_init__(self) -> None:
        self._refuse_curriculum()
        self.found, self.examples = {}, list(self.examples)
        for i, row in enumerate(self.rows):
            if worked := self._worked(row):
                self.found[i], self.examples[i] = worked
        remedy = f"Give more word problems in English with 2 to {MAX_NUMBERS} numbers, or try --recipe self-distill."
        self._check_usable(len(self.found), remedy)

    def _worked(self, row: Row) -> tuple[str, list[Example]] | None:
        """The row's equations, and its example."""
        if row["kind"] != "number" or not (lines := find_equations(row["question"], row["answer"])):
            return None
        example = tokenize_example(self.model.tokenizer, row["question"], row["answer"], lines)
        limit = context_length(self.model.backbone.config)
        return (lines, [example]) if not limit or len(example["input_ids"]) <= limit else None

    def taught(self) -> list[int]:
        return list(self.found)

    def questions(self) -> list[str]:
        return super().questions() + self._general(len(self.found))

    def _general(self, rows: int) -> list[str]:
        return general_questions(round(self.options.general_share * rows))

    def start(self) -> None:
        rows = self.taught()[: self._fit_size]
        general, thoughts = self._general(len(rows)), self._first_thoughts(rows)
        pauses = self.model.pause().to(thoughts).expand(len(general), *thoughts.shape[1:])
        self.model.fit_start([self.rows[i]["question"] for i in rows] + general, torch.cat([thoughts, pauses]))

    def held_out(self, rows: Sequence[Row], examples: list[list[Example]]) -> list[list[Example]]:
        return [worked[1] for row in rows if (worked := self._worked(row))] or examples

    def _first_thoughts(self, rows: list[int]) -> Tensor:
        """The later half of the slots name the first operation, and the others the second."""
        count, ids = self.model.config.num_thoughts, []
        for i in rows:
            words = [*operations(self.found[i]), "only"][:2]
            first, second = (self._word(word) for word in words)
            ids.append([second] * (count // 2) + [first] * (count - count // 2))
        return self.model.embed(torch.tensor(ids, dtype=torch.long), None)

    def _word(self, word: str) -> int:
        """Its first token that is more than a space."""
        tokenizer = self.model.tokenizer
        return next(i for i in encode(tokenizer, f" {word}") if tokenizer.decode([i]).strip())

    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        assert self.model.config.training is not None
        self.model.config.training["usable_rows"] = len(self.found)
        count, folder = len(self._general(len(self.found))), Path(self.args.output_dir, "_samples", "general")
        general = general_examples(self.model, count, folder, resuming, **self.options.decoding(), progress=False)
        return [self.examples[i][0] for i in self.found] + general


class SelfDistill(Recipe):
    """Imitate sampled chains that finished with the right answer: the bare backbone's, then the trained model's."""

    usable = "gave a chain that finished with the right answer"
    settings = ("num_samples", "temperature", "keep", "rounds", "max_new_tokens")

    def __post_init__(self) -> None:
        self._refuse_curriculum()

    @property
    def stages(self) -> int:
        return self.options.rounds

    def _tokens(self, prompt: float, reply: float, bare: float) -> dict[str, float]:
        return super()._tokens(prompt, bare, bare) | {"sampling": prompt + self.options.num_samples * bare}

    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        with self.clock.part("sampling", len(self.rows) / self.args.world_size) as one_done:
            samples = {sample["id"]: sample for sample in self._samples(stage, resuming, one_done).samples()}
        chosen = [self._examples(row, samples[row["id"]]["chains"]) for row in self.rows]
        usable, facts = sum(map(bool, chosen)), self.model.config.training
        remedy = "Raise --num-samples or --max-new-tokens, or give more or easier questions, or a stronger backbone."
        self._check_usable(usable, remedy)
        assert facts is not None
        facts["usable_rows"] = usable
        return [example for examples in chosen for example in examples]

    def _samples(self, stage: int, resuming: bool, one_done: Callable[[int], None]) -> ResultFolder:
        folder = Path(self.args.output_dir, "_samples", f"round-{stage + 1}")
        if resuming and folder.is_dir() and (stage or not self.options.samples_dir):
            return ResultFolder(folder)
        if resuming and stage:  # the weights that wrote them are gone
            raise FileNotFoundError(f"This round was trained on the samples in {folder}, which is not there.")
        options = self.options.decoding() | {"progress": not self.args.disable_tqdm, "seeds": [self.args.seed + stage]}
        options |= {"num_chains": self.options.num_samples, "temperature": self.options.temperature, "do_sample": True}
        rows, options["on_answer"] = GivenRows(self.name, given=self.rows), one_done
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

    def _tokens(self, prompt: float, reply: float, bare: float) -> dict[str, float]:
        return {"reply": bare, "step": self.options.num_samples * (prompt + 3 * bare)}

    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        return [examples[0] | {"row": index} for index, examples in enumerate(self.examples)]

    def trainer(self, args: TrainingArguments, **parts: Any) -> Trainer:
        return GroupTrainer(self.model, args, self.rows, self.options, **parts)


RECIPE_CLASSES: dict[str, type[Recipe]] = {
    "gold": Gold,
    "equations": Equations,
    "self-distill": SelfDistill,
    "grpo": GRPO,
}


def default_recipe(rows: Sequence[Row], method: str) -> str:
    if method == "coconut" or any(row["rationale"] for row in rows):
        return "gold"
    found = sum(row["kind"] == "number" and bool(find_equations(row["question"], row["answer"])) for row in rows)
    return "equations" if found >= _MOST * len(rows) else "self-distill"
