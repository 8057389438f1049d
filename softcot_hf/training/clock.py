"""The time left in a whole run, which no one progress bar knows."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

_FIRST_REPORT, _REPORT_EVERY = 60, 120  # seconds
_TRUSTED_AFTER = 30  # seconds of a job; before that, its start-up is most of what was timed


@dataclass
class Job:
    left: float  # questions or steps
    work: float  # a guess for each, in parameters times tokens
    enough: float = 1  # to know its pace from: answers come in bursts, and the first has waited for a whole batch
    timed: float = 0
    seconds: float = 0

    @property
    def trusted(self) -> bool:
        return self.seconds >= _TRUSTED_AFTER and self.timed >= self.enough


@dataclass(eq=False)
class Clock(TrainerCallback):
    """A job that has run for a while is priced at its own pace, and the others by their work, at the pace so far."""

    show: bool = True
    now: Callable[[], float] = time.monotonic
    jobs: dict[str, Job] = field(default_factory=dict)
    later_stages: int = 0

    def __post_init__(self) -> None:
        self._last = self.now()
        self._next_report = self._last + _FIRST_REPORT

    def seconds_left(self) -> float:
        jobs = self.jobs.values()
        done = sum(max(job.timed, job.enough) * job.work for job in jobs if job.timed)
        pace = sum(job.seconds for job in jobs) / (done or 1)
        each = (job.seconds / job.timed if job.trusted else job.work * pace for job in jobs)
        return sum(max(job.left, 0) * seconds for job, seconds in zip(jobs, each, strict=True))

    def tick(self, name: str) -> None:
        """One more is done. It is charged the time since the last tick."""
        job, now = self.jobs[name], self.now()
        job.left, job.timed, job.seconds = job.left - 1, job.timed + 1, job.seconds + now - self._last
        self._last = now
        if self.show and now >= self._next_report and (minutes := round(self.seconds_left() / 60)):
            self._next_report = now + _REPORT_EVERY
            hours = f"{minutes // 60} h " if minutes >= 60 else ""
            tqdm.write(f"About {hours}{minutes % 60} min left in the whole run.", file=sys.stderr)

    @contextmanager
    def part(self, name: str, size: float) -> Iterator[Callable[[int], None]]:
        """`size` of a job, of which some may be stored already. After each one, say how many are left."""
        after = self.jobs[name].left - size

        def one_done(left: int) -> None:
            self.jobs[name].left = after + left + 1
            self.tick(name)

        yield one_done
        self.jobs[name].left = after

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.jobs["steps"].left = state.max_steps * (1 + self.later_stages) - state.global_step

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._last = self.now()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.tick("steps")
