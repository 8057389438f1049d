"""The paired test between two methods, and the interval of one method's score.

The test flips the signs of the questions' differences. `scipy.stats.permutation_test` can do that only by random
resampling once there are more than a few questions. Its p-value would then vary between runs, and it is too slow for
the search that finds an interval's ends. So the tails are computed here.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import lcm, sqrt
from typing import Any

import numpy as np
from scipy import optimize, special

from ..scoring import score_range

_BINS = 10
ALPHA = 0.05
UNDETECTED = "no detectable difference"
CANNOT_TELL = "cannot tell"  # the verdict where no reply is right and all have one score, as in 0% against 0%

# The variance between seeds counts as shared noise where it passes this quantile of what chance alone gives. A few
# seeds often agree by luck, so the bar is low where such noise is expected. Elsewhere a low bar would only cost power.
_EXPECTED_NOISE, _UNEXPECTED_NOISE = 0.4, 0.95
_DIGITS = 7  # of an interval's ends
_TIE = 1e-9  # sums that are closer than this differ only by rounding
_MAX_ENUMERATED = 20  # values
_MAX_DENOMINATOR = 1000
_MAX_ADDITIONS = 5e7  # a few hundredths of a second

Scores = Mapping[str, float | Sequence[float]]


def compare(
    scores: Scores, baseline: Scores, *, comparisons: int = 1, shared_noise: bool = False, limits: Sequence[float] = ()
) -> dict[str, Any] | None:
    """Test whether two methods score differently on the questions that both answered.

    Args:
        scores: For each question, a score, or a list with one for each seed, which shows the noise that a seed shares.
        baseline: The same for the other method.
        comparisons: How many are made together. The interval, the p-value and the verdict are corrected for them.
        shared_noise: Whether all of a seed's answers are expected to share its luck, as with few-shot's examples.
        limits: The lowest and the highest score, which bound the interval. Default: `score_range` of these scores.

    Returns:
        None if there is no such question. `hidden_by_seeds` is whether only the noise between seeds prevents a verdict.
    """
    keys = sorted(scores.keys() & baseline.keys())
    if not keys:
        return None
    # [questions, seeds]
    ours, theirs = (np.array([own[key] for key in keys], float).reshape(len(keys), -1) for own in (scores, baseline))
    means, seen = [float(ours.mean()), float(theirs.mean())], np.union1d(ours, theirs).tolist()
    low, high = limits or score_range(seen)
    ours, theirs = ours / (width := high - low), theirs / width  # so that differences lie between -1 and 1
    differences = (ours.mean(1) - theirs.mean(1)).round(12)
    mean = round(float(differences.mean()), 12) + 0.0
    noise = _seed_noise([ours - theirs] if ours.shape == theirs.shape else [ours, theirs], shared_noise)

    sign, level = -1 if mean < 0 else 1, ALPHA / 2 / comparisons  # each side has half
    by_questions = _exact_tail(sign * differences)
    one_sided = noise.add_to(by_questions, abs(mean))
    detected = one_sided < level
    near, far = _lower_end(sign * differences, noise, level, detected), _lower_end(-sign * differences, noise, level)
    undetected = CANNOT_TELL if len(seen) == 1 and seen[0] < 1 else UNDETECTED
    return {
        "difference": width * mean,
        "interval": sorted([width * sign * near + 0.0, width * -sign * far + 0.0]),
        "means": means,
        "score_range": [low, high],
        "p_value": min(1.0, 2 * one_sided * comparisons),
        "uncorrected_p_value": min(1.0, 2 * one_sided),
        "comparisons": comparisons,
        "questions": len(keys),
        "won": int((differences > 0).sum()),
        "lost": int((differences < 0).sum()),
        "verdict": ("better" if mean > 0 else "worse") if detected else undetected,
        "hidden_by_seeds": by_questions < level and not detected,
    }


def calibration_error(confidences: Sequence[float], scores: Sequence[float]) -> float:
    """The expected calibration error: how far the mean confidence is from the mean score, within each tenth of it."""
    gaps = [0.0] * _BINS
    for confidence, score in zip(confidences, scores, strict=True):
        gaps[min(int(_BINS * confidence), _BINS - 1)] += confidence - score
    return sum(map(abs, gaps)) / len(scores)


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval of a mean score on `count` questions.

    scipy's takes only a whole number of successes. Scores between 0 and 1 vary less, so this errs on the wide side.
    """
    extra = float(special.ndtri(1 - ALPHA / 2)) ** 2 / count
    middle, half = share + extra / 2, sqrt(extra * share * (1 - share) + extra**2 / 4)
    return max(0.0, min(share, (middle - half) / (1 + extra))), min(1.0, max(share, (middle + half) / (1 + extra)))


