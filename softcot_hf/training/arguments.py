"""What a training run can be told."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import TrainingArguments

from ..decoding.request import DEFAULT_BATCH_SIZE, DEFAULT_MAX_NEW_TOKENS
from ..evaluation.options import option


@dataclass
class ProjectorTrainingArguments(TrainingArguments):
    """`TrainingArguments` that, unless told otherwise, validate, log and save as the run goes."""

    eval_strategy: str = "steps"
    eval_steps: float = 0.25
    eval_on_start: bool | None = None
    prediction_loss_only: bool = True
    logging_steps: float = 0.05
    save_steps: float | None = None
    save_total_limit: int = 2
    auto_find_batch_size: bool = True

    def __post_init__(self) -> None:
        if self.eval_on_start is None:
            self.eval_on_start = self.eval_strategy != "no"
        if self.save_steps is None:
            self.save_steps = self.eval_steps if self.load_best_model_at_end else 0.1
        if not torch.accelerator.is_available():
            self.use_cpu = True  # or several processes would each train alone
        super().__post_init__()


@dataclass
class RecipeOptions:
    """What the recipes train on, and how chains are written for validation."""

    general_share: float = option(0.06, "equations: built-in general questions for each row, against forgetting.")
    num_samples: int = option(4, "self-distill and grpo: chains sampled for each question.")
    temperature: float = option(0.7, "self-distill: of the samples. grpo samples at 1, from the model that it trains.")
    keep: Literal["shortest", "all"] = option("shortest", "self-distill: which of a question's right chains to learn.")
    rounds: int = option(1, "self-distill: rounds of sampling and training. Later ones sample from the trained model.")
    samples_dir: str | None = option(None, "self-distill: a folder that runs can share, for the first round's samples.")
    length_penalty: float = option(0.0, "grpo: the reward that a right chain of --max-new-tokens loses, below 1.")
    select_by: Literal["accuracy", "last"] = option("accuracy", "The weights to keep. last writes no validation chain.")
    max_new_tokens: int = option(DEFAULT_MAX_NEW_TOKENS, "The most tokens in a sampled or validation chain.")
    batch_size: int = option(DEFAULT_BATCH_SIZE, "Chains written at once. Halved if memory runs out.")
    engine: str = option("transformers", "What writes the chains: transformers, or vllm with --base-url.")
    base_url: str | None = option(None, "A vLLM server that was started with --enable-prompt-embeds.")

    def __post_init__(self) -> None:
        for name in ("num_samples", "rounds", "max_new_tokens", "batch_size", "temperature"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be above 0, not {getattr(self, name)}.")
        for name in ("length_penalty", "general_share"):
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, not {getattr(self, name)}.")
        for name, choices in (("keep", ("shortest", "all")), ("select_by", ("accuracy", "last"))):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be {' or '.join(choices)}, not {getattr(self, name)!r}.")

    def decoding(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("max_new_tokens", "batch_size", "engine", "base_url")}
