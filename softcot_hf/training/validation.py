"""Validation: choosing the weights by their answers to the held-out rows, beside those of the untrained prompts."""

import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..data.rows import Row
from ..data.splits import find_leaks, sample_rows
from ..evaluation.results import ResultFolder
from ..evaluation.settings import EvalOptions
from ..evaluation.summary import summarise
from ..evaluation.verdict import BASELINE, FEW_SHOT, UNTUNED, score_text
from ..modeling_softcot import SoftCoTForCausalLM
from ..utils.processes import wait_for_everyone
from ..utils.storage import reading
from ..utils.terminal import say
from .recipes.gold import possible_examples
from .run_folder import VALIDATION_FOLDER, RunFolder
from .sampling import Sampler
from .scores import judged, lead, mean_scores

_HISTORY_NAME = "history.safetensors"


class BestWeights(NamedTuple):
    stage: int
    step: int
    path: Path
    answers: ResultFolder


class Measurement(NamedTuple):
    """One validation. `answers` is the name of its result folder."""

    stage: int
    step: int
    score: float | None
    tokens: float
    answers: str


@dataclass(eq=False)
class Validation(TrainerCallback):
    """Answers the rows greedily before the first step and at each evaluation, and stores the run's best weights."""

    sampler: Sampler
    rows: Sequence[Row]
    training_rows: Sequence[Row]  # from which few-shot draws its examples
    folder: RunFolder
    reward_stages: Collection[int]  # in which the length penalty counts in choosing the weights
    stage: int = 0
    log: Callable[[dict[str, float]], None] | None = None  # the stage's `Trainer.log`
    best: BestWeights | None = None
    dropped: BestWeights | None = None  # the best from before the run started afresh without its examples
    history: list[Measurement] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.model, self.path = self.sampler.model, self.folder.path / VALIDATION_FOLDER

    @cached_property
    def baselines(self) -> dict[str, ResultFolder]:
        """The untrained prompts' answers, which are written when they are first needed."""
        found = {BASELINE: self.answers(BASELINE)}
        if pool := possible_examples(self.training_rows):
            found[FEW_SHOT] = self.answers(FEW_SHOT, sample_rows(pool, EvalOptions.num_examples))
        return found

    def untrained(self) -> dict[str, ResultFolder]:
        """The baselines' answers, and those with any worked examples that the model has now, as plain text."""
        return self.baselines | ({UNTUNED: self.answers(UNTUNED)} if self.model.config.examples else {})

    def resume(self, last_stage: int, last_step: int) -> None:
        """Find the best of the weights that the run has stored, which changes the model's.

        They are scored again, because the scorer, the rows or the token limit may have changed.
        """
        if (path := self.path / _HISTORY_NAME).exists() and (stored := self.folder.load(path)):
            with reading(path):
                history = (Measurement(*own) for own in stored[1]["history"])
                self.history = [own for own in history if (own.stage, own.step) <= (last_stage, last_step)]
        for path in sorted(self.path.rglob("best-*.safetensors"), key=lambda path: (len(path.name), path.name)):
            with reading(path):
                stage = int(path.stem.removeprefix("best-"))
            if stage > last_stage or not (stored := self.folder.load(path)):
                continue
            with reading(path):
                step = int(stored[1]["step"])
            if (stored[1].get("examples") or None) == (self.model.config.examples or None):
                self._load(path)
                self._consider(BestWeights(stage, step, path, self.answers()))
            elif answers := self._stored_answers(stage, step):
                self.dropped = BestWeights(stage, step, path, answers)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._first_step = state.global_step
        if not self.best and not args.load_best_model_at_end:
            self._validate(state)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_evaluate |= state.global_step >= state.max_steps

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step != self._first_step:  # or a resumed run would have one more to choose from
            self._validate(state)

    def load_best(self) -> int:
        """Load the best weights so far. Gives their step in this stage, which began with those of the earlier ones."""
        assert self.best
        wait_for_everyone()
        self._load(self.best.path)
        return self.best.step if self.best.stage == self.stage else 0

    def restore_dropped(self) -> bool:
        """If the dropped weights score more than the best since, give the model those, with their examples."""
        if not self.dropped or not self.best or lead(self.dropped.answers.samples(), self.best.answers.samples()) <= 0:
            return False
        self.best, self.dropped = self.dropped, None
        self._load(self.best.path)
        return True

    def beats_zero_shot(self) -> bool:
        found = [own.answers for own in (self.best, self.dropped) if own] or [self.answers()]
        return any(lead(answers.samples(), self.baselines[BASELINE].samples()) > 0 for answers in found)

    def lead_over_zero_shot(self) -> float:
        """That of the best weights so far, in standard errors. If they are no less accurate, brevity counts too."""
        both = [
            list(own.samples())
            for own in (self.best.answers if self.best else self.answers(), self.baselines[BASELINE])
        ]
        by_score = lead(*both)
        return max(by_score, lead(*both, token_cost=self.sampler.options.token_cost)) if by_score >= 0 else by_score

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
            old = list(replace(self, sampler=replace(self.sampler, model=saved)).answers().samples())
        except (ValueError, OSError):
            return None
        seen = compress(self.rows, find_leaks(self.rows, model.training_questions | saved.training_questions))
        new = list((answers := self.answers()).samples())
        if not (scores := mean_scores([new, old], left_out=[row["id"] for row in seen])):
            return None
        has_same_scorer = (saved.config.training or {}).get("scorer") == answers.stored_settings()["scorer"]
        return scores[0], scores[1], has_same_scorer and len(judged(new)) >= len(judged(old))

    def answers(self, method: str | None = None, worked_examples: Sequence[Row] = ()) -> ResultFolder:
        """Those of a baseline or a control, or by default those of the model as it is now."""
        labels = (self.sampler.scorers.labels or []) if self.sampler.options.constrain_labels else None
        said = f"Answering held-out questions ({method or self.model.config.method})"
        return self.sampler.answer(
            self.rows, self.path, said, method, worked_examples, labels=labels, in_subfolder=True
        )

    def _validate(self, state: TrainerState) -> None:
        method, path = self.model.config.method, self.path / f"best-{self.stage}.safetensors"
        summary = summarise(answers := self.answers())
        figures, step = summary["methods"][method], state.global_step
        score, tokens = figures["accuracy"], figures["tokens_per_answer"]
        if self.log and score is not None:
            self.log({"held_out_accuracy": score, "held_out_tokens": tokens})
        said = f"Validation at step {step}: {score_text(summary, method)} on {figures['scored']} questions"
        say(f"{said}, in {tokens:.0f} tokens an answer.", sys.stderr)
        self.history.append(Measurement(self.stage, step, score, tokens, answers.path.name))
        self.folder.save(self.path / _HISTORY_NAME, {}, {"history": self.history})
        if self._consider(BestWeights(self.stage, step, path, answers)):
            self.folder.save(path, self.model.state_dict(), {"step": step, "examples": self.model.config.examples})

    def _consider(self, weights: BestWeights) -> bool:
        """Take these as the best, unless they score less on the questions that both have a score for.

        A tie goes to the later. With no such question, so does a tie in the number of scores.
        """
        token_cost = self.sampler.options.token_cost if weights.stage in self.reward_stages else 0
        both = [list(own.answers.samples()) for own in (weights, self.best or weights)]
        new, old = mean_scores(both, token_cost) or [len(judged(answers)) for answers in both]
        if is_best := new >= old:
            self.best = weights
        return is_best

    def _load(self, path: Path) -> None:
        """Give the model the weights that this run has stored, and their worked examples."""
        stored = self.folder.load(path)
        assert stored
        with reading(path):
            if (examples := stored[1].get("examples")) and not self.model.config.examples:
                self.model.config.examples = examples
                self.model.start_afresh()
            self.model.load_state_dict(stored[0])

    def _stored_answers(self, stage: int, step: int) -> ResultFolder | None:
        """Those of an earlier validation, with today's scores, unless that was on other rows."""
        paths = (self.path / own.answers for own in self.history if (own.stage, own.step) == (stage, step))
        rows, path = self.baselines[BASELINE].stored_settings()["data"], next(paths, None)
        return (
            self.sampler.stored(path, self.rows)
            if path and ResultFolder(path).stored_settings().get("data") == rows
            else None
        )
