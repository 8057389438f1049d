"""How much memory is free, and how many chains and tokens that is enough for."""

import proclimits
import psutil
import torch
from transformers import PreTrainedModel

POOL_SPARE = 1.4  # the size of a new pool of keys, as a multiple of what its chains need
USUAL_BATCH_SIZE = 64  # where more would be no faster, or the free memory is not known
_LARGEST_BATCH_SIZE = 2048
_USABLE_SHARE = 0.8
_SCORES_BYTES = 16  # for each token of the vocabulary, while a chain's next token is chosen


def available_bytes() -> int:
    """Return the free memory of the machine or its container, whichever is less. Idle page cache counts as free."""
    machine, container = psutil.virtual_memory().available, proclimits.get_memory_budget()
    return min(machine, container.available) if container else machine


def free_gpu_bytes(model: PreTrainedModel) -> int | None:
    """What the model's GPUs can give if each gives alike, with PyTorch's idle cache. None unless it is all on GPUs."""
    devices, cuda = {weight.device for weight in model.parameters()}, torch.cuda
    if any(device.type != "cuda" for device in devices):
        return None
    free = (cuda.mem_get_info(gpu)[0] + cuda.memory_reserved(gpu) - cuda.memory_allocated(gpu) for gpu in devices)
    return len(devices) * min(free)


def default_batch_size(model: PreTrainedModel, tokens: float) -> int:
    """How many chains of so many tokens, with their prompts, to write at once."""
    if (free := free_gpu_bytes(model)) is None:
        return USUAL_BATCH_SIZE
    chain_bytes = POOL_SPARE * tokens * _token_bytes(model) + _SCORES_BYTES * model.config.get_text_config().vocab_size
    return min(max(int(_USABLE_SHARE * free / chain_bytes), 1), _LARGEST_BATCH_SIZE)


def most_tokens(model: PreTrainedModel, batch_size: int) -> int:
    """How many tokens' keys and values the free memory holds, beside the scores of a batch."""
    usable = _USABLE_SHARE * (available_bytes() if (free := free_gpu_bytes(model)) is None else free)
    scores = batch_size * _SCORES_BYTES * model.config.get_text_config().vocab_size
    return int((usable - min(scores, usable / 2)) / _token_bytes(model))


def _token_bytes(model: PreTrainedModel) -> int:
    config = model.config.get_text_config()
    heads, width = getattr(config, "num_attention_heads", None) or 1, model.get_input_embeddings().weight.shape[-1]
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "head_dim", None) or width // heads
    return 2 * config.num_hidden_layers * kv_heads * head_size * model.dtype.itemsize
