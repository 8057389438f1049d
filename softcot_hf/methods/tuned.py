"""A trainable copy of the backbone, for LoRA and Coconut. The backbone itself never changes, and stays shareable."""

import copy
from itertools import chain

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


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
