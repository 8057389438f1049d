"""The settings of a SoftCoT model, as stored in `config.json`."""

import os
from datetime import date
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

FORMAT_VERSION = 4
MAX_THOUGHTS = 4096
# Some chat templates put today's date in the prompt. They get this one, so that a result does not depend on the day.
DEFAULT_PROMPT_DATE = "2026-01-01"

_MODULE = "softcot_remote"
_MODULE_SOURCE = '''"""Lets `trust_remote_code=True` find SoftCoT. The code is in the installed softcot_hf package."""

from softcot_hf import SoftCoTConfig, SoftCoTForCausalLM  # noqa: F401
'''


def check_num_thoughts(count: Any) -> None:
    if type(count) is not int or not 0 <= count <= MAX_THOUGHTS:
        raise ValueError(f"num_thoughts must be a whole number from 0 to {MAX_THOUGHTS}, not {count!r}.")


class SoftCoTConfig(PreTrainedConfig):
    """Which models a trained method joins, and how they are prompted.

    Build a model with `SoftCoTForCausalLM.from_models`, which takes these settings and fills in the others.

    Args:
        method: What is trained: `softcot`, `softcot++`, `prompt-tuning`, `lora` or `coconut`.
        num_thoughts: The number of thoughts in a prompt.
        instruction: What the backbone reads before the question.
        examples: The worked examples that come before every chat, each as a list of its turns.
        tune_frame: Whether the prompt's fixed tokens before the question have learned offsets.
        system_prompt: The system message of every chat that has none of its own.
        chat_template_kwargs: Default variables of the backbone's chat template, such as `enable_thinking`.
        prompt_date: The date, as YYYY-MM-DD, for chat templates that write today's.
        kind: The kind of answer that `solve` looks for.
        labels: The closed set of answers, for the kind `label`.
        training: What is known of the last training run, for the model card.
    """

    model_type = "softcot"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]  # noqa: RUF012

    format_version: int = FORMAT_VERSION
    method: str = "softcot"
    # Not `backbone` and `assistant`: AutoModel would take from_pretrained's overrides of those names for config fields.
    backbone_name_or_path: str | None = None
    backbone_revision: str | None = None
    assistant_name_or_path: str | None = None
    assistant_revision: str | None = None
    # Where in its repo a model is: `subfolder` and `variant`.
    backbone_location: dict[str, str] | None = None
    assistant_location: dict[str, str] | None = None
    # Of a local model's weight files. A folder has no revision, and may be replaced in place.
    backbone_fingerprint: str | None = None
    assistant_fingerprint: str | None = None
    # The weights as they were loaded: their `fingerprint`, a few `embeddings`, and whether they came `in_memory`.
    backbone_weights: dict[str, Any] | None = None
    assistant_weights: dict[str, Any] | None = None
    stores_assistant_tokenizer: bool = False  # because it is not the assistant's own

    num_thoughts: int = 4
    instruction: str | None = None
    examples: list[list[dict[str, str]]] | None = None
    assistant_instruction: str | None = None
    assistant_prefix: str | None = None  # an encoder's own prompt, which it reads if there is no instruction
    assistant_length: int | None = None  # the most tokens that an encoder was trained to read at once
    placeholder: str | None = None
    system_prompt: str | None = None
    system_prompt_from_rows: bool = False  # so it is not published unless that is asked
    chat_template_kwargs: dict[str, Any] | None = None
    prompt_date: str = DEFAULT_PROMPT_DATE
    kind: str = "number"
    labels: list[str] | None = None
    projector_init: str = "scaled"
    projector_slots: int | None = None  # that a fitted projector has a centre and a bias for
    sketch_fields: list[dict[str, Any]] | None = None  # these two are described in methods/probes
    sketch_confidence: dict[str, Any] | None = None
    thought_position: str = "question"  # the thoughts end the question, or open the "reply"
    tune_frame: bool = False  # whether the fixed tokens before the question have learned offsets
    thought_words: str | None = None  # what the thoughts started as
    sampling_temperature: float | int | None = None  # the default in `solve`, if training sampled its own chains
    num_sets: int = 1  # softcot++: K, the sets of thoughts for one question
    contrastive_weight: float | int | None = None  # softcot++
    lora_rank: int | None = None  # lora and coconut; 0 tunes every weight
    thoughts_per_step: int | None = None  # coconut: c
    layout: dict[str, str] | None = None  # the fields of `Separators`, for a projector trained on other prompts
    training: dict[str, Any] | None = None

    slot_id: int | None = None
    assistant_hidden_size: int | None = None
    # The backbone's own values: pipelines, lm-eval and trl read them here.
    hidden_size: int | None = None
    vocab_size: int | None = None
    max_position_embeddings: int | None = None
    logit_scale: float | int | None = None
    final_logit_softcapping: float | int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This model was saved with format_version {self.format_version}, and this softcot_hf reads up to "
                f"{FORMAT_VERSION}. Upgrade softcot_hf."
            )
        try:
            self.prompt_date = date.fromisoformat(str(self.prompt_date)).isoformat()
        except ValueError:
            raise ValueError(f"prompt_date must be a date such as 2026-01-31, not {self.prompt_date!r}.") from None
        if self.thought_position not in ("question", "reply"):
            raise ValueError(f"thought_position must be 'question' or 'reply', not {self.thought_position!r}.")
        super().__post_init__(**kwargs)
        model = f"{_MODULE}.SoftCoTForCausalLM"
        self.auto_map = {"AutoConfig": f"{_MODULE}.SoftCoTConfig", "AutoModel": model, "AutoModelForCausalLM": model}

    def to_dict(self) -> dict[str, Any]:
        # The frozen models' dtype is chosen where they are loaded, and the projector is always fp32.
        return {name: value for name, value in super().to_dict().items() if name != "backbone_config"} | {"dtype": None}

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> PreTrainedConfig:
        """A cache takes its layers from the decoder's config, which in a model that is built is the backbone's."""
        backbone = vars(self).get("backbone_config")
        return backbone.get_text_config(decoder=True) if decoder and backbone else self

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, push_to_hub=push_to_hub, **kwargs)
        Path(save_directory, f"{_MODULE}.py").write_text(_MODULE_SOURCE, encoding="utf-8")

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoConfig") -> None:
        """Do nothing: a registered class has its whole source copied into every folder that it saves."""
