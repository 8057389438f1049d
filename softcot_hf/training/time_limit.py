"""Sharing a given time among a run's stages and their validations."""

import time
from math import inf
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..utils.storage import read_json, reading, write_json
from .progress import ClockBar
from .run_folder import TIME_NAME

_LEAST_SHARE = 0.25  # of its time, which a stage's steps get however long the work before them took
_CHECKPOINTS = 10
_VALIDATION_SHARE = 0.15  # of a stage's time, for the validations before its last
_OVERRUN = 0.04  # of the run's time, by which a last step may end late


def now() -> float:
    return time.monotonic()


class TimeLimit(TrainerCallback):
    """Ends a stage when its share of the time is up, and lowers the learning rate so that it reaches 0 just then.

    A stage whose steps keep ahead of the clock keeps its own schedule, and leaves its time to the later ones. The time
    is stored with each checkpoint, so a resumed run counts the work that it keeps, and not the work that it lost.
    `last_validations` is the number that follow the run's last step, for which time is kept.
    """

    def __init__(self, seconds: float, last_validations: int) -> None:
        self.seconds, self.last_validations, self.start = seconds, last_validations, now()
        self.validation_seconds, self.bar = 0.0, ClockBar(seconds, lambda: self.spent)

    @property
    def spent(self) -> float:
        return now() - self.start

    @property
    def left(self) -> float:
        """The seconds that are left for steps."""
        return self.seconds - self.spent - self.last_validations * self.validation_seconds

    @property
    def spare(self) -> float:
        """The seconds that work after the last validation may take."""
        return max((1 + _OVERRUN) * self.seconds - self.spent, 0)

    @property
    def for_stage(self) -> float:
        """The seconds from the stage's first step to its last."""
        share = (self.seconds - self.by_step[0]) / self.sharing - self.last_validations * self.validation_seconds
        return max(share, _LEAST_SHARE * self.seconds / self.stages)

    @property
    def used(self) -> float:
        return (self.spent - self.by_step[0]) / self.for_stage

    def begin_stage(self, folder: Path, step: int, sharing: int, stages: int) -> None:
        """Give a stage that goes on from `step` its part of the time left, which `sharing` stages share."""
        self.folder, self.sharing, self.stages = folder, sharing, stages
        recorded, validation_seconds, ended = _recorded(folder) if step else ({}, self.validation_seconds, None)
        self.by_step = {own: seconds for own, seconds in recorded.items() if own <= step}
        self.validation_seconds, self._progress = validation_seconds, 0.0
        self._validating_since = None if step or self.validation_seconds else now()
        if self.by_step:
            self.start = now() - max(self.by_step.values())
        else:
            self.by_step[0] = self.spent
        self.is_up = bool(step) and (self.used >= 1 or ended == [step, self.seconds])

    def progress(self, state: TrainerState) -> float:
        """How far the stage has come, by the clock or by its steps."""
        return max(self.used, state.global_step / state.max_steps)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **own: Any) -> None:
        if self._validating_since is not None:
            self.validation_seconds, self._validating_since = now() - self._validating_since, None
        if not state.global_step:
            self.by_step[0] = self.spent  # all the work before the stage's first step
        self._step_began, self._progress = self.spent, self._progress or self.progress(state)
        for group in own["optimizer"].param_groups if state.global_step else ():
            group["lr"] = min(group["lr"], args.learning_rate * max(0.0, 1 - self.used))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        before, progress = self._progress, self.progress(state)
        self._progress, late = progress, self.spent - self._step_began - (1 - self.used) * self.for_stage
        self.is_up = self.used >= 1 or late > _OVERRUN * self.seconds
        if self.is_up:
            state.max_steps, control.should_training_stop = state.global_step, True
        if int(_CHECKPOINTS * progress) > int(_CHECKPOINTS * before) or self.is_up:
            control.should_log |= args.logging_strategy != "no"
            control.should_save |= args.save_strategy != "no"
        if args.eval_strategy == "steps" and args.eval_steps < 1:
            affordable = (
                _VALIDATION_SHARE * self.for_stage // self.validation_seconds if self.validation_seconds else inf
            )
            parts = min(1 / args.eval_steps, max(affordable, 1) + 1)
            control.should_evaluate = int(parts * progress) > int(parts * before) or self.is_up
            control.should_save |= control.should_evaluate and args.load_best_model_at_end
        self._validating_since = now() if control.should_evaluate else None
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if control.should_save or control.should_training_stop:
            self.by_step.setdefault(state.global_step, self.spent)
            ended = [state.global_step, self.seconds] if self.is_up else None
            times = {"seconds_by_step": self.by_step, "validation_seconds": self.validation_seconds, "ended": ended}
            self.folder.mkdir(exist_ok=True)
            write_json(self.folder / TIME_NAME, times)


def _recorded(folder: Path) -> tuple[dict[int, float], float, list[float] | None]:
    """The seconds until each checkpoint, those of a validation, and the step and the limit at which the time was up."""
    if not (path := folder / TIME_NAME).exists():
        return {}, 0, None
    content = read_json(path)
    with reading(path, "Delete it, and the time is counted afresh."):
        by_step = {int(step): seconds for step, seconds in content["seconds_by_step"].items()}
        validation_seconds = content.get("validation_seconds", 0)
        if 0 not in by_step or not all(0 <= seconds < inf for seconds in (*by_step.values(), validation_seconds)):
            raise ValueError("it lacks step 0, or has an impossible time")
    return by_step, validation_seconds, content.get("ended")
