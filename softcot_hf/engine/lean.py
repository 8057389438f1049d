"""Llama-shaped layers in half the operations, for decoding.

A step on a few tokens spends as long on small operations and on Python as on its matrix products. Other architectures
lose only that speed: they run through their own layers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..attention.architectures import sliding_windows
from ..attention.packed import Packing
from ..upstream import has_hooks
from .int8 import shared_product

_FAMILIES = {f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "qwen2", "smollm3")}


def use_lean_layers(tree: PreTrainedModel) -> None:
    """A layer that has hooks or replaced parts keeps its own modules, so that they still run."""
    layers: Any = getattr(tree.base_model, "layers", ())
    for index, layer in enumerate(layers):
        as_built = all(type(part).__module__ in _FAMILIES for part in (layer, *layer.children()))
        if as_built and not any(map(has_hooks, layer.modules())):
            layers[index] = _LeanLayer(layer, index, sliding_windows(tree)[index])


class _LeanLayer(nn.Module):
    def __init__(self, layer: Any, index: int, window: int | None) -> None:
        super().__init__()
        attention, mlp, self.layer = layer.self_attn, layer.mlp, layer
        self.attention_type = getattr(layer, "attention_type", None)  # by which some models pick a layer's mask
        self.index, self.window, self.scale, self.head_size = index, window, attention.scaling, attention.head_dim
        self.heads, self.kv_heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        self.rotates = bool(getattr(attention, "use_rope", True))
        self.norms = layer.input_layernorm, layer.post_attention_layernorm
        self.qkv = _side_by_side([attention.q_proj, attention.k_proj, attention.v_proj])
        self.gate_and_up = _side_by_side([mlp.gate_proj, mlp.up_proj])
        self.out, self.down = _side_by_side([attention.o_proj]), _side_by_side([mlp.down_proj])
        self.activation = mlp.act_fn.forward

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], packing: Packing, **_: Any
    ) -> Tensor:
        """`[1, tokens, hidden]` in and out."""
        tokens, heads, size = hidden.shape[1], self.heads, self.head_size
        qkv = (
            self.qkv(_normed(hidden, self.norms[0])).view(tokens, -1, size).transpose(0, 1)
        )  # [all heads, tokens, size]
        qk, v = qkv.split_with_sizes([heads + self.kv_heads, self.kv_heads])
        if self.rotates:
            if "rotation" not in packing.shared:
                cos, sin = position_embeddings
                packing.shared["rotation"] = cos, torch.cat([-sin[..., : size // 2], sin[..., size // 2 :]], -1)
            cos, signed_sin = packing.shared["rotation"]
            qk = torch.addcmul(qk * cos, qk.roll(size // 2, -1), signed_sin)
        q, k = qk.split_with_sizes([heads, self.kv_heads])
        attended = packing.attend(self.index, q, k, v, self.scale, self.window)
        hidden = hidden + self.out(attended.reshape(1, tokens, -1))
        gate, up = self.gate_and_up(_normed(hidden, self.norms[1])).chunk(2, -1)
        return hidden + self.down(self.activation(gate) * up)


def _normed(hidden: Tensor, norm: Any) -> Tensor:
    return torch.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)


def _side_by_side(layers: Sequence[nn.Module]) -> Callable[[Tensor], Tensor]:
    """The layers' outputs for one input, concatenated."""
    if product := shared_product(layers):
        return lambda inputs: product(inputs, inputs.dtype)
    forwards = [layer.forward for layer in layers]
    return forwards[0] if len(layers) == 1 else lambda inputs: torch.cat([forward(inputs) for forward in forwards], -1)
