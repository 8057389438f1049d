"""Checks of whether a model can read soft thoughts, and whether it can run on packed rows.

A model can run packed if softmax attention, full or windowed, is its only exchange between tokens, and if it takes its
positions from `position_ids`. There is no list of such models. Its config is checked first, and then it has to give its
own logits on a short packed input.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..upstream import cause_of, copy_modules, derived_from, embed_tokens, input_device, module_copy
from .attention import Packing, Segment, use_packed_attention
from .spans import without_cudnn_attention

T = TypeVar("T")
# From two rows of embeddings and a number, to the first row's logits from that position on.
Trial = Callable[[Tensor, Tensor, int], Tensor]

_LAYER_TYPES = {"attention", "full_attention", "sliding_attention"}
# A short trial would not reveal these: limits on distant keys, attention to later tokens, and a loss for the router.
_UNSUPPORTED = ("attention_chunk_size", "index_topk", "use_bidirectional_attention", "output_router_logits")
_LENGTH_DEPENDENT_ROPE = {"dynamic", "longrope"}  # their rotations depend on the longest row in the call
_PACKING_TRIAL_TOKENS, _EMBEDDING_TRIAL_TOKENS = 12, 4
_EMBEDDING_TOLERANCE = 0.02  # of the logits. Both passes of that trial do the same arithmetic, in any dtype
# Embeddings that are changed by these shares make every later rounding fall anew, in fp32 or TF32 and in fewer bits.
_FULL_PRECISION_NUDGE, _LOW_PRECISION_NUDGE = 2**-14, 2**-7
# In bf16, SmolLM2-135M's right paths have 1.0 times the error that this causes, and a scale 1.41 times too large 6.6.
_ALLOWED_ERRORS = 2.5

_SLOW_PATH = "takes transformers' own, slower path"

_warned: WeakKeyDictionary[PreTrainedModel, set[str]] = WeakKeyDictionary()


class _TrialFailedError(ValueError):
    """Its message is the whole reason for a slower path."""


def per_model(function: Callable[[PreTrainedModel], T]) -> Callable[[PreTrainedModel], T]:
    """Keep the result for each model until that is changed, moved or dropped. It must not refer to the model."""

    @wraps(function)
    def kept(model: PreTrainedModel) -> T:
        known, key = derived_from(model), (function, model.device, model.dtype)
        if key not in known:
            known[key] = function(model)
        return known[key]

    return kept


@per_model
def can_pack(model: PreTrainedModel) -> bool:
    """Whether packed attention gives this model's own results. If not, the first call warns with the reason."""
    if feature := _unsupported_feature(model):
        warn_of_slow_path(model, feature)
    return not feature and passes_trial(model, partial(run_packed, module_copy(model, use_packed_attention)))


def passes_trial(model: PreTrainedModel, trial: Trial, how: str = "on packed rows", effect: str = _SLOW_PATH) -> bool:
    """Whether a fast path gives the model's own logits. If not, this warns with `how` it ran and the `effect`."""
    row, other, expected = _trial_rows(model)
    try:
        with torch.no_grad(), torch.autocast(row.device.type, enabled=False):
            check_logits(model, trial(row, other, len(row) - len(expected)), expected, how)
    except Exception as error:
        if should_reduce_batch_size(error):
            raise
        reason = str(error) if isinstance(error, _TrialFailedError) else f"it fails {how} ({cause_of(error)})"
        warn_of_slow_path(model, reason, effect)
        return False
    return True


def check_logits(model: PreTrainedModel, found: Tensor, expected: Tensor, how: str = "that way") -> None:
    if not _error(found, expected) <= _ALLOWED_ERRORS * _rounding_error(model):
        raise _TrialFailedError(f"it gives other logits {how}")


def _error(found: Tensor, expected: Tensor) -> float:
    """The mean relative error of rows of logits, less their means, which have no effect and would hide errors."""
    found = found.to(expected.device)  # a split model's head, if it is called alone, answers on the last device
    found, expected = (logits.float() - logits.float().mean(-1, keepdim=True) for logits in (found, expected))
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-9)).mean())


