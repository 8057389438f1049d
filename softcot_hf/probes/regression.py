"""Logistic regression on any number of rows in bounded memory: the inputs come in blocks, and may be on disk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
import torch
from torch import Tensor

Loss = Callable[[Tensor], Tensor]  # the summed loss, from the scores of a block's inputs

MEMORY_BYTES = 2**30  # for all the inputs. The rest go to disk
ITERATIONS, MAX_PASSES = 60, 75
_PACE = 3  # puts the weights' curvature nearer to the bias's, and L-BFGS then needs fewer steps


@dataclass(frozen=True)
class Block:
    inputs: Callable[[], Tensor]  # [count, features]
    loss: Loss


class Store:
    """Keeps tensors in memory while they fit, and after that in `file`, in half precision."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.bytes = file, 0

    @property
    def uses_disk(self) -> bool:
        return self.bytes > MEMORY_BYTES

    def keep(self, tensor: Tensor) -> Callable[[], Tensor]:
        self.bytes += tensor.nbytes
        if not self.uses_disk:
            return lambda: tensor
        start, shape = self.file.seek(0, 2), tensor.shape
        self.file.write(tensor.half().numpy().tobytes())

        def load() -> Tensor:
            self.file.seek(start)
            return torch.from_numpy(np.fromfile(self.file, np.float16, shape.numel())).float().view(shape)

        return load


def regress(
    blocks: Sequence[Block], weight: Tensor, bias: Tensor, penalty: float, one_pass_done: Callable[[], object]
) -> tuple[Tensor, Tensor]:
    """The weight and bias with the least loss, plus a penalty on how far the weight moves in standardised units."""
    count, sums, squares = 0, torch.zeros(weight.shape[1]).double(), torch.zeros(weight.shape[1]).double()
    for inputs in (block.inputs().double() for block in blocks):
        count, sums, squares = count + len(inputs), sums + inputs.sum(0), squares + inputs.square().sum(0)
    if not count:
        return weight, bias
    centre, variance = (sums / count).float(), (squares / count - (sums / count) ** 2).clamp_min(0).float()
    scale = _PACE / ((variance + variance.mean()) / 2 * len(centre)).sqrt().clamp_min(1e-4)
    move, shift = torch.zeros_like(weight), torch.zeros_like(bias)

    def moved() -> tuple[Tensor, Tensor]:
        change = move * scale
        return weight + change, bias + shift - change @ centre

    def one_pass() -> Tensor:
        now_weight, now_bias = moved()
        weight_slope, bias_slope = torch.zeros_like(weight), torch.zeros_like(bias)
        total = penalty / 2 * _PACE**2 * move.square().sum().double()
        for block in blocks:
            inputs = block.inputs()
            loss = block.loss(scores := torch.addmm(now_bias, inputs, now_weight.T).requires_grad_())
            (slope,) = torch.autograd.grad(loss, scores)
            weight_slope.addmm_(slope.T, inputs)
            bias_slope += slope.sum(0)
            total += loss.detach()
        move.grad = weight_slope.addr_(bias_slope, centre, alpha=-1).mul_(scale).add_(move, alpha=penalty * _PACE**2)
        shift.grad = bias_slope
        one_pass_done()
        return total

    options = {"max_iter": ITERATIONS, "max_eval": MAX_PASSES, "history_size": 10}
    torch.optim.LBFGS([move, shift], line_search_fn="strong_wolfe", **options).step(one_pass)  # type: ignore[arg-type]
    return moved()
