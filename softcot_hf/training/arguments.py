"""The options of a training run."""

import copy
import os
from dataclasses import dataclass
from math import inf
from typing import Any, Literal

import torch
from transformers import TrainingArguments
from transformers.integrations import is_deepspeed_zero3_enabled

from ..engine import DEFAULT_MAX_NEW_TOKENS
from ..evaluation.settings import GenerationOptions
from ..upstream import stay_on_cpu, use_one_gpu
from ..utils.flags import option, require_positive
from ..utils.processes import LONG_WAIT

GRPO_ROUNDS = 100
GROUP_SIZE = 8
_EPOCHS = 3


@dataclass
class ProjectorTrainingArguments(TrainingArguments):
    """`TrainingArguments` whose defaults validate, log and save as the run goes, with one GPU for each process.

    Args:
        num_train_epochs: Default: 3, unless the method needs only a few steps. The recipe `grpo` takes 100 steps,
            each of which is a round.
        learning_rate: Default: 5e-5, and in `train_projector` the method's own.
        per_device_train_batch_size: Default: 8, and 4 for the imitation that comes before `grpo`.
        eval_strategy: Default: `steps`.
        eval_steps: Default: after each quarter of the run.
        logging_steps: Default: after each twentieth.
        save_steps: Default: after each tenth, or with each validation if `load_best_model_at_end` is set.
        save_total_limit: Default: 2 checkpoints.
        ddp_timeout: Default: a week, because one process may sample for hours longer than another.
    """

    num_train_epochs: float = option(
        None,
        f"Passes over the rows. Default: {_EPOCHS}, or {GRPO_ROUNDS} rounds of grpo, or fewer steps if the method "
        "needs few.",
    )
    learning_rate: float = option(None, "The peak learning rate. Default: the method's own.")
    per_device_train_batch_size: int = option(
        None, "Rows in a batch, for each process. With grpo, chains in a pass. Default: 8, and 4 for gold before grpo."
    )
    eval_strategy: str = option("steps", "When to validate: steps, epoch or no.")
    eval_steps: float = option(0.25, "Steps between validations. Below 1, a share of the run.")
    eval_on_start: bool | None = option(None, "Measure the held-out loss before training. Default: if validating.")
    prediction_loss_only: bool = option(True, "Keep no logits when measuring the held-out loss.")
    logging_steps: float = option(0.05, "Steps between logs. Below 1, a share of the run.")
    save_steps: float | None = option(None, "Steps between checkpoints. Below 1, a share of the run. Default: 0.1.")
    save_total_limit: int = option(2, "The most checkpoints to keep.")
    ddp_timeout: int = option(int(LONG_WAIT.total_seconds()), "Seconds that a process waits for the others.")

    def __post_init__(self) -> None:
        self.has_default_length = self.num_train_epochs is None and self.max_steps <= 0
        self.has_default_rate = self.learning_rate is None
        if self.has_default_rate:
            self.learning_rate = TrainingArguments.learning_rate
        self.has_default_batch = self.per_device_train_batch_size is None
        if self.has_default_batch:
            self.per_device_train_batch_size = TrainingArguments.per_device_train_batch_size
        if self.num_train_epochs is None:
            self.num_train_epochs = float(_EPOCHS)
        if self.eval_on_start is None:
            self.eval_on_start = self.eval_strategy != "no"
        if self.save_steps is None:
            self.save_steps = self.eval_steps if self.load_best_model_at_end else 0.1
        if not torch.accelerator.is_available():
            self.use_cpu = True  # or several processes would each train alone
        super().__post_init__()
        use_one_gpu(self)


