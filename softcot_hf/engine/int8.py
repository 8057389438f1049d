"""int8 linear layers for x86 CPUs: weights by output channel, and activations by token.

A few channels of a language model's activations are far larger than the rest, and would take all 8 bits. So both sides
are first turned by a Hadamard matrix, which leaves their product as it is and spreads each outlier over its block.
Nothing is calibrated, and each token has a scale of its own.

A backward pass goes straight through the rounding, by the same kind of product with the transposed weights.
"""

import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..upstream import copy_modules, derived_from, int8_product, weights_state

_BLOCK = 32
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # these are multiplied in one call
_ROUTERS = ("gate", "router")  # these are small, and rounding them would change the choice of experts

_building = threading.Lock()


def check_int8(model: PreTrainedModel) -> None:
    if not torch.cpu.get_capabilities().get("avx2") or not torch.backends.mkldnn.is_available():
        raise ValueError('quantization="int8" needs an x86 CPU with AVX2.')
    if getattr(model, "is_quantized", False) or not all(weight.is_cpu for weight in model.parameters()):
        raise ValueError(
            'quantization="int8" is for an unquantized model on a CPU. Give --device-map cpu or, on a GPU, '
            "--quantization 8bit or 4bit."
        )


def int8_copy(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model with its frozen linear layers in int8, and all its other weights shared.

    The copy is made once, and again only if the model's modules or its frozen weights have changed.
    """
    with _building, torch.no_grad(), torch.autocast("cpu", enabled=False):
        known, frozen = derived_from(model), [weight for weight in model.parameters() if not weight.requires_grad]
        state = weights_state(model, with_values=True, tensors=frozen)
        if known.get("int8 weights") != state:
            check_int8(model)
            copy = copy_modules(model)
            copy.is_quantized, head = True, copy.get_output_embeddings()
            for parent in list(copy.modules()):
                _quantize_children(parent, head)
            known |= {"int8 weights": state, "int8 copy": copy.eval()}
        return known["int8 copy"]


def shared_product(layers: Sequence[nn.Module]) -> Callable[[Tensor], Tensor] | None:
    """Return the single product that computes all of these layers' outputs, if there is one."""
    first = layers[0]
    return first.multiply if isinstance(first, _Int8Linear) and len(first.product.sizes) == len(layers) else None


def _quantize_children(parent: nn.Module, head: nn.Module | None) -> None:
    layers: dict[str, Any] = {
        name: layer
        for name, layer in parent.named_children()
        if type(layer) in (nn.Linear, Conv1D) and name not in _ROUTERS
        if not any(weight.requires_grad for weight in layer.parameters())
    }
    groups = [names for names in _SAME_INPUT if layers.keys() >= set(names)]
    for names in [*groups, *([name] for name in layers if not any(name in names for names in groups))]:
        group = [layers[name] for name in names]
        weights = [layer.weight.T if isinstance(layer, Conv1D) else layer.weight for layer in group]
        product = _Product(weights, [layer.bias for layer in group])
        for index, name in enumerate(names):
            setattr(parent, name, _Int8Linear(layers[name].weight, product, index, in_fp32=layers[name] is head))


class _Product:
    """One int8 matrix product for several linear layers that read the same input."""

    def __init__(self, weights: list[Tensor], biases: Sequence[Tensor | None]) -> None:
        self.weights = weights
        self.sizes, self.rotation = list(map(len, weights)), _hadamard(gcd(_BLOCK, weights[0].shape[1]))
        self.rotation_array = self.rotation.numpy()
        rotated = self._rotate(torch.cat(weights))
        # Without VNNI the kernel adds two products in 16 bits, which only weights of 7 bits never overflow.
        has_vnni = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_vnni", "avx_vnni", "amx_int8"))
        steps = rotated.abs().amax(1).clamp_min(1e-20) / (127 if has_vnni else 63)
        self.multiply = int8_product(rotated.div_(steps[:, None]).round_().to(torch.int8), steps)
        pairs = zip(biases, self.sizes, strict=True)
        filled = [torch.zeros(size) if bias is None else bias.float() for bias, size in pairs]
        self.bias = torch.cat(filled) if any(bias is not None for bias in biases) else None
        self.waiting = threading.local()  # the input, and the outputs that the other layers have yet to ask for

    @cached_property
    def transposed(self) -> "_Product":
        return _Product([torch.cat(self.weights).T], [None])

    def __call__(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        if inputs.numel() == inputs.shape[-1]:
            # One token needs one step size, which the kernel takes. On so few numbers numpy is much the faster.
            token = inputs.detach().float().numpy().reshape(-1, len(self.rotation_array)) @ self.rotation_array
            outputs = self.multiply(torch.from_numpy(token.reshape(inputs.shape)), float(abs(token).max()) / 127 or 1.0)
        else:
            rotated = self._rotate(inputs)
            largest = torch.maximum(rotated.amax(-1, True), -rotated.amin(-1, True))  # `abs` would copy them all
            largest.clamp_min_(1e-30)  # a gradient may be all zeros
            outputs = self.multiply(rotated.div_(largest), 1 / 127).mul_(largest)
        outputs = outputs if self.bias is None else outputs.add_(self.bias)
        return outputs if dtype is torch.float32 else outputs.to(dtype)

    def _rotate(self, rows: Tensor) -> Tensor:
        return (rows.float().reshape(-1, len(self.rotation)) @ self.rotation).view(rows.shape)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, product: _Product, dtype: torch.dtype) -> Tensor:
        context.product, context.dtype = product, inputs.dtype
        return product(inputs, dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.product.transposed(gradient, context.dtype), None, None


class _Int8Linear(nn.Module):
    """One of a product's layers. The logits stay in fp32, because bf16 would make ties of close ones."""

    def __init__(self, weight: nn.Parameter, product: _Product, index: int, in_fp32: bool) -> None:
        super().__init__()
        self.weight = weight  # some models read its dtype
        self.product, self.index, self.in_fp32 = product, index, in_fp32

    def forward(self, inputs: Tensor) -> Tensor:
        product = self.product
        if len(product.sizes) == 1:
            return self.multiply(inputs)
        known, outputs = getattr(product.waiting, "call", (None, {}))
        if known is not inputs or self.index not in outputs:
            outputs = dict(enumerate(self.multiply(inputs).split_with_sizes(product.sizes, -1)))
        output = outputs.pop(self.index)
        product.waiting.call = (inputs, outputs) if outputs else (None, {})
        return output

    def multiply(self, inputs: Tensor) -> Tensor:
        """The outputs of all the product's layers, side by side."""
        dtype = torch.float32 if self.in_fp32 else inputs.dtype
        if not inputs.is_cpu:
            raise ValueError(
                'quantization="int8" runs on a CPU, and the model has been moved off it. Give a Trainer use_cpu=True, '
                "or load the model without int8."
            )
        if not inputs.numel():
            return inputs.new_empty(*inputs.shape[:-1], sum(self.product.sizes), dtype=dtype)
        if inputs.requires_grad:
            return _StraightThrough.apply(inputs, self.product, dtype)
        return self.product(inputs, dtype)


@cache
def _hadamard(size: int) -> Tensor:
    """Return a Hadamard matrix, which is orthogonal and symmetric. `size` must be a power of two."""
    return torch.ones(1, 1) if size == 1 else torch.kron(torch.tensor([[1, 1], [1, -1]]) / 2**0.5, _hadamard(size // 2))
