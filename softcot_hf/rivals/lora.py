"""LoRA: adapters on a copy of the backbone, and no thoughts. The backbone itself never changes."""

import copy
from itertools import chain
from pathlib import Path
from typing import ClassVar

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from ..methods import Method, Setting
from ..prompting.reader import QuestionReader


def tuned_copy(backbone: PreTrainedModel, lora_rank: int | None) -> PreTrainedModel:
    """With adapters of this rank or, without one, with every weight trainable."""
    return (_with_adapters(backbone, lora_rank) if lora_rank else _trainable_copy(backbone)).eval()


def _with_adapters(backbone: PreTrainedModel, rank: int) -> PreTrainedModel:
    """A copy that shares the backbone's weights, with fp32 adapters on every linear layer but the output's."""
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError as error:
        raise ImportError("LoRA needs peft: pip install 'softcot_hf[lora]'") from error
    shared = {id(tensor): tensor for tensor in chain(backbone.parameters(), backbone.buffers())}
    transposed = any(isinstance(layer, Conv1D) for layer in backbone.modules())
    settings = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=transposed, task_type="CAUSAL_LM"
    )
    return get_peft_model(copy.deepcopy(backbone, shared), settings).get_base_model()


def _trainable_copy(backbone: PreTrainedModel) -> PreTrainedModel:
    if getattr(backbone, "is_quantized", False):
        raise ValueError("A quantized backbone cannot be tuned whole. Give a lora_rank, such as 16.")
    return copy.deepcopy(backbone).to(torch.float32).requires_grad_(True)  # bf16 would round the small steps away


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
