"""Fitting the verifier to scored chains, and finding out on questions that it has not seen whether it helps."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save
from scipy import special
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus
from tqdm.auto import tqdm

from ..data.rows import Row
from ..data.source import Data, DataSource, as_source
from ..data.splits import find_leaks, sample_rows, training_hashes
from ..engine.voting import Verifier, agreement_terms, round_ends
from ..evaluation.statistics import calibration_error
from ..methods.vectors import spread_of
from ..modeling_softcot import SoftCoTForCausalLM
from ..scoring import UserScorer, score_range
from ..scoring.row_scorers import RowScorers, as_labels
from ..scoring.scorer import count_votes
from ..utils.calibration import fit_chances, minimise
from ..utils.processes import process_state
from ..utils.storage import reading, write_atomically
from .arguments import GROUP_SIZE, TrainingOptions
from .groups import Group, group_solver, sample_groups

MOST_CHAINS = 12_000  # which bounds the memory of the fit
_FOLDS = 5
_FEWEST_MIXED = 2 * _FOLDS  # questions that have both a right and a wrong chain
_PENALTY = 0.3  # for each state, in units of its variance
_RANKING = 2.0  # the weight of the term that compares one question's chains
_FLOOR = 0.1
_LEVEL = 0.025  # of the one-sided test. The folds share their data, so it keeps about 5% of useless verifiers
_QUESTIONS_AT_A_TIME = 256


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
        scorer: Your own reward function, `file.py:name`, or a list of them. Default: the scorer of the answers' kind.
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
    is_known = find_leaks(rows, model.training_questions)
    held_out = [group for group in groups if not is_known[group.row]]
    if 2 * len(held_out) > len(groups):  # most are new to the model, so cross-validation calibrates it rightly
        finding = find_verifier(groups, len(groups))
    else:
        trained_on = [group for group in groups if is_known[group.row]]
        finding = find_verifier(trained_on, len(trained_on), held_out)
    if not finding.verifier:
        warnings.warn(finding.text, stacklevel=2)
        return False
    model.verifier, model.config.sampling_temperature = finding.verifier, chosen.temperature
    model.training_questions |= training_hashes(rows)
    if progress:
        print(finding.text)
    return True


@dataclass
class StoredRounds:
    """The chains that `grpo` samples, kept for the verifier. They are scored on reading, as the scorer may change."""

    folder: Path
    identity: str  # the run's. No round with another is read
    rows: Sequence[Row]
    scorers: RowScorers

    def save(self, number: int, groups: Sequence[Group]) -> None:
        """Keep a round, if the engine gave its states. Round 0 is sampled from the first weights."""
        if states := [group.states for group in groups if group.states is not None]:
            chains = [(group.row, group.question, group.texts, group.tokens, group.cut_off) for group in groups]
            metadata = {"identity": self.identity, "chains": json.dumps(chains)}
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self.folder / f"{number}.safetensors", save({"states": torch.stack(states)}, metadata))

    def are_missing(self) -> bool:
        return not any(map(self._load, self.folder.glob("*.safetensors")))

    def fit(self, rounds: int, kept_step: int, held_out: Sequence[Group]) -> Finding:
        """Fit to those of the first `rounds` that are nearest to the kept weights, which sampled `held_out`."""
        groups: list[Group] = []
        for number in sorted(range(rounds), key=lambda number: abs(number - kept_step)):
            if sum(len(group.texts) for group in groups) < MOST_CHAINS:
                groups += self._load(self.folder / f"{number}.safetensors")
        return find_verifier(groups, ceil(len(groups) / 2), held_out)

    def _load(self, path: Path) -> list[Group]:
        if not path.exists():
            return []
        with reading(path, "Delete it, and run the command again."), safe_open(path, "pt") as file:
            if (metadata := file.metadata() or {}).get("identity") != self.identity:
                return []
            stored = zip(json.loads(metadata["chains"]), file.get_tensor("states"), strict=True)
            groups = [Group(*chains, states=states) for chains, states in stored]  # type: ignore[misc]
            rows = [self.rows[group.row] for group in groups]
        return [group.score(self.scorers(row), row) for group, row in zip(groups, rows, strict=True)]


def find_verifier(groups: Sequence[Group], validated: int, held_out: Sequence[Group] = ()) -> Finding:
    """Fit a verifier, and keep it if it helps. Each chain is judged by a probe that was fitted without its question.

    The first `validated` groups, which are most like the model's own, calibrate and test it. So do the `held_out` ones,
    whose questions the model was not trained on. The probe is not fitted to those, and they have the last word in its
    calibration.
    """
    has_states = bool(groups) and groups[0].states is not None
    groups, validated = [*held_out, *groups], len(held_out) + validated
    rewards = torch.from_numpy(np.array([group.scores for group in groups], float))  # None becomes NaN
    answers = torch.tensor([group.answers for group in groups]).masked_fill(rewards.isnan(), -1)
    if not has_states or not (answers[:validated] >= 0).any():
        return Finding(None, "There is no verifier, because no chain came with the backbone's states and an answer.")
    low, high = score_range(score for group in groups for score in group.scores)
    scores = ((rewards - low) / (high - low)).nan_to_num().float()
    finding = _fit(groups, scores, answers, validated, len(held_out))
    if set(rewards[~rewards.isnan()].tolist()) <= {0, 1}:
        return finding
    rule = f"It counts a score of {high:g} as right, {low:g} as wrong, and any between as partly right."
    return Finding(finding.verifier, f"{finding.text} {rule}")


def _fit(groups: Sequence[Group], scores: Tensor, answers: Tensor, validated: int, held_out: int) -> Finding:
    """`scores`, from 0 to 1, and `answers` are `[groups, chains]`. The held-out groups come first."""
    answered = answers >= 0
    numbers: dict[str, int] = {}
    questions = torch.tensor([numbers.setdefault(group.question, len(numbers)) for group in groups])
    is_held_out = torch.arange(len(scores)) < held_out
    used = answered & ~is_held_out[:, None]
    if (mixed := len(questions[_pairs(scores, used).flatten(1).any(1)].unique())) < _FEWEST_MIXED:
        cause = f"it needs {_FEWEST_MIXED} questions with both right and wrong answers, and found {mixed}"
        return Finding(None, f"There is no verifier, because {cause}.")
    states = torch.stack([group.states for group in groups if group.states is not None]).float()
    centre, spread = states[used].mean(0), spread_of(states[used])
    states, unseen = states.sub_(centre).div_(spread), torch.zeros_like(scores)
    for fold in range(_FOLDS):
        in_fold = questions % _FOLDS == fold
        weight, bias = _regress(states, scores, used & ~in_fold[:, None])
        unseen[in_fold] = (states @ weight + bias)[in_fold]

    weight, bias = _regress(states, scores, used)
    answered[validated:] = False
    terms = torch.stack([unseen, torch.ones_like(unseen)], -1)
    scale, shift = _calibrate(terms[answered], scores[answered], 0.0, ~used[answered])
    chances = (scale * unseen + shift).sigmoid()
    votes = list(_votes(chances[:validated].tolist(), answers.tolist(), scores.tolist()))
    odds, terms = map(torch.tensor, zip(*(agreement_terms(vote.tally, vote.chains) for vote in votes), strict=True))
    right = torch.tensor([vote.score for vote in votes])
    agreement = _calibrate(terms, right, odds, is_held_out[[vote.group for vote in votes]])
    weight = scale * weight / spread
    verifier = Verifier(weight, scale * bias + shift - centre @ weight, torch.tensor(_FLOOR), agreement)

    whole = [vote for vote in votes if vote.chains == scores.shape[1]]
    weighted, plain = (sum(getattr(vote, name) for vote in whole) / validated for name in ("score", "plain_score"))
    found = (
        f"On {len(questions[:validated].unique())} questions that it was not fitted to, a vote of {scores.shape[1]} "
        f"chains scores {weighted:.1%} with the verifier and {plain:.1%} without"
    )
    if scale <= 0 or weighted <= plain or not _gain_is_clear(votes, questions.tolist()):
        return Finding(None, f"{found}. That is no clear gain, so it is not kept.")
    whole = [vote for vote in whole if vote.group < held_out] or whole
    error = calibration_error([verifier.confidence(v.tally, v.chains) for v in whole], [v.score for v in whole])
    where = f"{held_out} held-out questions" if held_out else "those questions"
    return Finding(verifier, f"{found}. It is calibrated on {where}, with an expected error of {error:.3f}.")


def _calibrate(terms: Tensor, right: Tensor, offsets: Tensor | float, held_out: Tensor) -> Tensor:
    """Fit to all, and then correct that on the held-out cases alone, as far as their number allows."""
    weights = fit_chances(terms, right, offsets)
    return weights + fit_chances(terms[held_out], right[held_out], (offsets + terms @ weights)[held_out])


def _gain_is_clear(votes: Sequence["_Vote"], questions: Sequence[int]) -> bool:
    """A t-test on each question's mean gain, over its repeats and over votes of every size."""
    by_question = defaultdict(list)
    for vote in votes:
        by_question[questions[vote.group]].append(vote.score - vote.plain_score)
    gains = torch.tensor(list(map(fmean, by_question.values())))
    return bool(gains.mean() > special.stdtrit(len(gains) - 1, 1 - _LEVEL) * gains.std() / len(gains) ** 0.5)


