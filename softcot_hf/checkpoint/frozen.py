"""Loading the backbone and the assistant."""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import CONFIG_NAME, cached_file, logging

Source: TypeAlias = str | os.PathLike[str] | PreTrainedModel

HUB_OPTIONS = ("token", "cache_dir", "force_download", "local_files_only", "proxies")
LOADING_OPTIONS = (
    *HUB_OPTIONS,
    *("dtype", "device_map", "max_memory", "offload_folder", "offload_buffers", "quantization_config"),
    *("attn_implementation", "experts_implementation", "use_kernels"),
)
_ROLES = ("backbone", "assistant")


@dataclass
class Frozen:
    """A frozen model: where it comes from, and how to load it."""

    role: str
    source: Source
    options: dict[str, Any]
    name: str | None = field(init=False)
    revision: str | None = field(init=False)
    config: PreTrainedConfig = field(init=False)

    def __post_init__(self) -> None:
        """Read the config alone, so that a mistake in either model shows before any weights are fetched."""
        self._tokenizer = self.options.pop("tokenizer", None)
        self.revision = self.options.pop("revision", None)
        # Trust in a projector's repo does not extend to the repos that it names.
        self.options.setdefault("trust_remote_code", False)
        name = self.source.name_or_path if isinstance(self.source, PreTrainedModel) else os.fspath(self.source)
        local = os.path.isdir(name)
        self.name = os.path.abspath(name) if local else name or None
        if isinstance(self.source, PreTrainedModel):
            self.config = self.source.config
            if self.name and not local and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", self.name):
                self.revision = self.revision or _commit(try_to_load_from_cache(self.name, CONFIG_NAME))
        else:
            with self._explained():
                path = cached_file(name, CONFIG_NAME, **self._file_options())
                if path is None:
                    raise OSError(f"It has no {CONFIG_NAME}.")
                self.revision = None if local else _commit(path) or self.revision
                self.config = AutoConfig.from_pretrained(name, **self._hub_options())
        if self.config.model_type == "softcot" or self.config.is_encoder_decoder:
            raise ValueError(f"The {self.role} must be a plain causal language model, and {self.name!r} is not.")

    def tokenizer(self) -> Any:
        """A tokenizer that is ours to change."""
        if self._tokenizer is not None:
            return copy.deepcopy(self._tokenizer)
        if self.name is None:
            raise ValueError(
                f"The {self.role} was not loaded from a folder or the Hub, so its tokenizer is unknown. "
                f'Pass {self.role}_kwargs={{"tokenizer": ...}}.'
            )
        with self._explained():
            return AutoTokenizer.from_pretrained(self.name, **self._hub_options())

    def model(self, embeddings_only: bool = False) -> PreTrainedModel:
        if isinstance(self.source, PreTrainedModel):
            return self.source
        options = {"use_safetensors": True, **self.options, "revision": self.revision}
        if options.get("dtype") in (None, "auto"):
            options["dtype"] = fast_dtype(self.config.dtype, options.get("device_map"))
        with self._explained():
            if embeddings_only:
                return _embeddings_only(self.name, self.config, options)
            return AutoModelForCausalLM.from_pretrained(self.name, **options)

    def generation_config(self) -> GenerationConfig:
        try:
            return GenerationConfig.from_pretrained(self.name, **self._file_options())
        except OSError:  # the file is optional
            return GenerationConfig.from_model_config(self.config)

    def is_same(self, other: "Frozen") -> bool:
        if isinstance(self.source, PreTrainedModel) or isinstance(other.source, PreTrainedModel):
            return self.source is other.source
        return (self.name, self.revision, self.options) == (other.name, other.revision, other.options)

    def _file_options(self) -> dict[str, Any]:
        names = (*HUB_OPTIONS, "subfolder")
        return {"revision": self.revision} | {name: self.options[name] for name in names if name in self.options}

    def _hub_options(self) -> dict[str, Any]:
        return self._file_options() | {"trust_remote_code": self.options["trust_remote_code"]}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error.__cause__, GatedRepoError):
                advice = (
                    f"it is gated. Accept its terms at https://huggingface.co/{self.name}, then run `hf auth login` "
                    "or pass `token`."
                )
            else:
                advice = (
                    "check the spelling, log in with `hf auth login` if it is private, or point "
                    f"`{self.role}=` at a local copy. ({' '.join(str(error).split())})"
                )
            raise OSError(f"Could not load the {self.role} {self.name!r}: {advice}") from error


def find_frozen(sources: dict[str, Source], revisions: dict[str, str | None], kwargs: dict[str, Any]) -> list[Frozen]:
    """The backbone and any assistant. Their loading options are taken out of `kwargs`."""
    shared = {name: kwargs.pop(name) for name in LOADING_OPTIONS if name in kwargs}
    own = {role: kwargs.pop(f"{role}_kwargs", None) or {} for role in _ROLES}
    if kwargs:
        raise TypeError(
            f"Unknown option {', '.join(map(repr, kwargs))}. An option for loading one model, such as `revision` or "
            "`trust_remote_code`, goes in `backbone_kwargs` or `assistant_kwargs`."
        )
    parts = []
    for role in sources:
        options = {"revision": revisions.get(role), **shared}
        if isinstance(options.get("device_map"), dict):
            options["device_map"] = _device_map_of(role, options["device_map"])
        parts.append(Frozen(role, sources[role], options | own[role]))
    return parts


def load_models(parts: list[Frozen], embeddings_only: bool) -> list[PreTrainedModel]:
    backbone, *others = parts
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