@dataclass(kw_only=True)
class TrainingOptions(GenerationOptions):
    """The options of `train_projector`, and the flags of `softcot train`, beside the Trainer's."""

    select_by: Literal["accuracy", "last"] = option(
        "accuracy", "Keep the weights with the best validation accuracy, or the last ones."
    )
    constrain_labels: bool = option(False, "In validation, allow no reply but a label.")
    train_minutes: float | None = option(None, "The time for the whole run, validation included. Default: no limit.")
    max_rows: int | None = option(None, "Use only a fixed random sample of this many rows. Default: all.")
    num_examples: int | None = option(
        None, "Training rows to keep in the prompt as worked examples. Default: 1 or none, whichever does better."
    )
    keep_worse: bool = option(False, "Save and push the model even if it is worse than zero-shot or the folder's.")

    # Each of these is for the recipes that its help names.
    num_samples: int | None = option(None, "Chains for each question. Default: 8 for grpo, and 4 for self-distill.")
    temperature: float = option(0.7, "Sampling temperature (grpo, self-distill).")
    questions_per_round: int = option(32, "Questions whose chains are sampled together (grpo).")
    updates_per_round: int = option(4, "Updates of the weights, each from a share of the round's questions (grpo).")
    max_kl: float = option(0.02, "The most that an update may change the policy, as KL divergence for a token (grpo).")
    verifier: bool = option(True, "Fit a verifier to the sampled chains, and keep it if it helps the vote (grpo).")
    keep: Literal["shortest", "all"] = option("shortest", "Which of a question's right chains to learn (self-distill).")
    rounds: int = option(1, "Rounds of sampling and training. Later ones sample from the trained model (self-distill).")
    samples_dir: str | None = option(
        None, "A folder in which runs share the bare backbone's samples (grpo, equations, self-distill)."
    )
    general_share: float = option(0.06, "Built-in general questions for each row, against forgetting (equations).")
    own_chains: int | None = option(
        None, "Chains sampled for each row that two equations do not solve, or 0 (equations). Default: 4."
    )
    length_penalty: float = option(0.6, "The share of its lead that a right chain of --max-new-tokens loses (grpo).")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_rows", "num_samples", "rounds", "questions_per_round", "updates_per_round")
        for name in ("train_minutes", "temperature", "max_kl"):
            if (value := getattr(self, name)) is not None and not 0 < value < inf:
                raise ValueError(f"{name} must be a number above 0, not {value}.")
        for name in ("general_share", "length_penalty"):
            if not 0 <= (value := getattr(self, name)) < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, not {value}.")
        for name, choices in {"select_by": ("accuracy", "last"), "keep": ("shortest", "all")}.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be {' or '.join(choices)}, not {value!r}.")
        for name in ("own_chains", "num_examples"):
            if (value := getattr(self, name)) is not None and value < 0:
                raise ValueError(f"{name} must be at least 0, not {value}.")

    @property
    def group_size(self) -> int:
        return self.num_samples or GROUP_SIZE

    @property
    def token_limit(self) -> int:
        return self.max_new_tokens or DEFAULT_MAX_NEW_TOKENS

    @property
    def token_cost(self) -> float:
        """The length penalty for each token."""
        return self.length_penalty / self.token_limit

    def decoding(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("max_new_tokens", "batch_size", "engine", "base_url")}


def arguments_for(model: Any, args: TrainingArguments) -> TrainingArguments:
    """A copy of `args` for this model. One in int8 stays on its CPU, where the Trainer would move it to a GPU."""
    refuse_sharding(args)
    use_one_gpu(args := copy.copy(args))
    if getattr(model, "quantization", None):
        stay_on_cpu(args)
    return args


def rows_per_step(args: TrainingArguments) -> int:
    return args.train_batch_size * args.gradient_accumulation_steps * args.world_size


def asked_length(args: TrainingArguments, options: TrainingOptions) -> dict[str, Any]:
    """The arguments that set how long a run is. They are no part of its identity, so a run can be extended."""
    return {
        "max_steps": args.max_steps,
        "num_train_epochs": args.num_train_epochs,
        "train_minutes": options.train_minutes,
    }


def refuse_sharding(args: TrainingArguments) -> None:
    """Sharded weights need every process in every forward pass, and processes sample chains of different lengths."""
    by_launcher = os.environ.get("ACCELERATE_USE_FSDP", "").lower() in ("true", "1")
    zero_3 = is_deepspeed_zero3_enabled() or os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE") == "3"
    if args.fsdp or by_launcher or zero_3:
        raise ValueError(
            f"{'DeepSpeed ZeRO-3' if zero_3 else 'FSDP'} is not supported, because it would hang when the processes "
            "write chains. Use plain torchrun, or for a backbone that fits no one GPU, --device-map auto."
        )
