"""Reading a stored config, and checking that the frozen models at hand are the ones that it names."""

import copy
import os
import warnings
from math import isclose
from types import UnionType
from typing import Any, get_args, get_origin

from transformers import PreTrainedModel

from ..configuration_softcot import SoftCoTConfig
from ..upstream import chosen_attention
from .causes import explained
from .fingerprints import (
    adapters_fingerprint,
    embedding_sample,
    has_changed,
    model_settings,
    portable_fingerprint,
    weight_samples,
)
from .frozen import LOCATION_OPTIONS, Frozen, Source

# What `from_pretrained` may change.
_CHANGEABLE = (
    *("num_thoughts", "instruction", "assistant_instruction", "placeholder", "kind", "projector_init", "labels"),
    *("system_prompt", "chat_template_kwargs", "prompt_date"),
)
_WIDTHS = {"backbone": "hidden_size", "assistant": "assistant_hidden_size"}


def read_config(repo: str | os.PathLike[str], hub: dict[str, Any], kwargs: dict[str, Any]) -> SoftCoTConfig:
    """The stored config with the caller's changes. Loading options that AutoModel put in it go back to `kwargs`."""
    config = copy.deepcopy(kwargs.pop("config", None))
    if config is None:
        try:
            with explained("model", os.fspath(repo), bool(hub.get("local_files_only"))):
                stored, _ = SoftCoTConfig.get_config_dict(repo, **hub)
            if stored.get("model_type") != SoftCoTConfig.model_type:
                raise ValueError(f"{repo} is not a SoftCoT model: it has no config.json of that type. Train one first.")
            _check_types(stored)
        except (TypeError, AttributeError) as error:
            raise ValueError(f"The config.json in {repo} is damaged ({error}). Copy or download it again.") from error
        config = SoftCoTConfig(**stored)
    config.update({name: kwargs.pop(name) for name in _CHANGEABLE if name in kwargs})
    options = {
        "dtype": kwargs.pop("torch_dtype", None) or config.dtype,
        "attn_implementation": chosen_attention(config),
    }
    kwargs |= {name: value for name, value in options.items() if value and kwargs.get(name) is None}
    return SoftCoTConfig(**config.to_diff_dict())  # checks the changes, and drops the loading options


def _check_types(stored: dict[str, Any]) -> None:
    """Raise a TypeError if a stored field holds another type of value than the config declares."""
    for name, declared in SoftCoTConfig.__annotations__.items():
        options = get_args(declared) if isinstance(declared, UnionType) else [declared]
        if name in stored and not isinstance(stored[name], tuple(get_origin(own) or own for own in options)):
            raise TypeError(f"{name} cannot be {stored[name]!r:.40}")


def stored_source(config: SoftCoTConfig, role: str, override: Source | None) -> tuple[Source, dict[str, Any]]:
    """Where a frozen model loads from, and the options that pin it there."""
    name = getattr(config, f"{role}_name_or_path")
    changes = {"config_changes": (getattr(config, f"{role}_weights") or {}).get("config_changes", {})}
    if override is not None and override != name:
        return override, changes
    if name is None:
        raise ValueError(
            f"This model does not name its {role}, which was a local folder, had adapters or was built in memory. "
            f"Pass your copy of it as `{role}=...` (--{role})."
        )
    location = getattr(config, f"{role}_location") or {}
    pinned = {key: location[key] for key in LOCATION_OPTIONS if key in location}
    return name, pinned | changes | {"revision": getattr(config, f"{role}_revision")}


def record_frozen(config: SoftCoTConfig, parts: list[Frozen], models: list[PreTrainedModel]) -> None:
    for part, model in zip(parts, models, strict=True):
        _record(config, part, model)
        setattr(config, _WIDTHS[part.role], _width(model))
    config.vocab_size = models[0].config.get_text_config().vocab_size


