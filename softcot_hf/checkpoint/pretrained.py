"""How a SoftCoT model is put together, saved, pushed and loaded. The method itself is in `modeling_softcot`."""

import copy
import os
import warnings
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from huggingface_hub import file_exists
from torch import nn
from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from .. import prompts
from ..answers import check_kind
from ..configuration_softcot import SoftCoTConfig
from ..decoding.continuous import input_device
from ..model_card import TAGS, write_card
from ..processing.examples import end_of_turn_id
from ..processing.reader import QuestionReader, context_length
from ..processing.template import prepare_tokenizer
from .frozen import HUB_OPTIONS, Frozen, Source, find_frozen, load_models
from .trainer_link import link_trainer
from .weights import keep_frozen_out, read_weights, weights_fingerprint

_QUESTIONS_NAME = "training_questions.txt"
_SETTINGS = ("num_thoughts", "instruction", "assistant_instruction", "placeholder", "kind", "projector_init")
_WIDTHS = ("hidden_size", "assistant_hidden_size")
_METHOD_SETTINGS = ("num_sets", "contrastive_weight", "lora_rank", "thoughts_per_step", "layout", "thought_position")
# What the Auto classes, pipelines and lm-eval pass to every model, and this one has no use for.
_PLUMBING = (
    *("_from_auto", "_from_pipeline", "_commit_hash", "adapter_kwargs", "code_revision", "name_or_path"),
    *("trust_remote_code", "gguf_file", "low_cpu_mem_usage", "use_safetensors", "weights_only"),
)

MODEL_CLASSES: dict[str, type["SoftCoTPreTrainedModel"]] = {}  # by method; a class enters by naming its `methods`


def model_class(method: str) -> type["SoftCoTPreTrainedModel"]:
    if method not in MODEL_CLASSES:
        raise ValueError(f"This softcot_hf does not know the method {method!r}. It has: {', '.join(MODEL_CLASSES)}.")
    return MODEL_CLASSES[method]


