"""Group-relative policy optimisation (Shao et al., 2024) on the scorer's marks, from the best written instruction."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import load_file
from transformers import TrainingArguments

from ...checkpoints.config import read_config
from ...data.rows import Row
from ...data.splits import row_key, sample_rows
from ...methods.interface import Method
from ...methods.tokenized_rows import Rows, tokenize_rows
from ...prompting.examples import Example
from ...prompting.texts import REASONING_INSTRUCTIONS, THOUGHT_WORDS
from ..arguments import GRPO_ROUNDS, TrainingOptions
from ..instructions import TRIAL_ROWS, TRIAL_SHARE, best_instruction
from ..policy_trainer import PolicyTrainer, round_file
from ..time_limit import Workload, answers_in_time
from ..trainer import ProjectorTrainer
from ..verifier import MOST_CHAINS, Marked, find_verifier
from .recipe import Recipe

_MOST_ROUNDS = 1000  # of a run that ends when its time is up
_FIT_QUESTIONS = 256


class GRPO(Recipe):
    """Make the chains that beat the others of their question more likely."""

    name = "grpo"
    option_names = (
        "length_penalty",
        "max_new_tokens",
        "temperature",
        "questions_per_round",
        "updates_per_round",
        "max_kl",
    )
    model_settings: ClassVar = {"tune_frame": True, "thought_words": THOUGHT_WORDS, "projector_init": "fitted"}
    reads_ahead, checks_assistant = False, True

    @classmethod
    def suits(cls, rows: Sequence[Row], method: type[Method]) -> str | None:
        if "num_sets" in method.settings:
            return None
        return "the answers have to be worked out, which the backbone learns best from its own marked chains"

    @classmethod
    def rows_in_step(cls, args: TrainingArguments, options: TrainingOptions) -> int:
        return options.questions_per_round * options.group_size

    def prepare(self) -> None:
        args = self.args
        if self.model.config.num_sets > 1:
            raise ValueError("grpo trains one set of thoughts. For softcot++, use gold or self-distill.")
        if self.options.group_size < 2:
            raise ValueError("grpo compares a question's chains, so num_samples must be at least 2.")
        if args.label_smoothing_factor or args.deepspeed:
            raise ValueError(f"grpo cannot use {'DeepSpeed' if args.deepspeed else 'label_smoothing_factor'}.")
        self.token_cost = self.options.token_cost
        self.in_round = min(self.options.questions_per_round, len(self.rows))
        if getattr(args, "has_default_length", False):
            args.max_steps = _MOST_ROUNDS if self.options.train_minutes else GRPO_ROUNDS
        elif args.max_steps <= 0:
            args.max_steps = ceil(args.num_train_epochs * len(self.rows) / self.in_round)
        self.chooses_instruction = "instruction" in self.model.open_settings

    def settings(self) -> dict[str, Any]:
        return {"num_samples": self.options.group_size} | super().settings()

    def chosen_settings(self) -> list[str]:
        return [] if "instruction" in self.model.given_settings else ["instruction"]

    def workload(self) -> Workload:
        trials = len(REASONING_INSTRUCTIONS) * self._trial_rows() * self.chooses_instruction
        examples, size = [examples[-1] for examples in self.examples], self.options.group_size
        return Workload(examples, sampled_chains=trials, groups_in_step=self.in_round, group_size=size)

    def settle_prompt(self, checkpoint: str | None) -> None:
        self.model.config.sampling_temperature = self.options.temperature
        if not self.chooses_instruction:
            return
        if checkpoint:
            return self.model.fill_in(instruction=read_config(checkpoint, {}, {}).instruction)
        count = self._trial_rows()
        if minutes := self.options.train_minutes:
            seconds = 60 * minutes * TRIAL_SHARE / len(REASONING_INSTRUCTIONS)
            count = min(count, answers_in_time(self.model, self.workload(), self.options, seconds))
        rows, folder = sample_rows(self.rows, count), Path(self.options.samples_dir or self._samples).expanduser()
        best = best_instruction(self.sampler, rows, folder / "instructions", self.args.should_log)
        self.model.fill_in(instruction=best)

    def held_out(self, data: Rows) -> list[list[Example]]:
        return tokenize_rows(self.model, data.rows, False).examples if data.rows else []  # with the instruction

    def start(self) -> None:
        self.model.method.fit_start([row["question"] for row in sample_rows(self.rows, _FIT_QUESTIONS)], None)

    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        """A round chooses its own rows, so these only count the steps. An epoch has as many as a pass over the rows."""
        return [self.examples[0][0]] * (ceil(len(self.rows) / self.in_round) * self.args.world_size)

    def trainer(self, args: TrainingArguments, **parts: Any) -> ProjectorTrainer:
        return PolicyTrainer(self.sampler, self.rows, args, **parts)

    def finish(self, kept_step: int) -> dict[str, Any]:
        """Fit the verifier to the rounds that were sampled nearest to the kept weights."""
        if not self.options.verifier or not self.args.should_save:
            return {}
        paths = {int(path.stem): path for path in round_file(self.args.output_dir, 0).parent.glob("*.safetensors")}
        rounds: list[Marked] = []
        for number in sorted(paths, key=lambda number: (abs(number - kept_step), number)):
            marked = load_file(paths[number])
            if sum(own["scores"].numel() for own in rounds) >= MOST_CHAINS:
                break
            if marked["scores"].shape[1] == self.options.group_size:  # a run may have been resumed with another
                rounds.append(marked)
        marked = {name: torch.cat([own[name] for own in rounds]) for name in rounds[0]} if rounds else {}
        nearest = sum(len(own["rows"]) for own in rounds[: ceil(len(rounds) / 2)])
        finding = find_verifier(marked, list(map(row_key, self.rows)), nearest)
        self.model.verifier = finding.verifier
        return {"verifier": finding.text}

    @property
    def _samples(self) -> Path:
        return Path(self.args.output_dir, "_samples")

    def _trial_rows(self) -> int:
        chains = self.args.max_steps * self.in_round * self.options.group_size
        return min(TRIAL_ROWS, len(self.rows), ceil(TRIAL_SHARE * chains / len(REASONING_INSTRUCTIONS)))
