"""Choosing what a run starts from, by how the bare backbone does on training rows.

That is the token limit, the instruction and the worked examples.
"""

import sys
import zlib
from collections.abc import Sequence
from itertools import islice
from math import ceil
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from accelerate.utils import broadcast_object_list

from ..data.rows import Row
from ..data.splits import sample_rows, shared_system_prompt, with_system_in_question
from ..data.tokenizing import example_settings, solution_of
from ..engine.attention import Segment
from ..engine.policy import Replies, policy_log_probs, read_once
from ..engine.prompts import Prompt
from ..evaluation.baselines import WORDING
from ..evaluation.results import Sample
from ..evaluation.verdict import BASELINE
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.examples import other_wording
from ..prompting.layout import common_start
from ..prompting.reader import context_length
from ..prompting.template import encode
from ..prompting.texts import REASONING_INSTRUCTIONS
from ..scoring import UserScorer
from ..scoring.row_scorers import RowScorers
from ..upstream import embed_tokens
from ..utils.terminal import say
from ..utils.thinking import after_thinking
from .arguments import TrainingOptions
from .recipes import learn_by_reward, recipe_class
from .recipes.gold import has_solution, possible_examples
from .sampling import Sampler
from .scores import mean_scores
from .time_limit import TimeLimit

TRIAL_ROWS = 200  # for each prompt, at most
TRIAL_SHARE = 0.18  # of a run's time or of its chains, which is the most that all the choices may take
_FIRST_ANSWERS = 16  # which show how long an answer takes, and whether replies are cut off
_FIRST_PART = 0.4
_OTHER_CANDIDATES, _LOSS_ROWS, _FEWEST_LOSS_ROWS = 2, 24, 4
_MOST_EXAMPLE_TOKENS = 1024  # unless a number of examples was asked for
_MOST_CUT_OFF, _MOST_TOKENS = 0.25, 8192
_LOOP_RATIO = 5  # prose compresses to about half its size, and a reply that repeats itself to far less


class Wording(NamedTuple):
    instruction: str
    examples: Sequence[Row] = ()

    def variables(self) -> dict[str, Any]:
        return other_wording(self.instruction, example_settings(self.examples, None)["examples"])


def choose_prompt(
    model: SoftCoTForCausalLM,
    rows: Sequence[Row],
    recipes: Sequence[str],
    scorer: UserScorer | None = None,
    **options: Any,
) -> dict[str, Any]:
    """The `instruction`, `examples` and `max_new_tokens` that a run would choose. `options` are the run's."""
    sampler = Sampler(model, RowScorers(rows, (), scorer), TrainingOptions(**options), progress=False)
    has_default_limit, solved = not sampler.options.max_new_tokens, list(filter(has_solution, rows))
    if has_default_limit and solved and recipe_class(recipes[0]).imitates_gold:
        lengths = [len(encode(model.tokenizer, solution_of(row))) for row in sample_rows(solved, TRIAL_ROWS)]
        sampler.options.max_new_tokens = limit_for_solutions(lengths, sampler.options.token_limit)
    if minutes := sampler.options.train_minutes:
        sampler.limit = TimeLimit(60 * minutes, 0)
    with TemporaryDirectory() as folder:
        trial = Trial(sampler, rows, Path(folder), TRIAL_ROWS * len(REASONING_INSTRUCTIONS))
        instruction, examples = trial.best(recipes, sampler.options.num_examples, has_default_limit)
    return {"instruction": instruction, "examples": list(examples), "max_new_tokens": sampler.options.token_limit}


