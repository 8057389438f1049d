"""Putting a model together, from the frozen models alone or from a stored folder."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..configuration_softcot import SoftCoTConfig
from ..data.source import DataSource
from ..data.splits import example_hashes
from ..engine import check_embeddings, portable_defaults
from ..engine.int8 import check_int8
from ..engine.loss import after_head
from ..methods import METHODS, method_class, method_of, settings_of, special_projectors
from ..methods.interface import FRAME_SETTINGS
from ..prompting.examples import end_of_turn_id
from ..prompting.layout import PromptLayout
from ..prompting.reader import QuestionReader, context_length
from ..scoring import check_kind
from ..upstream import AUTO_CLASS_ARGUMENTS, input_device, keep_4bit_trainable
from .config import check_frozen, read_config, record_frozen, stored_source
from .frozen import HUB_OPTIONS, Frozen, Source, find_frozen, load_models
from .migrations import upgrade_model
from .model_folder import (
    read_generation_config,
    read_mean,
    read_tokenizer,
    read_verifier,
    read_weights,
    stored_questions,
)
from .saving import finish_saving

ModelClass = Callable[[SoftCoTConfig], PreTrainedModel]
Sources = tuple[Source | None, Source | None]  # of the backbone and the assistant


def new_model(
    model_class: ModelClass, method: str, sources: Sources, shared: dict[str, Any], kwargs: dict[str, Any]
) -> PreTrainedModel:
    """What `from_models` does. `shared` has the settings that every method takes, and `kwargs` all else."""
    chosen, quantization, embeddings_only = method_class(method), _quantization(kwargs), kwargs.pop("embeddings_only")
    if sources[1] is None and "assistant" in chosen.roles:
        raise ValueError(f"{chosen.name} needs an assistant.")
    names = dict.fromkeys(name for other in METHODS for name in settings_of(other))
    given = {name: value for name in names if (value := kwargs.pop(name, None)) is not None}
    if unused := [name for name in given if name not in settings_of(method)]:
        warnings.warn(f"{chosen.name} has no use for {', '.join(unused)}.", stacklevel=3)
    given = {name: value for name, value in (given | shared).items() if value is not None and name not in unused}
    suited = {
        name: value for name, value in FRAME_SETTINGS.items() if name in chosen.settings and given.get("examples")
    }
    _new_config(method, given)  # so that a mistake in the settings shows before any download

    frozen = find_frozen({role: (source, {}) for role, source in zip(chosen.roles, sources, strict=False)}, kwargs)
    for_encoders = [name for name, own in special_projectors(method).items() if own.takes_encoder]
    if for_encoders and frozen[1].is_encoder:
        given = {"projector_init": for_encoders[0], "assistant_instruction": ""} | given | frozen[1].sentence_settings()
    elif "thought_words" in given and "projector_init" in chosen.settings:
        given.setdefault("projector_init", "fitted")  # whose slots can each start as a word of their own
    config = _new_config(method, suited | given)
    tokenizer, models = frozen[0].tokenizer(), load_models(frozen, method_of(config), embeddings_only)
    record_frozen(config, frozen, models)
    config.name_or_path = config.backbone_name_or_path or ""

    model = _assemble(model_class(config), frozen, models, tokenizer, quantization)
    _adopt_generation_config(model)
    model.given_settings, model.training_questions = set(given), example_hashes(config.examples or ())
    model.start_afresh()
    return model


def stored_model(
    model_class: ModelClass, repo: str, place: dict[str, Any], sources: Sources, kwargs: dict[str, Any]
) -> PreTrainedModel:
    """What `from_pretrained` does. `place` has the `revision` and the `subfolder` of the trained model."""
    quantization, embeddings_only = _quantization(kwargs), kwargs.pop("embeddings_only")
    generation_config, allow_other_weights = kwargs.pop("generation_config"), kwargs.pop("allow_other_weights")
    for name in AUTO_CLASS_ARGUMENTS:
        kwargs.pop(name, None)
    hub = {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs} | place
    finish_saving(Path(repo, hub["subfolder"]))
    given = kwargs.keys() & {"num_thoughts", "kind"}
    config = read_config(repo, hub, kwargs)
    (chosen := method_of(config)).check_config(config)
    weights = read_weights(repo, hub, variant := kwargs.pop("variant", None))
    upgrade_model(config, weights)

    overrides = zip(chosen.roles, sources, strict=False)
    frozen = find_frozen({role: stored_source(config, role, override) for role, override in overrides}, kwargs)
    tokenizer = read_tokenizer(repo, hub, "backbone") or frozen[0].tokenizer()  # a push may have had none
    if config.stores_assistant_tokenizer and frozen[1].given_tokenizer is None:
        frozen[1].given_tokenizer = read_tokenizer(repo, hub, "assistant")
    models = load_models(frozen, chosen, embeddings_only)
    check_frozen(config, frozen, models, allow_other_weights)

    model = _assemble(model_class(config), frozen, models, tokenizer, quantization)
    model.build_method()
    model.load_state_dict(weights)
    model.generation_config = generation_config or read_generation_config(repo, hub)
    model.name_or_path = config.name_or_path = repo
    model.given_settings, model.training_questions = given, stored_questions(repo, hub)
    model.record_training(config.training)
    model.fitted_verifier, model.measured_mean = read_verifier(repo, hub, variant), read_mean(repo, hub, variant)
    return model


def example_rows(examples: Iterable[Any], kind: str | None) -> Sequence[Mapping[str, Any]]:
    """Read rows in any layout that training reads. Those of `load_task` stay as they are."""
    if isinstance(examples, Mapping) and all(isinstance(column, list) for column in examples.values()):
        # A slice of a `Dataset` is a dict of its columns.
        examples = [dict(zip(examples, values, strict=True)) for values in zip(*examples.values(), strict=True)]
    if isinstance(examples, str | Mapping):
        raise TypeError("examples takes a list of rows, such as `rows[:1]`.")
    rows = list(examples)
    if all(isinstance(row, Mapping) and {"question", "answer", "rationale", "kind"} <= row.keys() for row in rows):
        return rows
    return DataSource(rows, kind=kind).rows("train")


def _quantization(kwargs: dict[str, Any]) -> str | None:
    if (quantization := kwargs.pop("quantization")) not in (None, "int8"):
        raise ValueError(
            f"quantization must be 'int8' or None, not {quantization!r}. For bitsandbytes, pass `quantization_config`."
        )
    return quantization


def _new_config(method: str, given: dict[str, Any]) -> SoftCoTConfig:
    chosen = method_class(method, given.get("projector_init"))
    defaults = {name: setting.default for name, setting in chosen.settings.items()}
    config = SoftCoTConfig(method=method, **{"num_thoughts": 0, "instruction": ""} | defaults | given)
    chosen.check_config(config)
    check_kind(config.kind)
    return config


def _assemble(
    model: PreTrainedModel,
    frozen: list[Frozen],
    models: list[PreTrainedModel],
    tokenizer: PreTrainedTokenizerBase,
    quantization: str | None,
) -> PreTrainedModel:
    """Give a new model all but its method. In each list, the backbone comes first."""
    config, backbone, assistant = model.config, models[0], models[1] if models[1:] else None
    for own in models if quantization else ():
        check_int8(own)
    model.backbone, model.assistant = backbone.requires_grad_(False), assistant and assistant.requires_grad_(False)
    model.frozen, model.quantization = {part.role: part for part in frozen}, quantization
    device_map = {"method": _device_name(input_device(backbone))}
    for role, own in zip(model.frozen, models, strict=True):
        devices = getattr(own, "hf_device_map", None) or {"": _device_name(own.device)}
        device_map |= {f"{role}.{name}".rstrip("."): device for name, device in devices.items()}
    if len(set(device_map.values())) > 1:  # or the Trainer and pipelines would move everything to one device
        model.hf_device_map = device_map
    for name in ("is_loaded_in_4bit", "is_loaded_in_8bit"):  # the Trainer and accelerate look for these
        setattr(model, name, any(getattr(own, name, False) for own in models))
    keep_4bit_trainable(model.eval())
    check_embeddings(backbone)

    model.layout = PromptLayout(tokenizer, config, method_of(config).num_markers)
    model.reader = assistant and QuestionReader(config, frozen[1].own_tokenizer, assistant.config)
    config.update(after_head(backbone) | {"max_position_embeddings": context_length(backbone.config)})
    config.slot_id, config.backbone_config = model.layout.slot_id, backbone.config
    config.stores_assistant_tokenizer = any(part.given_tokenizer is not None for part in frozen[1:])
    return model


def _adopt_generation_config(model: PreTrainedModel) -> None:
    """The backbone's, as far as every engine applies it, with the chat template's end of turn as an end token."""
    own = getattr(model.backbone, "generation_config", None) or model.frozen["backbone"].generation_config()
    generation = portable_defaults(own)
    ends = generation.eos_token_id
    ends = list(dict.fromkeys([*([ends] if isinstance(ends, int) else ends or ()), end_of_turn_id(model.tokenizer)]))
    model.config.eos_token_id = generation.eos_token_id = ends if len(ends) > 1 else ends[0]
    model.config.pad_token_id = generation.pad_token_id = model.tokenizer.pad_token_id
    model.config.bos_token_id = generation.bos_token_id
    model.generation_config = generation


def _device_name(device: torch.device) -> str | int:
    return device.index if device.type == "cuda" else str(device)
