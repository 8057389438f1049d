"""The options that say which models to load, for the commands and for sweeps."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from transformers import BitsAndBytesConfig

from ..checkpoints.config import read_config
from ..modeling_softcot import SoftCoTForCausalLM
from ..utils.flags import option
from ..utils.processes import process_state

PROMPTING = ("instruction", "system_prompt", "chat_template_kwargs", "prompt_date")


@dataclass
class Loading:
    """The flags that say which frozen models to load, and how."""

    backbone: str | None = option(
        None, "The model that writes replies: a Hub id or folder. With MODEL, a copy of the one it was trained with."
    )
    assistant: str | None = option(
        None, "The model that reads questions: a Hub id or folder. With MODEL, a copy of the one it was trained with."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto", "The frozen models' dtype. auto is the stored one, or float32 where that is faster."
    )
    device_map: str | None = option(None, "A device, or auto to spread the models. Default: this process's device.")
    quantization: Literal["none", "int8", "4bit", "8bit"] = option(
        "none", "int8 is faster on a CPU. 4bit and 8bit, by bitsandbytes, make the backbone smaller."
    )
    attn_implementation: str | None = option(None, "The attention implementation, as in from_pretrained.")
    allow_other_weights: bool = option(False, "Load MODEL on frozen weights other than those it was trained with.")

    def saved(self, name: str, **options: Any) -> SoftCoTForCausalLM:
        """The model in a folder or on the Hub. `options` are those of `from_pretrained`."""
        options = {"backbone": self.backbone, "assistant": self.assistant} | self._options() | options
        return SoftCoTForCausalLM.from_pretrained(name, allow_other_weights=self.allow_other_weights, **options)

    def beside(self, model: SoftCoTForCausalLM, name: str) -> SoftCoTForCausalLM:
        """A saved model that shares `model`'s backbone, and its assistant if that is the same too."""
        config = read_config(name, {}, {})
        parts = {
            role: getattr(model, role)
            for role in model.method.roles
            if getattr(config, f"{role}_name_or_path") in (None, getattr(model.config, f"{role}_name_or_path"))
        }
        if "backbone" not in parts:
            other = config.backbone_name_or_path
            raise ValueError(f"A model in --rivals needs the model's own backbone, and {name} has {other}.")
        return replace(self, assistant=None).saved(name, **parts)

    def new(self, **options: Any) -> SoftCoTForCausalLM:
        """An untrained model. `options` are those of `from_models`."""
        assert self.backbone
        return SoftCoTForCausalLM.from_models(self.backbone, self.assistant, **self._options(), **options)

    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"dtype": self.dtype, "attn_implementation": self.attn_implementation}
        if self.device_map or (torch.accelerator.is_available() and self.quantization != "int8"):
            options["device_map"] = self.device_map or {"": process_state().device}
        if self.quantization == "int8":
            options["quantization"] = self.quantization
        elif self.quantization != "none":
            emulated = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
            compute = self.dtype if self.dtype != "auto" else "float32" if emulated else "bfloat16"  # fp16 can overflow
            four = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": compute}
            config = BitsAndBytesConfig(**four if self.quantization == "4bit" else {"load_in_8bit": True})
            options["backbone_kwargs"] = {"quantization_config": config}
        return {name: value for name, value in options.items() if value is not None}


def prompting(values: Mapping[str, Any]) -> dict[str, Any]:
    """The options that shape the prompt, of those that were given."""
    return {name: values[name] for name in PROMPTING if values.get(name) is not None}
