"""A run's output folder: going on with the run that it holds, and destroying nothing that another wrote."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor
from transformers import TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME

from ..checkpoints.card import CARD_NAME, read_card
from ..checkpoints.config import read_config
from ..checkpoints.hub import TRAINER_FILES
from ..checkpoints.migrations import upgrade_run
from ..checkpoints.model_folder import (
    MODEL_FILES,
    STAGING_PREFIX,
    files_in,
    holds_our_model,
    read_weights,
    refuse_foreign_files,
    stored_questions,
    weights_fingerprint,
)
from ..configuration_softcot import SoftCoTConfig
from ..data.rows import Row
from ..data.source import rows_fingerprint
from ..data.splits import find_leaks, training_hashes
from ..utils import storage
from ..utils.processes import wait_for_everyone

_RUN_NAME, TIME_NAME = "training_run.json", "_time.json"
_EARLIER_RUN = "_earlier-run"  # holds another run's work until the run that replaces it has saved its model
SAMPLES_FOLDER, VALIDATION_FOLDER = "_samples", "_validation"
_WORK = ("_stage-*", SAMPLES_FOLDER, VALIDATION_FOLDER, TIME_NAME)
# Training again on other rows replaces a folder's model only with one of the same sort.
_SAME_SORT = ("method", "backbone_name_or_path", "assistant_name_or_path")


class RunFolder:
    """The folder of a run on these rows. Nothing in it changes until `running` is entered."""

    identity: str  # a hash of the run's, which all that it stores carries. `running` sets it

    def __init__(self, args: TrainingArguments, rows: Sequence[Row], config: SoftCoTConfig) -> None:
        self.args, self.path = args, Path(args.output_dir)
        refuse_foreign_work(self.path)
        self._record, saved = _read_record(self.path), saved_settings(self.path)
        self.has_other_rows = bool(saved) and saved["data"] != rows_fingerprint(rows)
        self.trains_again = self.has_other_rows and self._may_replace(rows, config)
        # The saved settings that this run keeps to. Other rows may need more thoughts.
        self.saved_choices = {} if self.trains_again else saved
        if self.has_other_rows:
            self.saved_choices.pop("num_thoughts", None)

    def stage_folders(self, count: int) -> list[Path]:
        return [*(self.path / f"_stage-{number}" for number in range(count - 1)), self.path]

    def find_checkpoint(self, stages: list[Path], settings: dict[str, Any]) -> Path | None:
        """The checkpoint to go on from, if any. A run with other settings is refused, unless it is resumed by name."""
        if self.trains_again:
            return None
        named, checkpoint = _named_checkpoint(self.args), self.last_checkpoint(stages)
        if named is None and (holds_our_model(self.path) or _checkpoints(self.path)):
            remedy = "Choose another --output-dir, or train on from a checkpoint with --resume-from-checkpoint."
            if not self._record:
                raise FileExistsError(f"{self.path} already holds a model. {remedy}")
            storage.refuse_other_settings(self.path, self._record["settings"], settings, remedy)
        elif named and named.lower() != "true":
            if not (checkpoint := Path(named)).joinpath(TRAINER_STATE_NAME).is_file():
                raise FileNotFoundError(f"{named} is not a checkpoint: it has no {TRAINER_STATE_NAME}.")
        elif named and not checkpoint:
            raise FileNotFoundError(f"{self.path} has no checkpoint to resume from.")
        if checkpoint:
            _check_checkpoint(checkpoint)
        return checkpoint

    def last_checkpoint(self, stages: list[Path]) -> Path | None:
        """The latest whole checkpoint of the recorded run. One that was resumed by name may have left another's."""
        whole = {
            (number, checkpoint_state(path).global_step): path
            for number, stage in enumerate(stages)
            for path in stage.glob("checkpoint-*")
            if is_whole(path) and _identity_of(path) in (None, self._record.get("identity"))
        }
        return whole[max(whole)] if whole else None

    @contextmanager
    def running(self, settings: dict[str, Any], length: dict[str, Any], checkpoint: Path | None) -> Iterator[None]:
        """Lock the folder and record the run. Every process enters this."""
        is_another_run = bool(self._record and storage.changed_settings(self._record["settings"], settings))
        # A later release may know more settings, so the hash is kept for as long as the stored ones agree.
        self.identity = (not is_another_run and self._record.get("identity")) or storage.digest(settings)
        outdated = [*_WORK, "checkpoint-*"] if is_another_run and not checkpoint else []
        if is_another_run and checkpoint and self.has_other_rows:
            outdated = [SAMPLES_FOLDER, VALIDATION_FOLDER, TIME_NAME]
        self._record = {"identity": self.identity, "settings": settings, "length": length}
        wait_for_everyone()  # each process has read the folder as it was
        with ExitStack() as stack:
            if self.args.should_save:
                stack.enter_context(storage.sole_run(self.path))
                stack.enter_context(self._replacing_earlier_work(outdated, is_another_run))
            wait_for_everyone()
            yield

    def save(self, path: Path, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
        """Store tensors, and facts about them that JSON can hold, as this run's."""
        if self.args.should_save:
            metadata = {name: json.dumps(fact) for name, fact in (facts | {"identity": self.identity}).items()}
            storage.write_atomically(path, save({name: own.contiguous() for name, own in tensors.items()}, metadata))

    def load(self, path: Path) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        """What `save` stored, unless it is another run's."""
        with storage.reading(path, "Delete it, and run the command again."), safe_open(path, "pt") as file:
            facts = {name: json.loads(fact) for name, fact in file.metadata().items()}
            return (load_file(path), facts) if facts.pop("identity", self.identity) == self.identity else None

    def saved_weights(self) -> str | None:
        """The fingerprint of the folder's model, if it has one whose weights can be read."""
        with suppress(OSError):
            return weights_fingerprint(read_weights(self.path, {}))
        return None

    def _may_replace(self, rows: Sequence[Row], config: SoftCoTConfig) -> bool:
        """Whether the run here has finished, and these are its rows with some added or corrected."""
        checkpoint = self.last_checkpoint([*sorted(self.path.glob("_stage-*")), self.path])
        state = checkpoint_state(checkpoint) if checkpoint else TrainerState()
        is_finished = state.global_step >= state.max_steps and (not checkpoint or checkpoint.parent == self.path)
        # A run may also have saved its model after it left out its last stage, or cut that short.
        facts = (read_config(self.path, {}, {}).training or {}) if holds_our_model(self.path) else {}
        is_finished |= facts.get("run", "") == self._record["identity"] and facts.get("steps", -1) >= state.global_step
        earlier = stored_questions(checkpoint or self.path)
        known = max(len(earlier & training_hashes(rows)), sum(find_leaks(rows, earlier)))
        is_same_sort = all(self._record["settings"][name] == getattr(config, name) for name in _SAME_SORT)
        return is_finished and 2 * known > len(earlier) and is_same_sort and not _named_checkpoint(self.args)

    @contextmanager
    def _replacing_earlier_work(self, outdated: list[str], is_another_run: bool) -> Iterator[None]:
        """Set aside what was worked out from other rows or settings. The folder's model is not touched.

        If the run is refused before it has a checkpoint of its own, the earlier run is put back as it was.
        """
        folder, record, aside = self.path, self.path / _RUN_NAME, self.path / _EARLIER_RUN
        earlier_record, was_aside = record.read_bytes() if saved_settings(folder) else None, aside.exists()
        # The last checkpoint goes last, because it shows that the earlier run had finished.
        moved = sorted((path for pattern in outdated for path in folder.glob(pattern)), key=os.path.getmtime)
        for path in moved:
            aside.mkdir(exist_ok=True)
            _remove(aside / path.name)
            path.replace(aside / path.name)
        before, checkpoints = set(folder.iterdir()), set(_checkpoints(folder))
        storage.write_json(record, self._record)
        try:
            yield
        except (ValueError, OSError, MemoryError):
            if earlier_record and set(_checkpoints(folder)) == checkpoints:
                for path in {path for pattern in _WORK for path in folder.glob(pattern) if is_another_run} - before:
                    _remove(path)
                for path in moved:
                    (aside / path.name).replace(path)
                if not was_aside:
                    _remove(aside)
                storage.write_atomically(record, earlier_record)
            raise
        _remove(aside)


def saved_settings(folder: Path, with_length: bool = False) -> dict[str, Any]:
    """The identity of the run that has a checkpoint or a finished model here, if there is one."""
    if not (record := _read_record(folder)) or not (holds_our_model(folder) or _checkpoints(folder)):
        return {}
    return record["settings"] | (record["length"] if with_length else {})


def _read_record(folder: Path) -> dict[str, Any]:
    if not (path := folder / _RUN_NAME).exists():
        return {}
    content = storage.read_json(path)
    with storage.reading(path):
        record = upgrade_run(content)
        storage.check_types(record, {"settings": dict, "length": dict, "identity": str | None})
        needed = {name: record["settings"][name] for name in ("data", "recipe", "projector_init", *_SAME_SORT)}
        storage.check_types(needed, {"data": str, "recipe": str, "method": str})
    return record


def refuse_foreign_work(folder: Path) -> None:
    """Raise if a run here would replace or delete anything that a run did not write."""
    refuse_foreign_files(folder)
    read_card(folder)
    ours = bool(_read_record(folder))
    # The Trainer deletes old checkpoints, and takes any folder whose name starts like one for its own.
    foreign = [path for path in _checkpoints(folder) if not _is_our_checkpoint(path, ours)]
    foreign += [path for pattern in (*_WORK, _EARLIER_RUN) for path in folder.glob(pattern) if not ours]
    if foreign:
        raise FileExistsError(
            f"{folder} holds {', '.join(sorted(path.name for path in foreign))}, which softcot did not write and "
            "training could delete. Move that away, or choose another --output-dir."
        )


def checkpoint_state(checkpoint: Path) -> TrainerState:
    with storage.reading(path := checkpoint / TRAINER_STATE_NAME):
        state = TrainerState.load_from_json(path)
        storage.check_types(vars(state), {"global_step": int, "max_steps": int, "log_history": list})
    return state


def is_whole(checkpoint: Path) -> bool:
    """The Trainer writes its state last. It deletes a checkpoint's files in any order."""
    with suppress(ValueError, FileNotFoundError, NotADirectoryError):
        checkpoint_state(checkpoint)
        return holds_our_model(checkpoint) and (checkpoint / SAFE_WEIGHTS_NAME).exists()
    return False


def _check_checkpoint(checkpoint: Path) -> None:
    """Name a damaged file now. The Trainer would not."""
    checkpoint_state(checkpoint)
    read_weights(checkpoint, {})
    for path in checkpoint.glob("*.pt*"):
        with storage.reading(path, "Delete its checkpoint, to go on from the one before."):
            ZipFile(path).close()


def _identity_of(checkpoint: Path) -> str | None:
    return (read_config(checkpoint, {}, {}).training or {}).get("run")


def _named_checkpoint(args: TrainingArguments) -> str | None:
    """A path, or `true` for the last one."""
    named = args.resume_from_checkpoint
    return None if named is None or str(named).lower() == "false" else str(named)


def _checkpoints(folder: Path) -> list[Path]:
    paths = [*folder.glob("checkpoint-*"), *folder.glob("_stage-*/checkpoint-*")]
    return [path for path in paths if path.is_dir()]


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
