"""Muon (Jordan et al., 2024) for a frame that has worked examples, and AdamW for all else.

A frame's gradient has a few large directions, and AdamW's steps mostly follow those. Muon steps equally far in all of
them, which learns more from a few dozen steps. `torch.optim.Muon` takes only matrices, so it cannot train the rest, and
it computes in bf16, which is slow on most CPUs.
"""

from typing import Any

import torch
from torch import Tensor

_STEP_SHARE = 0.5  # the root mean square of a step, as a share of the learning rate
_MOMENTUM = 0.9
_ITERATIONS, _COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)  # the published ones


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with all its singular values brought near 1, by Newton-Schulz iterations."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    first, second, third = _COEFFICIENTS
    matrix = matrix / matrix.norm().clamp_min(1e-20)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = first * matrix + (second * gram + third * gram @ gram) @ matrix
    return matrix


class MuonWithAdamW(torch.optim.AdamW):
    """`matrix` takes Muon's steps, and the other `params` those of AdamW."""

    def __init__(self, params: Any, *, matrix: Tensor, **options: Any) -> None:
        super().__init__(params, **options)
        self.matrix = matrix

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        matrix, gradient = self.matrix, self.matrix.grad
        if gradient is not None:
            group = next(group for group in self.param_groups if any(own is matrix for own in group["params"]))
            state = self.state[matrix]
            if not state:  # in AdamW's form, so that either can load the other's checkpoint
                state |= {"step": torch.zeros(()), "exp_avg": 0 * gradient, "exp_avg_sq": 0 * gradient}
            momentum = state["exp_avg"].lerp_(gradient, 1 - _MOMENTUM)
            update = orthogonalised(gradient.lerp(momentum, _MOMENTUM))
            update *= _STEP_SHARE / update.square().mean().sqrt().clamp_min(1e-20)
            matrix.sub_(group["lr"] * (update + group["weight_decay"] * matrix))
            matrix.grad = None
        return super().step(closure)
