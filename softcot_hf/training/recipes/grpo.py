"""Group-relative policy optimisation (Shao et al., 2024) on the scorer's marks.

Each step samples from the current weights and learns from those chains once. So the probability ratio is always 1 and
needs no clipping. There is no KL term.
"""

import copy
from contextlib import nullcontext
from dataclasses import replace
from statistics import fmean, pstdev
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from ...data.rows import Row
from ...engine.solver import Chain, Solver
from ...prompting.examples import IGNORED, Example
from ..time_limit import Workload
from ..trainer import ProjectorTrainer
from .recipe import Recipe

# The gradient is that of the sampling distribution, so nothing may bend it.
_ON_POLICY: dict[str, Any] = {
    "do_sample": True,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": None,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
}


class GRPO(Recipe):
    """Make the chains that beat the others of their question more likely."""

    name = "grpo"
    option_names = ("num_samples", "length_penalty", "max_new_tokens")

    def prepare(self) -> None:
        if self.model.config.num_sets > 1:
            raise ValueError("grpo trains one set of thoughts. For softcot++, use gold or self-distill.")
        if self.options.num_samples < 2:
            raise ValueError("grpo compares a question's chains, so num_samples must be at least 2.")
        if self.args.label_smoothing_factor:
            raise ValueError("grpo cannot use label_smoothing_factor.")

    def workload(self) -> Workload:
        return replace(super().workload(), chains_in_step=self.options.num_samples)

    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        return [examples[0] | {"row": index} for index, examples in enumerate(self.examples)]

    def trainer(self, args: TrainingArguments, **parts: Any) -> ProjectorTrainer:
        return GroupTrainer(self, args, **parts)


class GroupTrainer(ProjectorTrainer):
    """A step first swaps its batch of questions for their sampled chains."""

    def __init__(self, recipe: GRPO, args: TrainingArguments, **parts: Any) -> None:
        args = copy.copy(args)
        args.remove_unused_columns = False  # or `row` would go
        super().__init__(recipe.model, args, **parts)
        self.rows, self.options, self.marking = recipe.rows, recipe.options, recipe.sampler.marking
        self.solver = Solver(recipe.model, self.options.num_samples, **self.options.decoding(), **_ON_POLICY)
        self._groups: list[list[float]] = []  # the rewards since the last log

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        rows = [self.rows[index] for index in inputs["row"].tolist()]
        weighted = self._sample(rows)
        # Every process must take a backward pass, even with nothing to learn.
        weighted = [pair for pair in weighted if pair[1]] or weighted[:1]
        # A constant, so that a long chain's tokens count as much as a short one's. The Trainer sums over processes.
        size = self.args.per_device_train_batch_size
        tokens = size * self.args.gradient_accumulation_steps * self.options.num_samples * self.solver.max_new_tokens
        tokens *= self.args.world_size if self.args.average_tokens_across_devices else 1
        total = torch.zeros((), device=self.args.device)
        for first in range(0, len(weighted), len(rows)):
            examples, advantages = zip(*weighted[first : first + len(rows)], strict=True)
            batch = self.data_collator(list(examples)) | {"row_weights": torch.tensor(advantages)}
            with self.accelerator.no_sync(model) if first + len(rows) < len(weighted) else nullcontext():
                total += super().training_step(model, batch, torch.tensor(tokens, device=self.args.device))
        return total

    def _sample(self, rows: list[Row]) -> list[tuple[Example, float]]:
        """Each chain as an example, with its advantage."""
        model, weighted = self.model.eval(), []
        prompts = [model.prompt_for(row["question"], row.get("earlier_turns") or ()) for row in rows]
        seeds = [(self.args.seed, self.state.global_step, row["id"]) for row in rows]
        written = dict(self.solver.write(list(map(self.solver.job, prompts, seeds))))
        for index, row in enumerate(rows):
            ids, chains = prompts[index].ids, written[index]
            marks = self.marking(row).mark([chain.text for chain in chains], row)
            rewards = [self._reward(chain, mark.score) for chain, mark in zip(chains, marks, strict=True)]
            self._groups.append(rewards)
            mean, spread = fmean(rewards), pstdev(rewards)
            for chain, reward in zip(chains, rewards, strict=True):
                whole, labels = ids + chain.token_ids, [IGNORED] * len(ids) + chain.token_ids
                example = {"input_ids": whole, "attention_mask": [1] * len(whole), "labels": labels}
                weighted.append((example, (reward - mean) / spread if spread else 0.0))
        return weighted

    def _reward(self, chain: Chain, score: float) -> float:
        """Length costs a share of the score, so that giving up early never wins."""
        cost = self.options.length_penalty * len(chain.token_ids) / self.solver.max_new_tokens
        return 0.0 if chain.truncated else score * (1 - cost)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._groups:
            logs["reward"] = fmean(map(fmean, self._groups))
            logs["groups_that_teach"] = fmean(len(set(rewards)) > 1 for rewards in self._groups)
            self._groups.clear()
        super().log(logs, *args, **kwargs)
