"""The stock `Trainer`, with safe saves and pushes, and steps that survive running out of memory."""

import copy
import io
import warnings
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from huggingface_hub import HfApi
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

from ..modeling_softcot import SoftCoTForCausalLM
from ..processing.examples import Example
from ..results import write_atomically, writing_to
from ..saving.card import CARD_NAME, add_metadata
from ..upstream import use_one_gpu
from .arguments import refuse_sharding
from .caching import CachePrompts
from .callbacks import LabelledProgress, RecordSettings, StopIfDiverged


class ProjectorTrainer(Trainer):
    """The `Trainer` that `train_projector` uses. It takes the same steps as the stock one.

    It records its settings in the model card, stops if training diverges, and splits a batch that runs out of memory.
    It saves atomically, stores no Hub token, and pushes the model's files and no others.

    Args:
        model: The model to train.
        args: As for the `Trainer`. They are copied, not changed.
        data_collator: Default: one that pads with the model's tokenizer.
        *parts: As for the `Trainer`.
        **named_parts: As for the `Trainer`, such as `train_dataset` and `callbacks`.
    """

    def __init__(
        self,
        model: SoftCoTForCausalLM,
        args: TrainingArguments,
        data_collator: Any = None,
        *parts: Any,
        **named_parts: Any,
    ) -> None:
        refuse_sharding(args)
        self._token, self._pushes = args.hub_token, args.push_to_hub
        args = copy.copy(args)
        # The stock Trainer would pickle the token, push the whole folder, and meet a lack of memory by starting again.
        args.hub_token, args.push_to_hub, args.auto_find_batch_size = None, False, False
        use_one_gpu(args)
        self._most_rows: int | None = None  # that fit in memory at once
        super().__init__(model, args, data_collator or _Collator(model.tokenizer), *parts, **named_parts)
        if self.pop_callback(ProgressCallback):
            self.add_callback(LabelledProgress())
        self.add_callback(RecordSettings())
        self.add_callback(StopIfDiverged())
        self.add_callback(CachePrompts())
        if self._pushes:
            self.init_hf_repo(self._token)  # a token that may not write fails now, and not after the run
            self.add_callback(_PushCheckpoints(self))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with writing_to(Path(self.args.output_dir)):
            return super().train(*args, **kwargs)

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
                return torch.stack([step(model, part, num_items_in_batch) for part in parts]).sum()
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

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the model in `output_dir`. Without one, save it in the run's folder, and push it if the run pushes."""
        folder = Path(output_dir or self.args.output_dir)
        if self.args.should_save:
            self.model.save_pretrained(folder)
            torch.save(self.args, pickled := io.BytesIO())
            write_atomically(folder / TRAINING_ARGS_NAME, pickled.getvalue())
        if self._pushes and output_dir is None:
            self._push("Model save")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_fields: Any,
    ) -> Any:
        """Save the model, and push its files. `license`, `language`, `tags` and `dataset_tags` go in the card."""
        if private is not None:
            self.args.hub_private_repo = private
        if self.hub_model_id is None:
            self.init_hf_repo(token or self._token)
        self.save_model(self.args.output_dir)
        self.create_model_card(**card_fields)
        commit = self._push(commit_message, token, revision)
        if blocking:
            return commit
        (done := Future[Any]()).set_result(commit)  # a few MB need no thread
        return done

    def create_model_card(
        self,
        language: str | None = None,
        license: str | None = None,
        tags: str | list[str] | None = None,
        *_: Any,
        dataset_tags: str | list[str] | None = None,
        **__: Any,
    ) -> None:
        """Write the model's own card, with this metadata. The stock Trainer's other fields have no place in it."""
        if self.is_world_process_zero():
            self.model.write_card(self.args.output_dir, self.hub_model_id)
            add_metadata(Path(self.args.output_dir), tags, language=language, license=license, datasets=dataset_tags)

    def push_checkpoint(self, folder: Path) -> None:
        """Push the model as it is now and, if `hub_strategy` asks for it, the checkpoint to resume from."""
        strategy, message = self.args.hub_strategy, f"Training in progress, step {self.state.global_step}"
        if strategy != "end":
            self._push(message)
        if strategy in ("checkpoint", "all_checkpoints") and self.is_world_process_zero():
            HfApi(token=self._token).upload_folder(
                repo_id=self.hub_model_id,
                folder_path=folder,
                path_in_repo="last-checkpoint" if strategy == "checkpoint" else folder.name,
                commit_message=f"{message}, checkpoint",
                revision=self.args.hub_revision,
            )

    def _push(self, message: str | None, token: str | None = None, revision: str | None = None) -> Any:
        if not self.is_world_process_zero():
            return None
        card = Path(self.args.output_dir, CARD_NAME)
        return self.model.push_to_hub(
            self.hub_model_id,
            commit_message=message,
            token=token or self._token,
            revision=revision or self.args.hub_revision,
            card=card if card.exists() else None,
        )


class _PushCheckpoints(TrainerCallback):
    def __init__(self, trainer: ProjectorTrainer) -> None:
        self.trainer = trainer

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        try:
            self.trainer.push_checkpoint(Path(args.output_dir, f"checkpoint-{state.global_step}"))
        except Exception as error:  # the HTTP client's errors share no other base class
            warnings.warn(f"Step {state.global_step} was not pushed, and training goes on: {error}", stacklevel=2)


class _Collator(DataCollatorForSeq2Seq):
    def __call__(self, features: list[Example], return_tensors: str | None = None) -> dict[str, Any]:
        return {**super().__call__(features, return_tensors), "skip_logits": True}  # the held-out loss needs none


def held_out_losses(trainer: Trainer) -> dict[int, float]:
    """Collect the held-out losses that a run has logged.

    Args:
        trainer: What `train_projector` returned.

    Returns:
        The losses by step.
    """
    return {entry["step"]: entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry}


def _rows(batch: dict[str, Any], rows: slice) -> dict[str, Any]:
    return {name: value[rows] if isinstance(value, Tensor) else value for name, value in batch.items()}
