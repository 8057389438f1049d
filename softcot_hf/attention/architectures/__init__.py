"""Which models can run packed. All others work too, through transformers' own forward pass and `generate`.

A model can run packed if softmax attention, full or windowed, is its only exchange between tokens, and if it takes its
positions from `position_ids`. To add one, put a file in this folder that sets `MODEL_TYPES`. The tests then compare a
tiny model of each of those types with plain transformers.
"""

from collections.abc import Iterator
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from transformers import PreTrainedModel

ARCHITECTURES = frozenset(
    model_type for file in iter_modules(__path__) for model_type in import_module(f"{__name__}.{file.name}").MODEL_TYPES
)

_LAYER_TYPES = {"attention", "full_attention", "sliding_attention"}
# Other attention scores, attention to later tokens, and a loss for the experts' router.
_UNSUPPORTED = ("attn_logit_softcapping", "use_bidirectional_attention", "output_router_logits")
_LENGTH_DEPENDENT_ROPE = {"dynamic", "longrope"}  # their rotations depend on the longest row in the call


def can_pack(model: PreTrainedModel) -> bool:
    """Whether packed attention gives exactly this model's own results."""
    config = model.config.get_text_config()
    return (
        model.config.model_type in ARCHITECTURES
        and set(getattr(config, "layer_types", None) or ()) <= _LAYER_TYPES
        and not any(getattr(config, name, None) for name in _UNSUPPORTED)
        and getattr(config, "is_causal", True)
        and not rope_depends_on_length(model)
    )


def rope_depends_on_length(model: PreTrainedModel) -> bool:
    parameters = getattr(model.config.get_text_config(), "rope_parameters", None)
    return not _LENGTH_DEPENDENT_ROPE.isdisjoint(_rope_types(parameters))


def _rope_types(parameters: Any) -> Iterator[str | None]:
    """Some models have one set of parameters, and others a set for each type of layer."""
    if isinstance(parameters, dict):
        yield parameters.get("rope_type")
        for nested in parameters.values():
            yield from _rope_types(nested)
