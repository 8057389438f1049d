"""How far a sketch can be trusted: the probes' own certainty, calibrated, and how familiar the question is.

Probes must choose among the values that they know, and may do so firmly for a question about something else. So a
question also loses confidence as its mean state leaves the directions in which the training questions lie.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ...utils.calibration import fit_chances

_DIRECTIONS, _ROWS_FOR_A_DIRECTION = 32, 8  # so that no direction is one question's own
_FAMILIAR_SHARE = 0.98  # of questions like the training rows lose nothing
_LEAST_GAP = 1.05  # unless unrelated questions are this many times as far, the task is about everything
_MOST_ROWS = 4096
_EPSILON = 1e-6


@dataclass(frozen=True)
class SketchCalibration:
    """What `config.sketch_confidence` holds. The directions themselves are among the weights."""

    scale: float  # of the log odds of the probes' certainty
    shift: float
    directions: int
    familiar: float  # the distance from those directions up to which a question loses nothing
    unrelated: float  # and the distance at which it has no confidence left

    @classmethod
    def fit(
        cls, certainties: Sequence[float], right: Sequence[bool], means: Tensor, others: Tensor
    ) -> tuple[Self, Tensor]:
        """Fit to sketches of rows that the probes had not seen, and give the directions too.

        `means` are the mean states of training questions in a random order, and `others` those of unrelated ones.
        """
        odds = torch.tensor(certainties, dtype=torch.float64).logit(_EPSILON)
        scale, shift = fit_chances(torch.stack([odds, torch.ones_like(odds)], 1), torch.tensor(right), odds).tolist()
        units = normalize(means[:_MOST_ROWS], dim=1)
        count = min(_DIRECTIONS, max(len(units) // _ROWS_FOR_A_DIRECTION, 1), units.shape[1] // 2)
        directions = torch.linalg.svd(units[::2], full_matrices=False).Vh[:count].contiguous()
        familiar = _distances(units[1::2] if len(units) > 1 else units, directions).quantile(_FAMILIAR_SHARE)
        return cls(1 + scale, shift, count, float(familiar), float(_distances(others, directions).median())), directions

    def confidence(self, certainty: float, mean: Tensor, directions: Tensor) -> float:
        odds = torch.tensor(certainty, dtype=torch.float64).logit(_EPSILON)
        chance = float((self.scale * odds + self.shift).sigmoid())
        if self.unrelated <= _LEAST_GAP * self.familiar:
            return chance
        way = (_distances(mean[None], directions.cpu()) - self.familiar) / (self.unrelated - self.familiar)
        return chance * (1 - float(way.clamp(0, 1)) ** 2)  # so that a new wording of a known request loses little


def _distances(means: Tensor, directions: Tensor) -> Tensor:
    units = normalize(means, dim=1)
    return (units - units @ directions.T @ directions).norm(dim=1)
