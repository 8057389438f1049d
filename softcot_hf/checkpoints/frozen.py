"""Loading the backbone and the assistant."""

import copy
import os
import re
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import torch
from huggingface_hub import is_offline_mode, list_repo_files, try_to_load_from_cache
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
from ..upstream import optional_file
from .causes import UnsafeWeightsError, explained
from .fingerprints import folder_fingerprint, memory_fingerprint, model_settings
from .sentence_encoders import sentence_settings

Source: TypeAlias = str | os.PathLike[str] | PreTrainedModel

HUB_OPTIONS = ("token", "cache_dir", "force_download", "local_files_only", "proxies")
LOADING_OPTIONS = (
    *HUB_OPTIONS,
    *("dtype", "device_map", "max_memory", "offload_folder", "offload_buffers", "quantization_config"),
    *("attn_implementation", "experts_implementation", "use_kernels"),
)
_ROLES = ("backbone", "assistant")
_PICKLES = re.compile(r"pytorch_model.*\.bin")


@dataclass
class Frozen:
    """A frozen model: where it comes from, and how to load it."""

    LOCATION: ClassVar = ("subfolder", "variant")  # the options that say where in its repo it is

    role: str
    source: Source
    options: dict[str, Any]
    name: str | None = field(init=False)
    revision: str | None = field(init=False)
    config: PreTrainedConfig = field(init=False)
    as_encoder: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        """Read the config alone, so that a mistake in either model shows before any weights are fetched."""
        if hasattr(self.source, "get_base_model"):  # a `PeftModel`
            self.source = _with_adapters_inside(self.source, self.role)
        elif not isinstance(self.source, str | os.PathLike | PreTrainedModel):
            raise TypeError(f"The {self.role} must be a Hub id, a folder or a model, not {type(self.source).__name__}.")
        self.given_tokenizer = self.options.pop("tokenizer", None)
        self.revision, stored_changes = self.options.pop("revision", None), self.options.pop("config_changes", {})
        self.samples: dict[str, Tensor] = {}  # of its weights as they were loaded
        # Trust in a projector's repo does not extend to the repos that it names.
        self.options.setdefault("trust_remote_code", False)
        name = self.source.name_or_path if isinstance(self.source, PreTrainedModel) else os.path.expanduser(self.source)
        local = os.path.isdir(name)
        self.in_memory = isinstance(self.source, PreTrainedModel)
        self._folder = Path(name).absolute() if local else None
        self.location = {key: self.options[key] for key in self.LOCATION if self.options.get(key)}
        self.name = os.path.abspath(name) if local else name or None
        if isinstance(self.source, PreTrainedModel):
            self.config = self.source.config
            if self.name and not local and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", self.name):
                self.revision = self.revision or _commit(try_to_load_from_cache(self.name, CONFIG_NAME))
        else:
            with self._explained():
                path = cached_file(name, CONFIG_NAME, **self._file_options())
                if path is None:
                    is_adapter = optional_file(name, ADAPTER_CONFIG_NAME, **self._file_options())
                    advice = " It is an adapter, so load it with peft and pass the `PeftModel`." if is_adapter else ""
                    raise OSError(f"It has no {CONFIG_NAME}.{advice}")
                self._folder = Path(path).absolute().parent
                self.revision = None if local else _commit(path) or self.revision
                self.config = AutoConfig.from_pretrained(name, **self._hub_options())
                # A stored model may ask for a setting such as `rope_parameters`, but for nothing that could run code.
                self.options = {
                    key: stored_changes[key] for key in stored_changes.keys() & model_settings(self.config)
                } | self.options
        if self.config.model_type == SoftCoTConfig.model_type or self.config.is_encoder_decoder:
            raise ValueError(f"The {self.role} must be a plain causal language model, and {self.name!r} is not.")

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
        if not self.name:
            return {}
        find_file = partial(optional_file, self.name, **self._file_options())
        with self._explained():
            return sentence_settings(find_file, self.own_tokenizer.model_max_length)

    def config_changes(self, model: PreTrainedModel) -> dict[str, Any]:
        """How the loaded model's settings differ from those that its name would give, as far as that can be told."""
        named = self.config
        if isinstance(self.source, PreTrainedModel) and self.name:
            with suppress(OSError, ValueError):
                named = AutoConfig.from_pretrained(self.name, **self._hub_options() | {"local_files_only": True})
        stock, own = model_settings(named), model_settings(model.config)
        changes = {name: own[name] for name in stock.keys() & own.keys() if own[name] != stock[name]}
        return changes if own.get("num_hidden_layers") != 0 else {}  # which `embeddings_only` sets

    def use_for(self, takes_encoder: bool) -> None:
        """Say whether the method can read an encoder. If not, one that has a causal head in transformers gets that."""
        self.as_encoder = takes_encoder and self.is_encoder
        would_see_replies = self._is_bidirectional and self.role == "backbone"
        can_stand_in = type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING and not would_see_replies
        if self.is_encoder and not takes_encoder and not can_stand_in:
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

    def model(self, embeddings_only: bool = False) -> PreTrainedModel:
        if isinstance(self.source, PreTrainedModel):
            return self.source
        options = {"use_safetensors": True, **self.options, "revision": self.revision}
        if options.get("dtype") in (None, "auto"):
            options["dtype"] = fast_dtype(self.config.dtype, options.get("device_map"))
        with self._explained():
            try:
                if embeddings_only:
                    return _embeddings_only(self.name, self.config, options)
                return (AutoModel if self.as_encoder else AutoModelForCausalLM).from_pretrained(self.name, **options)
            except OSError as error:
                if options["use_safetensors"] and self._has_only_pickles():
                    raise UnsafeWeightsError(self.role) from error
                raise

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

    def _has_only_pickles(self) -> bool:
        assert self._folder and self.name
        names = {path.name for path in self._folder.iterdir()}
        is_safe, options = any(name.endswith(".safetensors") for name in names), self._file_options()
        if not (is_safe or os.path.isabs(self.name) or is_offline_mode() or options.get("local_files_only")):
            files = list_repo_files(self.name, revision=self.revision, token=options.get("token"))
            names = {Path(file).name for file in files if Path(file).parent == Path(options.get("subfolder") or "")}
        return not any(name.endswith(".safetensors") for name in names) and any(map(_PICKLES.fullmatch, names))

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


def load_models(parts: list[Frozen], embeddings_only: bool, takes_encoder: bool = False) -> list[PreTrainedModel]:
    backbone, *others = parts
    for part in parts:
        part.use_for(takes_encoder and part is not backbone)
    if any(map(backbone.is_same, others)):
        return [backbone.model()] * 2
    return [backbone.model(embeddings_only), *(other.model() for other in others)]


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
