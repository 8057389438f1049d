"""Group-relative policy optimisation (Shao et al., 2024) on the answer's correctness.

Each step samples from the current weights and learns from those chains once. So the probability ratio is always 1 and
needs no clipping. There is no KL term.
"""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from statistics import fmean, pstdev
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from ..answers import same_answer
from ..modeling_softcot import SoftCoTForCausalLM
from ..processing.examples import IGNORED, Example, prompt_ids
from ..solving import Chain, Solver
from ..tasks.rows import Row
from .arguments import RecipeOptions

# The gradient is that of the sampling distribution, so nothing may bend it.
_ON_POLICY: dict[str, Any] = {
    "do_sample": True,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
}


class GroupTrainer(Trainer):
    """The stock `Trainer`, whose step first swaps a batch of questions for their sampled chains."""

    def __init__(
        self,
        model: SoftCoTForCausalLM,
        args: TrainingArguments,
        rows: Sequence[Row],
        options: RecipeOptions,
        **parts: Any,
    ) -> None:
        args = copy.copy(args)
        args.remove_unused_columns = False  # or `row` would go
        if args.label_smoothing_factor:
            raise ValueError("grpo cannot use label_smoothing_factor.")
        super().__init__(model, args, **parts)
        self.rows, self.options = rows, options
        self.solver = Solver(model, options.num_samples, **options.decoding(), **_ON_POLICY)
        self._groups: list[list[float]] = []  # the rewards since the last log

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        rows = [self.rows[index] for index in inputs["row"].tolist()]
        weighted = self._sample(rows)
        # Every process must take a backward pass, even with nothing to learn.
        weighted = [pair for pair in weighted if pair[1]] or weighted[:1]
        # A constant, so that a long chain's tokens count as much as a short one's. The Trainer sums over processes.
        size = self.args.per_device_train_batch_size
        tokens = size * self.args.gradient_accumulation_steps * self.options.num_samples * self.options.max_new_tokens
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
        asked = [prompt_ids(model.tokenizer, row["question"]) for row in rows]
        prompts = [
            self.solver.prompt(ids, model.deferred_thoughts(ids), (self.args.seed, self.state.global_step, row["id"]))
            for ids, row in zip(asked, rows, strict=True)
        ]
        solutions = dict(self.solver.run(prompts, [row["kind"] for row in rows]))
        for index, (ids, row) in enumerate(zip(asked, rows, strict=True)):
            chains = solutions[index].chains
            self._groups.append(rewards := [self._reward(chain, row) for chain in chains])
            mean, spread = fmean(rewards), pstdev(rewards)
            for chain, reward in zip(chains, rewards, strict=True):
                whole, labels = ids + chain.token_ids, [IGNORED] * len(ids) + chain.token_ids
                example = {"input_ids": whole, "attention_mask": [1] * len(whole), "labels": labels}
                weighted.append((example, (reward - mean) / spread if spread else 0.0))
        return weighted

    def _reward(self, chain: Chain, row: Row) -> float:
        """Only a right chain pays for its length, so that giving up early never wins."""
        right = not chain.truncated and same_answer(chain.answer, row["answer"], row["kind"])
        return right * (1 - self.options.length_penalty * len(chain.token_ids) / self.options.max_new_tokens)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._groups:
            logs["reward"] = fmean(map(fmean, self._groups))
            logs["groups_that_teach"] = fmean(len(set(rewards)) > 1 for rewards in self._groups)
            self._groups.clear()
        super().log(logs, *args, **kwargs)
