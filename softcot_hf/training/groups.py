"""Groups of chains, one for each question: sampled from the model as it is, scored, and compared within the group."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
from typing import Any, Self

import torch
from accelerate.utils import gather_object
from torch import Tensor

from ..data.rows import Row
from ..data.splits import row_key
from ..engine.solver import Solver, Vote
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.reader import PromptTooLongError
from ..scoring import Scorer
from ..scoring.row_scorers import RowScorers
from ..utils.processes import own_share


@dataclass
class Group:
    """One question's chains. Each list has an entry for each chain."""

    row: int  # an index into the rows
    question: str  # the row's `row_key`, which its repeats share
    texts: list[str]
    tokens: list[list[int]]
    cut_off: list[bool]
    states: Tensor | None  # [chains, width]
    log_probs: list[float] | None = None  # of all the chains' tokens in turn, as they were sampled
    scores: list[float | None] = field(default_factory=list)  # None for a chain that could not be judged
    correct: list[bool] = field(default_factory=list)
    answers: list[int] = field(default_factory=list)  # the same number for equal answers, and -1 for none

    def score(self, scorer: Scorer, row: Row) -> Self:
        """Score the chains. One that was cut off gets 0, or the group's lowest score if that is lower."""
        results = scorer.mark(self.texts, row, self.tokens)
        lowest = min(0.0, *(result.score or 0.0 for result in results))
        pairs = list(zip(results, self.cut_off, strict=True))
        self.scores = [lowest if cut_off and result.score is not None else result.score for result, cut_off in pairs]
        self.correct = [result.correct and not cut_off for result, cut_off in pairs]
        tally = scorer.tally([result.answer for result in results], [1] * len(results))
        numbers = {index: number for number, same in enumerate(tally) for index in same}
        self.answers = [numbers.get(index, -1) for index in range(len(results))]
        return self


def group_solver(model: SoftCoTForCausalLM, chains: int, temperature: float, **decoding: Any) -> Solver:
    """A solver that samples by the temperature alone, because the gradient is that of the samples' distribution."""
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0}
    return Solver(model.eval(), chains, for_training=True, **sampling, **decoding)  # type: ignore[arg-type]


def sample_groups(
    model: SoftCoTForCausalLM,
    solver: Solver,
    scorers: RowScorers,
    rows: Sequence[Row],
    chosen: Sequence[int],
    seed: Any,
    on_group: Callable[[float], None] | None = None,
) -> list[Group]:
    """Sample a group for each chosen row that fits the backbone. The processes share the work, and all get all.

    After each group, `on_group` is called with the share of them that is done.
    """
    votes, groups = {}, []
    for index in own_share(chosen):
        row = rows[index]
        with suppress(PromptTooLongError):
            prompt = model.prompt_for(row["question"], row.get("earlier_turns") or ())
            votes[index] = Vote(solver, solver.job(prompt, (seed, row["id"])), scorers(row))
    for number in solver.write_chains(list(votes.values())):
        index = list(votes)[number]
        groups.append(_group(index, rows[index], votes[index]).score(scorers(rows[index]), rows[index]))
        if on_group:
            on_group(len(groups) / len(votes))
    return sorted(gather_object(groups), key=lambda group: chosen.index(group.row))


def _group(index: int, row: Row, vote: Vote) -> Group:
    chains, written = vote.solution().chains, [own for _, own in sorted(vote.written.items())]
    states = [own.states for own in written if own.states is not None]
    return Group(
        index,
        row_key(row),
        [own.text for own in chains],
        [own.token_ids for own in chains],
        [own.truncated for own in chains],
        torch.stack(states).half() if states else None,
        list(chain.from_iterable(own.log_probs or () for own in written)) or None,
    )


@dataclass
class GroupAdvantages:
    """A group whose chains differ in reward."""

    group: Group
    advantages: list[float]  # each chain's reward, less the group's mean

    @property
    def size(self) -> int:
        return sum(map(len, self.group.tokens))


def group_rewards(groups: Sequence[Group], token_cost: float) -> list[list[float | None]]:
    """The chains' scores less the length penalty, which never puts a chain at or below one that scored less.

    Only right chains with the round's top score pay it, so giving up early gains nothing. For each token they lose
    `token_cost` of their lead over the group's next lower score, or over 0 if it has none.
    """
    top = max((score for group in groups for score in group.scores if score is not None), default=0.0)
    rewards = []
    for group in groups:
        lead = top - max((score for score in group.scores if score is not None and score < top), default=0.0)
        chains = zip(group.scores, group.correct, map(len, group.tokens), strict=True)
        rewards.append([top - lead * token_cost * n if right and score == top else score for score, right, n in chains])
    return rewards


def with_advantages(groups: Sequence[Group], rewards: Sequence[Sequence[float | None]]) -> list[GroupAdvantages]:
    """The groups whose rewards differ. As in trl, a reward of None is left out of the mean, and has no advantage."""
    found = []
    for group, own in zip(groups, rewards, strict=True):
        given = [reward for reward in own if reward is not None]
        if len(set(given)) > 1:
            found.append(GroupAdvantages(group, [0.0 if reward is None else reward - fmean(given) for reward in own]))
    return found
