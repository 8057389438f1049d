"""The difference between two methods on the same questions. The question is the unit, however many seeds it had."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import stats

ALPHA = 0.05


def compare(scores: Mapping[str, float], baseline: Mapping[str, float]) -> dict[str, Any] | None:
    """Each holds, by question, the share of seeds that were right. None if they have no question in common."""
    differences = np.array([scores[key] - baseline[key] for key in sorted(scores.keys() & baseline.keys())]).round(12)
    if not len(differences):
        return None
    low, high = _interval(differences)
    p_value = _p_value(differences[differences != 0])
    detected = p_value < ALPHA and not low <= 0 <= high
    return {
        "difference": float(differences.mean()),
        "interval": [low, high],
        "p_value": p_value,
        "won": int((differences > 0).sum()),
        "lost": int((differences < 0).sum()),
        "verdict": ("better" if low > 0 else "worse") if detected else "no detectable difference",
    }


def _interval(differences: np.ndarray) -> tuple[float, float]:
    mean = float(differences.mean())
    if np.ptp(differences) == 0:
        # A t interval would have no width. So bound the share of unseen questions that could differ, by any amount.
        share = stats.binomtest(0, len(differences)).proportion_ci(1 - ALPHA).high
        return float(mean - share * (1 + mean)), float(mean + share * (1 - mean))
    low, high = stats.t.interval(1 - ALPHA, len(differences) - 1, mean, stats.sem(differences))
    return max(-1.0, float(low)), min(1.0, float(high))


def _p_value(changed: np.ndarray) -> float:
    """Two-sided, from flipping the differences' signs. With one seed this is McNemar's exact test."""
    if not len(changed):
        return 1.0
    if np.ptp(np.abs(changed)) == 0:
        return float(stats.binomtest(int((changed > 0).sum()), len(changed)).pvalue)
    test = stats.permutation_test(
        (changed,), np.sum, permutation_type="samples", n_resamples=19_999, batch=1000, random_state=0
    )
    return float(test.pvalue)
