"""Imitate equations that lead from the question's numbers to its answer. The thoughts start as their operations.

Equations alone would teach the backbone to stop after a step or two. Harder rows get its own short right chains.
A backbone that solves half of those loses by equations, and learns its own chains on every row.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...data.rows import Row
from ...data.tokenizing import tokenize_example
from ...evaluation.verdict import FEW_SHOT
from ...methods.tokenized_rows import Rows
from ...prompting.examples import Example
from ...prompting.template import encode
from ...prompting.texts import ANSWER_PLACEHOLDER, TERSE_EXAMPLES
from .equation_search import MAX_NUMBERS, find_equations, operations
from .general_questions import general_examples, general_questions
from .recipe import Recipe

OWN_CHAINS = 4
_TRUSTED_LINES = 2  # more are often right only by chance
# A rule of thumb: SmolLM2-360M finds chains for a third of ASDiv's hard rows and SmolLM2-1.7B for three fifths, and
# only the second loses detectably by equations (docs/results.md).
_ABLE_SHARE, _ENOUGH_TO_TELL = 0.5, 10
_CHAIN_TOKENS, _TEMPERATURE = 128, 0.7
_TERSE: list[Row] = [
    {"id": f"terse-{number}", "question": question, "rationale": rationale, "answer": answer, "kind": "number"}
    for number, (question, rationale, answer) in enumerate(TERSE_EXAMPLES)
]


class Equations(Recipe):
    name = "equations"
    usable = "had equations that lead to the answer"
    imitates_gold = True
    option_names = ("general_share", "own_chains")
    model_settings: ClassVar = {
        "assistant_instruction": "",
        "placeholder": ANSWER_PLACEHOLDER,
        "projector_init": "fitted",
        "thought_position": "reply",
    }

    @classmethod
    def shared_chains(cls, rows: Sequence[Row]) -> float:
        return OWN_CHAINS * sum(_is_hard(_equations(row)) for row in rows) / len(rows)

    def prepare(self) -> None:
        self.found: dict[int, str] = {}  # row -> its equations
        for index, row in enumerate(self.rows):
            if worked := self._worked(row):
                self.found[index], self.examples[index] = worked
        remedy = f"Give more word problems in English with 2 to {MAX_NUMBERS} numbers, or try --recipe self-distill."
        self.count_usable(len(self.found), remedy)
        hard = (index for index in range(len(self.rows)) if _is_hard(self.found.get(index)))
        self.hard = list(hard) if self.options.own_chains else []

    def questions(self) -> list[str]:
        return [self.rows[index]["question"] for index in self._used_rows()] + self._general(len(self.found))

    def held_out(self, data: Rows) -> list[list[Example]]:
        return [worked[1] for row in data.rows if (worked := self._worked(row))] or data.examples

    def start(self) -> None:
        rows, method = self._used_rows()[: self.fit_size], self.model.method
        general, thoughts = self._general(len(self.found.keys() & rows)), self._first_thoughts(rows)
        thoughts = torch.cat([thoughts, method.frozen.pause().to(thoughts).expand(len(general), *thoughts.shape[1:])])
        if "assistant" in method.roles and self.model.assistant.num_parameters() < self.model.backbone.num_parameters():
            # Its guess at the operation is good only on the rows it was fitted to, where the backbone learns to obey.
            thoughts = thoughts.mean(0).expand_as(thoughts)
        method.fit_start([self.rows[index]["question"] for index in rows] + general, thoughts)

    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        general = general_examples(self.model, len(self._general(len(self.found))), **self.options.decoding())
        equations = {index: self.examples[index][0] for index in self.found}
        sampled = {"num_chains": self.options.own_chains, "do_sample": True, "temperature": _TEMPERATURE}
        chains = self._own_chains(self.hard, "own-chains", "Sampling the harder rows", **sampled)
        if len(self.hard) >= _ENOUGH_TO_TELL and len(chains) >= _ABLE_SHARE * len(self.hard):
            easy, equations = sorted(self.found.keys() - set(self.hard)), {}
            chains |= self._own_chains(easy, "easy-chains", "Answering the easier rows")
        if self.hard:
            self.facts |= {"equation_rows": len(equations.keys() - chains.keys()), "own_chain_rows": len(chains)}
        return [*(equations | chains).values(), *general]

    def describe(self) -> list[str]:
        sources = "It learned the equations of {equation_rows} rows, and the backbone's own chain for {own_chain_rows}."
        return super().describe() + ([sources.format_map(self.facts)] if self.hard else [])

    def _used_rows(self) -> list[int]:
        return sorted({*self.found, *self.hard})

    def _own_chains(self, indices: list[int], name: str, description: str, **decoding: Any) -> dict[int, Example]:
        """Each row's shortest right chain. One of a single line shows no working, and may be a lucky guess."""
        if not (rows := [self.rows[index] for index in indices]):
            return {}
        decoding |= {"max_new_tokens": min(_CHAIN_TOKENS, self.options.token_limit), "seed": self.args.seed}
        stored = self.sampler.answer(rows, self.shared_samples / name, description, FEW_SHOT, _TERSE, **decoding)
        samples, chosen = {sample["id"]: sample for sample in stored.samples()}, {}
        for index, row in zip(indices, rows, strict=True):
            worked = [chain for chain in self.sampler.right_chains(row, samples[row["id"]]) if "\n" in chain.strip()]
            if examples := self.imitating(row, worked):
                chosen[index] = examples[0]
        return chosen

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
        """The later half of the slots name the first operation, and the others the second. A hard row's say so."""
        count, hard, ids = self.model.config.num_thoughts, set(self.hard), []
        for index in rows:
            words = ["steps", "several"] if index in hard else [*operations(self.found[index]), "only"]
            first, second = map(self._first_token, words[:2])
            ids.append([second] * (count // 2) + [first] * (count - count // 2))
        return self.model.embed(torch.tensor(ids, dtype=torch.long), None)

    def _first_token(self, word: str) -> int:
        """The first that is more than a space."""
        tokenizer = self.model.tokenizer
        return next(i for i in encode(tokenizer, f" {word}") if tokenizer.decode([i]).strip())


def _equations(row: Row) -> str | None:
    return find_equations(row["question"], row["answer"]) if row["kind"] == "number" else None


def _is_hard(equations: str | None) -> bool:
    return not equations or len(operations(equations)) > _TRUSTED_LINES
