"""Training for a given time."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..results import read_json, write_json
from .run_folder import TIME_NAME

_LEAST_SHARE = 0.25  # of the time, which the steps get however long the work before them took
_CHECKPOINTS = 10
_RECORD_EVERY = 1  # seconds


def now() -> float:
    return time.monotonic()


def training_seconds(folder: Path) -> float:
    """The time that went into the last checkpoint of a run that had a time limit."""
    return max(_recorded(folder).values(), default=0.0)


class TimeLimit(TrainerCallback):
    """Ends a run when its time is up, and lowers the learning rate so that it reaches 0 just then.

    A run whose steps keep ahead of the clock keeps its own schedule. The time is stored with each checkpoint, so a
    resumed run counts the work that it keeps, and not the work that it lost.
    """

    def __init__(self, seconds: float, folder: Path) -> None:
        self.seconds, self.folder = seconds, folder
        self.by_step = _recorded(folder)  # step 0 has the work before the first step
        self._start = now() - self.by_step.get(0, 0.0)

    @property
    def spent(self) -> float:
        return now() - self._start

    @contextmanager
    def paused(self) -> Iterator[None]:
        spent = self.spent
        yield
        self._start = now() - spent

    def recording(self, one_done: Callable[[int], None]) -> Callable[[int], None]:
        """`one_done`, for work before the first step that a resumed run will find on disk."""

        def record(left: int) -> None:
            one_done(left)
            if self.by_step.keys() <= {0} and self.spent >= self.by_step.get(0, 0.0) + _RECORD_EVERY:
                self._record(0)

        return record

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.by_step = {step: seconds for step, seconds in self.by_step.items() if step <= state.global_step}
        if state.global_step and self.by_step:
            self._start = now() - max(self.by_step.values())
        else:
            self._record(0)
        self._for_steps = max(self.seconds - self.by_step[0], _LEAST_SHARE * self.seconds)
        self._used = self._share_used()

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **own: Any) -> None:
        for group in own["optimizer"].param_groups if state.global_step else ():
            group["lr"] = min(group["lr"], args.learning_rate * max(0.0, 1 - self._used))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        before, self._used = self._used, self._share_used()
        if self._used >= 1:
            state.max_steps, control.should_training_stop = state.global_step, True
        if int(_CHECKPOINTS * self._used) > int(_CHECKPOINTS * before) or self._used >= 1:
            control.should_log |= args.logging_strategy != "no"
            control.should_save |= args.save_strategy != "no"
        if control.should_save or control.should_training_stop:
            self._record(state.global_step)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if control.should_save:
            self._record(state.global_step)

    def _share_used(self) -> float:
        return (self.spent - self.by_step[0]) / self._for_steps

    def _record(self, step: int) -> None:
        self.by_step[step] = self.spent
        write_json(self.folder / TIME_NAME, {"seconds_by_step": self.by_step})


def _recorded(folder: Path) -> dict[int, float]:
    stored = read_json(folder / TIME_NAME)["seconds_by_step"] if (folder / TIME_NAME).exists() else {}
    return {int(step): seconds for step, seconds in stored.items()}
