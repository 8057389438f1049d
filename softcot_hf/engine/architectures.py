"""Checks of whether a model can read soft thoughts, and whether it can run on packed rows.

A model can run packed if softmax attention, full or windowed, is its only exchange between tokens, and if it takes its
positions from `position_ids`. There is no list of such models. Its config is checked first, and then it has to give its
own logits on a short packed input.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..upstream import copy_modules, embed_tokens, input_device, module_copy
from .attention import KeyValues, Packing, Segment, use_packed_attention

_LAYER_TYPES = {"attention", "full_attention", "sliding_attention"}
# A short trial would not reveal these: limits on distant keys, attention to later tokens, and a loss for the router.
_UNSUPPORTED = ("attention_chunk_size", "index_topk", "use_bidirectional_attention", "output_router_logits")
_LENGTH_DEPENDENT_ROPE = {"dynamic", "longrope"}  # their rotations depend on the longest row in the call
_PACKING_TRIAL_TOKENS, _EMBEDDING_TRIAL_TOKENS = 6, 4
# These are relative errors of the logits. Both passes of the embedding trial do the same arithmetic, in any dtype.
_FULL_PRECISION_TOLERANCE, _LOW_PRECISION_TOLERANCE, _EMBEDDING_TOLERANCE = 1e-3, 0.1, 0.02

# The key is the model's packed copy, which is replaced when the model changes.
_obstacles: WeakKeyDictionary[PreTrainedModel, str | None] = WeakKeyDictionary()
_warned: WeakKeyDictionary[PreTrainedModel, set[str]] = WeakKeyDictionary()


def can_pack(model: PreTrainedModel) -> bool:
    """Whether packed attention gives this model's own results. If not, the first call warns with the reason."""
    packed = module_copy(model, use_packed_attention)
    if packed not in _obstacles:
        _obstacles[packed] = _unsupported_feature(model) or _failed_trial(model, packed)
    if obstacle := _obstacles[packed]:
        warn_of_slow_path(model, obstacle)
    return not obstacle


def warn_of_slow_path(model: PreTrainedModel, reason: str) -> None:
    """Warn that the model cannot take the fast path, once for each model and reason."""
    if reason not in _warned.setdefault(model, set()):
        _warned[model].add(reason)
        name = model.config.model_type
        warnings.warn(f"The {name} model takes transformers' own, slower path, because {reason}.", stacklevel=3)


def has_full_precision(model: PreTrainedModel) -> bool:
    return model.dtype in (torch.float32, torch.float64) and not getattr(model, "is_quantized", False)


def sliding_windows(model: PreTrainedModel) -> list[int | None]:
    """Return how many tokens each layer sees according to the config. None means all of them."""
    config = model.config.get_text_config()
    types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [(name == "sliding_attention" and getattr(config, "sliding_window", None)) or None for name in types]


def rope_depends_on_length(model: PreTrainedModel) -> bool:
    parameters = getattr(model.config.get_text_config(), "rope_parameters", None)
    return not _LENGTH_DEPENDENT_ROPE.isdisjoint(_rope_types(parameters))


def _unsupported_feature(model: PreTrainedModel) -> str | None:
    config = model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        return f"it has layers of the type {min(others)}"
    if any(isinstance(layer, nn.Conv1d) for layer in model.modules()):
        return "it has convolutions over the tokens"
    if used := [name for name in _UNSUPPORTED if getattr(config, name, None)]:
        return f"it uses {used[0]}"
    if not getattr(config, "is_causal", True):
        return "its attention is not causal"
    return "its positions depend on the length of the input" if rope_depends_on_length(model) else None


@dataclass
class _TrialPacking(Packing):
    """A packed pass that records the window that each layer asks for."""

    windows: list[int | None] = field(default_factory=list)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if k.shape != v.shape:
            raise ValueError("its keys and values differ in size")
        self.windows.append(window)
        return super().attend(layer, q, k, v, scale, window)


def _failed_trial(model: PreTrainedModel, packed: PreTrainedModel) -> str | None:
    """Run one row in two parts with another row between them. Return what went wrong, if anything did."""
    length, half = _PACKING_TRIAL_TOKENS, _PACKING_TRIAL_TOKENS // 2
    spacing = len(model.get_input_embeddings().weight) // (3 * length)
    with torch.no_grad(), torch.autocast(model.device.type if model.device.type != "meta" else "cpu", enabled=False):
        embeds = embed_tokens(model, spacing * torch.arange(1, 2 * length + 1))
        row, other, kept = embeds[:length], embeds[length:], KeyValues()
        packing = _TrialPacking([Segment(row[:half], keep=kept), Segment(other), Segment(row[half:], half, [kept])])
        try:
            found = packing.run(packed, range(half + length, 2 * length)).float()
        except Exception as error:
            if should_reduce_batch_size(error):
                raise
            return f"it fails on packed rows ({' '.join(str(error).split()).rstrip('.'):.200})"
        expected = copy_modules(model)(inputs_embeds=row[None], use_cache=False).logits[0, half:].float()
    config = model.config.get_text_config()
    if len(packing.windows) != getattr(config, "num_hidden_layers", None):
        return "not all of its layers use transformers' attention interface"
    if [window or None for window in packing.windows] != sliding_windows(model):
        return "it does not tell its attention function of its sliding window"
    tolerance = _FULL_PRECISION_TOLERANCE if has_full_precision(model) else _LOW_PRECISION_TOLERANCE
    if not (found - expected).norm() <= tolerance * expected.norm():
        return "it gives other logits on packed rows"
    return None


def _rope_types(parameters: Any) -> Iterator[str | None]:
    """Some models have one set of parameters, and others a set for each type of layer."""
    if isinstance(parameters, dict):
        yield parameters.get("rope_type")
        for nested in parameters.values():
            yield from _rope_types(nested)


@torch.no_grad()
def check_embeddings(model: PreTrainedModel) -> None:
    """Raise a ValueError unless the model reads any embeddings, and reads those of tokens as it reads their ids.

    It takes three short forward passes, and changes neither the model nor the random state.

    Args:
        model: A causal language model. One with no output head, as loaded for a vLLM server, is not checked.
    """
    if not model.can_generate():
        return
    copied, refusal = copy_modules(model), f"The {model.config.model_type} architecture cannot read soft thoughts"

    def logits(**inputs: Tensor) -> Tensor:
        return copied(**inputs, use_cache=False).logits.float().nan_to_num(0, 0, 0)

    # The trial takes ordinary tokens. Special ones are at the ends of a vocabulary.
    spacing = len(model.get_input_embeddings().weight) // (2 * _EMBEDDING_TRIAL_TOKENS)
    ids = spacing * torch.arange(1, _EMBEDDING_TRIAL_TOKENS + 1, device=input_device(model))[None]
    expected, embeds = logits(input_ids=ids), embed_tokens(model, ids)
    try:
        logits(inputs_embeds=embeds.mean(1, keepdim=True))  # like a thought, this is no token's embedding
        found = logits(inputs_embeds=embeds)
    except Exception as error:
        if should_reduce_batch_size(error):
            raise
        cause = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
        raise ValueError(f"{refusal}: it needs token ids, and fails on embeddings alone ({cause}).") from error
    if (found - expected).norm() > _EMBEDDING_TOLERANCE * expected.norm():
        raise ValueError(f"{refusal}: it gives other logits from a prompt's embeddings than from its token ids.")
