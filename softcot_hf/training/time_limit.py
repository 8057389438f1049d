"""How long a run will take, and training for a given time."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import log2
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..engine.memory import default_batch_size
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.examples import IGNORED, Example
from ..upstream import input_device
from ..utils.storage import read_json, write_json
from .arguments import TrainingOptions, count_steps, rows_per_step
from .run_folder import TIME_NAME

_LEAST_SHARE = 0.25  # of the time, which the steps get however long the work before them took
_CHECKPOINTS = 10
_BARE_REPLY_TOKENS = 150  # a guess at the length of an untrained backbone's reply
_TIMED_TOKENS = 256
_VALIDATIONS = 5  # by default: one before the first step, and four in the run


@dataclass(frozen=True)
class Workload:
    """What a recipe does in all its stages."""

    examples: Sequence[Example]  # that it trains on, or that are as long as those
    stages: int = 1
    sampled_chains: int = 0  # before the steps
    groups_in_step: int = 0  # the questions for which a step samples chains, if it does
    group_size: int = 1


def now() -> float:
    return time.monotonic()


def estimate_seconds(
    model: SoftCoTForCausalLM, args: TrainingArguments, work: Workload, validation_rows: int, options: TrainingOptions
) -> float:
    """A rough time for the whole run: its tokens and its decoding steps, at the pace of two timed passes."""
    prompt = fmean(example["labels"].count(IGNORED) for example in work.examples)
    bare_reply = min(_BARE_REPLY_TOKENS, options.max_new_tokens)
    reply = fmean(len(example["labels"]) for example in work.examples) - prompt
    if work.groups_in_step or work.sampled_chains >= len(work.examples):  # it learns chains of its own
        reply = bare_reply
    steps = work.stages * count_steps(args, len(work.examples))
    trained = steps * (work.groups_in_step * work.group_size or rows_per_step(args))
    validated = _VALIDATIONS * work.stages * validation_rows
    untrained = work.sampled_chains + validation_rows + trained * bool(work.groups_in_step)
    written = untrained * bare_reply + validated * reply
    # A backward pass costs as much as a forward one, and a validation measures the loss too.
    shared = prompt / work.group_size
    tokens = trained * (shared + 2 * reply) + validated * (2 * prompt + reply) + untrained * shared + written
    seconds = tokens * _time_pass(model, _TIMED_TOKENS) / _TIMED_TOKENS
    at_once = options.batch_size or default_batch_size(model.backbone, prompt + bare_reply)
    return (seconds + written / at_once * _time_pass(model, 1)) / args.world_size


def answers_in_time(model: SoftCoTForCausalLM, work: Workload, options: TrainingOptions, seconds: float) -> int:
    """Roughly how many answers the bare backbone writes in this time. It is a power of 2, so it seldom varies."""
    prompt = fmean(example["labels"].count(IGNORED) for example in work.examples)
    tokens = prompt + min(_BARE_REPLY_TOKENS, options.max_new_tokens)
    return 2 ** max(int(log2(seconds * _TIMED_TOKENS / _time_pass(model, _TIMED_TOKENS) / tokens)), 0)


@torch.no_grad()
def _time_pass(model: SoftCoTForCausalLM, tokens: int) -> float:
    ids, seconds = torch.ones(tokens, 1, dtype=torch.long, device=input_device(model.backbone)), []
    for _ in range(2):  # the first warms up
        start = time.perf_counter()
        model.backbone(input_ids=ids, use_cache=False).logits[0, 0, 0].item()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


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
        self._start = now()

    @property
    def spent(self) -> float:
        return now() - self._start

    @contextmanager
    def paused(self) -> Iterator[None]:
        spent = self.spent
        yield
        self._start = now() - spent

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
