"""How a SoftCoT model is put together, saved, pushed and loaded. The method itself is in `modeling_softcot`."""

import copy
import os
from pathlib import Path
from typing import Any, Self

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
from ..projector import build_projector
from .frozen import HUB_OPTIONS, Frozen, Source, find_frozen, load_models
from .trainer_link import link_trainer
from .weights import keep_frozen_out, read_weights, weights_fingerprint

_QUESTIONS_NAME = "training_questions.txt"
_SETTINGS = ("instruction", "assistant_instruction", "placeholder", "kind", "projector_init")
# What the Auto classes, pipelines and lm-eval pass to every model, and this one has no use for.
_PLUMBING = (
    *("_from_auto", "_from_pipeline", "_commit_hash", "adapter_kwargs", "code_revision", "name_or_path"),
    *("trust_remote_code", "gguf_file", "low_cpu_mem_usage", "use_safetensors", "weights_only"),
)


class SoftCoTPreTrainedModel(PreTrainedModel):
    config: SoftCoTConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = True

    backbone: PreTrainedModel
    assistant: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    reader: QuestionReader

    def __init__(self, config: SoftCoTConfig) -> None:
        """Build the projector alone: frozen models that passed through here would have their buffers reset."""
        if config.assistant_hidden_size is None or config.hidden_size is None:
            raise ValueError("Build a model with SoftCoTForCausalLM.from_models(...) or .from_pretrained(...).")
        super().__init__(config)
        self.projector = build_projector(config.projector_init, config.assistant_hidden_size, config.hidden_size)
        self.training_questions: set[str] = set()  # fingerprints, so that evaluation can warn of a leak
        self.add_model_tags(list(TAGS))
        keep_frozen_out(self)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """The projector initialises itself."""

    def _calibrate(self) -> None:
        """Fit a new projector's units to the two models."""
        raise NotImplementedError

    @classmethod
    def from_models(cls, backbone: Source, assistant: Source, num_thoughts: int = 4, **kwargs: Any) -> Self:
        """An untrained projector between two models, given as Hub ids, folders or loaded models.

        `kwargs` holds config fields (`instruction`, `assistant_instruction`, `placeholder`, `kind`, `projector_init`)
        and loading options (`dtype`, `device_map`, `quantization_config`, `attn_implementation`, `token`), for both
        models or, inside `backbone_kwargs` and `assistant_kwargs`, for one.
        """
        defaults = {
            "instruction": prompts.INSTRUCTION,
            "assistant_instruction": prompts.ASSISTANT_INSTRUCTION,
            "placeholder": prompts.PLACEHOLDER,
        }
        given = {name: value for name in _SETTINGS if (value := kwargs.pop(name, None)) is not None}
        config = SoftCoTConfig(num_thoughts=num_thoughts, **defaults | given)
        check_kind(config.kind)
        embeddings_only = kwargs.pop("embeddings_only", False)
        parts = find_frozen({"backbone": backbone, "assistant": assistant}, {}, kwargs)
        for part in parts:
            setattr(config, f"{part.role}_name_or_path", part.name)
            setattr(config, f"{part.role}_revision", part.revision)
        tokenizer = parts[0].tokenizer()
        models = load_models(parts, embeddings_only)
        config.hidden_size, config.assistant_hidden_size = (_width(model) for model in models)
        config.vocab_size = models[0].config.get_text_config().vocab_size

        model = cls(config)
        model._attach(models[0], models[1], tokenizer, parts[1].tokenizer())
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
        weights = read_weights(repo, hub)

        sources: dict[str, Source] = {}
        revisions = {}
        for role, override in (("backbone", backbone), ("assistant", assistant)):
            sources[role] = getattr(config, f"{role}_name_or_path") if override is None else override
            if sources[role] is None:
                raise ValueError(f"{repo} does not name its {role}, which was built in memory. Pass `{role}=...`.")
            if override is None or override == getattr(config, f"{role}_name_or_path"):
                revisions[role] = getattr(config, f"{role}_revision")
        embeddings_only = kwargs.pop("embeddings_only", False)
        generation = kwargs.pop("generation_config", None)
        parts = find_frozen(sources, revisions, kwargs)
        models = load_models(parts, embeddings_only)
        _check_fit(config, parts, models)

        model = cls(config)
        model.load_state_dict(weights)
        tokenizer = AutoTokenizer.from_pretrained(repo, trust_remote_code=False, **hub)
        model._attach(models[0], models[1], tokenizer, parts[1].tokenizer())
        model.generation_config = generation or GenerationConfig.from_pretrained(repo, GENERATION_CONFIG_NAME, **hub)
        model.name_or_path = config.name_or_path = os.fspath(repo)
        if config.training:
            path = cached_file(repo, _QUESTIONS_NAME, _raise_exceptions_for_missing_entries=False, **hub)
            model.training_questions = set(Path(path).read_text(encoding="utf-8").split()) if path else set()
        return model

    def _attach(
        self,
        backbone: PreTrainedModel,
        assistant: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        assistant_tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        config = self.config
        self.backbone, self.assistant = backbone.requires_grad_(False), assistant.requires_grad_(False)
        for layer in backbone.modules():
            # bitsandbytes would repack a 4-bit layer in eval mode for a CPU kernel that passes no gradient.
            if getattr(layer, "support_avx512bf16_for_cpu", False):
                layer.support_avx512bf16_for_cpu = False
        prepare_tokenizer(tokenizer, config.instruction or "", config.num_thoughts)
        config.slot_id = tokenizer.convert_tokens_to_ids(prompts.SLOT_TOKEN)
        config.max_position_embeddings = context_length(backbone.config)
        self.tokenizer = tokenizer
        self.reader = QuestionReader(config, tokenizer, assistant_tokenizer, assistant.config)
        self.projector.to(input_device(backbone))

        # The Trainer and pipelines move a model that has no device map to one device.
        device_map = {"projector": _device_name(self.projector.weight.device)}
        for role, part in (("backbone", backbone), ("assistant", assistant)):
            own = getattr(part, "hf_device_map", None) or {"": _device_name(part.device)}
            device_map |= {f"{role}.{name}".rstrip("."): device for name, device in own.items()}
        if len(set(device_map.values())) > 1:
            self.hf_device_map = device_map
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """The frozen models stay in eval mode, so their dropout stays off."""
        self.training = mode
        self.projector.train(mode)
        for part in (self.backbone, self.assistant):
            if part.training:
                part.eval()
        if mode:
            link_trainer(self)
        return self

    @property
    def dtype(self) -> torch.dtype:
        return self.backbone.dtype

    def require_whole_backbone(self) -> None:
        if not self.backbone.can_generate():
            raise ValueError('This model was loaded with embeddings_only=True, so it decodes only by engine="vllm".')

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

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
        prepare_tokenizer(self.tokenizer, self.config.instruction or "", self.config.num_thoughts)
        self.tokenizer.save_pretrained(folder)
        if self.training_questions:
            (folder / _QUESTIONS_NAME).write_text("\n".join(sorted(self.training_questions)), encoding="utf-8")
        self.write_card(folder)
        if push:
            self.push_to_hub(repo_id, **hub)

    def write_card(self, folder: str | os.PathLike[str], repo_id: str | None = None, keep_text: bool = True) -> None:
        """Write or refresh this model's part of `README.md`, and keep what else is there."""
        write_card(Path(folder), self.config, weights_fingerprint(self.projector.state_dict()), repo_id, keep_text)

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
    config.update({name: kwargs.pop(name) for name in (*_SETTINGS, "num_thoughts") if name in kwargs})
    options = {
        "dtype": kwargs.pop("torch_dtype", None) or config.dtype,
        "attn_implementation": config._attn_implementation,
    }
    kwargs |= {name: value for name, value in options.items() if value and kwargs.get(name) is None}
    return SoftCoTConfig(**config.to_diff_dict())  # checks the changes, and drops the loading options


def _width(model: PreTrainedModel) -> int:
    return model.get_input_embeddings().weight.shape[1]


def _check_fit(config: SoftCoTConfig, parts: list[Frozen], models: list[PreTrainedModel]) -> None:
    sizes = (
        (parts[0], "width", _width(models[0]), config.hidden_size),
        (parts[1], "width", _width(models[1]), config.assistant_hidden_size),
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
