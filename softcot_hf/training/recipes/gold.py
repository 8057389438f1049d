"""The paper's recipe: imitate the data's own replies."""

import warnings
from collections.abc import Sequence
from typing import Any

from ...data.rows import Row
from ...methods.interface import Method
from .recipe import Recipe

_REASONED = ("number", "choice", "yes_no", "math")  # kinds whose answers a backbone has to work out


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

    def prepare(self) -> None:
        self.stages = len(self.examples[0])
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

    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        return [examples[stage] for examples in self.examples]
