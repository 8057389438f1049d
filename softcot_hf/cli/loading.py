"""The flags that load a model."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import BitsAndBytesConfig

from ..configuration_softcot import SoftCoTConfig
from ..evaluation.options import option
from ..evaluation.run import process_state
from ..modeling_softcot import SoftCoTForCausalLM


@dataclass
class Loading:
    backbone: str | None = option(None, "A Hub id or folder. With a saved model, a copy of its backbone.")
    assistant: str | None = option(None, "A Hub id or folder. With a saved model, a copy of its assistant.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option("auto", "auto is the fast one on this device.")
    device_map: str | None = option(None, "A device, or auto to spread the models. Unless told, this process's device.")
    quantization: Literal["none", "4bit", "8bit"] = option("none", "Of the backbone, by bitsandbytes.")
    attn_implementation: str | None = option(None, "As in from_pretrained.")

    def saved(self, name: str, **options: Any) -> SoftCoTForCausalLM:
        return SoftCoTForCausalLM.from_pretrained(name, self.backbone, self.assistant, **self._options(), **options)

    def beside(self, model: SoftCoTForCausalLM, name: str) -> SoftCoTForCausalLM:
        """A saved model that shares `model`'s backbone, and its assistant if that is the same too."""
        config = SoftCoTConfig.from_pretrained(name)
        parts = {
            role: getattr(model, role)
            for role in model.roles
            if getattr(config, f"{role}_name_or_path") == getattr(model.config, f"{role}_name_or_path")
        }
        if "backbone" not in parts:
            raise ValueError(f"A rival needs the model's own backbone, and {name} has {config.backbone_name_or_path}.")
        return SoftCoTForCausalLM.from_pretrained(name, **parts, **self._options())

    def new(self, **options: Any) -> SoftCoTForCausalLM:
        assert self.backbone
        return SoftCoTForCausalLM.from_models(
            self.backbone, self.assistant or self.backbone, **self._options(), **options
        )

    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"dtype": self.dtype, "attn_implementation": self.attn_implementation}
        if self.device_map or torch.accelerator.is_available():
            options["device_map"] = self.device_map or {"": process_state().device}
        if self.quantization != "none":
            compute = torch.bfloat16 if self.dtype == "auto" else self.dtype
            four = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": compute}
            config = BitsAndBytesConfig(**four if self.quantization == "4bit" else {"load_in_8bit": True})
            options["backbone_kwargs"] = {"quantization_config": config}
        return {name: value for name, value in options.items() if value is not None}
