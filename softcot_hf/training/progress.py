"""The progress bars of a run: one for each stage's steps or, with a time limit, one for the clock."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm
from transformers import ProgressCallback, TrainerControl, TrainerState, TrainingArguments

_REFRESH_SECONDS = 2
_SHOWN = {name: name for name in ("loss", "reward", "score", "tokens", "kl", "groups_that_teach")}
_SHOWN |= {"learning_rate": "learning rate", "eval_loss": "held-out loss"}


class ClockBar:
    """Shows what a run is doing and how much of its time is left. It moves by itself, however long a step takes."""

    def __init__(self, seconds: float, spent: Callable[[], float]) -> None:
        self.seconds, self.spent, self.activity = seconds, spent, "Starting"

    @contextmanager
    def shown(self) -> Iterator[None]:
        ended = threading.Event()

        def follow() -> None:
            while not ended.wait(_REFRESH_SECONDS):
                left = self.seconds - self.spent()
                said = f"{tqdm.format_interval(abs(left))} {'left' if left >= 0 else 'over'}, {self.activity}"
                bar.n = min(self.spent(), self.seconds)
                bar.set_description_str(said)

        with tqdm(total=self.seconds, bar_format="{percentage:3.0f}%|{bar:20}| {desc}", leave=False) as bar:
            (thread := threading.Thread(target=follow, daemon=True)).start()
            try:
                yield
            finally:
                ended.set()
                thread.join()


class StepBar(ProgressCallback):
    """The stock bars, named for what they count. The steps' moves within a step too. With a `clock`, that shows it."""

    label = "Training"
    clock: ClockBar | None = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        layout = "{l_bar}{bar}| {n:.1f}/{total_fmt} steps [{elapsed}<{remaining}]"
        # Without smoothing, the time left counts the validations so far.
        options = {"initial": state.global_step, "bar_format": layout, "smoothing": 0, "dynamic_ncols": True}
        if state.is_world_process_zero:
            self.training_bar = tqdm(desc=self.label, total=state.max_steps, disable=bool(self.clock), **options)

    def move_to(self, step: float) -> None:
        if self.clock:
            self.clock.activity = f"{self.label}, step {int(step) + 1}"
        elif self.training_bar is not None:
            self.training_bar.update(step - self.training_bar.n)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.move_to(state.global_step)

    on_step_end = on_step_begin

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        """One short line. The loggers get every figure, and a validation prints its own."""
        figures = [f"{words} {logs[name]:.3g}" for name, words in _SHOWN.items() if name in logs]
        if figures and state.is_world_process_zero:
            tqdm.write(f"Step {state.global_step}: {', '.join(figures)}")

    def close(self) -> None:
        """End the bar's line, which the stock one leaves open after an error."""
        if self.training_bar is not None:
            self.training_bar.close()

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        if self.clock:
            self.clock.activity = "Measuring the held-out loss"
            return
        super().on_prediction_step(*args, **kwargs)
        if (bar := self.prediction_bar) is not None and not bar.disable and not bar.desc:
            bar.unit = "batch"
            bar.set_description("Measuring the held-out loss")
