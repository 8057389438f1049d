"""A run's output folder: going on with the run that it holds, and destroying nothing that another wrote."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME

from ..checkpoints.card import CARD_NAME, read_card
from ..checkpoints.hub import TRAINER_FILES
from ..checkpoints.migrations import rows_of_stored_run, upgrade_run_settings, upgrade_validation_folders
from ..checkpoints.model_folder import (
    MODEL_FILES,
    STAGING_PREFIX,
    files_in,
    holds_our_model,
    read_weights,
    refuse_foreign_files,
    stored_questions,
)
from ..configuration_softcot import SoftCoTConfig
from ..data.rows import Row
from ..data.source import DataSource, rows_fingerprint
from ..data.splits import row_key, sample_rows
from ..scoring.row_scorers import as_labels
from ..utils.processes import wait_for_everyone
from ..utils.storage import read_json, refuse_other_settings, sole_run, write_atomically, write_json

_RUN_NAME, TIME_NAME = "training_run.json", "_time.json"
_EARLIER_RUN = "_earlier-run"  # holds a finished run's work until the run that replaces it has saved its model
VALIDATION_FOLDER = "_validation"
_WORK_ON_ROWS = ("_stage-*", "_samples", VALIDATION_FOLDER, TIME_NAME)
_WORKING_FOLDERS = (*_WORK_ON_ROWS, _EARLIER_RUN)
# Training again on other rows replaces a folder's model only with one of the same sort.
_SAME_SORT = ("method", "backbone_name_or_path", "assistant_name_or_path")


class RunFolder:
    """Nothing in the folder changes until `running` is entered."""

    def __init__(self, args: TrainingArguments) -> None:
        self.args, self.path = args, Path(args.output_dir)
        refuse_foreign_work(self.path)
        self._record = read_json(self.path / _RUN_NAME) if (self.path / _RUN_NAME).is_file() else {}
        self._recorded = upgrade_run_settings(self._record["settings"]) if self._record else {}
        self.saved_settings = saved_settings(self.path)
        self.has_other_rows = self.trains_again = False  # `read_rows` finds out

    @property
    def saved_choices(self) -> dict[str, Any]:
        """The saved settings that this run keeps to. Other rows may need more thoughts and steps."""
        outdated = {"num_thoughts", "max_steps"} if self.has_other_rows else set()
        kept = {name: value for name, value in self.saved_settings.items() if name not in outdated}
        return {} if self.trains_again else kept

    def read_rows(self, source: DataSource, config: SoftCoTConfig, keep_columns: bool, most: int | None) -> list[Row]:
        """Read the training rows as the saved run did, and see whether they are still its rows."""
        rows = rows_of_stored_run(source, "train", self.saved_settings.get("data"), keep_columns=keep_columns)
        rows = rows if source.kind else as_labels(rows, config.labels or ())
        used, known = sample_rows(rows, most), (self._recorded.get("data"), self._record.get("all_rows"))
        self._rows_fingerprint = rows_fingerprint(used)
        self.has_other_rows = bool(self.saved_settings) and self._rows_fingerprint not in known
        self.trains_again = self.has_other_rows and self._may_replace(used, config)
        return rows

    def stage_folders(self, count: int) -> list[Path]:
        return [*(self.path / f"_stage-{number}" for number in range(count - 1)), self.path]

    def find_checkpoint(self, stages: list[Path], settings: dict[str, Any]) -> str | None:
        """The checkpoint to go on from, if any. A run with other settings is refused, unless it is resumed by name."""
        if self.trains_again:
            return None
        checkpoint = _named_checkpoint(self.args)
        if checkpoint is None:
            checkpoint = last_checkpoint(stages)
            if checkpoint or (self.path / CONFIG_NAME).exists() or any(self.path.glob("_stage-*/checkpoint-*")):
                remedy = "Choose another --output-dir, or train on from a checkpoint with --resume-from-checkpoint."
                if not self._record:
                    raise FileExistsError(f"{self.path} already holds a model. {remedy}")
                refuse_other_settings(self.path, self._recorded, settings, remedy)
        elif checkpoint.lower() == "true":
            checkpoint = last_checkpoint(stages)
            if checkpoint is None:
                raise FileNotFoundError(f"{self.path} has no checkpoint to resume from.")
        elif not Path(checkpoint, TRAINER_STATE_NAME).is_file():
            raise FileNotFoundError(f"{checkpoint} is not a checkpoint: it has no {TRAINER_STATE_NAME}.")
        if checkpoint and stages[1:] and self.has_other_rows:
            raise ValueError("A run of several stages or rounds cannot go on with other rows. Give a new --output-dir.")
        return checkpoint

    @contextmanager
    def running(self, settings: dict[str, Any], checkpoint: str | None) -> Iterator[None]:
        """Lock the folder and record the run. Every process enters this."""
        wait_for_everyone()  # each process has read the folder as it was
        with ExitStack() as stack:
            if self.args.should_save:
                stack.enter_context(sole_run(self.path))
                stack.enter_context(self._replacing_earlier_work(settings, checkpoint))
            wait_for_everyone()
            yield

    def _may_replace(self, rows: Sequence[Row], config: SoftCoTConfig) -> bool:
        """Whether the run here has finished, and these are its rows with some added or corrected."""
        checkpoint = last_checkpoint([*sorted(self.path.glob("_stage-*")), self.path])
        is_finished = not checkpoint or (Path(checkpoint).parent == self.path and _is_last_step(checkpoint))
        earlier = stored_questions(checkpoint or self.path)
        is_same_task = 2 * len(earlier.intersection(map(row_key, rows))) > len(earlier)
        is_same_sort = all(self.saved_settings[name] == getattr(config, name) for name in _SAME_SORT)
        return is_finished and is_same_task and is_same_sort and not _named_checkpoint(self.args)

    @contextmanager
    def _replacing_earlier_work(self, settings: dict[str, Any], checkpoint: str | None) -> Iterator[None]:
        """Set aside what was worked out from other rows or settings. The folder's model is not touched.

        If the run is refused before it has a checkpoint of its own, the earlier run is put back as it was.
        """
        folder, record, aside = self.path, self.path / _RUN_NAME, self.path / _EARLIER_RUN
        earlier_record, was_aside = record.read_bytes() if self.saved_settings else None, aside.exists()
        stored = json.loads(json.dumps(settings))
        is_another_run = any(stored.get(name) != value for name, value in self._recorded.items())
        outdated = [VALIDATION_FOLDER] if is_another_run else []
        if self.has_other_rows:
            outdated = [*_WORK_ON_ROWS] if checkpoint else [*_WORK_ON_ROWS, "checkpoint-*"]
        # The last checkpoint goes last, because it shows that the earlier run had finished.
        moved = sorted((path for pattern in outdated for path in folder.glob(pattern)), key=os.path.getmtime)
        for path in moved:
            aside.mkdir(exist_ok=True)
            _remove(aside / path.name)
            path.replace(aside / path.name)
        upgrade_validation_folders(folder / VALIDATION_FOLDER, validation_name)
        before, checkpoints = set(folder.iterdir()), set(_checkpoints(folder))
        write_json(record, {"settings": settings, "all_rows": self._rows_fingerprint})
        try:
            yield
        except (ValueError, OSError, MemoryError):
            if earlier_record and is_another_run and set(_checkpoints(folder)) == checkpoints:
                for path in {path for pattern in _WORKING_FOLDERS for path in folder.glob(pattern)} - before:
                    _remove(path)
                for path in moved:
                    (aside / path.name).replace(path)
                if not was_aside:
                    _remove(aside)
                write_atomically(record, earlier_record)
            raise
        _remove(aside)


def saved_settings(folder: Path) -> dict[str, Any]:
    """The settings of the run that has a checkpoint or a finished model here, if there is one."""
    has_run = (folder / _RUN_NAME).is_file() and (holds_our_model(folder) or _checkpoints(folder))
    return upgrade_run_settings(read_json(folder / _RUN_NAME)["settings"]) if has_run else {}


def validation_name(max_new_tokens: int, constrain_labels: bool) -> str:
    """A resumed run may change these two, and its answers are then not comparable with the earlier ones."""
    return f"{max_new_tokens}-tokens" + "-labels" * constrain_labels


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
