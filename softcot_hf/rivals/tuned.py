"""What LoRA and Coconut share: a trained copy of the backbone, beside the bare one."""

import copy
from itertools import chain

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from ..modeling_softcot import SoftCoTForCausalLM


class TunedForCausalLM(SoftCoTForCausalLM):
    """`backbone` never changes, so `disable_thoughts()` is a true zero-shot, and other methods can share it."""

    roles = ("backbone",)
    tunes_backbone = True
    default_learning_rate = 1e-4

    tuned: PreTrainedModel

    def _attach(self, models: list[PreTrainedModel], tokenizers: list[PreTrainedTokenizerBase]) -> None:
        super()._attach(models, tokenizers)
        rank = self.config.lora_rank
        self.tuned = (_with_adapters(self.backbone, rank) if rank else _trainable_copy(self.backbone)).eval()
        self.tuned_keys = {name for name, weight in self.tuned.named_parameters("tuned") if weight.requires_grad}

    @property
    def writer(self) -> PreTrainedModel:
        return self.tuned if self._thoughts_enabled else self.backbone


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
