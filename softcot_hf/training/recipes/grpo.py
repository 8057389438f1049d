"""Group-relative policy optimisation (Shao et al., 2024) on the scorer's rewards."""

from collections.abc import Sequence
from math import ceil
from typing import Any, ClassVar

from transformers import TrainingArguments

from ...checkpoints.model_folder import read_verifier
from ...data.rows import Row
from ...data.splits import MAX_VALIDATION_ROWS
from ...methods.interface import FRAME_SETTINGS, Method
from ..arguments import GRPO_ROUNDS, TrainingOptions
from ..groups import sample_groups
from ..policy_trainer import FEWEST_QUESTIONS, PolicyTrainer, guessed_seconds_per_question
from ..time_limit import TimeLimit
from ..verifier import StoredRounds
from .recipe import Recipe

_MOST_ROUNDS = 1000  # of a run that ends when its time is up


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
    model_settings: ClassVar = FRAME_SETTINGS
    learns_by_reward = True

    @classmethod
    def suits(cls, rows: Sequence[Row], method: type[Method]) -> str | None:
        if "num_sets" in method.settings:
            return None
        return "the answers have to be worked out, which the backbone learns best from its own scored chains"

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
        self.in_round = min(self.options.questions_per_round, len(self.rows))
        self.model.config.sampling_temperature = self.options.temperature

    def settings(self) -> dict[str, Any]:
        return {"num_samples": self.options.group_size} | super().settings()

    def steps(self, examples: int) -> int:
        args = self.args
        if getattr(args, "has_default_length", False):
            return _MOST_ROUNDS if self.options.train_minutes else GRPO_ROUNDS
        return args.max_steps if args.max_steps > 0 else ceil(args.num_train_epochs * examples / self.in_round)

    def least_seconds(self) -> float:
        return min(FEWEST_QUESTIONS, self.in_round) * guessed_seconds_per_question(self.sampler)

    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        return self.rows

    def trainer(self, args: TrainingArguments, limit: TimeLimit | None, **parts: Any) -> PolicyTrainer:
        rounds = StoredRounds(self.own_samples / "rounds", self.folder.identity, self.rows, self.sampler.scorers)
        self._trainer = PolicyTrainer(self.sampler, self.folder, rounds, limit, args, **parts)
        return self._trainer

    def finish(self, kept_step: int, held_out: Sequence[Row]) -> None:
        """Fit the verifier to the rounds nearest to the kept weights, and calibrate it on the held-out rows."""
        if not self.options.verifier:
            return
        saved = read_verifier(str(self.folder.path), {}, None)
        if saved and saved[1] == self.model.weights_fingerprint() and self._trainer.stored_rounds.are_missing():
            self.model.verifier, self.facts["verifier"] = saved[0], "The verifier is the one that these weights had."
            return
        solver, most = self._trainer.solver, self._trainer.questions_in_time_left(MAX_VALIDATION_ROWS)
        chosen = range(min(len(held_out), most) if solver.wants_states else 0)
        groups = sample_groups(self.model, solver, self.sampler.scorers, held_out, chosen, self.args.seed)
        if self.args.should_save:
            finding = self._trainer.stored_rounds.fit(self._trainer.state.global_step, kept_step, groups)
            self.model.verifier, self.facts["verifier"] = finding.verifier, finding.text
