"""What SoftCoT++ adds: K learned placeholder embeddings, and a loss that keeps their sets of thoughts apart.

The contrastive term and its weight are our own design, not the paper's.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import DynamicCache, PreTrainedModel

from .decoding.continuous import input_device
from .decoding.stock import with_cache
from .processing.examples import IGNORED
from .projector import Vectors

DEFAULTS = {"num_sets": 4, "contrastive_weight": 0.1}
PACE = 0.1  # slower than the projector, which has to keep up with the states that they give
_TEMPERATURE = 0.1


def assistant_states(assistant: PreTrainedModel, ids: Tensor, count: int, learned: Tensor) -> Tensor:
    """`[K, count, assistant hidden]` for one prompt, whose last `count` ids are the placeholders.

    Set k adds `learned[k]` to each placeholder's embedding. The question is read once, with no gradients, and the K
    sets go on from it in one batch.
    """
    body, cache = assistant.base_model, DynamicCache(config=assistant.config)
    with torch.autocast(ids.device.type, enabled=False):
        with torch.no_grad():
            body(input_ids=ids[:, :-count], **with_cache(body, cache))
        cache.batch_repeat_interleave(len(learned))
        words = assistant.get_input_embeddings()(ids[:, -count:])
        return body(inputs_embeds=words + learned[:, None].to(words), **with_cache(body, cache)).last_hidden_state


def calibrate(learned: Vectors, assistant: PreTrainedModel, ids: list[int]) -> None:
    """Start the K embeddings at random, as large as those of the sample `ids`."""
    words = assistant.get_input_embeddings()(torch.tensor(ids, device=input_device(assistant))).float().cpu()
    learned.calibrate(torch.randn(learned.weight.shape) * words.square().mean().sqrt(), words)


def contrastive_loss(sets: Tensor) -> Tensor:
    """`[batch]` from `[batch, K, N, hidden]`: InfoNCE, in which a set's one positive is itself.

    It is log K for equal sets, and fades once their cosines are a few temperatures below 1.
    """
    units = normalize(sets.flatten(2).float(), dim=-1)
    return ((units @ units.mT - 1) / _TEMPERATURE).logsumexp(-1).mean(-1)


def draw(sets: Tensor, labels: Tensor | None, count: Tensor | int | None) -> tuple[Tensor, Tensor | None]:
    """One random set for each row, and the batch's contrastive loss if there are labels.

    A row counts once for each label, as in the next-token loss, so that accumulated batches add up alike.
    """
    thoughts = sets[torch.arange(len(sets)), torch.randint(sets.shape[1], (len(sets),))]
    if labels is None:
        return thoughts, None
    weights = (labels[:, 1:] != IGNORED).sum(1).to(sets.device)
    total = torch.as_tensor(weights.sum() if count is None else count).to(sets.device)
    return thoughts, (contrastive_loss(sets) * weights).sum() / total