@per_model
def _rounding_error(model: PreTrainedModel) -> float:
    """How far rounding alone moves the model's own logits. No fixed limit suits all models and precisions."""
    nudge = _FULL_PRECISION_NUDGE if has_full_precision(model) else _LOW_PRECISION_NUDGE
    return max(_error(_trial_rows(model, nudge)[2], _trial_rows(model)[2]), nudge)


def warn_of_slow_path(model: PreTrainedModel, reason: str, effect: str = _SLOW_PATH) -> None:
    """Warn that the model cannot take a fast path, once for each model and reason."""
    if reason not in _warned.setdefault(model, set()):
        _warned[model].add(reason)
        warnings.warn(f"The {model.config.model_type} model {effect}, because {reason}.", stacklevel=3)


def has_full_precision(model: PreTrainedModel) -> bool:
    return model.dtype in (torch.float32, torch.float64) and not getattr(model, "is_quantized", False)


def sliding_windows(model: PreTrainedModel) -> list[int | None]:
    """Return how many tokens each layer sees according to the config. None means all of them."""
    config = model.config.get_text_config()
    types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [(name == "sliding_attention" and getattr(config, "sliding_window", None)) or None for name in types]


def rope_depends_on_length(model: PreTrainedModel) -> bool:
    parameters = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    return any(rope.get("rope_type") in _LENGTH_DEPENDENT_ROPE for rope in (parameters, *by_layer_type))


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


@torch.no_grad()
@without_cudnn_attention()
def _trial_rows(model: PreTrainedModel, nudge: float = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Two rows of embeddings, and the model's own logits for the second half of the first, as its weights are now."""
    length = _PACKING_TRIAL_TOKENS
    with torch.autocast(input_device(model).type, enabled=False):
        row, other = embed_tokens(model, _ordinary_ids(model, length + length // 2)).split(length)
        signs = torch.randn(row.shape, generator=torch.Generator().manual_seed(0), device="cpu").sign()
        row = row * (1 + nudge * signs).to(row)
        return row, other, copy_modules(model)(inputs_embeds=row[None], use_cache=False).logits[0, length // 2 :]


def _ordinary_ids(model: PreTrainedModel, count: int) -> Tensor:
    """Ids from the first half of the vocabulary. Special tokens are at its ends."""
    spacing = len(model.get_input_embeddings().weight) // (2 * count)
    return spacing * torch.arange(1, count + 1, device=input_device(model))


def run_packed(packed: PreTrainedModel, row: Tensor, other: Tensor, known: int) -> Tensor:
    """A `Trial` that runs one row in two parts, with the other row between them."""
    first = Segment(row[:known])
    packing = _TrialPacking([first, Segment(other), Segment(row[known:], first)])
    found = packing.run(packed, range(known + len(other), len(row) + len(other)))
    if len(packing.windows) != getattr(packed.config.get_text_config(), "num_hidden_layers", None):
        raise _TrialFailedError("not all of its layers use transformers' attention interface")
    if [window or None for window in packing.windows] != sliding_windows(packed):
        raise _TrialFailedError("it does not tell its attention function of its sliding window")
    return found


@torch.no_grad()
@without_cudnn_attention()
def check_embeddings(model: PreTrainedModel) -> None:
    """Raise a ValueError unless the model reads any embeddings, and reads those of tokens as it reads their ids.

    It takes three short forward passes, and changes neither the model nor the random state.
    """
    if not model.can_generate():  # it has no output head, as when it is loaded for a vLLM server
        return
    copied, refusal = copy_modules(model), f"The {model.config.model_type} architecture cannot read soft thoughts"

    def logits(**inputs: Tensor) -> Tensor:
        return copied(**inputs, use_cache=False).logits.float().nan_to_num(0, 0, 0)

    ids = _ordinary_ids(model, _EMBEDDING_TRIAL_TOKENS)[None]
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
