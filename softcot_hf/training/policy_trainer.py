"""The `Trainer` of the recipe `grpo`. Each of its steps is a round: sample many chains, then take several updates."""

import copy
import sys
import warnings
from collections import defaultdict
from collections.abc import Sequence
from math import isfinite, sqrt
from pathlib import Path
from random import Random
from statistics import fmean, pvariance
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from safetensors.torch import save
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import TrainerControl, TrainingArguments

from ..data.rows import Row
from ..utils.storage import write_atomically
from .arguments import GRPO_ROUNDS
from .divergence import DivergedError, StopIfDiverged
from .groups import Group, GroupAdvantages, for_verifier, group_solver, sample_groups, with_advantages
from .policy_update import Policy
from .sampling import Sampler
from .time_limit import now
from .trainer import CachePrompts, ProjectorTrainer

_MOST_HASTE = 2
_WINDOW = 3  # rounds, over which the best reward so far is averaged
_FALL = 3  # standard errors below that, at which the run goes back
_ROUNDS_IN_TIME, _FEWEST_QUESTIONS = 25, 8  # with a time limit, rounds shrink so that this many fit


def round_file(output_dir: str | Path, number: int) -> Path:
    """Where the chains of a round are kept for the verifier. Round 0 is sampled from the first weights."""
    return Path(output_dir, "_samples", "rounds", f"{number}.safetensors")


