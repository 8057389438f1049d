"""The paper's recipe: imitate the data's own replies."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

from transformers import TrainingArguments

from ...data.rows import Row
from ...methods.interface import Method
from ..muon import MuonWithAdamW
from ..time_limit import TimeLimit
from ..trainer import ProjectorTrainer
from .recipe import Recipe

_REASONED = ("number", "choice", "yes_no", "math")  # kinds whose answers a backbone has to work out
_ENOUGH_SOLUTIONS = 16
# Before grpo, by default. A few hundred rows need more than 3 epochs, and many thousands need fewer.
_BATCH_SIZE, _FEWEST_STEPS, _MOST_STEPS, _MOST_EPOCHS = 4, 200, 1000, 10


def has_solution(row: Row) -> bool:
    """Whether the row shows how its answer is reached, or has an answer that takes no working."""
    return bool(row["answer"] and (row["rationale"] or row.get("completion") or row["kind"] not in _REASONED))


def possible_examples(rows: Sequence[Row]) -> list[Row]:
    """The rows that have a solution, or if none has, those that have an answer."""
    return [row for row in rows if has_solution(row)] or [row for row in rows if row["answer"]]


class GoldReplies(Recipe):
    name = "gold"
    imitates_gold = follows_curriculum = True

    @classmethod
    def suits(cls, rows: Sequence[Row], method: type[Method]) -> str | None:
        if method.has_curriculum:
            return f"{method.name} learns from a curriculum of rationales"
        if not all(row["answer"] for row in rows):
            return None
        counts = {
            "have a completion to imitate": sum(bool(row.get("completion")) for row in rows),
            "have an answer that is itself the reply to learn": sum(row["kind"] not in _REASONED for row in rows),
        }
        return next((f"{n} of {len(rows)} rows {what}" for what, n in counts.items() if 2 * n >= len(rows)), None)

    @classmethod
    def suits_before_grpo(cls, rows: Sequence[Row]) -> str | None:
        reasoned = [row for row in rows if row["kind"] in _REASONED]
        if 2 * len(reasoned) <= len(rows) or not all(row["answer"] for row in rows):
            return None
        solved = sum(map(has_solution, reasoned))
        is_enough = solved >= min(_ENOUGH_SOLUTIONS, len(rows) / 2)
        return f"{solved} of {len(rows)} rows have a worked solution" if is_enough else None

    def prepare(self) -> None:
        self.stages = len(self.examples[0])
        if self.before_rewards:
            self._prepare_warm_up()
        if self.model.method.has_curriculum and not any(row["rationale"] or row.get("completion") for row in self.rows):
            raise ValueError(
                f"{self.model.config.method} replaces the steps of a rationale with thoughts, and no row has one. If "
                "the rationales' column has another name, give --rationale-column."
            )
        bare = sum(row["kind"] in _REASONED and not (row["rationale"] or row.get("completion")) for row in self.rows)
        if bare and not self.model.method.predicts_replies(self.model.config):
            some = "No row has a" if bare == len(self.rows) else f"{bare} of {len(self.rows)} rows have no"
            warnings.warn(
                f"{some} rationale, so the backbone learns to answer without reasoning, which often lowers accuracy. "
                "If the rationales' column has another name, give --rationale-column.",
                stacklevel=2,
            )

    def _prepare_warm_up(self) -> None:
        """Leave the rows that have no solution to the next recipe."""
        self.is_warm_up = getattr(self.args, "has_default_length", False)
        if getattr(self.args, "has_default_batch", False):
            self.args = copy.copy(self.args)
            self.args.per_device_train_batch_size = _BATCH_SIZE
        if solved := [index for index, row in enumerate(self.rows) if has_solution(row)]:
            self.rows, self.examples = [self.rows[i] for i in solved], [self.examples[i] for i in solved]

    def steps(self, examples: int) -> int:
        steps = super().steps(examples)
        if not self.is_warm_up:
            return steps
        fewest = min(_FEWEST_STEPS, round(_MOST_EPOCHS * steps / self.args.num_train_epochs))
        return min(max(steps, fewest), _MOST_STEPS)

    def trainer(self, args: TrainingArguments, limit: TimeLimit | None, **parts: Any) -> ProjectorTrainer:
        frame, has_default_optimizer = self.model.method.frame, args.optim == TrainingArguments.optim
        if frame and self.model.config.examples and has_default_optimizer and not args.deepspeed:
            options = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
            parts["optimizer_cls_and_kwargs"] = MuonWithAdamW, options | {"matrix": frame.weight}
            self.facts["frame_optimizer"] = "muon"
        return super().trainer(args, limit, **parts)

    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        return [examples[stage] for examples in self.examples]
