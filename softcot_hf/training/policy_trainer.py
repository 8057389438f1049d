"""The `Trainer` of the recipe `grpo`. Each of its steps is a round: sample many chains, then take several updates."""

import copy
import sys
import warnings
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from math import ceil, isfinite, sqrt
from pathlib import Path
from random import Random
from statistics import fmean, pvariance
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainerControl, TrainingArguments

from ..checkpoints.hub import GRPO_STATE
from ..checkpoints.migrations import grpo_state_in_optimizer
from ..utils.storage import reading
from ..utils.terminal import say
from .arguments import GRPO_ROUNDS
from .divergence import DivergedError, StopIfDiverged
from .groups import Group, GroupAdvantages, group_rewards, group_solver, sample_groups, with_advantages
from .policy_update import Policy
from .run_folder import RunFolder
from .sampling import Sampler
from .time_limit import TimeLimit, now
from .trainer import CachePrompts, ProjectorTrainer
from .verifier import StoredRounds

_LARGEST_MULTIPLIER = 2  # of the learning rate, in a short run
_WINDOW = 3  # rounds, over which the best reward so far is averaged
_FALL = 3  # standard errors below that, at which the run goes back
_FEWEST_TO_JUDGE = 4  # questions. The rewards of fewer are often all equal, and would seem to have no error
_ROUNDS_IN_TIME, FEWEST_QUESTIONS = 25, 8  # with a time limit, rounds shrink so that this many fit
_FEWEST_ROUNDS = 4  # for the sake of these, they shrink further
_MOST_IDLE_ROUNDS = 3
# A stage in which fewer than this share of the first groups differ in reward has nothing to learn from.
_LEAST_USEFUL_SHARE, _GROUPS_TO_TELL = 0.05, 64


class NothingToLearnError(ValueError):
    """In the rounds so far, each question's chains had the same reward, or nearly each one's."""


@dataclass
class RoundsState:
    """What a round needs of the earlier ones. Every checkpoint has it, with the weights of the best rounds."""

    turns: list[int]  # for each row, the times that it was sampled. A group whose rewards were equal counts twice
    rate_multiplier: float = 1.0
    rewards: list[tuple[float, float]] = field(default_factory=list)  # the last rounds' means, and their variances
    best: dict[str, float] | None = None  # the best `mean` of those, its `variance`, its `rounds` and its `step`
    seconds_per_question: float | None = None
    idle_rounds: int | None = 0  # so far, or None once enough groups' rewards have differed
    idle_cause: str = ""  # of the last of those
    groups: int = 0  # in those rounds
    useful_groups: int = 0  # whose rewards differed

    @property
    def are_idle(self) -> bool:
        return bool(self.idle_rounds) and (not self.useful_groups or self.groups >= _GROUPS_TO_TELL)


def guessed_seconds_per_question(sampler: Sampler) -> float:
    """Before any round. A group shares its prompt, and learning from it takes about as long as writing it."""
    return 1.5 * sampler.options.group_size * sampler.seconds_per_answer


