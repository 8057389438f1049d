"""What each architecture can do: read soft thoughts, and run packed.

A model can run packed if softmax attention, full or windowed, is its only exchange between tokens, and if it takes its
positions from `position_ids`. There is no list of such models. Each is asked what it needs, and then has to give its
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

from ..upstream import copy_modules, embed_tokens, input_device
from .attention import Packing, Segment, use_packed_attention
from .module_copies import module_copy

_LAYER_TYPES = {"attention", "full_attention", "sliding_attention"}
# What a few tokens would not show: limits on distant keys, attention to later tokens, and a loss for the router.
_UNSUPPORTED = ("attention_chunk_size", "index_topk", "use_bidirectional_attention", "output_router_logits")
_LENGTH_DEPENDENT_ROPE = {"dynamic", "longrope"}  # their rotations depend on the longest row in the call
_TOKENS = 6
_EXACT, _ROUNDED = 1e-3, 0.1  # relative errors of the logits: in fp32, and in fewer bits

_obstacles: WeakKeyDictionary[PreTrainedModel, str | None] = WeakKeyDictionary()  # by tree, so a change is seen
_told: WeakKeyDictionary[PreTrainedModel, set[str]] = WeakKeyDictionary()


def can_pack(model: PreTrainedModel) -> bool:
    """Whether packed attention gives this model's own results. If it does not, the first call says why."""
    tree = module_copy(model, use_packed_attention)
    if tree not in _obstacles:
        _obstacles[tree] = _unmet_need(model) or _failed_trial(model, tree)
    if obstacle := _obstacles[tree]:
        tell_of_slow_path(model, obstacle)
    return not obstacle


def tell_of_slow_path(model: PreTrainedModel, reason: str) -> None:
    """Once for each model and reason."""
    if reason not in _told.setdefault(model, set()):
        _told[model].add(reason)
        name = model.config.model_type
        warnings.warn(f"The {name} model takes transformers' own, slower path, because {reason}.", stacklevel=3)


def sliding_windows(model: PreTrainedModel) -> list[int | None]:
    """How many tokens each layer sees, by the config. None is all of them."""
    config = model.config.get_text_config()
    types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [(name == "sliding_attention" and getattr(config, "sliding_window", None)) or None for name in types]


def rope_depends_on_length(model: PreTrainedModel) -> bool:
    parameters = getattr(model.config.get_text_config(), "rope_parameters", None)
    return not _LENGTH_DEPENDENT_ROPE.isdisjoint(_rope_types(parameters))


def _unmet_need(model: PreTrainedModel) -> str | None:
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
class _Watched(Packing):
    windows: list[int | None] = field(default_factory=list)  # of each call

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if k.shape != v.shape:
            raise ValueError("its keys and values differ in size")
        self.windows.append(window)
        return super().attend(layer, q, k, v, scale, window)


def _failed_trial(model: PreTrainedModel, tree: PreTrainedModel) -> str | None:
    """Run one row in two parts, with another row between them."""
    spacing = len(model.get_input_embeddings().weight) // (3 * _TOKENS)
    with torch.no_grad(), torch.autocast(model.device.type if model.device.type != "meta" else "cpu", enabled=False):
        embeds = embed_tokens(model, spacing * torch.arange(1, 2 * _TOKENS + 1))
        row, other, half = embeds[:_TOKENS], embeds[_TOKENS:], _TOKENS // 2
        start = Segment(row[:half], keep={})
        packing = _Watched([start, Segment(other), Segment(row[half:], half, [start.keep])])  # type: ignore[list-item]
        try:
            found = packing.run(tree, range(half + _TOKENS, 2 * _TOKENS)).float()
        except Exception as error:
            if should_reduce_batch_size(error):
                raise
            return f"it fails on packed rows ({' '.join(str(error).split()).rstrip('.'):.200})"
        expected = copy_modules(model)(inputs_embeds=row[None], use_cache=False).logits[0, half:].float()
    config = model.config.get_text_config()
    if len(packing.windows) != getattr(config, "num_hidden_layers", None):
        return "not all of its layers use transformers' attention interface"
    if [own or None for own in packing.windows] != sliding_windows(model):
        return "it does not tell its attention function of its sliding window"
    exact = embeds.dtype in (torch.float32, torch.float64) and not getattr(model, "is_quantized", False)
    if not (found - expected).norm() <= (_EXACT if exact else _ROUNDED) * expected.norm():
        return "it gives other logits on packed rows"
    return None


def _rope_types(parameters: Any) -> Iterator[str | None]:
    """Some models have one set of parameters, and others a set for each type of layer."""
    if isinstance(parameters, dict):
        yield parameters.get("rope_type")
        for nested in parameters.values():
            yield from _rope_types(nested)


_EMBEDDING_TRIAL_TOKENS = 4
_TOLERANCE = 0.02  # both passes do the same arithmetic, so even bf16 and quantised models agree far better


@torch.no_grad()
def check_embeddings(model: PreTrainedModel) -> None:
    """Raise a ValueError unless the model reads any embeddings, and reads those of tokens as it reads their ids.

    It takes three short forward passes, and changes neither the model nor the random state.

    Args:
        model: A causal language model. One with no output head, as loaded for a vLLM server, is not checked.
    """
    if not model.can_generate():
        return
    tree, refusal = copy_modules(model), f"The {model.config.model_type} architecture cannot read soft thoughts"

    def logits(**inputs: Tensor) -> Tensor:
        return tree(**inputs, use_cache=False).logits.float().nan_to_num(0, 0, 0)

    # Ordinary tokens: special ones are at the ends of a vocabulary.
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
    if (found - expected).norm() > _TOLERANCE * expected.norm():
        raise ValueError(f"{refusal}: it gives other logits from a prompt's embeddings than from its token ids.")
