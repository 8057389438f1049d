"""Validation: holding rows out, choosing the weights by their answers to those, and the verdict against zero-shot."""

import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..data.rows import Row
from ..data.source import Data, DataSource
from ..data.splits import find_leaks, hold_out_rows, training_hashes
from ..evaluation.results import ResultFolder, Sample
from ..evaluation.statistics import CANNOT_TELL, compare
from ..evaluation.summary import counted_score, question_scores, summarise, summarise_samples
from ..evaluation.verdict import BASELINE, difference_text, score_text
from ..methods.tokenized_rows import Rows, commonest_kind
from ..modeling_softcot import SoftCoTForCausalLM
from ..scoring import score_range
from ..utils.processes import wait_for_everyone
from ..utils.storage import reading
from .run_folder import VALIDATION_FOLDER, RunFolder
from .sampling import Sampler


def read_validation_rows(
    data: Data | DataSource, like: DataSource, rows: list[Row], keep_columns: bool, size: int | None
) -> list[Row]:
    """The first `size`, read as the training data `like` was, and as the kind of its `rows`, which few may not show."""
    if size is not None and size < 0:
        raise ValueError(f"validation_rows must be at least 0, not {size}.")
    source = data if isinstance(data, DataSource) else replace(like, data=data)
    source = replace(source, kind=source.kind or commonest_kind(rows))
    return source.rows("test" if source.is_single_split else "validation", keep_columns)[:size]