def check_frozen(
    config: SoftCoTConfig, parts: list[Frozen], models: list[PreTrainedModel], allow_other_weights: bool
) -> None:
    """Raise unless these are the models that the config describes. It comes to name any that it may take anew."""
    for part, model in zip(parts, models, strict=True):
        sizes = {"width": (_width(model), getattr(config, _WIDTHS[part.role]))}
        if part is parts[0]:
            sizes["vocabulary size"] = model.config.get_text_config().vocab_size, config.vocab_size
        name = getattr(config, f"{part.role}_name_or_path")
        for what, (found, expected) in sizes.items():
            if found != expected:
                raise ValueError(
                    f"The {part.role} {part.name!r} has {what} {found}, and the projector was trained for {expected}. "
                    f"Use {repr(name) if name else 'that one'} or a copy of it, or train a new projector."
                )
        is_same = _has_same_weights(config, part, model)
        if not is_same and not allow_other_weights:
            raise ValueError(
                f"The {part.role} {part.name!r} has other weights or settings than the one that this model was trained "
                f"with, so its answers would be wrong. Pass that one as `{part.role}=...` (--{part.role}), or train "
                "again. To use this one all the same, pass `allow_other_weights=True` (--allow-other-weights)."
            )
        if not is_same or not name:
            _record(config, part, model)
        part.samples = part.samples or weight_samples(model)


def record_changes(config: SoftCoTConfig, part: Frozen, model: PreTrainedModel) -> None:
    """If a frozen model was edited after it was loaded, say so in the config. Loading then asks for the edited one."""
    stored = getattr(config, f"{part.role}_weights") or {}
    if has_changed(model, part.samples) or stored.get("adapters") not in (None, adapters_fingerprint(model)):
        warnings.warn(
            f"The {part.role} has been changed, and it is not saved with this model. Save it yourself, and pass it as "
            f"`{part.role}=...` when you load this model.",
            stacklevel=4,
        )
        part.in_memory = True
        _record(config, part, model)


def _record(config: SoftCoTConfig, part: Frozen, model: PreTrainedModel) -> None:
    weights = portable_fingerprint(model, with_head=part.role == "backbone")
    adapters = adapters_fingerprint(model)
    always = {"fingerprint": weights, "embeddings": embedding_sample(model), "in_memory": part.in_memory}
    rare = {"adapters": adapters, "config_changes": part.config_changes(model)}
    facts = {
        "name_or_path": None if adapters else part.name,  # its name would load it without its adapters
        "revision": part.revision,
        "location": part.location or None,
        "fingerprint": None if part.in_memory and weights else part.files_fingerprint,
        "weights": always | {name: fact for name, fact in rare.items() if fact},
    }
    config.update({f"{part.role}_{key}": value for key, value in facts.items()})
    part.samples = weight_samples(model)


def _has_same_weights(config: SoftCoTConfig, part: Frozen, model: PreTrainedModel) -> bool:
    """Compare by the best evidence that there is. A model in memory may differ from the files that it came from."""
    revision, files = getattr(config, f"{part.role}_revision"), getattr(config, f"{part.role}_fingerprint")
    stored = getattr(config, f"{part.role}_weights") or {}
    if stored.get("adapters") not in (None, adapters_fingerprint(model)):
        return False
    if part.in_memory and not stored.get("config_changes", {}).items() <= model_settings(model.config).items():
        return False
    if not part.in_memory and not stored.get("in_memory"):
        location = getattr(config, f"{part.role}_location") or {}
        is_same_commit = revision and (part.revision, part.location) == (revision, location)
        if is_same_commit or (files and files == part.files_fingerprint):
            return True
    if stored.get("fingerprint") and (weights := portable_fingerprint(model, with_head=part.role == "backbone")):
        return weights == stored["fingerprint"]
    if files and part.files_fingerprint:
        return files == part.files_fingerprint
    pairs = zip(stored.get("embeddings", ()), embedding_sample(model), strict=False)
    return all(isclose(*pair, rel_tol=0.01, abs_tol=1e-6) for pair in pairs)  # bf16 rounds by up to 0.4%


def _width(model: PreTrainedModel) -> int:
    return model.get_input_embeddings().weight.shape[1]
