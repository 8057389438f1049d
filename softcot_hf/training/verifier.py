"""Fitting the verifier to marked chains, and finding out on questions that it has not seen whether it helps."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus
from tqdm.auto import tqdm

from ..data.source import Data, DataSource, as_source
from ..data.splits import row_key, sample_rows
from ..engine.voting import Verifier, agreement_terms, round_ends
from ..evaluation.statistics import calibration_error
from ..methods.interface import spread_of
from ..modeling_softcot import SoftCoTForCausalLM
from ..scoring.row_scorers import RowScorers, UserScorer, as_labels
from ..utils.calibration import fit_chances
from ..utils.processes import process_state
from .arguments import GROUP_SIZE, TrainingOptions
from .groups import for_verifier, group_solver, sample_groups

MOST_CHAINS = 12_000  # which bounds the memory of the fit
_FOLDS = 5
_FEWEST_MIXED = 2 * _FOLDS  # questions that have both a right and a wrong chain
_PENALTY = 0.3  # for each state, in units of its variance
_RANKING = 2.0  # the weight of the term that compares one question's chains
_FLOOR = 0.1
_CLEAR_GAIN = 1.645  # standard errors: a one-sided test at 5%
_QUESTIONS_AT_A_TIME = 256

Marked = dict[str, Tensor]  # what `for_verifier` gives


@dataclass(frozen=True)
class Finding:
    """A verifier, if it helps the vote, and a sentence on what validation showed."""

    verifier: Verifier | None
    text: str


def fit_verifier(
    model: SoftCoTForCausalLM,
    data: Data | DataSource,
    num_samples: int = GROUP_SIZE,
    *,
    scorer: UserScorer | None = None,
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> bool:
    """Give a model a verifier, which weights its votes and gives each solution a confidence.

    `train_projector` does this itself with the recipe `grpo`. Call it last, because a verifier lapses when the weights
    change. It is kept only if it beats the plain vote on questions that it was not fitted to.

    Args:
        model: A model of any method. Save it afterwards.
        data: Questions with answers: a task's name, a file, a folder, a Hub data set, rows in memory, or a
            `DataSource`. Of many, a random sample that gives 12,000 chains is used.
        num_samples: Chains sampled for each question.
        scorer: Your own function with trl's reward signature, or `file.py:name`. Default: that of the answers' kind.
        seed: For sampling.
        progress: Show a progress bar, and print what validation found.
        **options: `temperature` (default: that of training, or 0.7), `max_new_tokens`, `batch_size` and `max_rows`.

    Returns:
        Whether the verifier was kept. If not, a warning says why, and the model stays as it was.
    """
    if unknown := options.keys() - {"temperature", "max_new_tokens", "batch_size", "max_rows"}:
        raise TypeError(f"fit_verifier has no option {min(unknown)!r}.")
    if num_samples < 2:
        raise ValueError("The verifier compares a question's chains, so num_samples must be at least 2.")
    options.setdefault("temperature", model.config.sampling_temperature or TrainingOptions.temperature)
    chosen, source = TrainingOptions(**options), as_source(data)
    rows = source.rows("train", scorer is not None)
    rows = rows if source.kind else as_labels(rows, model.config.labels or ())
    scorers = RowScorers(rows, model.config.labels or (), scorer)
    rows = sample_rows(rows, min(chosen.max_rows or len(rows), MOST_CHAINS // num_samples))
    solver = group_solver(model, num_samples, chosen.temperature, **chosen.decoding())
    solver.engine.check_states()
    progress, groups = progress and process_state().is_main_process, []
    with tqdm(desc="Sampling chains for the verifier", total=len(rows), unit="question", disable=not progress) as bar:
        for first in range(0, len(rows), _QUESTIONS_AT_A_TIME):
            some = range(len(rows))[first : first + _QUESTIONS_AT_A_TIME]
            groups += sample_groups(model, solver, scorers, rows, some, seed)
            bar.update(len(some))
    finding = find_verifier(for_verifier(groups), list(map(row_key, rows)), len(groups))
    if not finding.verifier:
        warnings.warn(finding.text, stacklevel=2)
        return False
    model.verifier, model.config.sampling_temperature = finding.verifier, chosen.temperature
    model.training_questions |= set(map(row_key, rows))
    if progress:
        print(finding.text)
    return True


def find_verifier(marked: Marked, keys: Sequence[str], validated: int) -> Finding:
    """Fit to all the groups. The first `validated` of them, which are most like the model's, calibrate and judge it.

    Each of those is scored by a probe that was fitted without its question. `keys` tell the rows' questions apart.
    """
    if not marked:
        return Finding(None, "There is no verifier, because no chain came with the backbone's states.")
    answered, scores = marked["ballots"] >= 0, marked["scores"].float()
    mixed = int(_pairs(scores, answered).flatten(1).any(1).sum())
    if mixed < _FEWEST_MIXED:
        return Finding(None, f"There is no verifier, because only {mixed} questions had both right and wrong answers.")
    states = marked["states"].float()
    centre, spread = states[answered].mean(0), spread_of(states[answered])
    states = states.sub_(centre).div_(spread)
    numbers: dict[str, int] = {}
    folds = torch.tensor([numbers.setdefault(keys[row], len(numbers)) % _FOLDS for row in marked["rows"].tolist()])
    unseen = torch.zeros_like(scores)
    for fold in range(_FOLDS):
        weight, bias = _regress(states, scores, answered & (folds != fold)[:, None])
        unseen[folds == fold] = (states @ weight + bias)[folds == fold]

    weight, bias = _regress(states, scores, answered)
    unseen, scores, answered, ballots = (part[:validated] for part in (unseen, scores, answered, marked["ballots"]))
    terms = torch.stack([unseen, torch.ones_like(unseen)], -1)
    scale, shift = fit_chances(terms[answered], scores[answered])
    chances = (scale * unseen + shift).sigmoid()
    votes = list(_votes(chances.tolist(), ballots.tolist(), scores.tolist()))
    odds, agreement = map(torch.tensor, zip(*(agreement_terms(vote.tally, vote.chains) for vote in votes), strict=True))
    weight = scale * weight / spread
    parts = weight, scale * bias + shift - centre @ weight, torch.tensor(_FLOOR)
    verifier = Verifier(*parts, fit_chances(agreement, torch.tensor([vote.score for vote in votes]), odds))

    whole = [vote for vote in votes if vote.chains == scores.shape[1]]
    weighted, plain = (sum(getattr(vote, name) for vote in whole) / len(scores) for name in ("score", "plain_score"))
    found = (
        f"On {len(scores)} questions that it was not fitted to, a vote of {scores.shape[1]} chains scores "
        f"{weighted:.1%} with the verifier and {plain:.1%} without"
    )
    gains = torch.zeros(len(scores))  # in votes of every size, which tells more surely than the largest alone
    for vote in votes:
        gains[vote.question] += vote.score - vote.plain_score
    if weighted <= plain or gains.mean() <= _CLEAR_GAIN * gains.std() / len(gains) ** 0.5:
        return Finding(None, f"{found}. That is no clear gain, so it is not kept.")
    error = calibration_error(
        [verifier.confidence(vote.tally, vote.chains) for vote in whole], [v.score for v in whole]
    )
    return Finding(verifier, f"{found}. The expected calibration error of its confidence is {error:.3f}.")


def _pairs(scores: Tensor, used: Tensor) -> Tensor:
    """`[questions, chains, chains]`: where the first chain is better than the second."""
    return (scores[:, :, None] > scores[:, None]) & used[:, :, None] & used[:, None]


def _regress(states: Tensor, scores: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    """Logistic regression, plus a term that ranks each question's chains. Alone it would learn which are hard."""
    width, pairs = states.shape[-1], _pairs(scores, used)
    shares = pairs * scores.shape[1] / pairs.sum((1, 2), keepdim=True).clamp_min(1)
    weight, bias = torch.zeros(width, requires_grad=True), torch.zeros((), requires_grad=True)

    def loss() -> Tensor:
        weight.grad = bias.grad = None
        odds = states @ weight / width**0.5 + bias
        total = binary_cross_entropy_with_logits(odds, scores, used.float(), reduction="sum")
        total = total + _RANKING * (shares * softplus(odds[:, None] - odds[:, :, None])).sum()
        (total := total + _PENALTY / 2 * weight.square().sum()).backward()
        return total

    options = {"max_iter": 60, "history_size": 10, "line_search_fn": "strong_wolfe"}
    torch.optim.LBFGS([weight, bias], **options).step(loss)  # type: ignore[arg-type]
    return weight.detach() / width**0.5, bias.detach()


@dataclass(frozen=True)
class _Vote:
    question: int
    chains: int
    tally: list[list[float]]  # the chances of each answer's chains, the winner's first
    score: float
    plain_score: float  # expected, if ties are broken at random


def _votes(chances: list[list[float]], ballots: list[list[int]], scores: list[list[float]]) -> Iterator[_Vote]:
    """Each question's vote among its first 1, 2, 4, ... chains, if any of them has an answer."""
    for question, (own_chances, own_ballots, own_scores) in enumerate(zip(chances, ballots, scores, strict=True)):
        for count in round_ends(len(own_ballots)):
            by_ballot = defaultdict(list)
            for number in sorted(range(count), key=lambda number: -own_chances[number]):
                if own_ballots[number] >= 0:
                    by_ballot[own_ballots[number]].append(number)
            if tally := sorted(by_ballot.values(), key=lambda same: -sum(own_chances[n] + _FLOOR for n in same)):
                plain = fmean(own_scores[same[0]] for same in tally if len(same) == max(map(len, tally)))
                yield _Vote(
                    question, count, [[own_chances[n] for n in same] for same in tally], own_scores[tally[0][0]], plain
                )
