"""A logistic regression on a few terms, which turns a raw score into a chance that can be taken at its word."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def minimise(loss: Callable[[], Tensor], weights: list[Tensor], max_iter: int, history_size: int = 100) -> None:
    """Move `weights` to the minimum of `loss`, by L-BFGS."""
    optimizer = torch.optim.LBFGS(weights, max_iter=max_iter, history_size=history_size, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        (total := loss()).backward()
        return total

    optimizer.step(closure)


def fit_chances(terms: Tensor, right: Tensor, offsets: Tensor | float = 0.0, penalty: float = 1.0) -> Tensor:
    """The weights for which `sigmoid(offsets + terms @ weights)` best predicts `right`, with a ridge `penalty`."""
    terms, weights = terms.double(), torch.zeros(terms.shape[1], dtype=torch.float64, requires_grad=True)

    def loss() -> Tensor:
        total = binary_cross_entropy_with_logits(offsets + terms @ weights, right.double(), reduction="sum")
        return total + penalty / 2 * weights.square().sum()

    minimise(loss, [weights], max_iter=100)
    return weights.detach().float()
