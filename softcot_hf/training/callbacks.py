"""What `ProjectorTrainer` does around the steps."""

from typing import Any

import torch
from torch import Tensor
from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..saving.weights import all_finite

_ABOUT_WEIGHTS = ("validation", "held_out_loss", "stopped", "settings")  # true only until the weights change


class DivergedError(ValueError):
    """Training gave NaN or infinity. The model holds the last weights that gave a finite loss."""


class RecordSettings(TrainerCallback):
    """Keeps the run's settings in `config.training`, from which the model card is written."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        config = kwargs["model"].config
        self.facts = {name: fact for name, fact in (config.training or {}).items() if name not in _ABOUT_WEIGHTS} | {
            "learning_rate": args.learning_rate,
            "lr_scheduler": args.lr_scheduler_type.value,
            "optimizer": args.optim.value,
            "batch_size": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
            "steps": state.max_steps,
            "seed": args.seed,
        }
        config.training = dict(self.facts)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        # A forward pass in training has cleared the record, and a time limit may have cut the steps.
        kwargs["model"].config.training = self.facts | {"steps": state.max_steps}


class StopIfDiverged(TrainerCallback):
    """Watches the weights: a NaN loss spoils them in every process, while fp16 skips a step that merely overflows."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.weights: list[Tensor] = [weight for weight in kwargs["model"].parameters() if weight.requires_grad]
        self.good = self.current = self._copy(), state.global_step

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if not all_finite(self.weights):
            self._stop(args, state)
        self.good, self.current = self.current, (self._copy(), state.global_step)
        # No later step will try the last weights, which may be finite and yet so large that they overflow.
        if state.global_step >= state.max_steps and not self._give_finite_gradients(kwargs):
            self._stop(args, state)

    def _give_finite_gradients(self, parts: dict[str, Any]) -> bool:
        model, loader = parts["model"], parts["train_dataloader"]
        if not hasattr(loader.dataset, "__len__"):
            return True
        batch = loader.collate_fn([loader.dataset[0]])
        inputs = {name: batch[name].to(self.weights[0].device) for name in ("input_ids", "attention_mask", "labels")}
        loss = model.eval()(**inputs, skip_logits=True).loss
        loss.backward()
        finite = all_finite([loss, *(weight.grad for weight in self.weights if weight.grad is not None)])
        model.train().zero_grad()
        return finite

    def _copy(self) -> list[Tensor]:
        return [weight.detach().clone() for weight in self.weights]

    @torch.no_grad()
    def _stop(self, args: TrainingArguments, state: TrainerState) -> None:
        values, step = self.good
        for weight, value in zip(self.weights, values, strict=True):
            weight.copy_(value)
        raise DivergedError(
            f"Training diverged at step {state.global_step}: the loss or the weights became NaN or infinite. Lower the "
            f"learning rate, which is {args.learning_rate:g}, or use another dtype than float16. The weights of step "
            f"{step}, the last good ones, were kept."
        )


class LabelledProgress(ProgressCallback):
    """The stock progress bars, named for what they count."""

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        super().on_train_begin(*args, **kwargs)
        if self.training_bar is not None:
            self.training_bar.unit = "step"
            self.training_bar.set_description("Training")

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        super().on_prediction_step(*args, **kwargs)
        if self.prediction_bar is not None and not self.prediction_bar.desc:
            self.prediction_bar.unit = "batch"
            self.prediction_bar.set_description("Measuring the held-out loss")
