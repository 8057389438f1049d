"""The sign-flip test: how often values that are as likely to be negative as positive would add up to so much."""

from fractions import Fraction
from math import lcm, sqrt

import numpy as np
from scipy import special

_TIE = 1e-9  # sums that are closer than this differ only by rounding
_MAX_ENUMERATED = 20  # values
_MAX_DENOMINATOR = 1000
_MAX_ADDITIONS = 5e7  # a few hundredths of a second


def exact_tail(values: np.ndarray) -> float:
    """As `tail`, but exact for thousands of values too if they are simple fractions, as shares of seeds are."""
    values = values[np.abs(values) > _TIE]
    steps = _as_integers(values)
    if steps is None:
        return tail(values)
    # The sum is as large if the negative values weigh no more. `chances[k]` is the chance that they weigh k.
    chances = np.zeros(1 - steps[steps < 0].sum())
    chances[0] = 1
    for step in np.abs(steps):
        chances[step:] += chances[:-step]
        chances /= 2
    return float(chances.sum())


def tail(values: np.ndarray) -> float:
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
