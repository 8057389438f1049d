"""Loading the backbone and the assistant."""

import copy
import json
import os
import re
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, cached_file, logging

from ..configuration_softcot import SoftCoTConfig
from ..methods.interface import Method
from ..upstream import optional_file
from .causes import explained
from .fingerprints import folder_fingerprint, memory_fingerprint, model_settings

Source: TypeAlias = str | os.PathLike[str] | PreTrainedModel

HUB_OPTIONS = ("token", "cache_dir", "force_download", "local_files_only", "proxies")
LOADING_OPTIONS = (
    *HUB_OPTIONS,
    *("dtype", "device_map", "max_memory", "offload_folder", "offload_buffers", "quantization_config"),
    *("attn_implementation", "experts_implementation", "use_kernels"),
)
LOCATION_OPTIONS = ("subfolder", "variant")  # these say where in its repo a model is
_ROLES = ("backbone", "assistant")
_ENCODER_PROMPTS = ("classification", "Classification", "query")  # the first that an encoder has suits labelling best


class Frozen:
    """A frozen model: where it comes from, and how to load it."""

    def __init__(self, role: str, source: Source, options: dict[str, Any]) -> None:
        """Read the config alone, so that a mistake in either model shows before any weights are fetched."""
        if hasattr(source, "get_base_model"):  # a `PeftModel`
            source = _with_adapters_inside(source, role)
        elif not isinstance(source, str | os.PathLike | PreTrainedModel):
            raise TypeError(f"The {role} must be a Hub id, a folder or a model, not {type(source).__name__}.")
        self.role, self.source, self.in_memory = role, source, isinstance(source, PreTrainedModel)
        self.given_tokenizer, self.revision = options.pop("tokenizer", None), options.pop("revision", None)
        stored_changes = options.pop("config_changes", {})
        self.options = {"trust_remote_code": False} | options  # trust in a projector's repo does not extend to this one
        self.location = {key: options[key] for key in LOCATION_OPTIONS if options.get(key)}
        self.samples: dict[str, Tensor] = {}  # of its weights as they were loaded

        name = source.name_or_path if isinstance(source, PreTrainedModel) else os.path.expanduser(source)
        self._folder = Path(name).absolute() if os.path.isdir(name) else None
        self.name: str | None = os.path.abspath(name) if self._folder else name or None
        if isinstance(source, PreTrainedModel):
            self.config = source.config
            if not self._folder and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name):
                self.revision = self.revision or _commit(try_to_load_from_cache(name, CONFIG_NAME))
        else:
            with self._explained():
                self.config = self._read_config(name)
            # A stored model may ask for a setting such as `rope_parameters`, but for nothing that could run code.
            allowed = stored_changes.keys() & model_settings(self.config)
            self.options = {key: stored_changes[key] for key in allowed} | self.options
        if self.config.model_type == SoftCoTConfig.model_type or self.config.is_encoder_decoder:
            raise ValueError(f"The {role} must be a plain causal language model, and {self.name!r} is not.")

    def _read_config(self, name: str) -> PreTrainedConfig:
        """Also find its folder, and pin a model on the Hub to the commit that the config came from."""
        if (path := cached_file(name, CONFIG_NAME, **self._file_options())) is None:
            is_adapter = optional_file(name, ADAPTER_CONFIG_NAME, **self._file_options())
            advice = " It is an adapter, so load it with peft and pass the `PeftModel`." if is_adapter else ""
            raise OSError(f"It has no {CONFIG_NAME}.{advice}")
        self.revision = None if self._folder else _commit(path) or self.revision
        self._folder = Path(path).absolute().parent
        return AutoConfig.from_pretrained(name, **self._hub_options())

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, which tells a run or a result folder whether they have changed."""
        if isinstance(self.source, PreTrainedModel):
            return memory_fingerprint(self.source)
        assert self._folder
        return self.files_fingerprint or folder_fingerprint(self._folder)

    @cached_property
    def files_fingerprint(self) -> str | None:
        """A hash of the weight files, if they are in a local folder."""
        return folder_fingerprint(self._folder) if self._folder and os.path.isabs(self.name or "") else None

    @property
    def is_encoder(self) -> bool:
        if self._is_bidirectional:
            return True
        if isinstance(self.source, PreTrainedModel):
            return not self.source.can_generate()
        return type(self.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(self.config, "is_decoder", False)

    @property
    def _is_bidirectional(self) -> bool:
        """Whether it is a decoder that was made to see later tokens too, as EmbeddingGemma is."""
        config = self.config.get_text_config()
        both_ways = getattr(config, "use_bidirectional_attention", None) in (True, "all")
        return both_ways or not getattr(config, "is_causal", True)

    def sentence_settings(self) -> dict[str, Any]:
        """An encoder's prompt, and how many tokens it reads, as sentence-transformers stores them."""
        whole, body = map(self._read_json, ("config_sentence_transformers.json", "sentence_bert_config.json"))
        prompts, names = whole.get("prompts") or {}, (whole.get("default_prompt_name"), *_ENCODER_PROMPTS)
        prefix = next((prompts[name] for name in names if name in prompts), None)
        # Its later releases leave the length to the tokenizer, where a huge number means none.
        longest = self.own_tokenizer.model_max_length
        length = body.get("max_seq_length") or (longest if (whole or body) and longest < 2**31 else None)
        if length is not None and not (isinstance(length, int | float) and length >= 1 and length % 1 == 0):
            raise ValueError(f"The assistant's max_seq_length must be a whole number, at least 1, not {length!r:.40}.")
        return {"assistant_prefix": prefix or None, "assistant_length": length and int(length)}

    def config_changes(self, model: PreTrainedModel) -> dict[str, Any]:
        """How the loaded model's settings differ from those that its name would give, as far as that can be told."""
        named = self.config
        if isinstance(self.source, PreTrainedModel) and self.name:
            with suppress(OSError, ValueError):
                named = AutoConfig.from_pretrained(self.name, **self._hub_options() | {"local_files_only": True})
        stock, own = model_settings(named), model_settings(model.config)
        changes = {name: own[name] for name in stock.keys() & own.keys() if own[name] != stock[name]}
        return changes if own.get("num_hidden_layers") != 0 else {}  # which `embeddings_only` sets

    def refuse_encoder(self) -> None:
        """For a role that needs a causal model. An encoder will do only if transformers has a causal head for it."""
        would_see_replies = self._is_bidirectional and self.role == "backbone"
        can_stand_in = type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING and not would_see_replies
        if self.is_encoder and not can_stand_in:
            raise ValueError(
                f"The {self.role} {self.name!r} is an encoder, which can only be the assistant of the method softcot, "
                "with the projector that it chooses for one. Choose a causal language model."
            )

    @cached_property
    def own_tokenizer(self) -> Any:
        """One tokenizer, for those who only read it."""
        return self.tokenizer()

    def tokenizer(self) -> Any:
        """A tokenizer that is ours to change."""
        if self.given_tokenizer is not None:
            return copy.deepcopy(self.given_tokenizer)
        if self.name is None:
            raise ValueError(
                f"The {self.role} was not loaded from a folder or the Hub, so its tokenizer is unknown. "
                f'Pass {self.role}_kwargs={{"tokenizer": ...}}.'
            )
        with self._explained():
            # mistral-common's tokenizer takes neither a new token nor a chat template.
            return AutoTokenizer.from_pretrained(self.name, mistral_format=False, **self._hub_options())

    def model(self, embeddings_only: bool = False, takes_encoder: bool = False) -> PreTrainedModel:
        if isinstance(self.source, PreTrainedModel):
            return self.source
        options = {"use_safetensors": True, **self.options, "revision": self.revision}
        if options.get("dtype") in (None, "auto"):
            options["dtype"] = fast_dtype(self.config.dtype, options.get("device_map"))
        with self._explained():
            if embeddings_only:
                return _embeddings_only(self.name, self.config, options)
            auto_class = AutoModel if takes_encoder and self.is_encoder else AutoModelForCausalLM
            return auto_class.from_pretrained(self.name, **options)

    def generation_config(self) -> GenerationConfig:
        try:
            return GenerationConfig.from_pretrained(self.name, **self._file_options())
        except OSError:  # the file is optional
            return GenerationConfig.from_model_config(self.config)

    def is_same(self, other: "Frozen") -> bool:
        if isinstance(self.source, PreTrainedModel) or isinstance(other.source, PreTrainedModel):
            return self.source is other.source
        return (self.name, self.revision, self.options) == (other.name, other.revision, other.options)

    def _explained(self) -> AbstractContextManager[None]:
        return explained(self.role, self.name, bool(self.options.get("local_files_only")))

    def _read_json(self, name: str) -> dict[str, Any]:
        """One of its files, or nothing if it has no such file."""
        with self._explained():
            path = self.name and optional_file(self.name, name, **self._file_options())
        try:
            return dict(json.loads(Path(path).read_bytes()).items()) if path else {}
        except (ValueError, AttributeError, RecursionError) as error:
            raise ValueError(f"The {self.role}'s {name} is not a JSON object ({error}).") from error

    def _file_options(self) -> dict[str, Any]:
        names = (*HUB_OPTIONS, "subfolder")
        return {"revision": self.revision} | {name: self.options[name] for name in names if name in self.options}

    def _hub_options(self) -> dict[str, Any]:
        return self._file_options() | {"trust_remote_code": self.options["trust_remote_code"]}


