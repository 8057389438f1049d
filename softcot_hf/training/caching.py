"""Computing once what several epochs would compute again."""

from collections.abc import Sized
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

_LEAST_READINGS = 1.5  # of each row by one process, below which the cache saves too little


class CachePrompts(TrainerCallback):
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        rows = parts["train_dataloader"].dataset
        read = state.max_steps * args.train_batch_size * args.gradient_accumulation_steps
        if isinstance(rows, Sized) and read >= _LEAST_READINGS * len(rows):
            parts["model"].cache_prompts(rows)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        parts["model"].cache_prompts(())
