"""Sharing out the minutes of `softcot compare`, at the pace that this machine shows on a few training rows."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import DataCollatorForSeq2Seq

from ..data.rows import Row
from ..data.source import DataSource
from ..data.splits import sample_rows
from ..evaluation.evaluate import evaluate_model
from ..evaluation.verdict import BASELINE, FEW_SHOT
from ..methods import METHODS
from ..methods.tokenized_rows import tokenize_rows
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.texts import REASONING_INSTRUCTIONS
from ..training.instructions import TRIAL_ROWS, TRIAL_SHARE
from .grid import has_assistant

FEWEST = 32  # questions to test on, and rows to train on, however short the time
_ANSWERING_SHARE = 1 / 2  # of the whole, at most
_LEAST_TRAINING_SHARE = 1 / 10
_SAMPLING_SHARE = 1 / 3  # of what answering leaves, at most
_TIMED_ANSWERS, _TIMED_ROWS = 16, 4
_SPARE_ROWS = 4  # times as many as a method is expected to reach, because a few rows give its pace only roughly


@dataclass
class Pace:
    """How long each kind of work takes on this machine, in seconds."""

    trial: float  # all that it took to find these
    loading: float
    reading: float  # the assistant, for each question
    learning: float  # a forward and a backward pass, for each row
    answering: dict[str, float]  # zero-shot and few-shot, for each question

    def seconds_to_answer(self, methods: Sequence[str]) -> float:
        """The time for all the methods to answer one question.

        Until it is trained, a method is taken to write as much as zero-shot.
        """
        return sum(
            self.answering.get(name, self.answering[BASELINE]) + self.reading * has_assistant(name) for name in methods
        )


@dataclass
class Allowance:
    """What each method may spend on training."""

    seconds: float  # of training, for each method
    rows: dict[str, int]
    overrun: float  # the seconds by which the whole is expected to be late


def time_training(model: SoftCoTForCausalLM, rows: Sequence[Row]) -> tuple[float, float]:
    """Measure `Pace.reading` and `Pace.learning`. The model is left with gradients."""
    fitting = tokenize_rows(model, sample_rows(rows, FEWEST), False)
    examples = [stages[-1] for stages in fitting.examples[:_TIMED_ROWS]]
    prompts = [model.prompt_for(row["question"]) for row in fitting.rows[-_TIMED_ROWS:]]
    batch = DataCollatorForSeq2Seq(model.tokenizer)(examples).to(model.backbone.device)

    def read() -> None:
        with torch.no_grad():
            for prompt in prompts:
                if prompt.thoughts:
                    prompt.thoughts().cpu()

    def learn() -> None:
        loss = model.train()(**batch, skip_logits=True).loss
        loss.backward()
        loss.item()  # which waits for the device

    seconds = []
    for job in (read, read, learn, learn):  # the first of each warms up, and leaves the assistant's states for `learn`
        start = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - start)
    return seconds[1] / len(prompts), seconds[3] / len(examples)


def time_answers(model: SoftCoTForCausalLM, source: DataSource, **options: Any) -> dict[str, float]:
    """Measure `Pace.answering` on training questions. `options` are those of `evaluate_model`."""
    options |= {"split": "train", "sample": _TIMED_ANSWERS, "train_data": source, "progress": False}
    with TemporaryDirectory() as folder:
        return seconds_per_answer(evaluate_model(model, source, folder, methods=[BASELINE, FEW_SHOT], **options))


def seconds_per_answer(summary: dict[str, Any]) -> dict[str, float]:
    return {name: figures["seconds"] / figures["questions"] for name, figures in summary["methods"].items()}


def trial_rows(budget: float, seconds_per_answer: float) -> int:
    """On how many rows to try each built-in instruction."""
    return min(TRIAL_ROWS, _fitting_in(TRIAL_SHARE * budget, len(REASONING_INSTRUCTIONS) * seconds_per_answer))


def questions_in_time(budget: float, pace: Pace, methods: Sequence[str], available: int) -> int:
    """How many of the `available` questions to test on, in a budget of so many seconds."""
    affordable = _fitting_in(_ANSWERING_SHARE * budget, pace.seconds_to_answer(methods))
    return min(available, affordable)


def share_training(
    budget: float,
    pace: Pace,
    methods: Sequence[str],
    questions: int,
    rows: int,
    chains_per_row: float,
    probes: bool = False,
) -> Allowance:
    """Share out equally the seconds that loading and answering leave.

    `chains_per_row` are sampled once, for all the methods to learn from.
    """
    trained = [name for name in methods if name in METHODS]
    loading = (len(methods) + len(trained)) * pace.loading
    left = budget - pace.trial - loading - questions * pace.seconds_to_answer(methods)
    planned = max(left, _LEAST_TRAINING_SHARE * budget)
    sampling = chains_per_row * pace.answering[BASELINE]
    rows = min(rows, _fitting_in(_SAMPLING_SHARE * planned, sampling))
    seconds = max(planned - rows * sampling, (1 - _SAMPLING_SHARE) * planned) / len(trained)

    # The assistant takes at most half of the time. Unless probes are fitted to them, it reads no more rows than there
    # is time to learn from.
    assisted = _fitting_in(seconds, pace.reading + max(pace.reading, 0 if probes else pace.learning))
    alone = _fitting_in(_SPARE_ROWS * seconds, pace.learning)
    counts = {name: min(rows, assisted if has_assistant(name) else alone) for name in trained}
    if chains_per_row:
        counts = dict.fromkeys(trained, min(counts.values()))
    needed = len(trained) * seconds + max(counts.values()) * sampling
    return Allowance(seconds, counts, max(0.0, needed - left))


def _fitting_in(seconds: float, each: float) -> int:
    """How many things that take `each` fit in `seconds`, or `FEWEST` if that is more."""
    return max(FEWEST, int(seconds / max(each, 1e-9)))
