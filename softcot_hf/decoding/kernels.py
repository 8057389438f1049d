"""Faster fp32 linear layers for decoding on x86 CPUs, where they are four fifths of a step.

MKL's default product is tuned for many rows, and on AMD processors it does not use AVX-512. The choice here follows
from the processor and the shapes, never from timing, so that a run can be repeated exactly.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

_BLOCK = 64  # output features
_FEW_ROWS = 96

Kernel = Callable[[nn.Linear, Tensor], Tensor]


def blocked(layer: nn.Linear, x: Tensor) -> Tensor:
    """The weights a block at a time, each small enough to stay in the cache while the rows pass it."""
    rows = x.reshape(-1, layer.in_features)
    if len(rows) > _FEW_ROWS or layer.out_features % _BLOCK:
        return linear(x, layer.weight, layer.bias)
    blocks = layer.weight.unflatten(0, (-1, _BLOCK))
    output = torch.bmm(rows.expand(len(blocks), -1, -1), blocks.mT).transpose(0, 1)
    output = output.reshape(*x.shape[:-1], layer.out_features)
    return output if layer.bias is None else output + layer.bias


def onednn(layer: nn.Linear, x: Tensor) -> Tensor:
    if not x.numel():
        return linear(x, layer.weight, layer.bias)
    return torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "none", [], "")


def best_kernel() -> Kernel | None:
    if not torch.backends.mkl.is_available():
        return None
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    return onednn if wide else blocked


class FastLinears:
    """Inside `active()`, the model's plain fp32 CPU layers use the best kernel. It has no backward pass."""

    def __init__(self, model: nn.Module) -> None:
        kernel = best_kernel()
        self.forwards = {
            layer: partial(kernel, layer)
            for layer in model.modules()
            if kernel
            and type(layer) is nn.Linear
            and type(layer.weight) is nn.Parameter  # not a quantized or sharded tensor
            and (layer.weight.device.type, layer.weight.dtype) == ("cpu", torch.float32)
            and "forward" not in vars(layer)  # where accelerate puts its hooks
        }

    @contextmanager
    def active(self) -> Iterator[None]:
        forwards = {} if torch.is_autocast_enabled("cpu") else self.forwards
        for layer, forward in forwards.items():
            vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer in forwards:
                vars(layer).pop("forward", None)
