"""A model's thoughts over many questions: what they resemble, and how they vary."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import normalize

from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.template import decode

_CHUNK = 8192  # rows of the embedding table at a time


@dataclass(frozen=True)
class Thought:
    """What `inspect_thoughts` finds for one slot."""

    nearest: list[tuple[str, float]]  # tokens and their cosines, the nearest first
    norm: float  # in units of the mean token embedding's norm
    cosine: float  # the mean cosine between different questions' thoughts in this slot
    varying: float  # the share of its squared length, over the questions, that is not their mean


@torch.no_grad()
def inspect_thoughts(
    model: SoftCoTForCausalLM, question: str, others: Sequence[str], num_thoughts: int | None = None, top: int = 5
) -> list[Thought]:
    """Describe each of a question's thoughts: its `top` nearest tokens, and how it differs for the `others`."""
    questions = list(dict.fromkeys([question, *others]))
    if len(questions) < 2 or top < 1:
        raise ValueError("Inspecting needs another question to compare with, and a `top` of at least 1.")
    prompts = [model.prompt_for(text, (), num_thoughts) for text in questions]
    found = [prompt.thoughts()[0] for prompt in prompts if prompt.thoughts]
    if not found:
        raise ValueError(f"These prompts of a {model.config.method} model have no thoughts to inspect.")
    thoughts = torch.stack(found).float().cpu()  # [questions, N, hidden]
    units = normalize(thoughts, dim=-1)
    count = len(questions)
    cosines = (units.sum(0).square().sum(-1) - count) / (count * (count - 1))
    varying = thoughts.var(0, correction=0).sum(-1) / thoughts.square().sum(-1).mean(0)

    similarities, norms = [], []
    # Through `embed`, because some backbones scale their table's rows.
    for ids in torch.arange(min(model.slot_id, model.config.vocab_size or 0)).split(_CHUNK):
        table = model.embed(ids[None], None)[0].float().cpu()
        similarities.append(units[0] @ normalize(table, dim=-1).T)
        norms.append(table.norm(dim=-1))
    similarity = torch.cat(similarities, 1)
    values, tokens = similarity.topk(min(top, similarity.shape[1]))
    lengths = thoughts[0].norm(dim=-1) / torch.cat(norms).mean()
    described = []
    for slot, (ids, nearness) in enumerate(zip(tokens.tolist(), values.tolist(), strict=True)):
        nearest = [(decode(model.tokenizer, [i]), cosine) for i, cosine in zip(ids, nearness, strict=True)]
        described.append(Thought(nearest, float(lengths[slot]), float(cosines[slot]), float(varying[slot])))
    return described