def find_frozen(sources: dict[str, tuple[Source, dict[str, Any]]], kwargs: dict[str, Any]) -> list[Frozen]:
    """The backbone and any assistant. Their loading options are taken out of `kwargs`."""
    shared = {name: kwargs.pop(name) for name in LOADING_OPTIONS if name in kwargs}
    own = {role: kwargs.pop(f"{role}_kwargs", None) or {} for role in _ROLES}
    if kwargs:
        raise TypeError(
            f"Unknown option {', '.join(map(repr, kwargs))}. An option for loading one model, such as `revision` or "
            "`trust_remote_code`, goes in `backbone_kwargs` or `assistant_kwargs`."
        )
    parts = []
    for role, (source, pinned) in sources.items():
        options = pinned | shared
        if isinstance(options.get("device_map"), dict):
            options["device_map"] = _device_map_of(role, options["device_map"])
        parts.append(Frozen(role, source, options | own[role]))
    return parts


def load_models(parts: list[Frozen], method: type[Method], embeddings_only: bool) -> list[PreTrainedModel]:
    backbone, *others = parts
    for part in [backbone] if method.takes_encoder else parts:
        part.refuse_encoder()
    if any(map(backbone.is_same, others)):
        return [backbone.model()] * 2
    first = backbone.model(embeddings_only and not method.tunes_backbone)
    return [first, *(other.model(takes_encoder=method.takes_encoder) for other in others)]


