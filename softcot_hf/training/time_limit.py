"""How long a run will take, and sharing a given time among its stages."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, log2
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..engine.memory import default_batch_size
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.examples import IGNORED, Example
from ..upstream import input_device
from ..utils.storage import read_json, reading, write_json
from .arguments import TrainingOptions, rows_per_step
from .run_folder import TIME_NAME

_LEAST_SHARE = 0.25  # of its time, which a stage's steps get however long the work before them took
_CHECKPOINTS = 10
_BARE_REPLY_TOKENS = 150  # a guess at the length of an untrained backbone's reply
_TIMED_TOKENS = 256
_VALIDATIONS = 5  # by default: one before the first step, and four in the run


@dataclass(frozen=True)
class Workload:
    """What a recipe does in all its stages."""

    examples: Sequence[Example]  # that it trains on, or that are as long as those
    steps: int
    stages: int = 1
    sampled_chains: int = 0  # before the steps
    chains_in_step: int = 0  # that a step samples, if it does
    group_size: int = 1  # the chains that share a prompt

    @property
    def prompt_tokens(self) -> float:
        return fmean(example["labels"].count(IGNORED) for example in self.examples)


def now() -> float:
    return time.monotonic()


def estimate_seconds(
    model: SoftCoTForCausalLM, args: TrainingArguments, work: Workload, validation_rows: int, options: TrainingOptions
) -> float:
    """A rough time for a recipe: its tokens and its decoding steps, at the speed of two timed passes."""
    prompt, bare_reply = work.prompt_tokens, min(_BARE_REPLY_TOKENS, options.token_limit)
    reply = fmean(len(example["labels"]) for example in work.examples) - prompt
    if work.chains_in_step or work.sampled_chains >= len(work.examples):  # it learns chains of its own
        reply = bare_reply
    trained = work.steps * (work.chains_in_step or rows_per_step(args))
    validated = _VALIDATIONS * work.stages * validation_rows
    untrained = work.sampled_chains + validation_rows + work.steps * work.chains_in_step
    written = untrained * bare_reply + validated * reply
    # A backward pass costs as much as a forward one, and a validation measures the loss too.
    shared = prompt / work.group_size
    tokens = trained * (shared + 2 * reply) + validated * (2 * prompt + reply) + untrained * shared + written
    seconds = tokens * _time_pass(model, _TIMED_TOKENS) / _TIMED_TOKENS
    at_once = options.batch_size or default_batch_size(model.backbone, prompt + bare_reply)
    return (seconds + written / at_once * _time_pass(model, 1)) / args.world_size


def answers_in_time(model: SoftCoTForCausalLM, work: Workload, options: TrainingOptions, seconds: float) -> int:
    """Roughly how many answers the bare backbone writes in this time. It is a power of 2, so it seldom varies."""
    tokens = work.prompt_tokens + min(_BARE_REPLY_TOKENS, options.token_limit)
    return 2 ** max(int(log2(seconds * _TIMED_TOKENS / _time_pass(model, _TIMED_TOKENS) / tokens)), 0)


@torch.no_grad()
def _time_pass(model: SoftCoTForCausalLM, tokens: int) -> float:
    ids, seconds = torch.ones(tokens, 1, dtype=torch.long, device=input_device(model.backbone)), []
    for _ in range(2):  # the first warms up
        start = time.perf_counter()
        model.backbone(input_ids=ids, use_cache=False).logits[0, 0, 0].item()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


class TimeLimit(TrainerCallback):
    """Ends a stage when its share of the time is up, and lowers the learning rate so that it reaches 0 just then.

    A stage whose steps keep ahead of the clock keeps its own schedule, and leaves its time to the later ones. The time
    is stored with each checkpoint, so a resumed run counts the work that it keeps, and not the work that it lost.
    """

    def __init__(self, seconds: float, stages: int) -> None:
        self.seconds, self.stages, self.start = seconds, stages, now()

    @property
    def spent(self) -> float:
        return now() - self.start

    def begin_stage(self, number: int, folder: Path, step: int) -> None:
        """Share out the time that is left, for a stage that goes on from `step`."""
        self.folder = folder
        self.by_step = {own: seconds for own, seconds in _recorded(folder).items() if own <= step} if step else {}
        if self.by_step:
            self.start = now() - max(self.by_step.values())
        else:
            self._record(0)  # all the work before the stage's first step
        share = (self.seconds - self.by_step[0]) / (self.stages - number)
        self.for_stage = max(share, _LEAST_SHARE * self.seconds / self.stages)
        self.used = self._share_used()
        self._in_steps = self.used  # the share that went into steps, and not into validation

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **own: Any) -> None:
        self._step_began = self._share_used()
        for group in own["optimizer"].param_groups if state.global_step else ():
            group["lr"] = min(group["lr"], args.learning_rate * max(0.0, 1 - self.used))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        before, self.used = self.used, self._share_used()
        self._in_steps += self.used - self._step_began
        if self.used >= 1:
            state.max_steps, control.should_training_stop = state.global_step, True
        if int(_CHECKPOINTS * self.used) > int(_CHECKPOINTS * before) or self.used >= 1:
            control.should_log |= args.logging_strategy != "no"
            control.should_save |= args.save_strategy != "no"
        # Where the clock is ahead of the steps, it sets the validations too, as long as they take under half the time.
        if args.eval_strategy == "steps" and args.eval_steps < 1 and self.used > state.global_step / state.max_steps:
            is_due = self.used // args.eval_steps > before // args.eval_steps and 2 * self._in_steps > self.used
            control.should_evaluate = is_due or self.used >= 1
            control.should_save |= is_due and args.load_best_model_at_end
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if control.should_save or control.should_training_stop:
            self._record(state.global_step)

    def _share_used(self) -> float:
        return (self.spent - self.by_step[0]) / self.for_stage

    def _record(self, step: int) -> None:
        self.by_step.setdefault(step, self.spent)
        self.folder.mkdir(exist_ok=True)
        write_json(self.folder / TIME_NAME, {"seconds_by_step": self.by_step})


def _recorded(folder: Path) -> dict[int, float]:
    if not (path := folder / TIME_NAME).exists():
        return {}
    content = read_json(path)
    with reading(path, "Delete it, and the time is counted afresh."):
        by_step = {int(step): seconds for step, seconds in content["seconds_by_step"].items()}
        if 0 not in by_step or not all(0 <= seconds < inf for seconds in by_step.values()):
            raise ValueError("it lacks step 0, or has an impossible time")
    return by_step
