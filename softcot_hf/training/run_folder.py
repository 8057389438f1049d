"""A run's output folder: going on with the run that it holds, and destroying nothing that another wrote."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME

from ..checkpoints.card import CARD_NAME, read_card
from ..checkpoints.hub import TRAINER_FILES
from ..checkpoints.model_folder import (
    MODEL_FILES,
    STAGING_PREFIX,
    files_in,
    holds_our_model,
    refuse_foreign_files,
    stored_questions,
)
from ..checkpoints.weights import read_weights
from ..configuration_softcot import SoftCoTConfig
from ..data.rows import Row
from ..data.source import rows_fingerprint
from ..data.splits import row_key
from ..results import read_json, refuse_other_settings, write_atomically, write_json

_RUN_NAME, TIME_NAME = "training_run.json", "_time.json"
_EARLIER_RUN = "_earlier-run"  # holds a finished run's work until the run that replaces it has saved its model
_WORK_ON_ROWS = ("_stage-*", "_samples", "_validation", TIME_NAME)
_WORKING_FOLDERS = (*_WORK_ON_ROWS, "_states", _EARLIER_RUN)
# A run records these only if they have another value.
_IMPLIED: dict[str, Any] = dict.fromkeys(
    ("system_prompt", "chat_template_kwargs", "scorer", "quantization", "validation_data", "train_minutes")
)
_IMPLIED |= {"method": "softcot", "repetition_penalty": None}
# Training again on other rows replaces a folder's model only with one of the same sort.
_SAME_SORT = ("method", "backbone_name_or_path", "assistant_name_or_path")


def begun_settings(folder: Path) -> dict[str, Any]:
    """The settings of the run that has a checkpoint or a finished model here, or none."""
    begun = (folder / _RUN_NAME).is_file() and (holds_our_model(folder) or any(_checkpoints(folder)))
    return read_json(folder / _RUN_NAME)["settings"] if begun else {}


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


def has_other_rows(folder: Path, rows: Sequence[Row]) -> bool:
    """Whether a run began here on other rows than these."""
    if not (begun := begun_settings(folder)):
        return False
    return rows_fingerprint(rows) not in (begun["data"], read_json(folder / _RUN_NAME).get("all_rows"))


def trains_again(folder: Path, rows: Sequence[Row], config: SoftCoTConfig, args: TrainingArguments) -> bool:
    """Whether a new run replaces the finished one here, because rows were added to its data or corrected."""
    if _named_checkpoint(args) or not has_other_rows(folder, rows):
        return False
    begun, checkpoint = _IMPLIED | begun_settings(folder), last_checkpoint([*sorted(folder.glob("_stage-*")), folder])
    if checkpoint and (Path(checkpoint).parent != folder or not _is_last_step(checkpoint)):
        return False
    earlier = stored_questions(checkpoint or folder)
    is_same_task = 2 * len(earlier.intersection(map(row_key, rows))) > len(earlier)
    return is_same_task and all(begun[name] == getattr(config, name) for name in _SAME_SORT)


def find_checkpoint(folder: Path, stages: list[Path], settings: dict[str, Any], args: TrainingArguments) -> str | None:
    """The checkpoint to go on from, if any. A run with other settings is refused, unless it is resumed by name."""
    checkpoint = _named_checkpoint(args)
    if checkpoint is None:
        checkpoint = last_checkpoint(stages)
        if checkpoint or (folder / CONFIG_NAME).exists() or any(folder.glob("_stage-*/checkpoint-*")):
            remedy = "Choose another --output-dir, or train on from a checkpoint with --resume-from-checkpoint."
            if not (folder / _RUN_NAME).exists():
                raise FileExistsError(f"{folder} already holds a model. {remedy}")
            refuse_other_settings(folder, _IMPLIED | read_json(folder / _RUN_NAME)["settings"], settings, remedy)
    elif checkpoint.lower() == "true":
        checkpoint = last_checkpoint(stages)
        if checkpoint is None:
            raise FileNotFoundError(f"{folder} has no checkpoint to resume from.")
    elif not Path(checkpoint, TRAINER_STATE_NAME).is_file():
        raise FileNotFoundError(f"{checkpoint} is not a checkpoint: it has no {TRAINER_STATE_NAME}.")
    return checkpoint


@contextmanager
def running_in(folder: Path, settings: dict[str, Any], rows: Sequence[Row], checkpoint: str | None) -> Iterator[None]:
    """Record a run, and set aside what an earlier one worked out from other rows. The folder's model is not touched.

    If the run is refused before it has a checkpoint of its own, the earlier run is put back as it was.
    """
    record, aside = folder / _RUN_NAME, folder / _EARLIER_RUN
    earlier_record, was_aside = record.read_bytes() if begun_settings(folder) else None, aside.exists()
    outdated = (*_WORK_ON_ROWS, *["checkpoint-*"] * (not checkpoint)) if has_other_rows(folder, rows) else ()
    # The last checkpoint goes last, because it shows that the earlier run had finished.
    moved = sorted((path for pattern in outdated for path in folder.glob(pattern)), key=os.path.getmtime)
    for path in moved:
        aside.mkdir(exist_ok=True)
        _remove(aside / path.name)
        path.replace(aside / path.name)
    before = set(folder.iterdir()), set(_checkpoints(folder))
    write_json(record, {"settings": settings, "all_rows": rows_fingerprint(rows)})
    try:
        yield
    except (ValueError, OSError, MemoryError):
        if earlier_record and set(_checkpoints(folder)) == before[1] and record.read_bytes() != earlier_record:
            for path in {path for pattern in _WORKING_FOLDERS for path in folder.glob(pattern)} - before[0]:
                _remove(path)
            for path in moved:
                (aside / path.name).replace(path)
            if not was_aside:
                _remove(aside)
            write_atomically(record, earlier_record)
        raise
    _remove(aside)


def last_checkpoint(stages: list[Path]) -> str | None:
    whole = {
        (number, _state(path).global_step): str(path)
        for number, stage in enumerate(stages)
        for path in stage.glob("checkpoint-*")
        if _is_whole(path)
    }
    return whole[max(whole)] if whole else None


def train_from(trainer: Trainer, checkpoint: str | None, last_stage: bool) -> None:
    """Train a stage, or load it if `checkpoint` shows that it had finished: the Trainer would take one step more."""
    if checkpoint and not (_named_checkpoint(trainer.args) and last_stage) and _is_last_step(checkpoint):
        state = _state(checkpoint)
        best = state.best_global_step if trainer.args.load_best_model_at_end else None
        kept = Path(checkpoint).with_name(f"checkpoint-{best}") if best else checkpoint
        trainer.model.load_state_dict(read_weights(kept, {}))
        trainer.model.config.training = SoftCoTConfig.from_pretrained(kept).training
        state.is_world_process_zero = trainer.state.is_world_process_zero
        state.is_local_process_zero = trainer.state.is_local_process_zero
        trainer.state = state
    else:
        trainer.train(resume_from_checkpoint=checkpoint)


def keep_as_checkpoint(trainer: Trainer) -> Path:
    """The checkpoint of a finished run, which is written now if the Trainer saved none."""
    path = Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
    if trainer.args.should_save and not _is_whole(path):
        trainer.save_model(str(path))
        trainer.state.save_to_json(str(path / TRAINER_STATE_NAME))
    return path


def _named_checkpoint(args: TrainingArguments) -> str | None:
    """A path, or `true` for the last one."""
    named = args.resume_from_checkpoint
    return None if named is None or str(named).lower() == "false" else str(named)


def _checkpoints(folder: Path) -> list[Path]:
    return [
        path for pattern in ("checkpoint-*", "_stage-*/checkpoint-*") for path in folder.glob(pattern) if path.is_dir()
    ]


def _state(checkpoint: str | Path) -> TrainerState:
    return TrainerState.load_from_json(Path(checkpoint, TRAINER_STATE_NAME))


def _is_last_step(checkpoint: str) -> bool:
    state = _state(checkpoint)
    return state.global_step >= state.max_steps


def _is_whole(checkpoint: Path) -> bool:
    """The Trainer writes its state last. It deletes a checkpoint's files in any order."""
    with suppress(ValueError, FileNotFoundError, NotADirectoryError):
        _state(checkpoint)
        return holds_our_model(checkpoint) and (checkpoint / SAFE_WEIGHTS_NAME).exists()
    return False


def _is_our_checkpoint(path: Path, in_our_run: bool) -> bool:
    """A kill may leave one that is half written or half deleted. It then has no config, and no file of another name."""
    known = (*MODEL_FILES, *TRAINER_FILES, CARD_NAME)
    names = [name for name in files_in(path) if not name.startswith(STAGING_PREFIX)]
    is_remnant = in_our_run and CONFIG_NAME not in names and all(any(map(Path(name).match, known)) for name in names)
    return bool(re.fullmatch(r"checkpoint-\d+", path.name)) and (holds_our_model(path) or is_remnant)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