def _pairs(scores: Tensor, used: Tensor) -> Tensor:
    """`[questions, chains, chains]`: where the first chain is better than the second."""
    return (scores[:, :, None] > scores[:, None]) & used[:, :, None] & used[:, None]


def _regress(states: Tensor, scores: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    """Logistic regression, plus a term that ranks each question's chains. Alone it would learn which are hard."""
    width, pairs = states.shape[-1], _pairs(scores, used)
    shares = pairs * scores.shape[1] / pairs.sum((1, 2), keepdim=True).clamp_min(1)
    weight, bias = torch.zeros(width, requires_grad=True), torch.zeros((), requires_grad=True)

    def loss() -> Tensor:
        odds = states @ weight / width**0.5 + bias
        total = binary_cross_entropy_with_logits(odds, scores, used.float(), reduction="sum")
        total = total + _RANKING * (shares * softplus(odds[:, None] - odds[:, :, None])).sum()
        return total + _PENALTY / 2 * weight.square().sum()

    minimise(loss, [weight, bias], max_iter=60, history_size=10)
    return weight.detach() / width**0.5, bias.detach()


@dataclass(frozen=True)
class _Vote:
    group: int
    chains: int
    tally: list[list[float]]  # the chances of each answer's chains, the winner's first
    score: float
    plain_score: float  # expected, if ties are broken at random


def _votes(chances: list[list[float]], answers: list[list[int]], scores: list[list[float]]) -> Iterator[_Vote]:
    """Each group's vote among its first 1, 2, 4, ... chains, if any of them has an answer."""
    for group, own in enumerate(chances):
        keys = [None if answer < 0 else answer for answer in answers[group]]
        for count in round_ends(len(keys)):
            if tally := count_votes(keys[:count], [chance + _FLOOR for chance in own]):
                plain = fmean(scores[group][same[0]] for same in tally if len(same) == max(map(len, tally)))
                yield _Vote(group, count, [[own[n] for n in same] for same in tally], scores[group][tally[0][0]], plain)
