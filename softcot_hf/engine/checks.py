"""Whether a model can read soft thoughts at all."""

import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor
from transformers import PreTrainedModel

from ..upstream import copy_modules, embed_tokens, input_device

_TOKENS = 4
_TOLERANCE = 0.02  # both passes do the same arithmetic, so even bf16 and quantised models agree far better


@torch.no_grad()
def check_embeddings(model: PreTrainedModel) -> None:
    """Raise a ValueError unless the model reads any embeddings, and reads those of tokens as it reads their ids.

    It takes three short forward passes, and changes neither the model nor the random state.

    Args:
        model: A causal language model. One with no output head, as loaded for a vLLM server, is not checked.
    """
    if not model.can_generate():
        return
    tree, refusal = copy_modules(model), f"The {model.config.model_type} architecture cannot read soft thoughts"

    def logits(**inputs: Tensor) -> Tensor:
        return tree(**inputs, use_cache=False).logits.float().nan_to_num(0, 0, 0)

    # Ordinary tokens: special ones are at the ends of a vocabulary.
    spacing = len(model.get_input_embeddings().weight) // (2 * _TOKENS)
    ids = spacing * torch.arange(1, _TOKENS + 1, device=input_device(model))[None]
    expected, embeds = logits(input_ids=ids), embed_tokens(model, ids)
    try:
        logits(inputs_embeds=embeds.mean(1, keepdim=True))  # like a thought, this is no token's embedding
        found = logits(inputs_embeds=embeds)
    except Exception as error:
        if should_reduce_batch_size(error):
            raise
        cause = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
        raise ValueError(f"{refusal}: it needs token ids, and fails on embeddings alone ({cause}).") from error
    if (found - expected).norm() > _TOLERANCE * expected.norm():
        raise ValueError(f"{refusal}: it gives other logits from a prompt's embeddings than from its token ids.")
