"""LoRA: adapters on the backbone, and no thoughts."""

import copy
from pathlib import Path
from typing import ClassVar

from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from ..processing.reader import QuestionReader
from .base import Method, Setting
from .tuned import tuned_copy


class LoRA(Method):
    """Its folder is also a peft adapter."""

    name, order = "lora", 3
    description = "# LoRA adapter\n\nAdapters on the backbone, which peft loads too."
    parts = ("tuned",)
    settings: ClassVar = {"lora_rank": Setting(16, int, "Rank of the adapters.", minimum=1)}
    learning_rate = 1e-4
    tunes_backbone = True
    # On the Hub, transformers takes the repo for a plain peft adapter, and AutoModel would leave out the head.
    auto_class = "AutoModelForCausalLM"

    def attach(self, reader: QuestionReader, backbone: PreTrainedModel, assistant: PreTrainedModel | None) -> None:
        self.tuned = tuned_copy(backbone, self.config.lora_rank)
        super().attach(reader, self.tuned, assistant)

    def save_extra_files(self, folder: Path) -> None:
        from peft import get_peft_model_state_dict

        settings = copy.deepcopy(self.tuned.peft_config["default"])
        settings.base_model_name_or_path = self.config.backbone_name_or_path
        settings.revision, settings.inference_mode = self.config.backbone_revision, True
        settings.save_pretrained(folder)
        weights = get_peft_model_state_dict(self.tuned, save_embedding_layers=False)
        named = {f"base_model.model.{name}": weight for name, weight in weights.items()}  # as in a PeftModel
        save_file(named, folder / ADAPTER_SAFE_WEIGHTS_NAME, {"format": "pt"})
