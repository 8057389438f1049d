"""Whether a model can read soft thoughts at all."""

import torch
from transformers import PreTrainedModel

from ..upstream import input_device

_TOKENS = 8
_TOLERANCE = 0.02  # both passes do the same arithmetic, so even bf16 and quantised models agree far better


@torch.no_grad()
def check_embeddings(model: PreTrainedModel) -> None:
    """Raise a ValueError unless the model gives the same logits from embeddings as from ids.

    Args:
        model: A causal language model. One with no output head, as loaded for a vLLM server, is not checked.
    """
    if model.get_output_embeddings() is None:
        return
    table = model.get_input_embeddings()
    ids = torch.arange(1, _TOKENS + 1, device=input_device(model))[None] * len(table.weight) // (2 * _TOKENS)
    expected = model(input_ids=ids, use_cache=False).logits.float()
    found = model(inputs_embeds=table(ids), use_cache=False).logits.float()
    if (found - expected).norm() > _TOLERANCE * expected.norm():
        raise ValueError(f"{model.config.model_type} gives other logits from embeddings than from token ids.")
