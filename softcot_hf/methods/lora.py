"""LoRA: adapters on a copy of the backbone, and no thoughts. The backbone itself never changes, and stays shareable."""

import copy
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from ..configuration_softcot import SoftCoTConfig
from .interface import FrozenModels, Method, Question, Setting


class TunedMethod(Method):
    """A method that tunes a copy of the backbone: by adapters of the rank `lora_rank` or, if that is 0, whole."""

    learning_rate, grpo_rate_multiplier = 1e-4, 0.1
    tunes_backbone, needs_slots = True, False

    def copy_backbone(self) -> None:
        backbone, rank = self.frozen.backbone, self.config.lora_rank
        self.tuned = (_with_adapters(backbone, rank) if rank else _trainable_copy(backbone)).eval()
        self.register_state_dict_post_hook(_drop_backbone_weights)

    @property
    def language_model(self) -> PreTrainedModel:
        return self.tuned


class LoRA(TunedMethod):
    """Its folder is also a peft adapter."""

    name = "lora"
    description = "# LoRA adapter\n\nAdapters on the backbone, which peft loads too."
    settings: ClassVar = {"lora_rank": Setting(16, int, "Rank of the adapters.", minimum=1)}
    learning_rate = 3e-4
    # On the Hub, transformers takes the repo for a plain peft adapter, and AutoModel would leave out the head.
    auto_class = "AutoModelForCausalLM"

    def __init__(self, config: SoftCoTConfig, frozen: FrozenModels) -> None:
        super().__init__(config, frozen)
        self.copy_backbone()

    def check(self, question: Question, count: int) -> None:
        self.thoughts([question], count)  # which refuses any slots

    def save_extra_files(self, folder: Path) -> None:
        from peft import get_peft_model_state_dict

        settings = copy.deepcopy(self.tuned.peft_config["default"])
        settings.base_model_name_or_path = self.config.backbone_name_or_path
        settings.revision, settings.inference_mode = self.config.backbone_revision, True
        settings.save_pretrained(folder)
        weights = get_peft_model_state_dict(self.tuned, save_embedding_layers=False)
        named = {f"base_model.model.{name}": weight for name, weight in weights.items()}  # as in a PeftModel
        save_file(named, folder / ADAPTER_SAFE_WEIGHTS_NAME, {"format": "pt"})


def _drop_backbone_weights(method: TunedMethod, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """A copy with adapters only borrows the backbone's weights. A tied weight is stored once."""
    names = (name for name, _ in method.tuned.named_parameters(f"{prefix}tuned"))
    owned = {name for name in names if ".lora_" in name or not method.config.lora_rank}
    for name in [name for name in state if name.startswith(f"{prefix}tuned.") and name not in owned]:
        del state[name]


def _with_adapters(backbone: PreTrainedModel, rank: int) -> PreTrainedModel:
    """A copy that shares the backbone's weights, with fp32 adapters on every linear layer but the output's."""
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError as error:
        raise ImportError("LoRA needs peft: pip install peft") from error
    if hasattr(backbone, "peft_config"):
        raise ValueError("This backbone already has adapters. To add more, call its `merge_and_unload()` first.")
    # bitsandbytes holds its scales, and its 8-bit weights once more, outside the parameters.
    states = (vars(layer).get(name) for layer in backbone.modules() for name in ("quant_state", "state"))
    shared = {id(part): part for part in chain(backbone.parameters(), backbone.buffers(), states)}
    transposed = any(isinstance(layer, Conv1D) for layer in backbone.modules())
    settings = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=transposed, task_type="CAUSAL_LM"
    )
    return get_peft_model(copy.deepcopy(backbone, shared), settings).get_base_model()


def _trainable_copy(backbone: PreTrainedModel) -> PreTrainedModel:
    if getattr(backbone, "is_quantized", False):
        raise ValueError("A quantized backbone cannot be tuned whole. Give a lora_rank, such as 16.")
    # bf16 would round the small steps away. On a split model, accelerate's `to` would act on the original.
    return copy.deepcopy(backbone).float().requires_grad_(True)
