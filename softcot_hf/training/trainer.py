"""The stock `Trainer`, with safe saves, and steps that survive running out of memory."""

import copy
import io
import warnings
from collections.abc import Callable, Sized
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor, nn
from transformers import (
    DataCollatorForSeq2Seq,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.trainer import TRAINING_ARGS_NAME

from ..checkpoints.model_folder import read_weights
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.examples import HOST_COPIES, Example
from ..upstream import keep_on_host
from ..utils.storage import write_atomically, writing_to
from .arguments import arguments_for, rows_per_step
from .divergence import StopIfDiverged
from .progress import StepBar
from .run_folder import checkpoint_state

# These facts of a model's card are true only until its weights change.
_ABOUT_WEIGHTS = (
    "run",
    "validation",
    "held_out_loss",
    "stopped",
    "left_out",
    "settings",
    "verifier",
    "needs_assistant",
    "against_mean",
)
_LEAST_READINGS = 1.5  # of each row by one process, below which caching its prompt saves too little


class ProjectorTrainer(Trainer):
    """The `Trainer` that `train_projector` uses. It takes the same steps as the stock one.

    It records its settings in the model card, stops if training diverges, and splits a batch that runs out of memory.

    Args:
        model: The model to train.
        args: As for the `Trainer`. They are copied, not changed.
        data_collator: Default: one that pads with the model's tokenizer.
        *parts: As for the `Trainer`.
        **named_parts: As for the `Trainer`, such as `train_dataset` and `callbacks`.
    """

    may_be_refused = False  # as the run ends, by validation or for the sake of the folder's model

    def __init__(
        self,
        model: SoftCoTForCausalLM,
        args: TrainingArguments,
        data_collator: Any = None,
        *parts: Any,
        **named_parts: Any,
    ) -> None:
        args = arguments_for(model, args)
        args.auto_find_batch_size = False  # the stock Trainer would meet a lack of memory by starting again
        # Each of these would wait for the device in every step. `StopIfDiverged` watches for NaN.
        args.logging_nan_inf_filter, args.accelerator_config = False, copy.copy(args.accelerator_config)
        args.accelerator_config.non_blocking |= args.device.type == "cuda" and args.dataloader_pin_memory
        # What the model card says beside the Trainer's settings.
        self.facts = {name: fact for name, fact in (model.config.training or {}).items() if name not in _ABOUT_WEIGHTS}
        self._most_rows: int | None = None  # that fit in memory at once
        super().__init__(model, args, data_collator or _Collator(model.tokenizer), *parts, **named_parts)
        self.bar, self.on_loss = StepBar(), list[Callable[[Tensor], None]]()
        if self.pop_callback(ProgressCallback):
            self.add_callback(self.bar)
        self.add_callback(StopIfDiverged())
        self.add_callback(CachePrompts())

    @property
    def awaits_verdict(self) -> bool:
        """If so, no model is pushed in mid-run."""
        return self.may_be_refused

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with writing_to(Path(self.args.output_dir)), closing(self.bar):
            output = super().train(*args, **kwargs)
        self.model.record_training(self.record())
        return output

    def load_finished(self, checkpoint: Path) -> None:
        """Take the weights and the state of a stage that has ended. `train` would take one step more."""
        state = checkpoint_state(checkpoint)
        if self.args.load_best_model_at_end and state.best_global_step:
            checkpoint = checkpoint.with_name(f"checkpoint-{state.best_global_step}")
        self.model.load_state_dict(read_weights(checkpoint, {}))
        state.max_steps, state.is_world_process_zero = state.global_step, self.is_world_process_zero()
        state.is_local_process_zero = self.is_local_process_zero()
        self.state = state

    def record(self) -> dict[str, Any]:
        """What `config.training` says of the weights that this Trainer has trained."""
        args = self.args
        settings = {"learning_rate": args.learning_rate, "lr_scheduler": args.lr_scheduler_type.value}
        settings |= {"optimizer": args.optim.value, "batch_size": rows_per_step(args)}
        return self.facts | settings | {"steps": self.state.max_steps, "seed": self.facts.get("seed", args.seed)}

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Out of memory, take the same step in smaller parts. Their losses are shares of the whole, so they add up."""
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        rows = len(inputs["input_ids"])
        while True:
            size = min(rows, self._most_rows or rows)
            gradients = [None if weight.grad is None else weight.grad.clone() for weight in trained]
            try:
                parts = (_rows(inputs, slice(first, first + size)) for first in range(0, rows, size))
                step = super().training_step
                loss = torch.stack([step(model, part, num_items_in_batch) for part in parts]).sum()
                for watcher in self.on_loss:
                    watcher(loss)
                return loss
            except RuntimeError as error:
                if not should_reduce_batch_size(error):
                    raise
                # Several processes exchange gradients at every backward pass, so one cannot take more than the rest.
                if size == 1 or self.args.world_size > 1 or num_items_in_batch is None:
                    raise MemoryError(
                        f"Out of memory on a batch of {size} rows. Lower --per-device-train-batch-size and raise "
                        "--gradient-accumulation-steps, or use activation checkpointing or --quantization 4bit."
                    ) from error
            self._most_rows = size // 2
            warnings.warn(f"Out of memory: taking each step in parts of {self._most_rows} rows.", stacklevel=2)
            for weight, gradient in zip(trained, gradients, strict=True):
                weight.grad = gradient
            clear_device_cache(garbage_collection=True)

    def _get_learning_rate(self) -> float:
        """The rate to log. The stock Trainer asks the scheduler, which does not see a time limit lower it."""
        return float(self.optimizer.param_groups[0]["lr"])

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model in `output_dir`. Without one, save it in the run's folder, and push it if the run pushes."""
        folder = Path(output_dir or self.args.output_dir)
        if self.state.global_step:
            self.model.record_training(self.record())
        if self.args.push_to_hub and output_dir is None and not _internal_call:
            self.push_to_hub("Model save")  # which saves first
        elif self.args.should_save:
            self.model.save_pretrained(folder)
            without_token = copy.copy(self.args)
            without_token.hub_token = None
            torch.save(without_token, pickled := io.BytesIO())
            write_atomically(folder / TRAINING_ARGS_NAME, pickled.getvalue())


class _Collator(DataCollatorForSeq2Seq):
    def __call__(self, features: list[Example], return_tensors: str | None = None) -> dict[str, Any]:
        batch = super().__call__(features, return_tensors)
        copies = {name: tensor.numpy() for name, tensor in batch.items() if isinstance(tensor, Tensor)}
        return {**batch, HOST_COPIES: copies, "skip_logits": True}  # the held-out loss needs no logits either


def held_out_losses(state: TrainerState) -> dict[int, float]:
    """The held-out losses that a Trainer has logged, by step."""
    return {entry["step"]: entry["eval_loss"] for entry in state.log_history if "eval_loss" in entry}


def _rows(batch: dict[str, Any], rows: slice) -> dict[str, Any]:
    part: dict[str, Any] = {name: value[rows] if isinstance(value, Tensor) else value for name, value in batch.items()}
    for name, array in part.pop(HOST_COPIES, {}).items():
        if name in part and not part[name].is_cpu:
            keep_on_host(part[name], torch.from_numpy(array[rows]))
    return part


class CachePrompts(TrainerCallback):
    """Computes once what several epochs would compute again."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        rows = parts["train_dataloader"].dataset
        read = state.max_steps * args.train_batch_size * args.gradient_accumulation_steps
        if isinstance(rows, Sized) and read >= _LEAST_READINGS * len(rows):
            parts["model"].cache_prompts(rows)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        parts["model"].cache_prompts(())
