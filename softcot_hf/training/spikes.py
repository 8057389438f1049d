"""Going back to earlier weights, at a lower rate, when the training loss spikes."""

import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean, median_low
from typing import Any

import torch
from accelerate.utils import reduce
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..checkpoints.hub import SPIKES_STATE
from ..utils.storage import reading
from ..utils.terminal import say
from .run_folder import RunFolder

_WINDOW = 4  # steps, whose losses are judged together
# A spike is above the first loss by this many times the lowest. A smaller rise is often only that of harder rows:
# where most of a solution's tokens are certain, a few rows' loss varies fivefold.
_FACTOR = 2


@dataclass
class LossHistory:
    first: float | None = None
    lowest: float | None = None  # of the windows' means
    window: list[float] = field(default_factory=list)  # the losses of the steps since the last window ended
    good_step: int = 0
    rate_multiplier: float = 1.0


class GoBackOnSpike(TrainerCallback):
    """Judges the losses a few steps at a time, so that a device is seldom waited for. Checkpoints have its state."""

    def __init__(self, folder: RunFolder, checkpoint: Path | None) -> None:
        self.folder, self.checkpoint, self.history = folder, checkpoint, LossHistory()
        self._unread: list[Tensor] = []  # each step's loss, on the device

    def add_loss(self, loss: Tensor) -> None:
        self._unread[-1] = self._unread[-1] + loss

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **own: Any) -> None:
        self.weights = [weight for weight in own["model"].parameters() if weight.requires_grad]
        # At the start of the last window that had no spike, and at the start of this one.
        self.good = self.recent = self._copy()
        self.history.good_step, path = state.global_step, self.checkpoint and self.checkpoint / SPIKES_STATE
        if path and path.exists() and (stored := self.folder.load(path)):
            with reading(path):
                numbers, self.history = range(len(self.weights)), LossHistory(**stored[1])
                self.good, self.recent = ([stored[0][f"{name}.{n}"] for n in numbers] for name in ("good", "recent"))

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **own: Any) -> None:
        self._unread.append(torch.zeros((), device=args.device))

    def on_pre_optimizer_step(self, *_: Any, **own: Any) -> None:
        for group in own["optimizer"].param_groups:
            group["lr"] *= self.history.rate_multiplier

    def on_optimizer_step(self, *_: Any, **own: Any) -> None:
        for group in own["optimizer"].param_groups:
            group["lr"] /= self.history.rate_multiplier  # some schedules go on from the last rate

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **own: Any) -> None:
        if state.global_step % _WINDOW:
            return
        history, losses = self.history, self._losses()
        history.first, history.window = history.first or losses[0], []
        lowest = history.first if history.lowest is None else history.lowest
        bound = history.first + _FACTOR * lowest
        if median_low(losses) > bound:  # which one hard row does not move
            with torch.no_grad():
                for weight, value in zip(self.weights, self.good, strict=True):
                    weight.copy_(value)
            own["optimizer"].state.clear()  # whose momentum led there
            history.rate_multiplier, history.lowest = history.rate_multiplier / 2, bound / _FACTOR
            rise = f"The loss rose from {lowest:.3g} to {fmean(losses):.3g}"
            say(f"{rise}: going back to the weights of step {history.good_step}, at half the rate.", sys.stderr)
        elif fmean(losses) <= bound:
            history.lowest = fmean(losses) if history.lowest is None else min(lowest, fmean(losses))
            self.good, history.good_step = self.recent, state.global_step - _WINDOW
        self.recent = self._copy()

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._losses()
        copies = {"good": self.good, "recent": self.recent}
        tensors = {f"{name}.{n}": weight.clone() for name, own in copies.items() for n, weight in enumerate(own)}
        path = Path(args.output_dir, f"checkpoint-{state.global_step}", SPIKES_STATE)
        self.folder.save(path, tensors, asdict(self.history))

    def _losses(self) -> list[float]:
        """The window's so far. Every process gets the same."""
        if self._unread:
            self.history.window += reduce(torch.stack(self._unread), "mean").tolist()
            self._unread = []
        return self.history.window

    def _copy(self) -> list[Tensor]:
        return [weight.detach().clone() for weight in self.weights]
