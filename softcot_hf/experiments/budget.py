"""Sharing out the minutes of `softcot compare`, at the speed that this machine shows on a few training rows."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import DataCollatorForSeq2Seq

from ..data.rows import Row
from ..data.splits import sample_rows
from ..evaluation.named_models import evaluate
from ..evaluation.verdict import BASELINE, FEW_SHOT
from ..methods import METHODS, special_projectors
from ..methods.tokenized_rows import commonest_kind, tokenize_rows
from ..modeling_softcot import SoftCoTForCausalLM
from .grid import Arguments, has_assistant

_FEWEST = 32  # questions to test on, and rows to train on, however short the time
_ANSWERING_SHARE, _LEAST_TRAINING_SHARE = 1 / 2, 1 / 10  # of the whole
_SAMPLING_SHARE = 1 / 3  # of what answering leaves, at most
_TIMED_ANSWERS, _TIMED_ROWS = 16, 4
_SPARE_ROWS = 4  # times as many as a method is expected to reach, because a few rows give its speed only roughly


@dataclass
class Timings:
    """How long each kind of work takes on this machine, in seconds."""

    trial: float  # all that it took to find these
    loading: float
    reading: float  # the assistant, for each question
    learning: float  # a forward and a backward pass, for each row
    answering: dict[str, float]  # zero-shot and few-shot, for each question

    def seconds_to_answer(self, methods: Sequence[str]) -> float:
        """The time for all the methods to answer a question. A trained one is taken to write as much as zero-shot."""
        bare = self.answering[BASELINE]
        return sum(self.answering.get(name, bare) + self.reading * has_assistant(name) for name in methods)

    def questions_in_time(self, budget: float, methods: Sequence[str]) -> int:
        """How many questions to test on, in a budget of so many seconds."""
        return fitting_in(_ANSWERING_SHARE * budget, self.seconds_to_answer(methods))

    def share_training(
        self, budget: float, methods: Sequence[str], questions: int, rows: int, chains_per_row: float, fits_rows: bool
    ) -> dict[str, Any]:
        """Share out equally the seconds that loading and answering leave.

        `chains_per_row` are sampled once, for all the methods. `fits_rows` is as `fits_without_steps` gives it.
        Returns `seconds`, `rows` and the expected `overrun`.
        """
        trained = [name for name in methods if name in METHODS]
        loading = (len(methods) + len(trained)) * self.loading
        left = budget - self.trial - loading - questions * self.seconds_to_answer(methods)
        planned = max(left, _LEAST_TRAINING_SHARE * budget)
        sampling = chains_per_row * self.answering[BASELINE]
        rows = min(rows, fitting_in(_SAMPLING_SHARE * planned, sampling))
        seconds = max(planned - rows * sampling, (1 - _SAMPLING_SHARE) * planned) / len(trained)
        # Rows are read and cached before the first step, so those that a method never reaches only cost it time.
        # The assistant takes at most half of the time.
        alone = fitting_in(_SPARE_ROWS * seconds, self.learning)
        assisted = fitting_in(seconds, self.reading + max(self.reading, 0 if fits_rows else self.learning))
        counts = {name: min(rows, assisted if has_assistant(name) else alone) for name in trained}
        if chains_per_row:
            counts = dict.fromkeys(trained, min(counts.values()))
        needed = len(trained) * seconds + max(counts.values()) * sampling
        return {"seconds": seconds, "rows": counts, "overrun": max(0.0, needed - left)}


def fits_without_steps(method: str, rows: Sequence[Row], recipe: str) -> bool:
    """Whether the method gets a projector that is fitted to all of its rows, however few its steps reach."""
    kind, settings = commonest_kind(rows), METHODS[method].settings
    return any(own.reason_to_choose(rows, kind, recipe, settings) for own in special_projectors(method).values())


def time_training(model: SoftCoTForCausalLM, rows: Sequence[Row]) -> tuple[float, float]:
    """Measure `Timings.reading` and `Timings.learning`. The model is left with gradients."""
    model.config.kind = commonest_kind(rows)
    fitting = tokenize_rows(model, sample_rows(rows, _FEWEST), False)
    prompts = [model.prompt_for(row["question"]) for row in fitting.rows[-_TIMED_ROWS:]]
    examples = [stages[-1] for stages in fitting.examples[:_TIMED_ROWS]]
    batch = DataCollatorForSeq2Seq(model.tokenizer)(examples).to(model.backbone.device)
    for _ in range(2):  # the first round warms up, and leaves the assistant's states for the step
        start = time.perf_counter()
        with torch.no_grad():
            for thoughts in filter(None, (prompt.thoughts for prompt in prompts)):
                thoughts().cpu()
        read = time.perf_counter()
        loss = model.train()(**batch, skip_logits=True).loss
        loss.backward()
        loss.item()  # which waits for the device
    return (read - start) / len(prompts), (time.perf_counter() - read) / len(examples)


def time_answers(model: SoftCoTForCausalLM, arguments: Arguments) -> dict[str, float]:
    """The seconds for one chain of each baseline, on training questions. `arguments` are those of few-shot's cell."""
    trial = {"data": arguments["train_data"], "split": "train", "limit": None, "sample": _TIMED_ANSWERS}
    trial |= {"num_chains": 1, "min_confidence": None}

    def seconds(method: str) -> float:
        with TemporaryDirectory() as folder:
            summary = evaluate(model, arguments | trial | {"methods": [method], "output_dir": folder}, progress=False)
        return summary["methods"][method]["seconds_per_answer"]

    # The trained methods are reckoned by zero-shot. Its prompt may never fit, as with many labels, where theirs does.
    return {BASELINE: seconds(BASELINE) or seconds(model.config.method), FEW_SHOT: seconds(FEW_SHOT)}


def fitting_in(seconds: float, each: float) -> int:
    """How many things that take `each` fit in `seconds`, but never fewer than the least that is of use."""
    return max(_FEWEST, int(seconds / max(each, 1e-9)))
