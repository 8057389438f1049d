"""Choosing the weights by the answers that they give to held-out questions, and the verdict against zero-shot."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..checkpoint.weights import weights_fingerprint
from ..evaluation.run import process_state
from ..evaluation.summary import summarise
from ..evaluation.verdict import BASELINE
from ..modeling_softcot import SoftCoTForCausalLM
from ..results import ResultFolder, Sample
from .answering import GivenRows, answer
from .clock import Clock
from .resuming import begun_in


@dataclass(eq=False)
class Validation(TrainerCallback):
    """At each of the Trainer's evaluations, answers the rows greedily, and stores the stage's best weights."""

    model: SoftCoTForCausalLM
    rows: GivenRows
    folder: Callable[[torch.dtype], Path]  # of this run alone
    options: dict[str, Any]  # for `evaluate_model`
    clock: Clock
    stage: int = 0
    kept: str | None = None  # which weights were chosen, in words

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._first_step, each = state.global_step, evaluations(args, state.max_steps)
        left = each * (1 + self.clock.later_stages) - each * state.global_step // state.max_steps
        self.clock.jobs["validation"].left = left * len(self.rows.given) / args.world_size

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_evaluate |= state.global_step >= state.max_steps

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step == self._first_step:  # or a resumed run would have one more to choose from
            return
        method = self.model.config.method
        accuracy = summarise(self.answers(method))["methods"][method]["accuracy"]
        # An entry of its own: the Trainer's model card needs all its evaluations to have the same keys.
        state.log_history.append({"step": state.global_step, "held_out_accuracy": accuracy})
        path = self._best(self.stage)
        if args.should_save and (not path.exists() or accuracy >= _score(path)[0]):  # a tie goes to the later
            weights = {name: weight.contiguous() for name, weight in self.model.state_dict().items()}
            save_file(
                weights,
                partial := path.with_suffix(".partial"),
                {"accuracy": repr(accuracy), "step": str(state.global_step)},
            )
            partial.replace(path)

    def _best(self, stage: int) -> Path:
        return begun_in(lambda dtype: self.folder(dtype) / f"best-{stage}.safetensors", self.model.dtype)

    def load_best(self) -> int | None:
        """Of the stages up to this one. Gives their step, or None if nothing was validated."""
        process_state().wait_for_everyone()
        paths = {n: path for n in range(self.stage + 1) if (path := self._best(n)).exists()}
        if not paths:
            return None
        stage = max(paths, key=lambda n: (_score(paths[n])[0], n))
        self.model.load_state_dict(load_file(paths[stage]))
        step = _score(paths[stage])[1]
        self.kept = f"step {step}" + (f" of round {stage + 1}" if len(paths) > 1 else "")
        return step

    def verdict(self) -> list[str]:
        """Of the model as it is now."""
        method = self.model.config.method
        summary = summarise(_Joined(self.answers(BASELINE), self.answers(method)))
        own, bare = (
            f"{figures['accuracy']:.1%} right in {figures['tokens_per_answer']:.0f} tokens an answer"
            for figures in (summary["methods"][method], summary["methods"][BASELINE])
        )
        lines = [
            f"On {len(self.rows.given)} held-out questions, {method}: {own}; {BASELINE}: {bare}.",
            *summary["verdict"],
        ]
        if self.kept:
            lines.append(f"The weights of {self.kept} were kept for this very score, which flatters them.")
        return lines

    def answers(self, method: str) -> ResultFolder:
        name = method if method == BASELINE else weights_fingerprint(self.model.state_dict())
        share = len(self.rows.given) / process_state().num_processes
        with self.clock.part(BASELINE if method == BASELINE else "validation", share) as one_done:
            folder = self.folder(self.model.dtype) / name
            return answer(self.model, self.rows, method, folder, on_answer=one_done, **self.options)


def evaluations(args: TrainingArguments, steps: int) -> int:
    """How often a stage of so many steps is validated."""
    if args.eval_strategy == "epoch":
        return ceil(args.num_train_epochs)
    return ceil(steps / (args.eval_steps if args.eval_steps >= 1 else ceil(steps * args.eval_steps)))


def _score(path: Path) -> tuple[float, int]:
    with safe_open(path, "pt") as file:
        return float(file.metadata()["accuracy"]), int(file.metadata()["step"])


class _Joined(ResultFolder):
    """Two folders of one method each, on the same questions, read as one."""

    def __init__(self, first: ResultFolder, second: ResultFolder) -> None:
        super().__init__(second.path)
        self.first = first

    def header(self) -> dict[str, Any]:
        header = super().header()
        header["settings"]["methods"][:0] = self.first.header()["settings"]["methods"]
        return header

    def samples(self) -> Iterator[Sample]:
        yield from self.first.samples()
        yield from super().samples()