class PolicyTrainer(ProjectorTrainer):
    """The stock loop keeps the schedule, the logs and the checkpoints. It finds no gradients left to step on."""

    def __init__(self, sampler: Sampler, rows: Sequence[Row], args: TrainingArguments, **parts: Any) -> None:
        model, options, own = sampler.model, sampler.options, copy.copy(args)
        own.per_device_train_batch_size = own.gradient_accumulation_steps = 1
        own.fp16, own.mixed_precision = False, "no"  # the backbone runs in its own dtype, and no loss is scaled
        super().__init__(model, own, **parts)
        for callback in (StopIfDiverged, CachePrompts):
            self.remove_callback(callback)
        self.rows, self.options, self.scorers = rows, options, sampler.scorers
        self.solver = group_solver(model, options.group_size, options.temperature, **options.decoding())
        self.policy = Policy(model, rows, options.temperature, args.per_device_train_batch_size)
        self._figures: dict[str, list[float]] = defaultdict(list)  # since the last log

    @property
    def progress(self) -> dict[str, Any]:
        """What a round needs of the earlier ones. It lies in the optimizer, so that every checkpoint has it."""
        fresh = {"turns": {}, "share": 1.0, "rewards": [], "best": None, "seconds_per_question": None}
        return self.optimizer.param_groups[0].setdefault("grpo", fresh)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        start, step, chosen = now(), self.state.global_step, self._choose_rows()
        groups = sample_groups(self.model.eval(), self.solver, self.scorers, self.rows, chosen, (self.args.seed, step))
        if not groups:
            raise ValueError("Every question of this round is too long for the backbone, with the instruction.")
        self._store(groups)
        rewards = list(map(self._rewards, groups))
        lessons = with_advantages(groups, rewards)
        taught, turns = {lesson.group.row for lesson in lessons}, self.progress["turns"]
        turns |= {row: turns.get(row, 0) + (1 if row in taught else 2) for row in chosen}
        figures = {"reward": fmean(map(fmean, rewards)), "groups_that_teach": len(lessons) / len(groups)}
        figures["score"] = fmean(score for group in groups for score in group.scores)
        figures["tokens"] = fmean(len(chain) for group in groups for chain in group.tokens)
        for name, figure in figures.items():
            self._figures[name].append(figure)
        loss = 0.0 if self._goes_back(list(map(fmean, rewards))) or not lessons else self._learn(lessons)
        self.progress["seconds_per_question"] = (now() - start) / len(chosen)
        return torch.tensor(loss, device=self.args.device)

    def _choose_rows(self) -> list[int]:
        """Those that have had the fewest turns. One that taught nothing was charged two, and so sits out a pass."""
        count, turns = self.options.questions_per_round, self.progress["turns"]
        if minutes := self.options.train_minutes:
            pace = self.progress["seconds_per_question"]
            count = min(count, max(_FEWEST_QUESTIONS, int(60 * minutes / _ROUNDS_IN_TIME / pace) if pace else 0))
        order = Random(f"{self.args.seed} {self.state.global_step}").sample(range(len(self.rows)), len(self.rows))
        return sorted(order, key=lambda row: turns.get(row, 0))[:count]

    def _rewards(self, group: Group) -> list[float]:
        """Length costs a share of the score, so that giving up early never wins."""
        cost = self.options.token_cost
        return [score * (1 - cost * len(chain)) for score, chain in zip(group.scores, group.tokens, strict=True)]

    def _store(self, groups: Sequence[Group]) -> None:
        if self.options.verifier and self.args.should_save and (tensors := for_verifier(groups)):
            path = round_file(self.args.output_dir, self.state.global_step)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, save(tensors))

    def _goes_back(self, rewards: list[float]) -> bool:
        """If the questions' rewards are clearly below the best so far, take those weights again, and smaller steps."""
        progress, mean, variance = self.progress, fmean(rewards), pvariance(rewards) / len(rewards)
        best = progress["best"]
        if best and best["mean"] - mean > _FALL * sqrt(best["variance"] + variance):
            self.policy.set_weights(best["weights"])
            self.optimizer.state.clear()  # whose momentum led there
            progress |= {"share": progress["share"] / 2, "rewards": [], "best": None}
            if self.args.should_log:
                fall = f"The reward fell from {best['mean']:.2f} to {mean:.2f}"
                tqdm.write(f"{fall}: going back to the weights of step {best['step']}, at half the rate.", sys.stderr)
            return True
        progress["rewards"] = recent = [*progress["rewards"], (mean, variance)][-_WINDOW:]
        means, variances = zip(*recent, strict=True)
        if not best or best["rounds"] < len(recent) or fmean(means) >= best["mean"]:
            found = {"mean": fmean(means), "variance": fmean(variances) / len(recent), "rounds": len(recent)}
            progress["best"] = found | {"step": self.state.global_step, "weights": self.policy.copy_weights()}
        return False

    def _learn(self, lessons: list[GroupAdvantages]) -> float:
        count, policy, losses = min(self.options.updates_per_round, len(lessons)), self.policy, []
        parts = [lessons[number::count] for number in range(count)]
        for part in parts:
            policy.recall_log_probs(part)
        predictions = policy.predictions(lessons)
        for part in parts:
            losses.append(self._set_gradients(part))
            if not isfinite(losses[-1]):
                self.optimizer.zero_grad()
                raise DivergedError(
                    f"Training diverged in round {self.state.global_step + 1}: a gradient was NaN or infinite. Use "
                    "another dtype than float16. The last good weights were kept."
                )
            bound = self.progress["share"] * self._haste(), self.options.max_kl
            divergence, predictions = policy.step(self.optimizer, *bound, lessons, predictions)
            self._figures["kl"].append(divergence)
        return fmean(losses)

    def _haste(self) -> float:
        """A run of fewer rounds than the default takes larger steps, so that its weights can move about as far."""
        rounds, seconds = self.state.max_steps, self.progress["seconds_per_question"]
        if self.options.train_minutes and seconds:
            rounds = min(rounds, 60 * self.options.train_minutes / (seconds * self.options.questions_per_round))
        return min(max(sqrt(GRPO_ROUNDS / rounds), 1), _MOST_HASTE)

    def _set_gradients(self, lessons: list[GroupAdvantages]) -> float:
        while True:
            try:
                return self.policy.set_gradients(lessons)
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