class SoftCoTPreTrainedModel(PreTrainedModel):
    methods: ClassVar[dict[str, dict[str, Any]]]  # each one's settings, with their defaults
    roles: ClassVar[tuple[str, ...]] = ("backbone", "assistant")
    default_learning_rate: ClassVar[float] = 5e-5
    tunes_backbone: ClassVar[bool] = False
    num_markers: ClassVar[int] = 0  # slots that hold no thought

    config: SoftCoTConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = True

    backbone: PreTrainedModel
    assistant: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    reader: QuestionReader

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for method in vars(cls).get("methods", ()):
            MODEL_CLASSES.setdefault(method, cls)

    def __init__(self, config: SoftCoTConfig) -> None:
        """Frozen models that passed through here would have their buffers reset, so `_attach` adds them."""
        if config.hidden_size is None:
            raise ValueError("Build a model with SoftCoTForCausalLM.from_models(...) or .from_pretrained(...).")
        super().__init__(config)
        self._build()
        self.tuned_keys: set[str] = set()
        self.training_questions: set[str] = set()  # fingerprints, so that evaluation can warn of a leak
        self.add_model_tags(list(TAGS))
        keep_frozen_out(self)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """The projector initialises itself."""

    def _build(self) -> None:
        """Add the trained modules."""
        raise NotImplementedError

    def _calibrate(self) -> None:
        """Fit a new projector's units to the two models."""
        raise NotImplementedError

    @classmethod
    def _class_for(cls, method: str) -> Any:
        return cls if method in cls.methods else model_class(method)

    @classmethod
    def from_models(
        cls, backbone: Source, assistant: Source | None = None, num_thoughts: int | None = None, **kwargs: Any
    ) -> Self:
        """An untrained projector between two models, given as Hub ids, folders or loaded models. N is 4 unless told.

        `kwargs` holds config fields (`instruction`, `assistant_instruction`, `placeholder`, `kind`, `projector_init`,
        `thought_position`) and loading options (`dtype`, `device_map`, `quantization_config`, `attn_implementation`,
        `token`), for both models or, inside `backbone_kwargs` and `assistant_kwargs`, for one. `method` chooses
        SoftCoT++ or a rival, which has settings of its own.
        """
        method = kwargs.pop("method", None) or next(iter(cls.methods))
        cls = cls._class_for(method)
        if assistant is None and "assistant" in cls.roles:
            raise ValueError(f"{method} needs an assistant.")
        kwargs["num_thoughts"] = num_thoughts
        defaults = {"instruction": prompts.INSTRUCTION, "kind": "number", **cls.methods[method]}
        given = {
            name: value for name in (*_SETTINGS, *_METHOD_SETTINGS) if (value := kwargs.pop(name, None)) is not None
        }
        if unused := [name for name in given if name not in defaults]:
            warnings.warn(f"{method} has no use for {', '.join(unused)}.", stacklevel=2)
        settings = {name: given.get(name, default) for name, default in defaults.items()}
        config = SoftCoTConfig(method=method, **{"num_thoughts": 0} | settings)
        check_kind(config.kind)
        embeddings_only = kwargs.pop("embeddings_only", False) and not cls.tunes_backbone
        parts = find_frozen(dict(zip(cls.roles, (backbone, assistant), strict=False)), {}, kwargs)
        for part in parts:
            setattr(config, f"{part.role}_name_or_path", part.name)
            setattr(config, f"{part.role}_revision", part.revision)
        tokenizer = parts[0].tokenizer()
        models = load_models(parts, embeddings_only)
        config.update(dict(zip(_WIDTHS, map(_width, models), strict=False)))
        config.vocab_size = models[0].config.get_text_config().vocab_size

        model = cls(config)
        model._attach(models, [tokenizer, *(part.tokenizer() for part in parts[1:])])
        generation = getattr(model.backbone, "generation_config", None)
        generation = copy.deepcopy(generation) if generation else parts[0].generation_config()
        ends = generation.eos_token_id
        ends = [ends] if isinstance(ends, int) else list(ends or ())
        ends = list(dict.fromkeys([*ends, end_of_turn_id(tokenizer)]))
        config.eos_token_id = generation.eos_token_id = ends if len(ends) > 1 else ends[0]
        config.pad_token_id = generation.pad_token_id = tokenizer.pad_token_id
        config.bos_token_id = generation.bos_token_id
        generation._from_model_config = False
        model.generation_config = generation
        model._calibrate()
        return model

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        backbone: Source | None = None,
        assistant: Source | None = None,
        **kwargs: Any,
    ) -> Self:
        """Load a projector and the two models that it names.

        `backbone` and `assistant` point at local copies; saving again keeps the original ids. `kwargs` is as for
        `from_models`. With `embeddings_only=True`, for decoding on a server, the backbone's layers are left out.
        """
        repo = pretrained_model_name_or_path
        for name in _PLUMBING:
            kwargs.pop(name, None)
        hub = {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs}
        hub |= {"revision": kwargs.pop("revision", None), "subfolder": kwargs.pop("subfolder", None) or ""}
        config = _read_config(repo, hub, kwargs)
        cls = cls._class_for(config.method)
        weights = read_weights(repo, hub)

        sources: dict[str, Source] = {}
        revisions = {}
        for role, override in zip(cls.roles, (backbone, assistant), strict=False):
            sources[role] = getattr(config, f"{role}_name_or_path") if override is None else override
            if sources[role] is None:
                raise ValueError(f"{repo} does not name its {role}, which was built in memory. Pass `{role}=...`.")
            if override is None or override == getattr(config, f"{role}_name_or_path"):
                revisions[role] = getattr(config, f"{role}_revision")
        embeddings_only = kwargs.pop("embeddings_only", False) and not cls.tunes_backbone
        generation = kwargs.pop("generation_config", None)
        parts = find_frozen(sources, revisions, kwargs)
        models = load_models(parts, embeddings_only)
        _check_fit(config, parts, models)

        model = cls(config)
        tokenizer = AutoTokenizer.from_pretrained(repo, trust_remote_code=False, **hub)
        model._attach(models, [tokenizer, *(part.tokenizer() for part in parts[1:])])
        model.load_state_dict(weights)
        model.generation_config = generation or GenerationConfig.from_pretrained(repo, GENERATION_CONFIG_NAME, **hub)
        model.name_or_path = config.name_or_path = os.fspath(repo)
        if config.training:
            path = cached_file(repo, _QUESTIONS_NAME, _raise_exceptions_for_missing_entries=False, **hub)
            model.training_questions = set(Path(path).read_text(encoding="utf-8").split()) if path else set()
        return model

    def _attach(self, models: list[PreTrainedModel], tokenizers: list[PreTrainedTokenizerBase]) -> None:
        """Each list holds the backbone's, then any assistant's."""
        config, backbone, self.tokenizer = self.config, models[0], tokenizers[0]
        self.to(input_device(backbone))
        device_map = {name: _device_name(input_device(backbone)) for name, _ in self.named_children()}
        self.assistant = None
        for role, part in zip(self.roles, models, strict=True):
            setattr(self, role, part.requires_grad_(False))
        for layer in backbone.modules():
            # bitsandbytes would repack a 4-bit layer in eval mode for a CPU kernel that passes no gradient.
            if getattr(layer, "support_avx512bf16_for_cpu", False):
                layer.support_avx512bf16_for_cpu = False
        self._prepare_tokenizer()
        config.slot_id = self.tokenizer.convert_tokens_to_ids(prompts.SLOT_TOKEN)
        config.max_position_embeddings = context_length(backbone.config)
        self.reader = QuestionReader(config, *tokenizers, *(part.config for part in models[1:]))

        # The Trainer and pipelines move a model that has no device map to one device.
        for role, part in zip(self.roles, models, strict=True):
            own = getattr(part, "hf_device_map", None) or {"": _device_name(part.device)}
            device_map |= {f"{role}.{name}".rstrip("."): device for name, device in own.items()}
        if len(set(device_map.values())) > 1:
            self.hf_device_map = device_map
        self.eval()

    def _prepare_tokenizer(self) -> None:
        config, layout = self.config, prompts.Layout(**self.config.layout or {})
        sizes, in_reply = (config.num_thoughts, self.num_markers), config.thought_position == "reply"
        prepare_tokenizer(self.tokenizer, config.instruction or "", *sizes, layout, in_reply)

    def train(self, mode: bool = True) -> Self:
        """The language models stay in eval mode, so their dropout stays off."""
        self.training = mode
        for part in self.children():
            if not isinstance(part, PreTrainedModel):
                part.train(mode)
            elif part.training:
                part.eval()
        if mode:
            link_trainer(self)
        return self

    @property
    def dtype(self) -> torch.dtype:
        return self.backbone.dtype

    @property
    def writer(self) -> PreTrainedModel:
        """The language model that reads the prompt and writes the reply."""
        return self.backbone

    def require_whole_backbone(self) -> None:
        if not self.backbone.can_generate():
            raise ValueError('This model was loaded with embeddings_only=True, so it decodes only by engine="vllm".')

    def get_input_embeddings(self) -> nn.Module:
        return self.writer.get_input_embeddings()

    def enable_input_require_grads(self) -> None:
        """Nothing to do: the thoughts already carry gradients into the backbone."""

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        raise ValueError("The backbone is frozen and never stored, so it cannot be resized. The slot needs no row.")

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoModel") -> None:
        """Do nothing: a registered class has its whole source copied into every folder that it saves."""

    def save_pretrained(  # type: ignore[override]
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, **kwargs: Any
    ) -> None:
        """Write the projector, the config, the tokenizer and a model card. No frozen weight is stored."""
        folder = Path(save_directory)
        if folder.is_file():
            raise NotADirectoryError(f"{folder} is a file. Give a folder to save the model in.")
        push = kwargs.pop("push_to_hub", False)
        hub = {name: kwargs.pop(name) for name in ("token", "private", "commit_message", "create_pr") if name in kwargs}
        repo_id = kwargs.pop("repo_id", folder.name)
        link_trainer(self)
        kwargs.pop("max_shard_size", None)  # the format has one weights file
        super().save_pretrained(folder, is_main_process=is_main_process, **kwargs)
        if not is_main_process:
            return
        self._prepare_tokenizer()
        self.tokenizer.save_pretrained(folder)
        if self.training_questions:
            (folder / _QUESTIONS_NAME).write_text("\n".join(sorted(self.training_questions)), encoding="utf-8")
        self._save_extras(folder)
        self.write_card(folder)
        if push:
            self.push_to_hub(repo_id, **hub)

    def _save_extras(self, folder: Path) -> None:
        """Write what a method adds to the folder."""

    def write_card(self, folder: str | os.PathLike[str], repo_id: str | None = None, keep_text: bool = True) -> None:
        """Write or refresh this model's part of `README.md`, and keep what else is there."""
        write_card(Path(folder), self.config, weights_fingerprint(self.state_dict()), repo_id, keep_text)

    def _upload_modified_files(self, working_dir: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        # push_to_hub has just replaced our card with the repo's own or, if it has none, with a blank form.
        self.write_card(working_dir, repo_id, keep_text=file_exists(repo_id, "README.md", token=kwargs.get("token")))
        return super()._upload_modified_files(working_dir, repo_id, *args, **kwargs)


def _read_config(repo: str | os.PathLike[str], hub: dict[str, Any], kwargs: dict[str, Any]) -> SoftCoTConfig:
    """The stored config with the caller's changes. Loading options that AutoModel put in it go back to `kwargs`."""
    config = copy.deepcopy(kwargs.pop("config", None))
    if config is None:
        stored, _ = SoftCoTConfig.get_config_dict(repo, **hub)
        if stored.get("model_type") != SoftCoTConfig.model_type:
            raise ValueError(f"{repo} is not a SoftCoT model: it has no config.json of that type. Train one first.")
        config = SoftCoTConfig(**stored)
    config.update({name: kwargs.pop(name) for name in _SETTINGS if name in kwargs})
    options = {
        "dtype": kwargs.pop("torch_dtype", None) or config.dtype,
        "attn_implementation": config._attn_implementation,
    }
    kwargs |= {name: value for name, value in options.items() if value and kwargs.get(name) is None}
    return SoftCoTConfig(**config.to_diff_dict())  # checks the changes, and drops the loading options


def _width(model: PreTrainedModel) -> int:
    return model.get_input_embeddings().weight.shape[1]


def _check_fit(config: SoftCoTConfig, parts: list[Frozen], models: list[PreTrainedModel]) -> None:
    widths = zip(parts, models, _WIDTHS, strict=False)
    sizes = (
        *((part, "width", _width(model), getattr(config, name)) for part, model, name in widths),
        (parts[0], "vocabulary size", models[0].config.get_text_config().vocab_size, config.vocab_size),
    )
    for part, what, found, expected in sizes:
        if found != expected:
            raise ValueError(
                f"The {part.role} {part.name!r} has {what} {found}, and the projector was trained for {expected}. "
                f"Use {getattr(config, f'{part.role}_name_or_path')!r} or a copy of it, or train a new projector."
            )


def _device_name(device: torch.device) -> str | int:
    return device.index if device.type == "cuda" else str(device)
