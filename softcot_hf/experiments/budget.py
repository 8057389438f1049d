"""Sharing out the minutes of `softcot compare`, at the speed that this machine shows on a few training rows."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ..data.rows import Row
from ..data.splits import sample_rows
from ..evaluation.named_models import evaluate
from ..evaluation.verdict import BASELINE, FEW_SHOT
from ..methods import METHODS
from ..methods.tokenized_rows import tokenize_rows
from ..modeling_softcot import SoftCoTForCausalLM
from .grid import Arguments, has_assistant

_FEWEST = 32  # questions to test on, and rows to train on, however short the time
_ANSWERING_SHARE, _LEAST_TRAINING_SHARE = 1 / 2, 1 / 10  # of the whole
_SAMPLING_SHARE = 1 / 3  # of what answering leaves, at most
_TIMED_ANSWERS, _TIMED_ROWS = 16, 4
_LEAST_SECONDS_PER_ROW = 0.01  # of training, so that tokenizing a huge data set takes only a small part of the time


@dataclass
class Timings:
    """How long each kind of work takes on this machine, in seconds."""

    trial: float  # all that it took to find these
    loading: float
    reading: float  # the assistant, for each question
    answering: dict[str, float]  # zero-shot and few-shot, for each question

    def seconds_to_answer(self, methods: Sequence[str]) -> float:
        """The time for all the methods to answer a question. A trained one is taken to write as much as zero-shot."""
        bare = self.answering[BASELINE]
        return sum(self.answering.get(name, bare) + self.reading * has_assistant(name) for name in methods)

    def questions_in_time(self, budget: float, methods: Sequence[str]) -> int:
        """How many questions to test on, in a budget of so many seconds."""
        return fitting_in(_ANSWERING_SHARE * budget, self.seconds_to_answer(methods))

    def share_training(
        self, budget: float, methods: Sequence[str], questions: int, rows: int, chains_per_row: float
    ) -> dict[str, Any]:
        """Share out equally the seconds that loading and answering leave.

        `chains_per_row` are sampled once, for all the methods. Returns `seconds`, `rows` and the expected `overrun`.
        """
        trained = [name for name in methods if name in METHODS]
        loading = (len(methods) + len(trained)) * self.loading
        left = budget - self.trial - loading - questions * self.seconds_to_answer(methods)
        planned = max(left, _LEAST_TRAINING_SHARE * budget)
        sampling = chains_per_row * self.answering[BASELINE]
        rows = min(rows, fitting_in(_SAMPLING_SHARE * planned, sampling))
        seconds = max(planned - rows * sampling, (1 - _SAMPLING_SHARE) * planned) / len(trained)
        rows = min(rows, fitting_in(seconds, _LEAST_SECONDS_PER_ROW))
        assisted = min(rows, fitting_in(seconds / 2, self.reading))  # the assistant takes at most half of the time
        counts = {name: assisted if has_assistant(name) else rows for name in trained}
        if chains_per_row:
            counts = dict.fromkeys(trained, min(counts.values()))
        needed = len(trained) * seconds + max(counts.values()) * sampling
        return {"seconds": seconds, "rows": counts, "overrun": max(0.0, needed - left)}


@torch.no_grad()
def time_reading(model: SoftCoTForCausalLM, rows: Sequence[Row]) -> float:
    """The seconds that the thoughts for one question take."""
    fitting = tokenize_rows(model, sample_rows(rows, _FEWEST), False).rows
    prompts = [model.prompt_for(row["question"]) for row in fitting[:_TIMED_ROWS]]
    for _ in range(2):  # the first round warms up
        start = time.perf_counter()
        for thoughts in filter(None, (prompt.thoughts for prompt in prompts)):
            thoughts().cpu()
    return (time.perf_counter() - start) / len(prompts)


def time_answers(model: SoftCoTForCausalLM, arguments: Arguments) -> dict[str, float]:
    """The seconds for one chain of each baseline, on training questions. `arguments` are those of few-shot's cell."""
    trial = {"data": arguments["train_data"], "split": "train", "limit": None, "sample": _TIMED_ANSWERS}
    trial |= {"methods": [BASELINE, FEW_SHOT], "num_chains": 1, "min_confidence": None}
    with TemporaryDirectory() as folder:
        summary = evaluate(model, arguments | trial | {"output_dir": folder}, progress=False)
    return {name: figures["seconds_per_answer"] for name, figures in summary["methods"].items()}


def fitting_in(seconds: float, each: float) -> int:
    """How many things that take `each` fit in `seconds`, but never fewer than the least that is of use."""
    return max(_FEWEST, int(seconds / max(each, 1e-9)))