def limit_for_solutions(lengths: Sequence[int], limit: int) -> int:
    """`limit`, or a higher one that has room to spare for nearly all the solutions that have these lengths."""
    return max(limit, round(1.25 * sorted(lengths)[len(lengths) * 95 // 100]))


class Trial:
    """Tries prompts on some of `rows`, within `most_answers` and any time limit. The answers are stored in `folder`."""

    def __init__(self, sampler: Sampler, rows: Sequence[Row], folder: Path, most_answers: float) -> None:
        self.sampler, self.model, self.options, self.limit = sampler, sampler.model, sampler.options, sampler.limit
        self.rows, self.folder, self.most_answers = rows, folder, most_answers
        tried = sample_rows(rows, TRIAL_ROWS)
        self.tried = Random(0).sample(tried, len(tried))
        self.answers: dict[str, dict[str, Sample]] = {}  # by the wording's `repr`, and then by the row's id

    def best(self, recipes: Sequence[str], num_examples: int | None, may_raise_limit: bool = False) -> Wording:
        """The best prompt for these recipes. With None, it has one example or none."""
        by_reward = learn_by_reward(recipes)
        instructions: Sequence[str] = [self.model.config.instruction or ""]
        if by_reward and "instruction" in self.model.open_settings:
            instructions = REASONING_INSTRUCTIONS
        wordings = list(map(Wording, instructions))
        if self.limit or may_raise_limit:
            self._first_look(wordings, may_raise_limit)
        imitates = recipe_class(recipes[0]).imitates_gold
        needs_chains = num_examples != 0 and not imitates and not any(map(has_solution, self.rows))
        chosen = wordings[0]
        if wordings[1:] or needs_chains:
            chosen = self._highest_scoring(wordings, TRIAL_SHARE / (3 if imitates else 2), "instruction")
        if num_examples == 0:
            return chosen

        pool = self._own_solutions(chosen) if needs_chains else self._given_solutions()
        if shared_system_prompt(self.rows) is None:
            pool = [with_system_in_question(row) if row.get("earlier_turns") else row for row in pool]
        candidates = self._fitting(pool, num_examples)
        if len(candidates) < (num_examples or 0):
            raise ValueError(
                f"num_examples is {num_examples}, and {len(pool)} of the rows that were looked at have a right "
                "solution. The examples must also fit in the backbone's context, and leave a row to train on. Lower "
                "--num-examples."
            )
        if imitates or num_examples:
            return chosen._replace(examples=self._likeliest(chosen, candidates)[: num_examples or 1])
        wordings = [chosen, *(chosen._replace(examples=[row]) for row in candidates)]
        return self._highest_scoring(wordings, TRIAL_SHARE, "worked example") if candidates else chosen

    def _first_look(self, wordings: list[Wording], may_raise_limit: bool) -> None:
        """Time a few answers, and raise the token limit for as long as many are cut off."""
        rows = self.tried[: _FIRST_ANSWERS // max(len(wordings), 2)]
        most = min(_MOST_TOKENS, (context_length(self.model.backbone.config) or _MOST_TOKENS) // 2)
        while True:
            chains = [chain for sample in self._answer(wordings, rows) for chain in sample["chains"]]
            cut = [chain["text"].encode() for chain in chains if chain["truncated"]]
            unfinished = sum(len(text) < _LOOP_RATIO * len(zlib.compress(text)) for text in cut)
            old = self.options.token_limit
            if not may_raise_limit or unfinished <= _MOST_CUT_OFF * len(chains) or old >= most:
                return
            self.options.max_new_tokens = new = min(old * (4 if len(cut) == len(chains) else 2), most)
            say(f"{len(cut)} of {len(chains)} replies were cut off at {old} tokens, so the limit is now {new}.")
            self.answers.clear()
            self.sampler.seconds_per_answer *= new / old
            if self._affordable(TRIAL_SHARE) < len(chains):
                return

    def _highest_scoring(self, wordings: list[Wording], share: float, what: str) -> Wording:
        """The one whose greedy answers score best, by the time that `share` of the run has passed."""
        shown = {row["id"] for wording in wordings for row in wording.examples}
        rows = [row for row in self.tried if row["id"] not in shown]
        rows = rows[: ceil(self.most_answers / max(len(wordings), len(REASONING_INSTRUCTIONS)))]
        # These answers may take longer than the last ones, so under a time limit a first part shows how long.
        for part in (_FIRST_PART, 1):
            fitting, most = list(rows), part * self._affordable(share)
            while fitting and len(self._missing(wordings, fitting)) > most:
                fitting.pop()
            if part == 1 or most >= _FIRST_ANSWERS:
                self._answer(wordings, fitting)
        answers = [self.answers.get(repr(wording), {}).values() for wording in wordings]
        # Of two examples that are as good, the one that leads to briefer replies wins.
        if not (scores := mean_scores(answers, self.options.token_cost if shown else 0, shown)):
            return wordings[0]
        names = [_name(wording) if shown else wording.instruction or "(none)" for wording in wordings]
        best = scores.index(max(scores))
        names[best] += " (chosen)" if scores.count(scores[best]) == 1 else " (chosen, as the first of a tie)"
        listed = "".join(f"\n  {score:6.3f}  {name}" for score, name in zip(scores, names, strict=True))
        count = min(sum(sample["id"] not in shown for sample in own) for own in answers)
        say(f"On {count} training rows, the bare backbone has this mean score with each {what}:{listed}")
        return wordings[best]

    def _affordable(self, share: float) -> float:
        """How many more answers can be written before `share` of the run's time has passed."""
        if not self.limit or not self.sampler.seconds_per_answer:
            return sys.maxsize
        return max(share * self.limit.seconds - self.limit.spent, 0) / self.sampler.seconds_per_answer

    def _missing(self, wordings: list[Wording], rows: Sequence[Row]) -> list[tuple[Wording, Row]]:
        known = [(wording, self.answers.get(repr(wording), {})) for wording in wordings]
        return [(wording, row) for wording, answers in known for row in rows if row["id"] not in answers]

    def _answer(self, wordings: list[Wording], rows: Sequence[Row]) -> list[Sample]:
        """Answer what has not been answered yet, all in one batch."""
        if not (missing := self._missing(wordings, rows)):
            return []
        asked = [row | {"id": str(n), WORDING: wording.variables()} for n, (wording, row) in enumerate(missing)]
        began = self.limit.spent if self.limit else 0
        samples = list(self.sampler.answer(asked, self.folder, "Trying prompts", BASELINE, in_subfolder=True).samples())
        if self.limit and len(asked) >= _FIRST_ANSWERS * bool(self.sampler.seconds_per_answer):
            self.sampler.seconds_per_answer = (self.limit.spent - began) / len(asked)
        for sample in samples:
            wording, row = missing[int(sample["id"])]
            self.answers.setdefault(repr(wording), {})[row["id"]] = sample | {"id": row["id"]}
        return samples

    def _given_solutions(self) -> list[Row]:
        """Those of a usual length come first. An odd one is a poor model, and a long one slows each step."""
        rows = sample_rows(possible_examples(self.rows), TRIAL_ROWS)
        by_length = sorted(rows, key=lambda row: len(row["question"] + solution_of(row)))
        return [row for _, row in sorted(enumerate(by_length), key=lambda pair: abs(pair[0] - len(by_length) / 2))]

    def _own_solutions(self, chosen: Wording) -> list[Row]:
        """Rows with the backbone's right replies: first the chosen instruction's, and of those the shortest."""
        rows, found = {row["id"]: row for row in self.tried}, []
        for wording, answers in self.answers.items():
            for key, sample in answers.items():
                for chain in self.sampler.right_chains(rows[key], sample):
                    reply = (after_thinking(chain) or chain).strip()
                    # A reply of one line shows no working, and may be a lucky guess.
                    found.append(((wording != repr(chosen), "\n" not in reply, len(reply)), key, reply))
        best = {key: reply for _, key, reply in sorted(found, reverse=True)}
        return [rows[key] | {"completion": best[key]} for key in dict.fromkeys(key for _, key, _ in sorted(found))]

    def _fitting(self, pool: list[Row], num_examples: int | None) -> list[Row]:
        """The first few that leave the other rows room in the backbone's context, and one row to train on."""
        tokenizer, count = self.model.tokenizer, num_examples or 1

        def length(row: Row) -> int:
            reply = solution_of(row) if row["answer"] or row.get("completion") else ""
            return len(self._prompt(Wording(""), row)) + len(encode(tokenizer, reply))

        room = (context_length(self.model.backbone.config) or sys.maxsize) - max(map(length, self.tried))
        room = room // (count + 1) if num_examples else min(room // 2, _MOST_EXAMPLE_TOKENS)  # the rest is for replies
        fitting = (row for row in pool if length(row) <= room)
        return list(islice(fitting, min(count + _OTHER_CANDIDATES, len(self.rows) - 1)))

    @torch.no_grad()
    def _likeliest(self, chosen: Wording, candidates: list[Row]) -> list[Row]:
        """The candidates, ordered by how likely each makes the other rows' solutions. That takes no decoding."""
        shown, model = {row["id"] for row in candidates}, self.model.for_decoding(self.model.backbone)
        # Reading a solution takes under half the time of writing one.
        count = min(max(2 * self._affordable(TRIAL_SHARE / 2) / max(len(candidates), 1), _FEWEST_LOSS_ROWS), _LOSS_ROWS)
        rows = [row for row in self.tried if has_solution(row) and row["id"] not in shown][: int(count)]
        replies = [encode(self.model.tokenizer, solution_of(row)) for row in rows]

        def loss(candidate: Row) -> float:
            prompts = [self._prompt(chosen._replace(examples=[candidate]), row) for row in rows]
            start, total = Segment(embed_tokens(model, torch.tensor(common_start(prompts)[:-1]))), 0.0
            with read_once(model, start):
                for ids, reply in zip(prompts, replies, strict=True):
                    group = Replies(embed_tokens(model, torch.tensor(ids)), [reply])
                    total -= float(
                        policy_log_probs(model, [group], 1, self.model.slot_id, start)[range(len(reply)), reply].sum()
                    )
            return total

        if not rows or len(candidates) < 2:
            return candidates
        return broadcast_object_list(sorted(candidates, key=loss))  # devices round differently

    def _prompt(self, wording: Wording, row: Row) -> list[int]:
        turns = row.get("earlier_turns") or ()
        return Prompt.build(self.model.tokenizer, row["question"], turns, 0, wording.variables()).ids


def _name(wording: Wording) -> str:
    return f"row {wording.examples[0]['id']}" if wording.examples else "(none)"
