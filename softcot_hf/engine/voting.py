"""From a question's chains to its answer: the vote, the verifier that weights it, and how sure the result is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import log, log1p

import torch
from torch import Tensor

from ..scoring import Scorer

_MARGIN = 1e-4  # keeps a chance away from 0 and 1, where its log odds are infinite


@dataclass(frozen=True)
class Chain:
    """One reply to a question.

    Args:
        text: The reply, with any thinking.
        token_ids: The new tokens, with the end token if there was one.
        answer: What the reply gives as its answer, or None.
        truncated: Whether it ran out of tokens, or never finished thinking.
        confidence: The chance that its answer is right, or None if the model has no means to tell.
        weight: What it counts for in a vote. It is 1 unless a verifier read the chain.
        error: Why a reply that broke its JSON schema was discarded. It then has no text and no answer, and counts as
            truncated.
    """

    text: str
    token_ids: list[int]
    answer: str | None
    truncated: bool
    confidence: float | None = None
    weight: float = field(default=1.0, repr=False)
    error: str | None = None


@dataclass(frozen=True)
class Solution:
    """What `solve` gives for one question.

    Args:
        answer: The winner of the chains' vote, or None if no chain gave an answer.
        chains: The replies.
        confidence: The chance that `answer` is right, or None if the model has no means to tell.
        winner: The index of the chain that gave `answer` with the most weight, or 0 if there is no answer.
    """

    answer: str | None
    chains: list[Chain]
    confidence: float | None = None
    winner: int = field(default=0, repr=False)


@dataclass
class Verifier:
    """A linear probe that tells from the backbone's states whether a chain is right. `fit_verifier` makes one."""

    weight: Tensor  # [width of a chain's states]
    bias: Tensor
    floor: Tensor  # added to each chain's weight, so that on unfamiliar questions agreement still counts
    agreement: Tensor  # [terms], the weights of `agreement_terms`

    def judge(self, states: Tensor) -> tuple[float, float]:
        """A chain's chance of being right, and its weight in a vote."""
        chance = float((states.float() @ self.weight + self.bias).sigmoid())
        return chance, chance + float(self.floor)

    def confidence(self, tally: Sequence[Sequence[float]], chains: int) -> float:
        """The chance that a vote's winner is right, from the chances of each answer's chains, the winner's first."""
        odds, terms = agreement_terms(tally, chains)
        return float((odds + torch.tensor(terms) @ self.agreement).sigmoid())


def agreement_terms(tally: Sequence[Sequence[float]], chains: int) -> tuple[float, list[float]]:
    """The log odds of the winning chains, and what the vote adds to that. For a single chain the terms are all 0."""
    winners, *others = tally
    mean = min(max(sum(winners) / len(winners), _MARGIN), 1 - _MARGIN)
    odds = log(mean / (1 - mean))
    return odds, [log(len(winners)), log1p(max(map(sum, others), default=0)), log(chains), log(chains) * odds]


def decide(chains: list[Chain], scorer: Scorer, verifier: Verifier | None) -> Solution:
    """Take the vote of chains that have their answers. With no verifier, the result is as sure as its winning chain."""
    tally = scorer.tally([chain.answer for chain in chains], [chain.weight for chain in chains])
    winner = tally[0][0] if tally else 0
    confidence = chains[winner].confidence
    if verifier and tally:
        confidence = verifier.confidence([[chains[i].confidence or 0 for i in same] for same in tally], len(chains))
    return Solution(chains[winner].answer, chains, confidence, winner)


def round_ends(num_chains: int) -> list[int]:
    """How many chains have been drawn after each round of drawing until sure: 1, 2, 4 and so on."""
    return [*(2**power for power in range((num_chains - 1).bit_length())), num_chains]
