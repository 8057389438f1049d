"""Faster layers.

MKL's default product is tuned for many rows, and on AMD processors it does not use AVX-512. The choice here follows
from the processor and the shapes, never from timing, so that a run can be repeated exactly.

A step on a few tokens spends as long on small operations and on Python as on its matrix products. So the layers of
Llama and its close relatives are replaced by a lean one, in training too. Other architectures keep their own layers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel

from ..upstream import Change, has_hooks, module_copy, onednn_linear
from .architectures import passes_trial, per_model, run_packed, sliding_windows
from .attention import Packing, use_packed_attention
from .int8 import shared_product
from .states import watch_layers

_BLOCK = 64  # output features
_FEW_ROWS = 96  # more rows than this go to MKL's default product
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite", "granitemoehybrid")
_MODULES = {f"transformers.models.{name}.modeling_{name}" for name in _FAMILIES}
_PARTS = {"self_attn", "mlp", "shared_mlp", "input_layernorm", "post_attention_layernorm"}  # no experts, and no Mamba

Kernel = Callable[[nn.Linear, Tensor], Tensor]


@per_model
def inference_copy(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model with packed attention and the fastest layers. The copy has no backward pass."""
    return module_copy(model, use_packed_attention, use_fast_linears, *lean_layers(model), watch_layers)


@per_model
def lean_layers(model: PreTrainedModel) -> list[Change]:
    """The change that gives a packed copy lean layers, if there are any for the model and they give its logits."""
    if not any(map(_can_be_lean, getattr(model.base_model, "layers", ()))):
        return []
    trial = partial(run_packed, module_copy(model, use_packed_attention, use_lean_layers))
    return [use_lean_layers] if passes_trial(model, trial, "with lean layers", "keeps its own, slower layers") else []


def blocked(layer: nn.Linear, x: Tensor) -> Tensor:
    """Multiply by one block of the weights at a time, which is small enough to stay in the processor's cache."""
    rows = x.reshape(-1, layer.in_features)
    if len(rows) > _FEW_ROWS or layer.out_features % _BLOCK:
        return linear(x, layer.weight, layer.bias)
    blocks = layer.weight.unflatten(0, (-1, _BLOCK))
    output = torch.bmm(rows.expand(len(blocks), -1, -1), blocks.mT).transpose(0, 1)
    output = output.reshape(*x.shape[:-1], layer.out_features)
    return output if layer.bias is None else output + layer.bias


def onednn(layer: nn.Linear, x: Tensor) -> Tensor:
    return onednn_linear(x, layer.weight, layer.bias) if x.numel() else linear(x, layer.weight, layer.bias)


def best_kernel() -> Kernel | None:
    if not torch.backends.mkl.is_available():
        return None
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    return onednn if wide else blocked


def use_fast_linears(model: nn.Module) -> None:
    """Give the model's plain linear layers the best kernel for this processor."""
    if kernel := best_kernel():
        for layer in model.modules():
            if type(layer) is nn.Linear and "forward" not in vars(layer):  # where accelerate puts its hooks
                layer.__class__, vars(layer)["kernel"] = _FastLinear, kernel


class _FastLinear(nn.Linear):
    kernel: Kernel

    def forward(self, x: Tensor) -> Tensor:
        # The model may have been moved since the last call. A subclass of Parameter is quantised or sharded.
        weight = self.weight
        plain = weight.dtype is torch.float32 and weight.is_cpu and type(weight) is nn.Parameter
        return self.kernel(self, x) if plain and not torch.is_autocast_enabled("cpu") else linear(x, weight, self.bias)


def use_lean_layers(model: PreTrainedModel) -> None:
    layers: Any = model.base_model.layers
    for index, layer in enumerate(layers):
        if _can_be_lean(layer):
            layers[index] = _LeanLayer(layer, index, sliding_windows(model)[index])


