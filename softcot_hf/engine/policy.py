"""The log-probabilities that a model gives to sampled chains, with each question's prompt run once for all of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..upstream import embed_tokens
from .architectures import can_pack
from .attention import KeyValues, Packing, Segment
from .loss import checkpointing_in_eval_mode, training_copy


@dataclass
class Replies:
    """The chains that one prompt gave."""

    prompt: Tensor  # [length, hidden]
    chains: Sequence[Sequence[int]]


def policy_log_probs(model: PreTrainedModel, groups: Sequence[Replies], temperature: float, slot_id: int) -> Tensor:
    """The distribution that each token of the chains was sampled from, `[tokens, vocabulary]`, in their order."""
    logits = (_packed_logits if can_pack(model) else _padded_logits)(model, groups)
    never = torch.zeros(logits.shape[-1], device=logits.device)
    never[slot_id : slot_id + 1] = torch.finfo(never.dtype).min / 2  # finite, so that 0 times it is 0
    return torch.add(never, logits, alpha=1 / temperature).log_softmax(-1)


def _fed(model: PreTrainedModel, chain: Sequence[int]) -> Tensor:
    """A chain's last token predicts nothing, so it is not read."""
    return embed_tokens(model, torch.tensor(chain[:-1], dtype=torch.long))


def _packed_logits(model: PreTrainedModel, groups: Sequence[Replies]) -> Tensor:
    packing, logits_at, end = Packing(), list[int](), 0
    for group in groups:
        prompt: KeyValues = {}
        packing.segments.append(Segment(group.prompt, keep=prompt))
        end = after_prompt = end + len(group.prompt)
        for chain in group.chains:
            logits_at += [after_prompt - 1, *range(end, end + len(chain) - 1)]
            if chain[1:]:
                packing.segments.append(Segment(_fed(model, chain), len(group.prompt), [prompt]))
                end += len(chain) - 1
    return packing.run(training_copy(model), logits_at)


def _padded_logits(model: PreTrainedModel, groups: Sequence[Replies]) -> Tensor:
    """For a model that cannot share a prompt. The padding is on the right, where no token reads it."""
    pairs = [(group.prompt, chain) for group in groups for chain in group.chains]
    rows = [torch.cat([prompt, _fed(model, chain)]) for prompt, chain in pairs]
    with checkpointing_in_eval_mode(model, torch.is_grad_enabled()) as backbone:
        logits = backbone(inputs_embeds=pad_sequence(rows, batch_first=True), use_cache=False).logits
    return torch.cat([own[len(prompt) - 1 :][: len(chain)] for own, (prompt, chain) in zip(logits, pairs, strict=True)])