@dataclass(frozen=True)
class _SeedNoise:
    """The variance of the mean difference that more questions would not reduce, and its degrees of freedom."""

    variance: float
    freedom: int

    def add_to(self, chance: float, gap: float) -> float:
        """The one-sided p-value of `gap`, given the one that allows for the questions alone.

        It is the level at which the two margins of error, added in squares, equal the gap (Banerjee's rule).
        """
        if not self.variance or chance >= 0.5 or gap <= 0:
            return chance
        by_questions = -special.ndtri(chance)

        def excess(z: float) -> float:
            t = special.stdtrit(self.freedom, special.ndtr(-z))
            return (z / by_questions) ** 2 + t**2 * self.variance / gap**2 - 1

        largest = min(by_questions, 8.0)  # a p-value of 1e-15
        return float(special.ndtr(-_root(excess, 0, largest)))


def _seed_noise(tables: list[np.ndarray], shared_noise: bool) -> _SeedNoise:
    """The noise that a seed's answers share, by a two-way analysis of variance of each [questions, seeds] table."""
    variance, freedoms = 0.0, []
    for table in tables:
        questions, seeds = table.shape
        if questions > 1 and seeds > 1:
            within = table - table.mean(1, keepdims=True)
            effects, freedom = within.mean(0), (questions - 1) * (seeds - 1)
            between, residual = questions * (effects @ effects) / (seeds - 1), ((within - effects) ** 2).sum() / freedom
            bar = special.fdtri(seeds - 1, freedom, _EXPECTED_NOISE if shared_noise else _UNEXPECTED_NOISE)
            if (shared := round(between - bar * residual, 12)) > 0:
                variance += shared / table.size
                freedoms.append(seeds - 1)
    return _SeedNoise(variance, min(freedoms, default=0))


def _lower_end(differences: np.ndarray, noise: _SeedNoise, level: float, detected: bool = False) -> float:
    """The least true difference that the test does not reject. `detected` is its exact decision about 0."""
    mean = float(differences.mean())

    def excess(shift: float) -> float:
        return noise.add_to(_tail(differences - shift), mean - shift) - level

    # The test is blind to a kind of question that did not come up, so equal differences would give no width.
    unseen = mean - (1 - level ** (1 / len(differences))) * (1 + mean)
    if detected:
        end = max(round(_root(excess, 0, mean), _DIGITS), min(mean, 10**-_DIGITS))
        return min(end, unseen) if unseen > 0 else end
    return min(round(_root(excess, -1, min(0, mean)), _DIGITS), unseen)


def _root(rising: Callable[[float], float], low: float, high: float) -> float:
    """Where the function passes 0, or else the nearer end of the range."""
    if rising(low) >= 0:
        return float(low)
    return float(high if rising(high) <= 0 else optimize.brentq(rising, low, high, xtol=1e-8))


def _exact_tail(values: np.ndarray) -> float:
    """As `_tail`, but exact for thousands of values too if they are simple fractions, as shares of seeds are."""
    values = values[np.abs(values) > _TIE]
    steps = _as_integers(values)
    if steps is None:
        return _tail(values)
    # The sum is as large if the negative values weigh no more. `chances[k]` is the chance that they weigh k.
    chances = np.zeros(1 - steps[steps < 0].sum())
    chances[0] = 1
    for step in np.abs(steps):
        chances[step:] += chances[:-step]
        chances /= 2
    return float(chances.sum())


def _tail(values: np.ndarray) -> float:
    """The chance that the values, with random signs, add up to at least their sum. Exact for up to 20 values."""
    values = values[np.abs(values) > _TIE]
    total = values.sum()
    if len(values) <= _MAX_ENUMERATED:
        left, right = _signed_sums(values[::2]), np.sort(_signed_sums(values[1::2]))
        return float(1 - np.searchsorted(right, total - left - _TIE).mean() / len(right))
    # Pitman's approximation: the symmetric beta distribution that has the sum's own variance and kurtosis.
    squares = values**2
    variance = squares.sum()
    shape = 1.5 * (variance**2 / (squares @ squares) - 1) + _TIE
    reach = sqrt(variance * (2 * shape + 1))
    return max(0.5 ** len(values), float(special.betainc(shape, shape, min(1, max(0, (1 - total / reach) / 2)))))


def _signed_sums(values: np.ndarray) -> np.ndarray:
    sums = np.zeros(1)
    for value in values:
        sums = np.concatenate([sums - value, sums + value])
    return sums


def _as_integers(values: np.ndarray) -> np.ndarray | None:
    """The values times their common denominator. None if there is none that is small enough to count with."""
    sizes, denominator = np.abs(values), 1
    work = len(values) * sizes.sum()
    for size in np.unique(sizes):
        fraction = Fraction(size).limit_denominator(_MAX_DENOMINATOR)
        denominator = lcm(denominator, fraction.denominator)
        if abs(size - fraction) > _TIE or work * denominator > _MAX_ADDITIONS:
            return None
    return np.rint(values * denominator).astype(int)