def _can_be_lean(layer: nn.Module) -> bool:
    """A layer with hooks or replaced parts stays as it is, so that they still run."""
    parts = dict(layer.named_children())
    as_built = parts.keys() <= _PARTS and all(type(part).__module__ in _MODULES for part in (layer, *parts.values()))
    return as_built and not any(map(has_hooks, layer.modules()))


class _LeanLayer(nn.Module):
    """A Llama-style decoder layer, computed in as few operations as possible."""

    def __init__(self, layer: Any, index: int, window: int | None) -> None:
        super().__init__()
        attention, self.layer = layer.self_attn, layer
        self.attention_type = getattr(layer, "attention_type", None)  # by which some models pick a layer's mask
        self.index, self.window, self.scale, self.head_size = index, window, attention.scaling, attention.head_dim
        self.heads, self.kv_heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        self.rotates = bool(getattr(attention, "use_rope", True))
        self.residual_scale = getattr(layer, "residual_multiplier", 1)
        self.norms = layer.input_layernorm, layer.post_attention_layernorm
        self.head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        self.qkv = _side_by_side([attention.q_proj, attention.k_proj, attention.v_proj])
        self.out = attention.o_proj.forward
        self.gate_and_up, self.activation, self.down = _mlp_parts(layer)

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor] | None, packing: Packing, **_: Any
    ) -> Tensor:
        tokens, size, heads = hidden.shape[1], self.head_size, [self.heads, self.kv_heads]  # [1, tokens, hidden]
        qkv = self.qkv(_normed(hidden, self.norms[0])).view(tokens, -1, size)
        qk, v = qkv.split_with_sizes([sum(heads), self.kv_heads], 1)
        if self.head_norms:
            qk = torch.cat(list(map(_normed, qk.split_with_sizes(heads, 1), self.head_norms)), 1)
        if self.rotates and position_embeddings:
            if "rotation" not in packing.shared:
                cos, sin = (part.reshape(tokens, 1, size) for part in position_embeddings)
                packing.shared["rotation"] = cos, torch.cat([-sin[..., : size // 2], sin[..., size // 2 :]], -1)
            cos, signed_sin = packing.shared["rotation"]
            qk = torch.addcmul(qk * cos, qk.roll(size // 2, -1), signed_sin)
        q, k = qk.split_with_sizes(heads, 1)
        attended = packing.attend(self.index, q, k, v, self.scale, self.window)
        hidden = hidden.add(self.out(attended.reshape(1, tokens, -1)), alpha=self.residual_scale)
        gate, up = self.gate_and_up(_normed(hidden, self.norms[1]))
        return hidden.add(self.down(self.activation(gate) * up), alpha=self.residual_scale)


def _mlp_parts(layer: Any) -> tuple[Callable[[Tensor], Any], Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    """The function that gives the gate and its input, the activation, and the last product."""
    if mlp := getattr(layer, "shared_mlp", None):
        return lambda x: mlp.input_linear.forward(x).chunk(2, -1), mlp.activation.forward, mlp.output_linear.forward
    gate, up, rest = layer.mlp.gate_proj, layer.mlp.up_proj, (layer.mlp.act_fn.forward, layer.mlp.down_proj.forward)
    if both := shared_product([gate, up]):
        return lambda x: both(x).chunk(2, -1), *rest
    return lambda x: (gate.forward(x), up.forward(x)), *rest


def _normed(hidden: Tensor, norm: Any) -> Tensor:
    """CUDA's autocast may make it fp32. 4-bit layers would pass that on, and flash attention does not take it."""
    return torch.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon).to(hidden.dtype)


def _side_by_side(layers: Sequence[nn.Module]) -> Callable[[Tensor], Tensor]:
    """Return a function that concatenates the layers' outputs for one input."""
    forwards = [layer.forward for layer in layers]
    return shared_product(layers) or (lambda inputs: torch.cat([forward(inputs) for forward in forwards], -1))
