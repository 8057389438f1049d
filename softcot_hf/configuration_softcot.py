"""The settings of a SoftCoT model, as stored in `config.json`."""

import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

FORMAT_VERSION = 1

_MODULE = "softcot_remote"
_MODULE_SOURCE = '''"""Lets `trust_remote_code=True` find SoftCoT. The code is in the installed softcot_hf package."""

from softcot_hf import SoftCoTConfig, SoftCoTForCausalLM  # noqa: F401
'''


class SoftCoTConfig(PreTrainedConfig):
    """Which two models a projector joins, and how they are prompted. `from_models` fills in what is left as None."""

    model_type = "softcot"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]  # noqa: RUF012

    format_version: int = FORMAT_VERSION
    method: str = "softcot"
    # Not `backbone` and `assistant`: AutoModel would take from_pretrained's overrides of those names for config fields.
    backbone_name_or_path: str | None = None
    backbone_revision: str | None = None
    assistant_name_or_path: str | None = None
    assistant_revision: str | None = None

    num_thoughts: int = 4
    instruction: str | None = None
    assistant_instruction: str | None = None
    placeholder: str | None = None
    kind: str = "number"
    projector_init: str = "scaled"
    training: dict[str, Any] | None = None  # the settings of the last training run, for the model card

    slot_id: int | None = None
    assistant_hidden_size: int | None = None
    # The backbone's own values: pipelines and lm-eval read them here.
    hidden_size: int | None = None
    vocab_size: int | None = None
    max_position_embeddings: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This model was saved with format_version {self.format_version}, and this softcot_hf reads up to "
                f"{FORMAT_VERSION}. Upgrade softcot_hf."
            )
        if self.method != "softcot":
            raise ValueError(f"This softcot_hf does not know the method {self.method!r}. It has: softcot.")
        if type(self.num_thoughts) is not int or self.num_thoughts < 1:
            raise ValueError(f"num_thoughts must be a whole number, at least 1, not {self.num_thoughts!r}.")
        super().__post_init__(**kwargs)
        model = f"{_MODULE}.SoftCoTForCausalLM"
        self.auto_map = {"AutoConfig": f"{_MODULE}.SoftCoTConfig", "AutoModel": model, "AutoModelForCausalLM": model}

    def to_dict(self) -> dict[str, Any]:
        # The frozen models' dtype is chosen where they are loaded, and the projector is always fp32.
        return super().to_dict() | {"dtype": None}

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, push_to_hub=push_to_hub, **kwargs)
        Path(save_directory, f"{_MODULE}.py").write_text(_MODULE_SOURCE, encoding="utf-8")

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoConfig") -> None:
        """Do nothing: a registered class has its whole source copied into every folder that it saves."""
