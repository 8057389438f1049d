"""Groups of chains, one for each question: sampled from the model as it is, marked, and kept for the verifier."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from ..data.rows import Row
from ..engine.solver import Solver, Vote
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.reader import PromptTooLongError
from ..scoring.row_scorers import RowScorers
from ..utils.processes import own_share


@dataclass
class Group:
    """One question's chains. Each list has an entry for each chain."""

    row: int  # an index into the rows
    tokens: list[list[int]]
    scores: list[float]  # 0 for a chain that did not finish
    ballots: list[int]  # the same number for equal answers, and -1 for none
    log_probs: list[float] | None  # of all the chains' tokens in turn, as they were sampled
    states: Tensor | None  # [chains, width]


def group_solver(model: SoftCoTForCausalLM, chains: int, temperature: float, **decoding: Any) -> Solver:
    """A solver whose samples nothing bends but the temperature, because the gradient is that of their distribution."""
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0}
    return Solver(model.eval(), chains, for_training=True, **sampling, **decoding)  # type: ignore[arg-type]


def sample_groups(
    model: SoftCoTForCausalLM,
    solver: Solver,
    scorers: RowScorers,
    rows: Sequence[Row],
    chosen: Sequence[int],
    seed: Any,
) -> list[Group]:
    """Sample a group for each chosen row that fits the backbone. The processes share the work, and all get all."""
    polls, groups = {}, []
    for index in own_share(chosen):
        row = rows[index]
        with suppress(PromptTooLongError):
            prompt = model.prompt_for(row["question"], row.get("earlier_turns") or ())
            polls[index] = Vote(solver, solver.job(prompt, (seed, row["id"])), scorers(row))
    for number in solver.write_chains(list(polls.values())):
        index = list(polls)[number]
        groups.append(_marked(index, rows[index], polls[index]))
    return sorted(gather_object(groups), key=lambda group: chosen.index(group.row))


def _marked(index: int, row: Row, poll: Vote) -> Group:
    chains, written = poll.solution().chains, [own for _, own in sorted(poll.written.items())]
    marks = poll.scorer.mark([own.text for own in chains], row)
    tally = poll.scorer.tally([mark.answer if mark.parsed else None for mark in marks], [1] * len(marks))
    ballots = {number: ballot for ballot, same in enumerate(tally) for number in same}
    states = [own.states for own in written if own.states is not None]
    return Group(
        index,
        [own.token_ids for own in chains],
        [0.0 if own.truncated else mark.score for own, mark in zip(chains, marks, strict=True)],
        [ballots.get(number, -1) for number in range(len(chains))],
        list(chain.from_iterable(own.log_probs or () for own in written)) or None,
        torch.stack(states).half() if states else None,
    )


def for_verifier(groups: Sequence[Group]) -> dict[str, Tensor]:
    """What the verifier is fitted to, each `[questions, ...]`. It is empty if the engine gave no states."""
    if not groups or groups[0].states is None:
        return {}
    return {
        "rows": torch.tensor([group.row for group in groups]),
        "scores": torch.tensor([group.scores for group in groups]),
        "ballots": torch.tensor([group.ballots for group in groups]),
        "states": torch.stack([group.states for group in groups if group.states is not None]),
    }


@dataclass
class GroupAdvantages:
    """A group whose chains differ in reward."""

    group: Group
    advantages: list[float]  # each chain's reward, less the group's mean

    @property
    def size(self) -> int:
        return sum(map(len, self.group.tokens))


def with_advantages(groups: Sequence[Group], rewards: Sequence[Sequence[float]]) -> list[GroupAdvantages]:
    """A question whose chains all earn the same teaches nothing, and is left out."""
    pairs = zip(groups, rewards, strict=True)
    return [
        GroupAdvantages(group, [reward - fmean(own) for reward in own]) for group, own in pairs if len(set(own)) > 1
    ]
