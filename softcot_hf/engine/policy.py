"""The log-probabilities that a model gives to sampled chains, with each prompt and their common start run once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..upstream import embed_tokens
from .architectures import can_pack
from .attention import Packing, Segment
from .loss import checkpointing_copy, training_copy
from .spans import without_cudnn_attention


@dataclass
class Replies:
    """The chains that one prompt gave."""

    prompt: Tensor  # [length, hidden]
    chains: Sequence[Sequence[int]]


@contextmanager
def read_once(model: PreTrainedModel, start: Segment) -> Iterator[None]:
    """Compute the prompts' common start for all the passes within, each of which may have its own backward pass.

    Those stop at the start's keys and values. On leaving, the sum of their gradients goes back through the start.
    """
    if can_pack(model):
        Packing([start]).keep(training_copy(model))
    cuts = []

    def cut(computed: Tensor) -> Tensor:
        if not computed.requires_grad:
            return computed
        leaf = computed.detach().to(torch.promote_types(computed.dtype, torch.float32))  # bf16 would round the sum
        cuts.append((computed, leaf.requires_grad_()))
        return leaf

    start.kept = {layer: (cut(keys), cut(values)) for layer, (keys, values) in start.kept.items()}
    yield
    if reached := {computed: leaf.grad for computed, leaf in cuts if leaf.grad is not None}:
        torch.autograd.backward(list(reached), list(reached.values()))


def policy_log_probs(
    model: PreTrainedModel, groups: Sequence[Replies], temperature: float, slot_id: int, start: Segment | None = None
) -> Tensor:
    """The distribution that each token of the chains was sampled from, `[tokens, vocabulary]`, in their order.

    All the prompts begin with `start`, if it is given, and go on for at least one token.
    """
    logits = _packed_logits(model, groups, start) if can_pack(model) else _padded_logits(model, groups)
    never = torch.zeros(logits.shape[-1], device=logits.device)
    never[slot_id : slot_id + 1] = torch.finfo(never.dtype).min / 2  # finite, so that 0 times it is 0
    return torch.add(never, logits, alpha=1 / temperature).log_softmax(-1)


def _fed(model: PreTrainedModel, chain: Sequence[int]) -> Tensor:
    """A chain's last token predicts nothing, so it is not read."""
    return embed_tokens(model, torch.tensor(chain[:-1], dtype=torch.long))


def _packed_logits(model: PreTrainedModel, groups: Sequence[Replies], start: Segment | None) -> Tensor:
    prompts = [(start.continued(group.prompt) if start else Segment(group.prompt), group.chains) for group in groups]
    packing = Packing([Segment(_fed(model, chain), prompt) for prompt, chains in prompts for chain in chains])
    # The prompt's last token predicts the first of each chain.
    logits_at = [index for chain in packing.segments for index in packing.indices(chain)[-len(chain.embeds) - 1 :]]
    return packing.run(training_copy(model), logits_at)


@without_cudnn_attention()
def _padded_logits(model: PreTrainedModel, groups: Sequence[Replies]) -> Tensor:
    """For a model that cannot share a prompt. The padding is on the right, where no token reads it."""
    pairs = [(group.prompt, chain) for group in groups for chain in group.chains]
    rows = [torch.cat([prompt, _fed(model, chain)]) for prompt, chain in pairs]
    logits = checkpointing_copy(model)(inputs_embeds=pad_sequence(rows, batch_first=True), use_cache=False).logits
    return torch.cat([row[len(prompt) - 1 :][: len(chain)] for row, (prompt, chain) in zip(logits, pairs, strict=True)])
