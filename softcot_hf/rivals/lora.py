"""LoRA: adapters on the backbone, and no thoughts."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, NoReturn

from safetensors.torch import save_file
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from .tuned import TunedForCausalLM


class LoRAForCausalLM(TunedForCausalLM):
    """Its folder is also a peft adapter."""

    methods: ClassVar = {"lora": {"lora_rank": 16}}

    def _build(self) -> None:
        if not self.config.lora_rank:
            raise ValueError("lora needs a lora_rank of at least 1.")

    def _calibrate(self) -> None:
        """peft has initialised the adapters."""

    def sets_for(self, questions: Sequence[str], count: int) -> NoReturn:
        self._check_question("", count)

    def _check_question(self, question: str, count: int) -> NoReturn:
        raise ValueError("lora has no thoughts, so its prompts take no slots. Leave num_thoughts out.")

    def _save_extras(self, folder: Path) -> None:
        from peft import get_peft_model_state_dict

        settings = copy.deepcopy(self.tuned.peft_config["default"])
        settings.base_model_name_or_path = self.config.backbone_name_or_path
        settings.revision, settings.inference_mode = self.config.backbone_revision, True
        settings.save_pretrained(folder)
        weights = get_peft_model_state_dict(self.tuned, save_embedding_layers=False)
        named = {f"base_model.model.{name}": weight for name, weight in weights.items()}  # as in a PeftModel
        save_file(named, folder / ADAPTER_SAFE_WEIGHTS_NAME, {"format": "pt"})