def fast_dtype(stored: Any, device_map: Any = None) -> torch.dtype | str:
    """The stored dtype, unless this machine would have to emulate it: then fp32, which is exact and much faster."""
    if device_map in ("cpu", {"": "cpu"}) or not torch.accelerator.is_available():
        capabilities = torch.cpu.get_capabilities()
        native = stored == torch.bfloat16 and any(capabilities.get(f) for f in ("avx512_bf16", "amx_bf16", "bf16"))
        return "auto" if native else torch.float32
    if stored == torch.bfloat16 and torch.cuda.is_available() and not torch.cuda.is_bf16_supported(False):
        return torch.float32
    return "auto"


def _with_adapters_inside(wrapper: Any, role: str) -> PreTrainedModel:
    if wrapper.active_peft_config.is_prompt_learning:
        raise ValueError(f"The {role} is a PeftModel that adds a prompt, which it cannot do beside the thoughts.")
    return wrapper.get_base_model()


def _commit(config_file: object) -> str | None:
    """The cache keeps each revision in a folder named for its commit."""
    parts = Path(config_file).parts if isinstance(config_file, str) else ()
    return next((part for part in reversed(parts) if re.fullmatch(r"[0-9a-f]{40}", part)), None)


def _device_map_of(role: str, device_map: dict[str, Any]) -> dict[str, Any]:
    """One model's part of a map such as `{"backbone": 0, "assistant": "cpu"}`."""
    if not any(key.partition(".")[0] in _ROLES for key in device_map):
        return device_map
    own = {key.partition(".")[2]: device for key, device in device_map.items() if key.partition(".")[0] == role}
    if not own and "" not in device_map:
        raise ValueError(f"device_map gives the {role} no device.")
    return own or {"": device_map[""]}


def _embeddings_only(name: str | None, config: PreTrainedConfig, options: dict[str, Any]) -> PreTrainedModel:
    """The model with no layers and no output head."""
    config = copy.deepcopy(config)
    config.get_text_config().num_hidden_layers = 0
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # or every weight left out is reported
    try:
        return AutoModel.from_pretrained(name, config=config, **options)
    finally:
        logging.set_verbosity(verbosity)
