"""How a model is put together, loaded, saved and pushed. What it computes is in `modeling_softcot`."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import GENERATION_CONFIG_NAME

from ..configuration_softcot import SoftCoTConfig
from ..engine import check_embeddings, portable_defaults
from ..engine.int8 import check_int8
from ..engine.loss import after_head
from ..engine.voting import Verifier
from ..methods import METHODS, method_class
from ..methods.interface import FrozenModels, Method, set_training_mode
from ..methods.probes.projector import PROBES_SETTINGS
from ..prompting.examples import end_of_turn_id
from ..prompting.reader import QuestionReader, context_length
from ..prompting.template import configure_tokenizer, decode
from ..prompting.texts import SLOT_TOKEN
from ..scoring import check_kind
from ..upstream import AUTO_CLASS_ARGUMENTS, ModelHooks, input_device, keep_4bit_trainable, optional_file
from .card import CARD_NAME, updated_card, write_card
from .config import check_frozen, read_config, record_frozen, stored_source
from .frozen import HUB_OPTIONS, Frozen, Source, find_frozen, load_models
from .hub import TRAINER_METHODS, prepare_repo, push_model
from .migrations import upgrade_model
from .model_folder import (
    ASSISTANT_TOKENIZER_FOLDER,
    QUESTIONS_NAME,
    VERIFIER_NAME,
    all_finite,
    finish_saving,
    load_trained_weights,
    read_verifier,
    read_weights,
    saving_to,
    weights_fingerprint,
)
from .other_trainers import SKETCHED_KINDS, Body, give_reference, ignore_slots

MODEL_CLASSES: dict[str, Any] = {}  # by method, for those that have a class name of their own


class SoftCoTPreTrainedModel(ModelHooks, PreTrainedModel):
    """Frozen models, a tokenizer that places the slots and a trained `method`, whose weights alone are stored."""

    default_method: ClassVar[str] = "softcot"
    supports_gradient_checkpointing = True
    trainer_methods: ClassVar = TRAINER_METHODS
    before_trainer_runs = staticmethod(give_reference)

    config: SoftCoTConfig
    backbone: PreTrainedModel
    assistant: PreTrainedModel  # None, for a method that needs none
    tokenizer: PreTrainedTokenizerBase
    method: Method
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
        self.is_untrained = False  # true from `from_models` until something is fitted, learned or loaded
        self.given_settings: set[str] = set()  # those of its method's settings, and `instruction`, that the user chose
        self.training_questions: set[str] = set()  # hashes, so that evaluation can warn of a leak
        self._recorded_weights: str | None = None  # the fingerprint of the weights that `config.training` describes
        self._verifier: tuple[Verifier, str] | None = None  # with the fingerprint of the weights that it was fitted to
        self.needs_no_probes = False  # whether it is known that an encoder's replies have nothing to sketch
        self.post_init()
        self.register_forward_pre_hook(ignore_slots, with_kwargs=True)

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
            instruction: What the backbone reads before the question. Default: nothing, until the recipe `grpo` chooses
                one.
            system_prompt: The system message of every chat that has none of its own.
            chat_template_kwargs: Default variables of the chat template, such as `{"enable_thinking": False}`.
            prompt_date: The date, as YYYY-MM-DD, for chat templates that write today's. Default: 2026-01-01.
            kind: The kind of answer that `solve` looks for. Default: `number`, until training sets it from the data.
            labels: The closed set of answers, for the kind `label`. Default: training sets it from the data.
            quantization: `int8` runs the frozen models in int8 on a CPU, wherever they need no gradients.
            embeddings_only: Leave out the backbone's layers, for decoding on a vLLM server.
            **kwargs: The method's own settings, such as `tune_frame` or `lora_rank`. Also loading options, such as
                `dtype`, `device_map`, `quantization_config` and `token`, which apply to both frozen models. Options
                for one of them, and `revision`, `subfolder` and `trust_remote_code`, go in `backbone_kwargs` or
                `assistant_kwargs`.

        Returns:
            The model, in eval mode. It works as it is, with defaults for the settings that were not given.
            `train_projector` and `fit_probes` choose those from the data, which starts its weights afresh.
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
        if "thought_words" in given and "projector_init" in chosen.settings:
            given.setdefault("projector_init", "fitted")  # whose slots can each start as a word of their own
        settings = {"num_thoughts": 0} | {name: given.get(name, own.default) for name, own in chosen.settings.items()}
        shared = {"system_prompt": system_prompt, "chat_template_kwargs": chat_template_kwargs, "labels": labels}
        shared |= {"prompt_date": prompt_date, "kind": kind or ("label" if labels else None)}
        settings |= {name: value for name, value in shared.items() if value is not None}
        config = SoftCoTConfig(method=chosen.name, instruction=instruction or "", **settings)
        chosen.check_config(config)
        check_kind(config.kind)

        sources = zip(chosen.roles, (backbone, assistant), strict=False)
        frozen = find_frozen({role: (source, {}) for role, source in sources}, kwargs)
        if frozen[1:] and frozen[1].is_encoder and "sketch_fields" in chosen.settings:
            config.update(given := PROBES_SETTINGS | given)
            config.update(frozen[1].sentence_settings())
        tokenizer, models = frozen[0].tokenizer(), _load(frozen, config, embeddings_only)
        record_frozen(config, frozen, models)
        config.name_or_path = config.backbone_name_or_path or ""
        model = cls._class_for(chosen.name)(config)
        model._attach(frozen, models, tokenizer, quantization)
        model._adopt_generation_config()
        model.method.calibrate()
        model.is_untrained, model.given_settings = True, {*given, *([] if instruction is None else ["instruction"])}
        model.needs_no_probes = kind not in (None, *SKETCHED_KINDS)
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
        given, has_kind = kwargs.keys() & {"num_thoughts"}, "kind" in kwargs
        config = read_config(repo, hub, kwargs)
        chosen = method_class(config.method)
        chosen.check_config(config)
        weights = read_weights(repo, hub)
        upgrade_model(config, weights)

        overrides = zip(chosen.roles, (backbone, assistant), strict=False)
        frozen = find_frozen({role: stored_source(config, role, override) for role, override in overrides}, kwargs)
        models = _load(frozen, config, embeddings_only)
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
        model.load_state_dict(weights)
        model.generation_config = generation_config or GenerationConfig.from_pretrained(
            repo, GENERATION_CONFIG_NAME, **hub
        )
        model.name_or_path = config.name_or_path = repo
        model.given_settings = given
        model.needs_no_probes = bool(config.training) or (
            config.kind not in SKETCHED_KINDS and (has_kind or config.kind != "number")
        )
        model.record_training(config.training)
        model._verifier = read_verifier(repo, hub)
        if path := optional_file(repo, QUESTIONS_NAME, **hub):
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
        self._drop_outdated_record()
        write_card(Path(folder), self.config, self.weights_fingerprint(), repo_id, keep_text)

    def weights_fingerprint(self) -> str:
        """A short hash of the trained weights."""
        return weights_fingerprint(self.state_dict())

    def record_training(self, facts: dict[str, Any] | None) -> None:
        """Describe the present weights in `config.training`. A save drops the record once they have changed."""
        self.config.training, self._recorded_weights = facts, self.weights_fingerprint()

    @property
    def verifier(self) -> Verifier | None:
        """What weights the votes, if `fit_verifier` or training made one. It lapses once the weights have changed."""
        return self._verifier[0] if self._verifier and self._verifier[1] == self.weights_fingerprint() else None

    @verifier.setter
    def verifier(self, verifier: Verifier | None) -> None:
        self._verifier = (verifier, self.weights_fingerprint()) if verifier else None

    @property
    def open_settings(self) -> set[str]:
        """The settings that training may still choose: those of its method, and the instruction."""
        return {*self.method.settings, "instruction"} - self.given_settings if self.is_untrained else set()

    def fill_in(self, **settings: Any) -> None:
        """Take those of `settings` that are open. If any differs from its default, the method starts afresh."""
        changes = {name: settings[name] for name in self.open_settings & settings.keys()}
        if any(getattr(self.config, name) != value for name, value in changes.items()):
            self.config.update(changes | {"projector_slots": None})
            self._build_method(self.reader.assistant_tokenizer)
            self.method.calibrate()

    def add_thoughts(self, count: int) -> None:
        """Have at least `count` thoughts from now on, unless their number was given."""
        if "num_thoughts" not in self.given_settings:
            self.config.num_thoughts = max(self.config.num_thoughts, count)
            configure_tokenizer(self.tokenizer, self.config, self.method.num_markers)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The method's weights. The frozen models are never stored."""
        return self.method.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False) -> Any:
        frame, ids = self.method.frame, state_dict.get("frame.ids")
        if frame and ids is not None and ids.tolist() != frame.ids.tolist():
            raise ValueError(
                f"These weights tune the text {decode(self.tokenizer, ids.tolist())!r:.400} before the question, and "
                "this model's prompt has another. Leave its instruction, system prompt, template variables and date "
                "as they were in training. A chat may still bring a system prompt of its own."
            )
        result = load_trained_weights(self.method, state_dict, strict, assign)
        self.is_untrained = False
        return result

    def train(self, mode: bool = True) -> Self:
        """Set training mode. The frozen models stay in eval mode, so their dropout stays off."""
        return set_training_mode(self, mode)

    @property
    def projector(self) -> Any:
        return self.method.projector

    @property
    def dtype(self) -> torch.dtype:
        return self.backbone.dtype

    def get_input_embeddings(self) -> nn.Module:
        return self.method.language_model.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module | None:
        return self.method.language_model.get_output_embeddings() if hasattr(self, "method") else None

    @property
    def base_model(self) -> nn.Module:
        """The model without its head."""
        return Body(self) if hasattr(self, "method") else self

    def print_trainable_parameters(self) -> None:
        """Print how many of the weights are trained, as peft does."""
        trained, total = (self.num_parameters(only_trainable=only) for only in (True, False))
        print(f"trainable params: {trained:,} || all params: {total:,} || trainable%: {100 * trained / total:.4f}")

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

    def _attach(
        self,
        frozen: list[Frozen],
        models: list[PreTrainedModel],
        tokenizer: PreTrainedTokenizerBase,
        quantization: str | None,
    ) -> None:
        """Add the frozen models and build the method. In each list, the backbone comes first."""
        self.quantization = quantization
        for model in models if quantization else ():
            check_int8(model)
        self.frozen, self.tokenizer, self.assistant = {part.role: part for part in frozen}, tokenizer, None
        device_map = {"method": _device_name(input_device(models[0]))}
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
        self.config.update(after_head(self.backbone))
        self._build_method(frozen[1].tokenizer() if frozen[1:] else None)
        self.config.stores_assistant_tokenizer = any(part.given_tokenizer is not None for part in frozen[1:])

    def _build_method(self, assistant_tokenizer: PreTrainedTokenizerBase | None) -> None:
        """Make the method and the chat template that the config describes."""
        config, chosen = self.config, method_class(self.config.method)
        escaped = configure_tokenizer(self.tokenizer, config, chosen.num_markers)
        config.slot_id = self.tokenizer.convert_tokens_to_ids(SLOT_TOKEN)
        assistant_config = getattr(self.assistant, "config", None)
        self.reader = QuestionReader(config, self.tokenizer, assistant_tokenizer, assistant_config, escaped)
        self.method = chosen(config, FrozenModels(self.backbone, self.assistant, self.reader, self.quantization))
        for part in self.method.children():
            if not isinstance(part, PreTrainedModel):  # a tuned copy lies where the backbone does
                part.to(input_device(self.backbone))
        self.eval()

    def _drop_outdated_record(self) -> None:
        if self._recorded_weights not in (None, self.weights_fingerprint()):
            self.record_training(None)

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
        self._drop_outdated_record()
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
            if verifier := self.verifier:
                save_file(vars(verifier), staging / VERIFIER_NAME, {"weights": self.weights_fingerprint()})
            self.method.save_extra_files(staging)


def _load(frozen: list[Frozen], config: SoftCoTConfig, embeddings_only: bool) -> list[PreTrainedModel]:
    needs_layers = method_class(config.method).tunes_backbone
    return load_models(frozen, embeddings_only and not needs_layers, takes_encoder=config.projector_init == "probes")


def _check_quantization(quantization: str | None) -> None:
    if quantization not in (None, "int8"):
        raise ValueError(
            f"quantization must be 'int8' or None, not {quantization!r}. For bitsandbytes, pass `quantization_config`."
        )


def _device_name(device: torch.device) -> str | int:
    return device.index if device.type == "cuda" else str(device)
