"""A run's output folder: going on with the run that it holds, and destroying nothing that another wrote."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import CONFIG_NAME

from ..configuration_softcot import SoftCoTConfig
from ..results import read_json, refuse_other_settings, write_json
from ..saving.card import read_card
from ..saving.folder import holds_our_model, refuse_foreign_files
from ..saving.weights import read_weights

_RUN_NAME, TIME_NAME = "training_run.json", "_time.json"
_WORKING_FOLDERS = ("_stage-*", "_samples", "_validation", "_states", TIME_NAME)
# A run records these only if they have another value.
_IMPLIED: dict[str, Any] = dict.fromkeys(
    ("system_prompt", "chat_template_kwargs", "scorer", "quantization", "validation_data", "train_minutes")
)
_IMPLIED["method"] = "softcot"


def begun_settings(folder: Path) -> dict[str, Any]:
    """The settings of the run that has a checkpoint or a finished model here, or none."""
    begun = (folder / _RUN_NAME).is_file() and (holds_our_model(folder) or any(_checkpoints(folder)))
    return read_json(folder / _RUN_NAME)["settings"] if begun else {}


def begun_recipe(folder: Path) -> str | None:
    return begun_settings(folder).get("recipe")


def begun_in(path: Callable[[torch.dtype], Path], dtype: torch.dtype) -> Path:
    """The path that exists for any dtype, or else for this one. A run may go on where `auto` is another dtype."""
    paths = map(path, (dtype, torch.float32, torch.bfloat16, torch.float16))
    return next(filter(Path.exists, paths), path(dtype))


def refuse_foreign_work(folder: Path) -> None:
    """Raise if a run here would replace or delete anything that a run did not write."""
    refuse_foreign_files(folder)
    read_card(folder)
    ours = (folder / _RUN_NAME).exists() and "settings" in read_json(folder / _RUN_NAME)
    # The Trainer deletes old checkpoints, and takes any folder whose name starts like one for its own.
    foreign = [path for path in _checkpoints(folder) if not _is_our_checkpoint(path, ours)]
    foreign += [path for pattern in _WORKING_FOLDERS for path in folder.glob(pattern) if not ours]
    if foreign:
        raise FileExistsError(
            f"{folder} holds {', '.join(sorted(path.name for path in foreign))}, which softcot did not write and "
            "training could delete. Move that away, or choose another --output-dir."
        )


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
            refuse_other_settings(folder, _IMPLIED | read_json(folder / _RUN_NAME)["settings"], settings, remedy)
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


def train_from(trainer: Trainer, checkpoint: str | None, last_stage: bool) -> None:
    """Train a stage, or load it if `checkpoint` shows that it had finished: the Trainer would take one step more."""
    if checkpoint and not (trainer.args.resume_from_checkpoint and last_stage):
        state = TrainerState.load_from_json(Path(checkpoint, TRAINER_STATE_NAME))
        if state.global_step >= state.max_steps:
            best = state.best_global_step if trainer.args.load_best_model_at_end else None
            kept = Path(checkpoint).with_name(f"checkpoint-{best}") if best else checkpoint
            trainer.model.load_state_dict(read_weights(kept, {}))
            trainer.model.config.training = SoftCoTConfig.from_pretrained(kept).training
            state.is_world_process_zero = trainer.state.is_world_process_zero
            state.is_local_process_zero = trainer.state.is_local_process_zero
            trainer.state = state
            return
    trainer.train(resume_from_checkpoint=checkpoint)


def _checkpoints(folder: Path) -> list[Path]:
    return [
        path for pattern in ("checkpoint-*", "_stage-*/checkpoint-*") for path in folder.glob(pattern) if path.is_dir()
    ]


def _is_our_checkpoint(path: Path, in_our_run: bool) -> bool:
    """A kill may leave one that has nothing yet but the folder in which its files were being written."""
    unwritten = in_our_run and all(file.name.startswith("_saving-") for file in path.iterdir())
    return bool(re.fullmatch(r"checkpoint-\d+", path.name)) and (holds_our_model(path) or unwritten)
