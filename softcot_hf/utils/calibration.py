"""A logistic regression on a few terms, which turns a raw score into a chance that can be taken at its word."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def fit_chances(terms: Tensor, right: Tensor, offsets: Tensor | float = 0.0, penalty: float = 1.0) -> Tensor:
    """The weights for which `sigmoid(offsets + terms @ weights)` best predicts `right`, with a ridge `penalty`."""
    terms, weights = terms.double(), torch.zeros(terms.shape[1], dtype=torch.float64, requires_grad=True)

    def loss() -> Tensor:
        weights.grad = None
        total = binary_cross_entropy_with_logits(offsets + terms @ weights, right.double(), reduction="sum")
        (total := total + penalty / 2 * weights.square().sum()).backward()
        return total

    torch.optim.LBFGS([weights], max_iter=100, line_search_fn="strong_wolfe").step(loss)  # type: ignore[arg-type]
    return weights.detach().float()
