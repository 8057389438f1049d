"""Going on with a run, and never overwriting another."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import CONFIG_NAME

from ..checkpoint.weights import read_weights
from ..configuration_softcot import SoftCoTConfig
from ..results import read_json, refuse_other_settings, write_json

_RUN_NAME = "training_run.json"


def begun_recipe(folder: Path) -> str | None:
    """The recipe of the run that has a checkpoint here."""
    begun = (folder / _RUN_NAME).exists() and any(folder.glob("**/checkpoint-*"))
    return read_json(folder / _RUN_NAME)["settings"]["recipe"] if begun else None


def begun_in(path: Callable[[torch.dtype], Path], dtype: torch.dtype) -> Path:
    """The path that exists for any dtype, or else for this one. A run may go on where `auto` is another dtype."""
    paths = map(path, (dtype, torch.float32, torch.bfloat16, torch.float16))
    return next(filter(Path.exists, paths), path(dtype))


def train_from(trainer: Trainer, checkpoint: str | None, last_stage: bool) -> None:
    if checkpoint and not (trainer.args.resume_from_checkpoint and last_stage):
        state = TrainerState.load_from_json(Path(checkpoint, TRAINER_STATE_NAME))
        if state.global_step >= state.max_steps:  # the Trainer would take one step more
            best = state.best_global_step if trainer.args.load_best_model_at_end else None
            kept = Path(checkpoint).with_name(f"checkpoint-{best}") if best else checkpoint
            trainer.model.load_state_dict(read_weights(kept, {}))
            trainer.model.config.training = SoftCoTConfig.from_pretrained(kept).training
            state.is_world_process_zero = trainer.state.is_world_process_zero
            state.is_local_process_zero = trainer.state.is_local_process_zero
            trainer.state = state
            return
    trainer.train(resume_from_checkpoint=checkpoint)


def claim(folder: Path, stages: list[Path], settings: dict[str, Any], args: TrainingArguments) -> str | None:
    """The checkpoint to go on from, if any. Another run's work is overwritten only by resuming it by name."""
    checkpoint = args.resume_from_checkpoint
    if str(checkpoint).lower() == "true":
        checkpoint = last_checkpoint(stages)
        if checkpoint is None:
            raise FileNotFoundError(f"{folder} has no checkpoint to resume from.")
    elif checkpoint is None or str(checkpoint).lower() == "false":
        checkpoint = last_checkpoint(stages)
        if checkpoint or (folder / CONFIG_NAME).exists() or any(folder.glob("_stage-*/checkpoint-*")):
            remedy = "Choose another --output-dir, or train on from a checkpoint with --resume-from-checkpoint."
            if not (folder / _RUN_NAME).exists():
                raise FileExistsError(f"{folder} already holds a model. {remedy}")
            stored = {"method": "softcot"} | read_json(folder / _RUN_NAME)["settings"]
            refuse_other_settings(folder, stored, settings, remedy)
    elif not Path(checkpoint, TRAINER_STATE_NAME).is_file():
        raise FileNotFoundError(f"{checkpoint} is not a checkpoint: it has no {TRAINER_STATE_NAME}.")
    if args.should_save:
        write_json(folder / _RUN_NAME, {"settings": settings})
    return checkpoint


def last_checkpoint(stages: list[Path]) -> str | None:
    """The Trainer writes its state last, so a checkpoint whose state reads is whole."""
    whole = {}
    for number, stage in enumerate(stages):
        for path in stage.glob(f"checkpoint-*/{TRAINER_STATE_NAME}"):
            with suppress(ValueError):
                whole[number, TrainerState.load_from_json(path).global_step] = str(path.parent)
    return whole[max(whole)] if whole else None
