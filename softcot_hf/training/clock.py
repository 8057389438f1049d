"""The time left in a whole run, which no one progress bar knows. All of the estimate is made here."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import ceil
from statistics import fmean
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.examples import IGNORED, Example

_BARE_REPLY_TOKENS = 150  # a guess
_FIRST_REPORT, _REPORT_EVERY = 60, 120  # seconds
_TRUSTED_AFTER = 30  # seconds of a job; before that, its start-up is most of what was timed


@dataclass(frozen=True)
class Workload:
    """What a recipe does in each of its stages."""

    examples: Sequence[Example]  # that it trains on, or that are as long as those
    stages: int = 1
    chains_before_stage: int = 0  # sampled for each example
    chains_in_step: int = 0
    sampled_rows: int | None = None  # if only some are sampled before a stage, and their chains are a few examples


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
    stage: int = 0  # of `stages`
    stages: int = 1
    processes: int = 1
    validation_rows: int = 0

    def __post_init__(self) -> None:
        self._last = self.now()
        self._next_report = self._last + _FIRST_REPORT

    def plan(
        self,
        model: SoftCoTForCausalLM,
        args: TrainingArguments,
        work: Workload,
        *,
        read_ahead: int,
        validation_rows: int,
        max_new_tokens: int,
        batch_size: int,
    ) -> None:
        """List a run's jobs. `read_ahead` counts the assistant's questions, and `batch_size` chains."""
        self.stages, self.processes, self.validation_rows = work.stages, args.world_size, validation_rows
        prompt = fmean(example["labels"].count(IGNORED) for example in work.examples)
        bare = min(_BARE_REPLY_TOKENS, max_new_tokens)
        sampled = (work.chains_before_stage and work.sampled_rows is None) or work.chains_in_step
        reply = bare if sampled else fmean(len(example["labels"]) for example in work.examples) - prompt
        # A backward pass costs as much as a forward one, and so does writing the chain.
        row = work.chains_in_step * (prompt + 3 * reply) or prompt + 2 * reply
        size = model.backbone.num_parameters()
        rows = (len(work.examples) if work.sampled_rows is None else work.sampled_rows) / self.processes
        steps, held = count_steps(args, len(work.examples)), validation_rows / self.processes
        self.jobs = {
            "assistant": Job(read_ahead / self.processes, read_ahead and model.assistant.num_parameters() * prompt, 32),
            "zero-shot": Job(held, size * (prompt + bare), held // 2),
            "sampling": Job(
                work.stages * rows * bool(work.chains_before_stage),
                size * (prompt + work.chains_before_stage * bare),
                min(int(rows), 2 * batch_size),
            ),
            "steps": Job(work.stages * steps, size * args.train_batch_size * args.gradient_accumulation_steps * row),
            # A validation writes answers, and measures the loss too.
            "validation": Job(
                held and (1 + work.stages * _validations(args, steps)) * held, size * 2 * (prompt + reply), held
            ),
        }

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
        """`size` of a job, over all processes, some maybe stored already. After each, say how many are left here."""
        after = max(self.jobs[name].left - size / self.processes, 0)

        def one_done(left: int) -> None:
            self.jobs[name].left = after + left + 1
            self.tick(name)

        yield one_done
        self.jobs[name].left = after

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        stages_left = self.stages - self.stage
        self.jobs["steps"].left = state.max_steps * stages_left - state.global_step
        if self.validation_rows:
            each = _validations(args, state.max_steps)
            left = each * stages_left - each * state.global_step // state.max_steps
            left += not (self.stage or state.global_step)  # of the starting weights
            self.jobs["validation"].left = left * self.validation_rows / self.processes

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._last = self.now()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.tick("steps")


def count_steps(args: TrainingArguments, examples: int) -> int:
    """Of one stage."""
    batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    return args.max_steps if args.max_steps > 0 else ceil(args.num_train_epochs * ceil(examples / batch))


def _validations(args: TrainingArguments, steps: int) -> int:
    """How often a stage of so many steps is validated."""
    if args.eval_strategy == "epoch":
        return ceil(args.num_train_epochs)
    return ceil(steps / (args.eval_steps if args.eval_steps >= 1 else ceil(steps * args.eval_steps)))
