"""Choosing the weights by the answers that they give to held-out questions, and the verdict against zero-shot."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..checkpoints.model_folder import weights_fingerprint
from ..data.rows import Row
from ..data.splits import row_key
from ..evaluation.results import ResultFolder
from ..evaluation.statistics import CANNOT_TELL, compare
from ..evaluation.summary import question_scores, summarise, summarise_samples
from ..evaluation.verdict import BASELINE, difference_text, score_text
from ..utils.processes import wait_for_everyone
from ..utils.storage import write_atomically
from .run_folder import VALIDATION_FOLDER, validation_name
from .sampling import Sampler


@dataclass(eq=False)
class Validation(TrainerCallback):
    """Answers the rows greedily before the first step and at each evaluation, and stores the stage's best weights."""

    sampler: Sampler
    rows: Sequence[Row]
    output_dir: Path
    token_cost: float = 0  # the share of its score that a token costs an answer, in choosing the weights
    stage: int = 0
    log: Callable[[dict[str, float]], None] | None = None  # the stage's `Trainer.log`
    kept: str | None = None  # which weights were chosen, in words

    def __post_init__(self) -> None:
        self.model, options = self.sampler.model, self.sampler.options
        name = validation_name(options.max_new_tokens, options.constrain_labels)
        self.folder = self.output_dir / VALIDATION_FOLDER / name

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._first_step = state.global_step
        is_first = not any(self._best(stage).exists() for stage in range(self.stage + 1))
        wait_for_everyone()  # or one process could store the weights before another has looked
        if is_first and not args.load_best_model_at_end:
            self._validate(args, state)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_evaluate |= state.global_step >= state.max_steps

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step != self._first_step:  # or a resumed run would have one more to choose from
            self._validate(args, state)

    def _validate(self, args: TrainingArguments, state: TrainerState) -> None:
        method = self.model.config.method
        summary = summarise(answers := self._answers(method))
        accuracy, path = summary["methods"][method]["accuracy"], self._best(self.stage)
        if self.log:
            self.log({"held_out_accuracy": accuracy})
        if args.should_log:
            said = f"Validation at step {state.global_step}: {score_text(summary, method)}"
            tqdm.write(f"{said} on {len(self.rows)} questions.", file=sys.stderr)
        is_best = not path.exists() or self._merit(answers) >= self._merit_of(path)  # a tie goes to the later
        wait_for_everyone()
        if args.should_save and is_best:
            weights = {name: weight.contiguous() for name, weight in self.model.state_dict().items()}
            write_atomically(path, save(weights, {"step": str(state.global_step)}))

    def load_best(self) -> int | None:
        """Load the best weights of the stages so far. Gives their step, or None if nothing was validated."""
        wait_for_everyone()
        paths = {n: path for n in range(self.stage + 1) if (path := self._best(n)).exists()}
        if not paths:
            return None
        stage = max(paths, key=lambda n: (self._merit_of(paths[n]), n))
        self.model.load_state_dict(load_file(paths[stage]))
        with safe_open(paths[stage], "pt") as file:
            step = int(file.metadata()["step"])
        self.kept = f"step {step}" + (f" of round {stage + 1}" if len(paths) > 1 else "")
        self.kept += "" if step else ", from before any training,"
        return step

    def verdict(self) -> tuple[list[str], bool]:
        """The verdict on the model as it is now, and whether that is detectably worse than zero-shot."""
        method = self.model.config.method
        bare, own = self._answers(BASELINE), self._answers(method)
        header = own.header()
        header["settings"]["methods"] = [BASELINE, method]
        header["about"]["leaked"] = sum(row_key(row) in self.model.training_questions for row in self.rows)
        summary = summarise_samples(header, chain(bare.samples(), own.samples()))
        scores = (
            f"{name}: {score_text(summary, name)} in {figures['tokens_per_answer']:.0f} tokens an answer"
            for name, figures in reversed(summary["methods"].items())
        )
        lines = [f"On {len(self.rows)} held-out questions, {'; '.join(scores)}.", *summary["verdict"]]
        if self.kept:
            lines.append(f"The weights of {self.kept} were kept for this very score, which flatters them.")
        return lines, summary["methods"][method]["against"].get(BASELINE, {}).get("verdict") == "worse"

    def against_mean(self) -> tuple[str, bool]:
        """How the model does against its mean thoughts, in words, and whether it is better and needs its assistant."""
        method, path = self.model.config.method, self.folder / f"{self.model.weights_fingerprint()}-mean"
        mean = self.sampler.answer(self.rows, path, "Answering held-out questions (mean)", control="mean")
        found = compare(question_scores(self._answers(method).samples()), question_scores(mean.samples()))
        assert found
        return difference_text(method, "its mean thoughts", found), found["verdict"] in ("better", CANNOT_TELL)

    def _merit_of(self, weights: Path) -> float:
        """Score stored weights from their stored answers, because the scorer may have been edited since."""
        return self._merit(self.sampler.stored(self.folder / weights_fingerprint(load_file(weights)), self.rows))

    def _merit(self, answers: ResultFolder) -> float:
        tokens = fmean(sum(own["score"] * own["tokens"] for own in sample["chains"]) for sample in answers.samples())
        return summarise(answers)["methods"][self.model.config.method]["accuracy"] - self.token_cost * tokens

    def _answers(self, method: str) -> ResultFolder:
        bare = method == BASELINE
        path = self.folder / (method if bare else self.model.weights_fingerprint())
        labels = (self.sampler.scorers.labels or []) if self.sampler.options.constrain_labels else None
        description = f"Answering held-out questions ({method})"
        return self.sampler.answer(self.rows, path, description, bare=bare, labels=labels)

    def _best(self, stage: int) -> Path:
        return self.folder / f"best-{stage}.safetensors"