class PolicyTrainer(ProjectorTrainer):
    """The stock loop keeps the schedule, the logs and the checkpoints. It finds no gradients left to step on."""

    def __init__(
        self,
        sampler: Sampler,
        folder: RunFolder,
        stored_rounds: StoredRounds,
        limit: TimeLimit | None,
        args: TrainingArguments,
        **parts: Any,
    ) -> None:
        model, options, own = sampler.model, sampler.options, copy.copy(args)
        own.gradient_accumulation_steps = 1
        own.fp16, own.mixed_precision = False, "no"  # the backbone runs in its own dtype, and no loss is scaled
        super().__init__(model, own, **parts)
        for callback in (StopIfDiverged, CachePrompts):
            self.remove_callback(callback)
        self.rows, self.options, self.scorers = self.train_dataset, options, sampler.scorers
        self.folder, self.stored_rounds, self.limit = folder, stored_rounds, limit
        self.solver = group_solver(model, options.group_size, options.temperature, **options.decoding())
        self.policy = Policy(model, self.rows, options.temperature, args.per_device_train_batch_size)
        self.rounds, self.best_weights = RoundsState([0] * len(self.rows)), self.policy.copy_weights()
        self.rounds.seconds_per_question = guessed_seconds_per_question(sampler) or None
        self._figures: dict[str, list[float]] = defaultdict(list)  # since the last log

    @property
    def awaits_verdict(self) -> bool:
        return super().awaits_verdict or self.rounds.are_idle

    def get_train_dataloader(self) -> DataLoader[Any]:
        """A batch is a round's row numbers, chosen when it is due. Every process gets them all."""
        rounds: Any = range(ceil(len(self.rows) / self.options.questions_per_round))
        return DataLoader(rounds, collate_fn=lambda _: {"rows": self._choose_rows()})

    def train(self, resume_from_checkpoint: str | None = None, **kwargs: Any) -> Any:
        if resume_from_checkpoint:
            self._load_rounds(Path(resume_from_checkpoint))
        output = super().train(resume_from_checkpoint, **kwargs)
        self._raise_if_idle()
        return output

    def load_finished(self, checkpoint: Path) -> None:
        super().load_finished(checkpoint)
        self._load_rounds(checkpoint)
        self._raise_if_idle()

    def _load_rounds(self, checkpoint: Path) -> None:
        path = checkpoint / GRPO_STATE
        if stored := self.folder.load(path) if path.exists() else grpo_state_in_optimizer(checkpoint, len(self.rows)):
            weights, state = stored
            with reading(path):
                self.best_weights = [weights[str(number)] for number in range(len(weights))]
                self.rounds = RoundsState(**state)
        if self.scorers.function:  # it, or anything that it calls, may have been edited since those rewards
            self.rounds.rewards, self.rounds.best = [], None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if output_dir and _internal_call:  # for a checkpoint
            weights = {str(number): weight for number, weight in enumerate(self.best_weights)}
            self.folder.save(Path(output_dir, GRPO_STATE), weights, asdict(self.rounds))

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        start, step, chosen = now(), self.state.global_step, inputs["rows"]
        if function := self.scorers.function:  # what trl gives a reward function
            function.extras |= {"trainer_state": self.state, "log_metric": self._add_figure}
        parts = self.model.eval(), self.solver, self.scorers, self.rows, chosen, (self.args.seed, step)
        groups = sample_groups(*parts, lambda share: self.bar.move_to(step + share / 2))
        if not groups:
            raise ValueError("Every question of this round is too long for the backbone, with the instruction.")
        if self.options.verifier and self.args.should_save:
            self.stored_rounds.save(step, groups)
        rewards = group_rewards(groups, self.options.token_cost)
        differing = with_advantages(groups, rewards)
        self._count_turns(chosen, groups, differing)
        if means := _means(rewards):
            self._add_figure("reward", fmean(means))
            self._add_figure("score", fmean(_means([group.scores for group in groups])))
        self._add_figure("groups_that_teach", len(differing) / len(groups))
        self._add_figure("tokens", fmean(len(chain) for group in groups for chain in group.tokens))
        loss = 0.0 if not means or self._goes_back(means) or not differing else self._learn(differing)
        self.rounds.seconds_per_question = (now() - start) / len(chosen)
        return torch.tensor(loss, device=self.args.device)

    def questions_in_time_left(self, most: int) -> int:
        """For how many questions groups can still be sampled, which takes half the time of a round."""
        if not self.limit or not (seconds := self.rounds.seconds_per_question):
            return most
        return min(most, self.options.questions_per_round, int(2 * self.limit.spare / seconds))

    def _add_figure(self, name: str, value: float) -> None:
        self._figures[name].append(value)

    def _choose_rows(self) -> list[int]:
        """Those that have had the fewest turns."""
        count, seconds = self.options.questions_per_round, self.rounds.seconds_per_question
        if self.limit:
            fitting = int(self.limit.for_stage / _ROUNDS_IN_TIME / seconds) if seconds else 0
            count = min(count, max(FEWEST_QUESTIONS, fitting))
            if seconds:
                most_seconds = self.limit.for_stage * min(1 / _FEWEST_ROUNDS, 1 - self.limit.used)
                count = min(count, max(int(most_seconds / seconds), 1))
        order = Random(f"{self.args.seed} {self.state.global_step}").sample(range(len(self.rows)), len(self.rows))
        return sorted(order, key=self.rounds.turns.__getitem__)[:count]

    def _count_turns(self, chosen: list[int], groups: list[Group], differing: list[GroupAdvantages]) -> None:
        """Skip a row whose rewards were equal for one pass, and raise if nearly every row's have been so."""
        rounds, useful = self.rounds, {own.group.row for own in differing}
        for row in chosen:
            rounds.turns[row] += 1 if row in useful else 2
        if rounds.idle_rounds is not None:
            rounds.groups, rounds.useful_groups = rounds.groups + len(groups), rounds.useful_groups + len(useful)
            is_enough = rounds.useful_groups >= _LEAST_USEFUL_SHARE * max(rounds.groups, _GROUPS_TO_TELL)
            rounds.idle_rounds = None if is_enough else rounds.idle_rounds + 1
        rounds.idle_cause = self._idle_cause(groups) if rounds.idle_rounds else ""
        if (rounds.idle_rounds or 0) >= _MOST_IDLE_ROUNDS and rounds.groups >= min(len(self.rows), FEWEST_QUESTIONS):
            self._raise_if_idle()

    def _idle_cause(self, groups: list[Group]) -> str:
        if all(score is None for group in groups for score in group.scores):
            return "the scorer gave every chain None. Check the scorer."
        remedy = (
            "Check the answers and the scorer, give easier questions or a stronger backbone, or add worked solutions "
            "to imitate. examples/write_solutions.py has a larger model write those."
        )
        if all(right for group in groups for right in group.correct):
            remedy = "They were all right, so only harder rows could teach the model more."
        if (cut_off := fmean(cut for group in groups for cut in group.cut_off)) > 0.5:
            remedy = f"{cut_off:.0%} of them were cut off at {self.options.token_limit} tokens: raise --max-new-tokens."
        which = "nearly every" if self.rounds.useful_groups else "each"
        return f"the chains of {which} question all had the same reward. {remedy}"

    def _raise_if_idle(self) -> None:
        """End the stage with the cause, if its rounds had next to nothing to learn from."""
        if self.rounds.are_idle and (count := self.rounds.idle_rounds):
            self.state.max_steps, rounds = self.state.global_step, f"{count} rounds" if count > 1 else "1 round"
            raise NothingToLearnError(f"grpo has nothing to learn from: in {rounds}, {self.rounds.idle_cause}")

    def _goes_back(self, rewards: list[float]) -> bool:
        """If the questions' rewards are clearly below the best so far, take those weights again, and smaller steps."""
        if len(rewards) < _FEWEST_TO_JUDGE:
            return False
        rounds, best, mean, variance = self.rounds, self.rounds.best, fmean(rewards), pvariance(rewards) / len(rewards)
        if best and best["mean"] - mean > _FALL * sqrt(best["variance"] + variance):
            self.policy.set_weights(self.best_weights)
            self.optimizer.state.clear()  # whose momentum led there
            rounds.rate_multiplier, rounds.rewards, rounds.best = rounds.rate_multiplier / 2, [], None
            fall = f"The reward fell from {best['mean']:.2f} to {mean:.2f}"
            say(f"{fall}: going back to the weights of step {best['step']}, at half the rate.", sys.stderr)
            return True
        rounds.rewards = recent = [*rounds.rewards, (mean, variance)][-_WINDOW:]
        means, variances = zip(*recent, strict=True)
        if not best or best["rounds"] < len(recent) or fmean(means) >= best["mean"]:
            found = {"mean": fmean(means), "variance": fmean(variances) / len(recent), "rounds": len(recent)}
            rounds.best, self.best_weights = found | {"step": self.state.global_step}, self.policy.copy_weights()
        return False

    def _learn(self, groups: list[GroupAdvantages]) -> float:
        count, policy, losses = min(self.options.updates_per_round, len(groups)), self.policy, []
        parts = [groups[number::count] for number in range(count)]
        for part in parts:
            policy.recall_log_probs(part)
        predictions = policy.predictions(groups)
        share = most = self.rounds.rate_multiplier * self._short_run_multiplier()
        for number, part in enumerate(parts):
            self.bar.move_to(self.state.global_step + (1 + number / count) / 2)
            losses.append(self._set_gradients(part))
            if not isfinite(losses[-1]):
                self.optimizer.zero_grad()
                raise DivergedError(
                    f"Training diverged in round {self.state.global_step + 1}: a gradient was NaN or infinite. Use "
                    "another dtype than float16. The last good weights were kept."
                )
            share, divergence, predictions = policy.step(
                self.optimizer, share, self.options.max_kl, groups, predictions
            )
            share = min(2 * share, most)  # each try takes a forward pass, so the next update begins near this one
            self._add_figure("kl", divergence)
        return fmean(losses)

    def _short_run_multiplier(self) -> float:
        """A run of fewer rounds than the default takes larger steps, so that its weights can move about as far."""
        rounds, seconds = self.state.max_steps, self.rounds.seconds_per_question
        if self.limit and seconds:
            rounds = min(rounds, self.limit.for_stage / (seconds * self.options.questions_per_round))
        return min(max(sqrt(GRPO_ROUNDS / rounds), 1), _LARGEST_MULTIPLIER)

    def _set_gradients(self, groups: list[GroupAdvantages]) -> float:
        while True:
            try:
                return self.policy.set_gradients(groups)
            except RuntimeError as error:
                if not should_reduce_batch_size(error):
                    raise
                if (size := min(self.policy.chains_at_once, self.options.group_size)) == 1:
                    raise MemoryError(
                        "Out of memory on one chain. Lower --max-new-tokens, or use activation checkpointing or "
                        "--quantization 4bit."
                    ) from error
            self.policy.chains_at_once = size // 2
            warnings.warn(f"Out of memory: learning from {size // 2} chains at a time.", stacklevel=2)
            clear_device_cache(garbage_collection=True)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """The gold replies' loss says nothing of this recipe, so a run measures it only to choose a model by it."""
        if self.args.load_best_model_at_end or not self.is_in_train:
            return super().evaluate(*args, **kwargs)
        self.control: TrainerControl = self.callback_handler.on_evaluate(self.args, self.state, self.control, {})
        return {}

    def record(self) -> dict[str, Any]:
        return super().record() | {"batch_size": self.options.questions_per_round}

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.pop("grad_norm", None)  # every gradient is scaled to one length
            logs |= {name: fmean(figures) for name, figures in self._figures.items()}
            self._figures.clear()
        super().log(logs, *args, **kwargs)


def _means(groups: list[list[float | None]]) -> list[float]:
    """Each group's mean, without the chains that could not be judged."""
    return [fmean(given) for group in groups if (given := [own for own in group if own is not None])]
