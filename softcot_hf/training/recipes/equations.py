"""Imitate equations that lead from the question's numbers to its answer. The thoughts start as their operations."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...evaluation.options import option
from ...methods import Method
from ...processing.examples import Example, tokenize_example
from ...processing.template import encode
from ...prompts import ANSWER_PLACEHOLDER
from ...tasks.rows import Row
from ..clock import Workload
from ..equations import MAX_NUMBERS, find_equations, operations
from ..general import general_examples, general_questions
from .base import Recipe

_MOST = 2 / 3  # where equations fit fewer rows, the problems need more steps than they teach


@dataclass
class EquationsOptions:
    general_share: float = option(0.06, "Built-in general questions for each row, against forgetting (equations).")

    def __post_init__(self) -> None:
        if not 0 <= self.general_share < 1:
            raise ValueError(f"general_share must be at least 0 and below 1, not {self.general_share}.")


class Equations(Recipe):
    name, order, Options = "equations", 1, EquationsOptions
    usable = "had equations that lead to the answer"
    imitates_gold = True
    settings = ("general_share",)
    model_settings: ClassVar = {
        "assistant_instruction": "",
        "placeholder": ANSWER_PLACEHOLDER,
        "projector_init": "fitted",
        "thought_position": "reply",
    }

    @classmethod
    def suits(cls, rows: Sequence[Row], method: type[Method]) -> str | None:
        found = sum(bool(_equations(row)) for row in rows)
        if found < _MOST * len(rows) or not all(row["answer"] for row in rows):
            return None
        return f"few rows have a rationale, and short equations lead to the answers of {found} of {len(rows)}"

    def prepare(self) -> None:
        self.found: dict[int, str] = {}  # row -> its equations
        for index, row in enumerate(self.rows):
            if worked := self._worked(row):
                self.found[index], self.examples[index] = worked
        remedy = f"Give more word problems in English with 2 to {MAX_NUMBERS} numbers, or try --recipe self-distill."
        self.count_usable(len(self.found), remedy)

    def workload(self) -> Workload:
        examples = [self.examples[index][0] for index in self.found]
        return Workload(examples + examples[: len(self._general(len(examples)))])

    def questions(self) -> list[str]:
        return [self.rows[index]["question"] for index in self.found] + self._general(len(self.found))

    def held_out(self, rows: Sequence[Row], examples: list[list[Example]]) -> list[list[Example]]:
        return [worked[1] for row in rows if (worked := self._worked(row))] or examples

    def start(self) -> None:
        rows, method = list(self.found)[: self.fit_size], self.model.method
        general, thoughts = self._general(len(rows)), self._first_thoughts(rows)
        pauses = method.pause().to(thoughts).expand(len(general), *thoughts.shape[1:])
        method.fit_start([self.rows[index]["question"] for index in rows] + general, torch.cat([thoughts, pauses]))

    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        count, folder = len(self._general(len(self.found))), Path(self.args.output_dir, "_samples", "general")
        general = general_examples(self.model, count, folder, resuming, **self.sampler.options.decoding())
        return [self.examples[index][0] for index in self.found] + general

    def _worked(self, row: Row) -> tuple[str, list[Example]] | None:
        """The row's equations, and its example."""
        if not (lines := _equations(row)):
            return None
        turns = row.get("earlier_turns") or ()
        example = tokenize_example(self.model.tokenizer, row["question"], row["answer"], lines, earlier_turns=turns)
        return (lines, [example]) if self.fits(example) else None

    def _general(self, rows: int) -> list[str]:
        return general_questions(round(self.options.general_share * rows))

    def _first_thoughts(self, rows: list[int]) -> Tensor:
        """The later half of the slots name the first operation, and the others the second."""
        count, ids = self.model.config.num_thoughts, []
        for index in rows:
            first, second = (self._first_token(word) for word in [*operations(self.found[index]), "only"][:2])
            ids.append([second] * (count // 2) + [first] * (count - count // 2))
        return self.model.embed(torch.tensor(ids, dtype=torch.long), None)

    def _first_token(self, word: str) -> int:
        """The first that is more than a space."""
        tokenizer = self.model.tokenizer
        return next(i for i in encode(tokenizer, f" {word}") if tokenizer.decode([i]).strip())


def _equations(row: Row) -> str | None:
    return find_equations(row["question"], row["answer"]) if row["kind"] == "number" else None
