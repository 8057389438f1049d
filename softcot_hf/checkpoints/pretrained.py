"""The model's base class: what transformers expects of it, and the ways to build, load, save and push it."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..configuration_softcot import SoftCoTConfig
from ..data.tokenizing import example_settings
from ..engine.voting import Verifier
from ..methods import method_class, method_of, settings_of
from ..methods.interface import FrozenModels, Method, set_training_mode
from ..methods.prompt_tuning import PromptTuning
from ..prompting.layout import PromptLayout
from ..prompting.reader import QuestionReader
from ..upstream import input_device
from ..utils.storage import write_atomically
from .building import example_rows, new_model, stored_model
from .card import CARD_NAME, updated_card
from .frozen import Frozen, Source
from .hooks import Body, excuse_parts, ignore_slots, load_own_keys
from .hub import prepare_repo, push_model
from .model_folder import load_trained_weights, weights_fingerprint
from .saving import built_weights, method_settings, save_model

MODEL_CLASSES: dict[str, Any] = {}  # by method, for those that have a class name of their own


class SoftCoTPreTrainedModel(PreTrainedModel):
    """Frozen models, a tokenizer that places the slots and a trained `method`, whose weights alone are stored."""

    default_method: ClassVar[str] = "softcot"
    supports_gradient_checkpointing = accepts_loss_kwargs = True
    _supports_sdpa = True  # or `attn_implementation`, which is meant for the frozen models, would be refused
    config: SoftCoTConfig
    backbone: PreTrainedModel
    assistant: PreTrainedModel  # None, for a method that needs none
    reader: QuestionReader  # None likewise
    frozen: dict[str, Frozen]  # where those two came from
    layout: PromptLayout
    method: Method
    quantization: str | None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "default_method" in vars(cls):
            MODEL_CLASSES.setdefault(cls.default_method, cls)

    def __init__(self, config: SoftCoTConfig) -> None:
        """Frozen models that passed through here would have their buffers reset, so `building.py` adds them later."""
        if config.hidden_size is None:
            raise ValueError("Build a model with SoftCoTForCausalLM.from_models(...) or .from_pretrained(...).")
        super().__init__(config)
        self.given_settings: set[str] = set()  # those that the user chose
        self.training_questions: set[str] = set()  # hashes, so that evaluation can warn of a leak
        # Each of these four holds for the weights of one fingerprint, and lapses when they change.
        self._first_weights: str | None = None
        self._recorded_weights: str | None = None  # that `config.training` describes
        self.fitted_verifier: tuple[Verifier, str] | None = None
        self.measured_mean: tuple[Tensor, str] | None = None
        self.post_init()
        self.register_forward_pre_hook(ignore_slots, with_kwargs=True)
        self.register_load_state_dict_pre_hook(load_own_keys)
        self.register_load_state_dict_post_hook(excuse_parts)

    @classmethod
    def from_models(
        cls,
        backbone: Source,
        assistant: Source | None = None,
        num_thoughts: int | None = None,
        *,
        method: str | None = None,
        instruction: str | None = None,
        examples: Iterable[Mapping[str, Any]] | None = None,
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
            backbone: The model that writes the reply: a Hub id, a folder or a loaded causal language model or
                `PeftModel`.
            assistant: The model that reads the question, given in the same way. For `softcot` it may be an encoder.
                Methods without one ignore it.
            num_thoughts: The number of thoughts in a prompt. Default: 4, and 6 for Coconut.
            method: `softcot`, `softcot++`, `prompt-tuning`, `lora` or `coconut`. Default: `softcot` with an assistant,
                and `prompt-tuning` without.
            instruction: What the backbone reads before the question. Default: nothing, until training chooses one.
            examples: Rows to put before every chat as worked examples. Their tokens are tuned with the frame, which
                they turn on. They are stored with the model, and it may repeat them. Default: none, until training
                chooses one.
            system_prompt: The system message of every chat that has none of its own. Default: the one that the
                `examples` share, if they do.
            chat_template_kwargs: Default variables of the chat template, such as `{"enable_thinking": False}`.
            prompt_date: The date, as YYYY-MM-DD, for chat templates that write today's. Default: 2026-01-01.
            kind: The kind of answer that `solve` looks for. Default: `number`, until training sets it from the data.
            labels: The closed set of answers, for the kind `label`. Default: training sets it from the data.
            quantization: `int8` runs the frozen models in int8 on a CPU, for decoding and for training.
            embeddings_only: Leave out the backbone's layers, for decoding on a vLLM server.
            **kwargs: The method's own settings, such as `tune_frame` or `lora_rank`. Also loading options, such as
                `dtype`, `device_map`, `quantization_config` and `token`, which apply to both frozen models. Options
                for one of them, and `revision`, `subfolder` and `trust_remote_code`, go in `backbone_kwargs` or
                `assistant_kwargs`.

        Returns:
            The model, in eval mode. It works as it is, with defaults for the settings that were not given.
            Until its weights have changed, `train_projector` may choose those from the data.
        """
        kind = kind or ("label" if labels else None)
        shared: dict[str, Any] = {"instruction": instruction, "system_prompt": system_prompt, "kind": kind}
        shared |= {"chat_template_kwargs": chat_template_kwargs, "prompt_date": prompt_date, "labels": labels}
        kwargs |= {"num_thoughts": num_thoughts, "quantization": quantization, "embeddings_only": embeddings_only}
        if examples is not None:
            shared |= example_settings(example_rows(examples, kind), system_prompt)
        if method is None:
            lacks_assistant = assistant is None and "assistant" in method_class(cls.default_method).roles
            method = PromptTuning.name if lacks_assistant else cls.default_method
        return new_model(cls._for_method, method, (backbone, assistant), shared, kwargs)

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
            quantization: `int8` runs the frozen models in int8 on a CPU, for decoding and for training.
            embeddings_only: Leave out the backbone's layers, for decoding on a vLLM server.
            generation_config: To use in place of the stored one.
            allow_other_weights: Take a backbone or an assistant whose weights are not those that were trained with,
                such as a fine-tuned copy. Measure the result before you rely on it.
            **kwargs: `variant`, loading options as for `from_models`, and changes to how the model is prompted, such
                as `instruction`, `system_prompt`, `chat_template_kwargs` or `num_thoughts`.

        Returns:
            The model, in eval mode.
        """
        kwargs |= {"quantization": quantization, "embeddings_only": embeddings_only}
        kwargs |= {"generation_config": generation_config, "allow_other_weights": allow_other_weights}
        repo = os.path.expanduser(pretrained_model_name_or_path)
        place = {"revision": revision, "subfolder": subfolder or ""}
        return stored_model(cls._for_method, repo, place, (backbone, assistant), kwargs)

    def save_pretrained(  # type: ignore[override]
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """Write the trained weights, the config, the tokenizer and a model card. A failed save changes no file.

        Args:
            save_directory: The folder. Text that its `README.md` has outside the generated parts is kept.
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
            save_model(self, folder, **kwargs)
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
            private: Whether the repo must be private. Default: only if the model stores any part of its rows.
            token: A token that may write. Default: the one from `hf auth login`.
            revision: The branch to push to.
            create_pr: Open a pull request in place of committing.
            max_shard_size: Ignored, because the format has one weights file.
            tags: More tags for the model card.
            card: A `README.md` whose own text the pushed card keeps, beside that of the repo's.

        Returns:
            The commit's `CommitInfo`.
        """
        commit = {"commit_message": commit_message or "Upload model", "commit_description": commit_description}
        repo_id = prepare_repo(self.config, repo_id, private, token, create_pr)
        return push_model(self, repo_id, token, revision, card, tags, create_pr=create_pr, **commit)

    def write_card(self, folder: str | os.PathLike[str], repo_id: str | None = None, keep_text: bool = True) -> None:
        """Write or refresh this model's part of `README.md`.

        Args:
            folder: The model's folder.
            repo_id: The name that the card's example loads. Default: the folder.
            keep_text: Whether to keep the text outside the generated parts.
        """
        self.drop_outdated_record()
        card = updated_card(Path(folder), self.config, self.weights_fingerprint(), repo_id or str(folder), keep_text)
        write_atomically(Path(folder, CARD_NAME), card)

    def weights_fingerprint(self) -> str:
        """A short hash of the trained weights."""
        return weights_fingerprint(self.state_dict())

    def record_training(self, facts: dict[str, Any] | None) -> None:
        """Describe the present weights in `config.training`. A save drops the record once they have changed."""
        self.config.training, self._recorded_weights = facts, self.weights_fingerprint()

    def drop_outdated_record(self) -> None:
        if self._recorded_weights not in (None, self.weights_fingerprint()):
            self.record_training(None)

    @property
    def verifier(self) -> Verifier | None:
        """What weights the votes, if `fit_verifier` or training made one. It lapses once the weights have changed."""
        return fitted[0] if (fitted := self.fitted_verifier) and fitted[1] == self.weights_fingerprint() else None

    @verifier.setter
    def verifier(self, verifier: Verifier | None) -> None:
        self.fitted_verifier = (verifier, self.weights_fingerprint()) if verifier else None

    @property
    def mean_thoughts(self) -> Tensor | None:
        """The thoughts' mean over questions, `[slots, hidden]`, if training measured it for these weights."""
        return found[0] if (found := self.measured_mean) and found[1] == self.weights_fingerprint() else None

    @mean_thoughts.setter
    def mean_thoughts(self, thoughts: Tensor | None) -> None:
        self.measured_mean = None if thoughts is None else (thoughts.float().cpu(), self.weights_fingerprint())

    @property
    def is_untrained(self) -> bool:
        """Whether the weights are still those that a new model starts with."""
        return self._first_weights is not None and self._first_weights == self.weights_fingerprint()

    @property
    def open_settings(self) -> set[str]:
        """The settings that training may still choose: those of an untrained model that the user did not give."""
        names = {*settings_of(self.config.method), "instruction", "examples", "system_prompt"}
        return names - self.given_settings if self.is_untrained else set()

    def fill_in(self, **settings: Any) -> None:
        """Take those of `settings` that are open. If that changes any, the method starts afresh."""
        changes = {name: settings[name] for name in self.open_settings & settings.keys()}
        if any(getattr(self.config, name) != value for name, value in changes.items()):
            self.config.update(changes | {"projector_slots": None})
            self.start_afresh()

    def start_afresh(self) -> None:
        self.build_method()
        self.method.calibrate()
        self._first_weights = self.weights_fingerprint()

    def build_method(self) -> None:
        """Make the method that the config describes. Its weights have yet to be calibrated or loaded."""
        self.layout.refresh()
        frozen = FrozenModels(self.backbone, self.assistant, self.layout, self.reader, self.quantization)
        self.method = method_of(self.config)(self.config, frozen)
        for part in self.method.children():
            if not isinstance(part, PreTrainedModel):  # a tuned copy lies where the backbone does
                part.to(input_device(self.backbone))
        self.built_weights, self.built_settings = built_weights(self), method_settings(self.config)
        self.eval()

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        self.layout.refresh()
        return self.layout.tokenizer

    def __setattr__(self, name: str, value: Any) -> None:
        """The method holds the parts that run, so one that was merely assigned here would be ignored."""
        if name == "projector":
            self.method.projector = value
        elif name == "tokenizer" and value.get_vocab() == self.tokenizer.get_vocab():
            self.layout.tokenizer = value
        elif name in ("backbone", "assistant", "tokenizer") and hasattr(self, "method"):
            if value is not getattr(self, name):
                raise AttributeError(
                    f"A model's {name} cannot be replaced. Give it to `from_models` or `from_pretrained`."
                )
        else:
            super().__setattr__(name, value)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The method's weights. The frozen models are never stored."""
        return self.method.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False) -> Any:
        if self.method.frame and "frame.ids" in state_dict:
            self.method.frame.check_tokens(state_dict["frame.ids"].tolist())
        return load_trained_weights(self.method, state_dict, strict, assign)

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
    def _for_method(cls, config: SoftCoTConfig) -> Any:
        wanted = MODEL_CLASSES.get(config.method, MODEL_CLASSES["softcot"])
        return (wanted if cls in MODEL_CLASSES.values() else cls)(config)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to(dtype)`, `.half()` and their kin all come here. They move the trained weights, but never round them."""
        trained = self.state_dict(keep_vars=True).values() if hasattr(self, "method") else ()
        kept = {id(tensor) for weight in trained for tensor in (weight, weight.grad)}

        def apply(tensor: Tensor) -> Tensor:
            new = fn(tensor)
            return tensor.to(new.device) if id(tensor) in kept and new.itemsize < tensor.itemsize else new

        return super()._apply(apply, recurse)

    def _replicate_for_data_parallel(self) -> NoReturn:
        """`DataParallel` has no public hook, and its replicas would fail later with an error that explains nothing."""
        raise ValueError(
            "This model cannot run under DataParallel, which would copy both frozen models at every step. To use "
            "several GPUs, launch with torchrun."
        )
