"""How a model is put together, loaded, saved and pushed. What it computes is in `modeling_softcot`."""

import os
import warnings
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import nn
from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import GENERATION_CONFIG_NAME

from ..configuration_softcot import SoftCoTConfig
from ..engine import check_embeddings, portable_defaults
from ..engine.int8 import check_int8
from ..projectors import FittedProjector
from ..prompting import texts as prompts
from ..prompting.examples import end_of_turn_id
from ..prompting.reader import QuestionReader, context_length
from ..prompting.template import configure_tokenizer
from ..registry import METHODS, method_class
from ..scoring import check_kind
from ..upstream import AUTO_CLASS_ARGUMENTS, ModelHooks, input_device, keep_4bit_trainable, optional_file
from .card import CARD_NAME, updated_card, write_card
from .config import check_frozen, read_config, record_frozen, stored_source
from .frozen import HUB_OPTIONS, Frozen, Source, find_frozen, load_models
from .hub import TRAINER_METHODS, prepare_repo, push_model
from .model_folder import ASSISTANT_TOKENIZER_FOLDER, QUESTIONS_NAME, finish_saving, saving_to
from .weights import all_finite, keep_frozen_out, read_weights, weights_fingerprint

MODEL_CLASSES: dict[str, Any] = {}  # by method, for those that have a class name of their own