def split_rows(
    data: Rows, given: Rows | None, size: int | None, args: TrainingArguments, in_step: int
) -> tuple[Rows, Rows]:
    """The rows to train on, and those to validate on: the `given` ones, or else `size` of `data`.

    With none to validate on, `args` stops evaluating. `in_step` is the number of examples in a step.
    """
    if given:
        return _without_questions_of(given, data), given
    trained, held = hold_out_rows(data.rows, size)
    if size is None and args.max_steps > 0:  # a short run must not spend its time validating
        held = held[: max(16, args.max_steps * in_step // 8)]
    if not held:
        if args.load_best_model_at_end:
            raise ValueError("load_best_model_at_end needs held-out rows. Give more rows, or --validation-rows.")
        args.set_evaluate("no", batch_size=args.per_device_eval_batch_size).eval_on_start = False
    return data.take(trained), data.take(held)


def _without_questions_of(held: Rows, data: Rows) -> Rows:
    kept = [i for i, is_held in enumerate(find_leaks(data.rows, training_hashes(held.rows))) if not is_held]
    if not kept:
        raise ValueError("Every training question is also in the validation data. Give other questions to validate on.")
    if repeated := len(data.rows) - len(kept):
        warnings.warn(f"{repeated} training rows are also in the validation data, and are left out.", stacklevel=4)
    return data.take(kept)


def _judged(answers: ResultFolder) -> dict[str, Sample]:
    return {sample["id"]: sample for sample in answers.samples() if counted_score(sample) is not None}


def mean_scores(answers: Sequence[ResultFolder], token_cost: float = 0, left_out: Collection[str] = ()) -> list[float]:
    """Each folder's mean score on the rows that all of them have a score for, or nothing if there is no such row.

    For each token, a right answer loses `token_cost` of its lead over the best of the wrong ones. `left_out` holds the
    ids of rows that do not count.
    """
    judged = list(map(_judged, answers))
    ids = set.intersection(*map(set, judged)).difference(left_out)
    samples = [own[key] for own in judged for key in ids]
    lowest, _ = score_range(sample["score"] for sample in samples)
    best_wrong = max((sample["score"] for sample in samples if not sample["correct"]), default=0)

    def score(sample: Sample) -> float:
        lead = max(sample["score"] - best_wrong, 0) if sample["correct"] else 0
        return (counted_score(sample, lowest) or 0) - lead * token_cost * sum(own["tokens"] for own in sample["chains"])

    return [fmean(score(own[key]) for key in ids) for own in judged] if ids else []


class BestWeights(NamedTuple):
    stage: int
    step: int
    path: Path
    answers: ResultFolder


@dataclass(eq=False)
class Validation(TrainerCallback):
    """Answers the rows greedily before the first step and at each evaluation, and stores the run's best weights."""

    sampler: Sampler
    rows: Sequence[Row]
    folder: RunFolder
    token_cost: float  # the length penalty in choosing the weights
    stage: int = 0
    log: Callable[[dict[str, float]], None] | None = None  # the stage's `Trainer.log`
    best: BestWeights | None = None

    def __post_init__(self) -> None:
        self.model, self.path = self.sampler.model, self.folder.path / VALIDATION_FOLDER

    def resume(self, last_stage: int) -> None:
        """Find the best of the weights that the run has stored, which changes the model's.

        They are scored again, because the scorer, the rows or the token limit may have changed.
        """
        for path in sorted(self.path.rglob("best-*.safetensors"), key=lambda path: (len(path.name), path.name)):
            with reading(path):
                stage = int(path.stem.removeprefix("best-"))
            if stage <= last_stage and (step := self._load(path)) is not None:
                self._consider(BestWeights(stage, step, path, self._answers()))

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._first_step = state.global_step
        if not self.best and not args.load_best_model_at_end:
            self._validate(args, state)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_evaluate |= state.global_step >= state.max_steps

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step != self._first_step:  # or a resumed run would have one more to choose from
            self._validate(args, state)

    def load_best(self) -> int:
        """Load the best weights so far. Gives their step in this stage, which began with those of the earlier ones."""
        assert self.best
        wait_for_everyone()
        self._load(self.best.path)
        return self.best.step if self.best.stage == self.stage else 0

    def beats_zero_shot(self) -> bool:
        scores = mean_scores([self._answers(), self._answers(BASELINE)])
        return bool(scores) and scores[0] > scores[1]

    def against_saved_model(self) -> tuple[float, float, bool] | None:
        """The mean scores of the model and of the folder's, on the rows that neither was trained on.

        The last value is whether that is fair to the folder's model, which it is not under another scorer than its own,
        or if the new one has fewer scores. Gives None if they cannot be compared, as with other frozen weights.
        """
        model = self.model
        try:
            saved = SoftCoTForCausalLM.from_pretrained(
                self.folder.path, model.backbone, model.assistant, quantization=model.quantization
            )
            answers = replace(self, sampler=replace(self.sampler, model=saved))._answers()
        except (ValueError, OSError):
            return None
        seen = compress(self.rows, find_leaks(self.rows, model.training_questions | saved.training_questions))
        own = self._answers()
        if not (scores := mean_scores([own, answers], left_out=[row["id"] for row in seen])):
            return None
        has_same_scorer = (saved.config.training or {}).get("scorer") == own.stored_settings()["scorer"]
        return scores[0], scores[1], has_same_scorer and len(_judged(own)) >= len(_judged(answers))

    def verdict(self, stages: int) -> tuple[list[str], bool]:
        """The verdict on the model as it is now, and whether that is detectably worse than zero-shot."""
        method, bare, own = self.model.config.method, self._answers(BASELINE), self._answers()
        header = own.header()
        header["settings"]["methods"] = [BASELINE, method]
        header["about"]["leaked"] = sum(find_leaks(self.rows, self.model.training_questions))
        summary = summarise_samples(header, chain(bare.samples(), own.samples()))
        if not (found := summary["methods"][method]["against"].get(BASELINE)):
            return [f"No held-out question has a score for both {method} and {BASELINE}.", *summary["verdict"]], False
        scores = []
        for name, mean in zip((method, BASELINE), found["means"], strict=True):
            tokens = summary["methods"][name]["tokens_per_answer"]
            scores.append(f"{name}: {score_text(summary, name, mean)} in {tokens:.0f} tokens an answer")
        lines = [f"On {found['questions']} held-out questions, {'; '.join(scores)}.", *summary["verdict"]]
        if (best := self.best) and not self.folder.args.load_best_model_at_end:
            kept = f"step {best.step}" + f" of stage {best.stage + 1}" * (stages > 1)
            kept += "" if best.step else ", from before any training,"
            lines.append(f"The weights of {kept} were kept for this very score, which flatters them.")
        return lines, found["verdict"] == "worse"

    def against_mean(self) -> tuple[list[str], bool]:
        """How the model does against its mean thoughts, in words, and whether it may need its assistant."""
        own, mean = (question_scores(self._answers(name).samples()) for name in (None, "mean"))
        if not (found := compare(own, mean)):
            return [], True
        line = difference_text(self.model.config.method, "its mean thoughts", found)
        return [line], found["verdict"] in ("better", CANNOT_TELL)

    def _validate(self, args: TrainingArguments, state: TrainerState) -> None:
        method, path = self.model.config.method, self.path / f"best-{self.stage}.safetensors"
        summary = summarise(answers := self._answers())
        if self.log and (accuracy := summary["methods"][method]["accuracy"]) is not None:
            self.log({"held_out_accuracy": accuracy})
        if args.should_log:
            said = f"Validation at step {state.global_step}: {score_text(summary, method)}"
            tqdm.write(f"{said} on {summary['methods'][method]['scored']} questions.", file=sys.stderr)
        if self._consider(BestWeights(self.stage, state.global_step, path, answers)):
            self.folder.save(path, self.model.state_dict(), {"step": state.global_step})

    def _consider(self, weights: BestWeights) -> bool:
        """Take these as the best, unless they score less on the questions that both have a score for.

        A tie goes to the later. With no such question, so does a tie in the number of scores.
        """
        both = [weights.answers, (self.best or weights).answers]
        new, old = mean_scores(both, self.token_cost) or [len(_judged(answers)) for answers in both]
        if is_best := new >= old:
            self.best = weights
        return is_best

    def _load(self, path: Path) -> int | None:
        """Load stored weights, and give their step, unless they are another run's."""
        if not (stored := self.folder.load(path)):
            return None
        with reading(path):
            self.model.load_state_dict(stored[0])
            return int(stored[1]["step"])

    def _answers(self, method: str | None = None) -> ResultFolder:
        labels = (self.sampler.scorers.labels or []) if self.sampler.options.constrain_labels else None
        description = f"Answering held-out questions ({method or self.model.config.method})"
        return self.sampler.answer(self.rows, self.path, description, method, labels=labels, in_subfolder=True)
