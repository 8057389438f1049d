"""Faster fp32 linear layers for decoding on x86 CPUs, where they are four fifths of a step.

MKL's default product is tuned for many rows, and on AMD processors it does not use AVX-512. The choice here follows
from the processor and the shapes, never from timing, so that a run can be repeated exactly.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..upstream import onednn_linear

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
    return onednn_linear(x, layer.weight, layer.bias)


def best_kernel() -> Kernel | None:
    if not torch.backends.mkl.is_available():
        return None
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    return onednn if wide else blocked


def use_fast_linears(tree: nn.Module) -> None:
    """Give the tree's plain linear layers the best kernel. The tree then has no backward pass."""
    if kernel := best_kernel():
        for layer in tree.modules():
            if type(layer) is nn.Linear and "forward" not in vars(layer):  # where accelerate puts its hooks
                layer.__class__, vars(layer)["kernel"] = _FastLinear, kernel


class _FastLinear(nn.Linear):
    kernel: Kernel

    def forward(self, x: Tensor) -> Tensor:
        # Decided at each call, as the model may have been moved. A subclass of Parameter is quantised or sharded.
        weight = self.weight
        plain = weight.dtype is torch.float32 and weight.is_cpu and type(weight) is nn.Parameter
        return self.kernel(self, x) if plain and not torch.is_autocast_enabled("cpu") else linear(x, weight, self.bias)