class SoftCoTPreTrainedModel(ModelHooks, PreTrainedModel):
    """Frozen models, a tokenizer that places the slots and a trained `method`, whose weights alone are stored."""

    default_method: ClassVar[str] = "softcot"
    supports_gradient_checkpointing = True
    trainer_methods: ClassVar = TRAINER_METHODS

    config: SoftCoTConfig
    backbone: PreTrainedModel
    assistant: PreTrainedModel  # None, for a method that needs none
    tokenizer: PreTrainedTokenizerBase
    reader: QuestionReader
    quantization: str | None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "default_method" in vars(cls):
            MODEL_CLASSES.setdefault(cls.default_method, cls)

    def __init__(self, config: SoftCoTConfig) -> None:
        """Frozen models that passed through here would have their buffers reset, so `_attach` adds them."""
        if config.hidden_size is None:
            raise ValueError("Build a model with SoftCoTForCausalLM.from_models(...) or .from_pretrained(...).")
        super().__init__(config)
        self.method = method_class(config.method).variant(config)(config)
        self.tuned_keys: set[str] = set()
        self.training_questions: set[str] = set()  # fingerprints, so that evaluation can warn of a leak
        self._as_built: tuple[str, set[str]] | None = None  # the first weights, and the settings left at default
        self._register_parts()
        keep_frozen_out(self)
        self.post_init()

    def __setattr__(self, name: str, value: Any) -> None:
        """Replacing a part, such as `model.projector`, replaces it in the method too."""
        super().__setattr__(name, value)
        if (method := vars(self).get("method")) and name in method.parts:
            setattr(method, name, value)

    @classmethod
    def from_models(
        cls,
        backbone: Source,
        assistant: Source | None = None,
        num_thoughts: int | None = None,
        *,
        method: str | None = None,
        instruction: str | None = None,
        system_prompt: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        prompt_date: str | None = None,
        kind: str | None = None,
        labels: list[str] | None = None,
        quantization: str | None = None,
        embeddings_only: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Build an untrained model.

        Args:
            backbone: The model that writes the reply: a Hub id, a folder or a loaded causal language model.
            assistant: The model that reads the question, given in the same way. For `softcot` it may be an encoder.
                Methods without one ignore it.
            num_thoughts: The number of thoughts in a prompt. Default: 4, and 6 for Coconut. The `probes` projector
                sets it from the training rows.
            method: `softcot` (the default), `softcot++`, `prompt-tuning`, `lora` or `coconut`.
            instruction: What the backbone reads before the question. Default: nothing.
            system_prompt: The system message of every chat that has none of its own.
            chat_template_kwargs: Default variables of the chat template, such as `{"enable_thinking": False}`.
            prompt_date: The date, as YYYY-MM-DD, for chat templates that write today's. Default: 2026-01-01.
            kind: The kind of answer that `solve` looks for. Default: `number`, until training sets it from the data.
            labels: The closed set of answers, for the kind `label`. Default: training sets it from the data.
            quantization: `int8` runs the frozen models in int8 on a CPU, wherever they need no gradients.
            embeddings_only: Leave out the backbone's layers, for decoding on a vLLM server.
            **kwargs: The method's own settings, such as `placeholder` or `lora_rank`. Also loading options, such as
                `dtype`, `device_map`, `quantization_config` and `token`, which apply to both frozen models. Options
                for one of them, and `revision`, `subfolder` and `trust_remote_code`, go in `backbone_kwargs` or
                `assistant_kwargs`.

        Returns:
            The model, in eval mode.
        """
        _check_quantization(quantization)
        chosen = method_class(method or cls.default_method)
        if assistant is None and "assistant" in chosen.roles:
            raise ValueError(f"{chosen.name} needs an assistant.")
        kwargs["num_thoughts"] = num_thoughts
        names = dict.fromkeys(name for other in METHODS.values() for name in other.settings)
        given = {name: value for name in names if (value := kwargs.pop(name, None)) is not None}
        if unused := [name for name in given if name not in chosen.settings]:
            warnings.warn(f"{chosen.name} has no use for {', '.join(unused)}.", stacklevel=2)
        settings = {"num_thoughts": 0} | {name: given.get(name, own.default) for name, own in chosen.settings.items()}
        shared = {"system_prompt": system_prompt, "chat_template_kwargs": chat_template_kwargs, "labels": labels}
        shared |= {"prompt_date": prompt_date, "kind": kind or ("label" if labels else None)}
        settings |= {name: value for name, value in shared.items() if value is not None}
        config = SoftCoTConfig(method=chosen.name, instruction=instruction or prompts.INSTRUCTION, **settings)
        chosen.check_config(config)
        check_kind(config.kind)

        sources = zip(chosen.roles, (backbone, assistant), strict=False)
        frozen = find_frozen({role: (source, {}) for role, source in sources}, kwargs)
        tokenizer, free = frozen[0].tokenizer(), set(chosen.settings) - given.keys()
        if frozen[1:] and frozen[1].is_encoder:
            config.update({name: value for name, value in chosen.encoder_settings.items() if name in free})
            free -= chosen.encoder_settings.keys()
        only_embeddings = embeddings_only and not chosen.tunes_backbone
        models = load_models(frozen, only_embeddings, chosen.variant(config).takes_encoder)
        record_frozen(config, frozen, models)
        model = cls._class_for(chosen.name)(config)
        model._attach(frozen, models, tokenizer, quantization)
        model._adopt_generation_config()
        model._calibrate(free)
        config.name_or_path = config.backbone_name_or_path or ""
        return model

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        backbone: Source | None = None,
        assistant: Source | None = None,
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        quantization: str | None = None,
        embeddings_only: bool = False,
        generation_config: GenerationConfig | None = None,
        allow_other_weights: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Load a trained model and the frozen models that it names.

        Args:
            pretrained_model_name_or_path: A model folder or a Hub id.
            backbone: A copy of its backbone, to use in place of the named one. Saving again keeps the original name.
            assistant: A copy of its assistant.
            revision: The branch, tag or commit of the trained model's repo.
            subfolder: The folder in that repo that holds the trained model.
            quantization: `int8` runs the frozen models in int8 on a CPU, wherever they need no gradients.
            embeddings_only: Leave out the backbone's layers, for decoding on a vLLM server.
            generation_config: To use in place of the stored one.
            allow_other_weights: Take a backbone or an assistant whose weights are not those that were trained with,
                such as a fine-tuned copy. Measure the result before you rely on it.
            **kwargs: Loading options as for `from_models`, and changes to how the model is prompted, such as
                `instruction`, `system_prompt`, `chat_template_kwargs` or `num_thoughts`.

        Returns:
            The model, in eval mode.
        """
        _check_quantization(quantization)
        repo = os.path.expanduser(pretrained_model_name_or_path)
        for name in AUTO_CLASS_ARGUMENTS:
            kwargs.pop(name, None)
        hub = {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs}
        hub |= {"revision": revision, "subfolder": subfolder or ""}
        finish_saving(Path(repo, subfolder or ""))
        config = read_config(repo, hub, kwargs)
        chosen = method_class(config.method)
        chosen.check_config(config)
        weights = read_weights(repo, hub)

        overrides = zip(chosen.roles, (backbone, assistant), strict=False)
        frozen = find_frozen({role: stored_source(config, role, override) for role, override in overrides}, kwargs)
        only_embeddings = embeddings_only and not chosen.tunes_backbone
        models = load_models(frozen, only_embeddings, chosen.variant(config).takes_encoder)
        check_frozen(config, frozen, models, allow_other_weights)
        if config.stores_assistant_tokenizer and frozen[1].given_tokenizer is None:
            place = hub | {"subfolder": Path(subfolder or "", ASSISTANT_TOKENIZER_FOLDER).as_posix()}
            frozen[1].given_tokenizer = AutoTokenizer.from_pretrained(repo, trust_remote_code=False, **place)
        if optional_file(repo, "tokenizer_config.json", **hub):
            tokenizer = AutoTokenizer.from_pretrained(repo, trust_remote_code=False, **hub)
        else:  # it was pushed without one
            tokenizer = frozen[0].tokenizer()
        model = cls._class_for(config.method)(config)
        model._attach(frozen, models, tokenizer, quantization)
        if isinstance(projector := getattr(model, "projector", None), FittedProjector) and "projector.bias" in weights:
            projector.resize(len(weights["projector.bias"]))  # it keeps its slots, whatever the number of thoughts
        model.load_state_dict(weights)
        model.generation_config = generation_config or GenerationConfig.from_pretrained(
            repo, GENERATION_CONFIG_NAME, **hub
        )
        model.name_or_path = config.name_or_path = repo
        if config.training and (path := optional_file(repo, QUESTIONS_NAME, **hub)):
            model.training_questions = set(Path(path).read_text(encoding="utf-8").split())
        return model

    def save_pretrained(  # type: ignore[override]
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """Write the trained weights, the config, the tokenizer and a model card. A failed save changes no file.

        Args:
            save_directory: The folder. Text that its `README.md` has outside our marked parts is kept.
            is_main_process: Other processes write nothing.
            push_to_hub: Also push the model, to `repo_id` or else to a repo with the folder's name.
            **kwargs: `repo_id`, `token`, `private`, `commit_message` and `create_pr` for the push. Others are as in
                transformers.
        """
        folder = Path(save_directory).expanduser()
        hub = {name: kwargs.pop(name) for name in ("token", "private", "commit_message", "create_pr") if name in kwargs}
        repo_id = kwargs.pop("repo_id", folder.name)
        kwargs.pop("max_shard_size", None)  # the format has one weights file
        if is_main_process:
            self._save(folder, **kwargs)
            if push_to_hub:
                self.push_to_hub(repo_id, **hub)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        commit_message: str | None = None,
        commit_description: str | None = None,
        private: bool | None = None,
        token: bool | str | None = None,
        revision: str | None = None,
        create_pr: bool = False,
        max_shard_size: int | str | None = None,
        tags: list[str] | None = None,
        card: str | os.PathLike[str] | None = None,
    ) -> Any:
        """Upload the model's files, without local paths or the hashes of the training questions.

        Args:
            repo_id: The repo, which is created if need be.
            commit_message: The commit's subject.
            commit_description: The commit's body.
            private: Whether the repo must be private. Default: only if the model stores JSON values from its rows.
            token: A token that may write. Default: the one from `hf auth login`.
            revision: The branch to push to.
            create_pr: Open a pull request in place of committing.
            max_shard_size: Ignored, because the format has one weights file.
            tags: More tags for the model card.
            card: A `README.md` whose own text the pushed card keeps, beside that of the repo's.

        Returns:
            The commit's `CommitInfo`.
        """
        return push_model(
            lambda folder: self._save(folder, tags or ()),
            self.weights_fingerprint(),
            prepare_repo(self.config, repo_id, private, token, create_pr),
            token=token,
            revision=revision,
            card=Path(card) if card else None,
            commit_message=commit_message or "Upload model",
            commit_description=commit_description,
            create_pr=create_pr,
        )

    def write_card(self, folder: str | os.PathLike[str], repo_id: str | None = None, keep_text: bool = True) -> None:
        """Write or refresh this model's part of `README.md`.

        Args:
            folder: The model's folder.
            repo_id: The name that the card's example loads. Default: the folder.
            keep_text: Whether to keep the text outside our marked parts.
        """
        write_card(Path(folder), self.config, self.weights_fingerprint(), repo_id, keep_text)

    def weights_fingerprint(self) -> str:
        """A short hash of the trained weights."""
        return weights_fingerprint(self.state_dict())

    @property
    def is_as_built(self) -> bool:
        """Whether the model still has the weights that `from_models` gave it."""
        return self._as_built is not None and self._as_built[0] == self.weights_fingerprint()

    @property
    def open_settings(self) -> set[str]:
        """The settings that `change_defaults` can still change."""
        return self._as_built[1] if self._as_built and self.is_as_built else set()

    def change_defaults(self, **settings: Any) -> list[str]:
        """Rebuild an untrained model with `settings`, except for those that `from_models` was given.

        Args:
            **settings: Settings of the model's method.

        Returns:
            The names of the settings that it is too late to change, because the model was loaded or has changed.
        """
        changes = {name: value for name, value in settings.items() if getattr(self.config, name) != value}
        if not changes:
            return []
        if self._as_built is None or self._as_built[0] != self.weights_fingerprint():
            return [name for name in changes if self._as_built is None or name in self._as_built[1]]
        if changes := {name: value for name, value in changes.items() if name in self._as_built[1]}:
            self.config.update(changes)
            self.method = method_class(self.config.method).variant(self.config)(self.config)
            self._connect(self.reader.assistant_tokenizer)
            self.eval()._calibrate(self._as_built[1])
        return []

    def train(self, mode: bool = True) -> Self:
        """Set training mode. The language models stay in eval mode, so their dropout stays off."""
        self.training = mode
        for part in self.children():
            if not isinstance(part, PreTrainedModel):
                part.train(mode)
            elif part.training:
                part.eval()
        return self

    @property
    def dtype(self) -> torch.dtype:
        return self.backbone.dtype

    def get_input_embeddings(self) -> nn.Module:
        return self.method.language_model.get_input_embeddings()

    def enable_input_require_grads(self) -> None:
        """Nothing to do: the thoughts already carry gradients into the backbone."""

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("The backbone is frozen and never stored, so it cannot be resized. The slot needs no row.")

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoModel") -> None:
        """Do nothing: a registered class has its whole source copied into every folder that it saves."""

    @classmethod
    def _class_for(cls, method: str) -> Any:
        wanted = MODEL_CLASSES.get(method, MODEL_CLASSES["softcot"])
        return cls if cls.default_method == wanted.default_method else wanted

    def _register_parts(self) -> None:
        for name, module in self.method.modules().items():
            self.add_module(name, module)

    def _attach(
        self,
        frozen: list[Frozen],
        models: list[PreTrainedModel],
        tokenizer: PreTrainedTokenizerBase,
        quantization: str | None,
    ) -> None:
        """Each list holds the backbone's, then any assistant's."""
        self.quantization = quantization
        for model in models if quantization else ():
            check_int8(model)
        self.frozen, self.tokenizer, self.assistant = {part.role: part for part in frozen}, tokenizer, None
        device_map = dict.fromkeys(self.method.modules(), _device_name(input_device(models[0])))
        for role, model in zip(self.frozen, models, strict=True):
            setattr(self, role, model.requires_grad_(False))
            own = getattr(model, "hf_device_map", None) or {"": _device_name(model.device)}
            device_map |= {f"{role}.{name}".rstrip("."): device for name, device in own.items()}
        if len(set(device_map.values())) > 1:  # or the Trainer and pipelines would move everything to one device
            self.hf_device_map = device_map
        for name in ("is_loaded_in_4bit", "is_loaded_in_8bit"):  # the Trainer and accelerate look for these
            setattr(self, name, any(getattr(model, name, False) for model in models))
        keep_4bit_trainable(self)
        self.eval()
        if self.backbone.can_generate():
            check_embeddings(self.backbone)
        self.config.max_position_embeddings = context_length(self.backbone.config)
        self._connect(frozen[1].tokenizer() if frozen[1:] else None)
        self.config.stores_assistant_tokenizer = any(part.given_tokenizer is not None for part in frozen[1:])
        self.eval()

    def _connect(self, assistant_tokenizer: PreTrainedTokenizerBase | None) -> None:
        """Join the method, the tokenizers and the frozen models, as the config says."""
        config, method = self.config, self.method
        escaped = configure_tokenizer(self.tokenizer, config, method.num_markers)
        config.slot_id = self.tokenizer.convert_tokens_to_ids(prompts.SLOT_TOKEN)
        assistant_config = getattr(self.assistant, "config", None)
        self.reader = QuestionReader(config, self.tokenizer, assistant_tokenizer, assistant_config, escaped)
        for module in method.modules().values():
            module.to(input_device(self.backbone))
        method.quantization = self.quantization
        method.attach(self.reader, self.backbone, self.assistant)
        self._register_parts()
        trained = (name for name, weight in self.named_parameters() if weight.requires_grad)
        self.tuned_keys = {name for name in trained if name.startswith("tuned.")}

    def _calibrate(self, left_at_default: set[str]) -> None:
        self.method.calibrate()
        self._as_built = self.weights_fingerprint(), left_at_default

    def _adopt_generation_config(self) -> None:
        """The backbone's, as far as every engine applies it, with the chat template's end of turn as an end token."""
        own = getattr(self.backbone, "generation_config", None) or self.frozen["backbone"].generation_config()
        generation = portable_defaults(own)
        ends = generation.eos_token_id
        ends = list(dict.fromkeys([*([ends] if isinstance(ends, int) else ends or ()), end_of_turn_id(self.tokenizer)]))
        self.config.eos_token_id = generation.eos_token_id = ends if len(ends) > 1 else ends[0]
        self.config.pad_token_id = generation.pad_token_id = self.tokenizer.pad_token_id
        self.config.bos_token_id = generation.bos_token_id
        self.generation_config = generation

    def _save(self, folder: Path, tags: Any = (), **kwargs: Any) -> None:
        if not all_finite(self.state_dict().values()):
            raise ValueError(
                "The trained weights hold NaN or infinity, so they were not saved. Training has diverged: go back to "
                "an earlier checkpoint, and lower the learning rate."
            )
        with saving_to(folder) as staging:
            card = updated_card(folder, self.config, self.weights_fingerprint(), str(folder), tags=tags)
            (staging / CARD_NAME).write_text(card, encoding="utf-8")
            super().save_pretrained(staging, **kwargs)
            configure_tokenizer(self.tokenizer, self.config, self.method.num_markers)
            self.tokenizer.save_pretrained(staging)
            if self.config.stores_assistant_tokenizer:
                self.reader.assistant_tokenizer.save_pretrained(staging / ASSISTANT_TOKENIZER_FOLDER)
            if self.training_questions:
                (staging / QUESTIONS_NAME).write_text("\n".join(sorted(self.training_questions)), encoding="utf-8")
            self.method.save_extra_files(staging)


def _check_quantization(quantization: str | None) -> None:
    if quantization not in (None, "int8"):
        raise ValueError(
            f"quantization must be 'int8' or None, not {quantization!r}. For bitsandbytes, pass `quantization_config`."
        )


def _device_name(device: torch.device) -> str | int:
    return device.index if device.type == "cuda" else str(device)
