"""Stopping a run whose weights have become NaN or infinite, with the last good ones."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..checkpoints.model_folder import all_finite

_MOST_STEPS_UNCHECKED = 50


class DivergedError(ValueError):
    """Training gave NaN or infinity. The model holds the last weights that gave a finite loss."""


class StopIfDiverged(TrainerCallback):
    """Watches the weights: a NaN loss spoils them in every process, while fp16 skips a step that merely overflows.

    The device keeps the last good weights by itself. It is asked only when a run waits for it anyway, to log,
    validate or save.
    """

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for weight in kwargs["model"].parameters():
            if weight.requires_grad:
                self.groups.setdefault((weight.device, weight.dtype), []).append(weight)
        self.good = self.current = self._vectors()  # the weights before the last step, and after it
        self.first_step, self.finite_steps = state.global_step, self.good[0].new_zeros((), dtype=torch.long)
        self.is_free_to_ask = self.finite_steps.is_cpu

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        new, finite = self._vectors(), self.finite_steps == state.global_step - self.first_step - 1
        for vector in new:
            finite = finite & vector.isfinite().all().to(finite.device)
        pairs = zip(self.current, self.good, strict=True)
        self.good, self.current = [torch.where(finite.to(old.device), last, old) for last, old in pairs], new
        self.finite_steps += finite
        is_last = state.global_step >= state.max_steps
        waits = control.should_log or control.should_save or control.should_evaluate or control.should_training_stop
        if waits or is_last or self.is_free_to_ask or state.global_step % _MOST_STEPS_UNCHECKED == 0:
            self.on_epoch_end(args, state, control)
        # No later step will try the last weights, which may be finite and yet so large that they overflow.
        if is_last and not self._give_finite_gradients(kwargs):
            self._stop(args, state.global_step)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if (step := self.first_step + int(self.finite_steps) + 1) <= state.global_step:
            self._stop(args, step)

    def _give_finite_gradients(self, parts: dict[str, Any]) -> bool:
        model, loader = parts["model"], parts["train_dataloader"]
        if not hasattr(loader.dataset, "__len__"):
            return True
        batch = loader.collate_fn([loader.dataset[0]])
        inputs = {name: batch[name].to(self.good[0].device) for name in ("input_ids", "attention_mask", "labels")}
        loss = model.eval()(**inputs, skip_logits=True).loss
        loss.backward()
        finite = all_finite([loss, *(weight.grad for weight in model.parameters() if weight.grad is not None)])
        model.train().zero_grad()
        return finite

    @torch.no_grad()
    def _vectors(self) -> list[Tensor]:
        return [parameters_to_vector([weight.contiguous() for weight in weights]) for weights in self.groups.values()]

    @torch.no_grad()
    def _stop(self, args: TrainingArguments, step: int) -> None:
        for weights, vector in zip(self.groups.values(), self.good, strict=True):
            for weight, values in zip(weights, vector.split([weight.numel() for weight in weights]), strict=True):
                weight.copy_(values.view_as(weight))
        raise DivergedError(
            f"Training diverged at step {step}: the loss or the weights became NaN or infinite. Lower the learning "
            f"rate, which is {args.learning_rate:g}, or use another dtype than float16. The weights of step "
            f"{self.first_step + max(int(self.finite_steps) - 1, 0)}, the last good ones, were kept."
        )
