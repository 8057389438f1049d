"""Choosing the next token."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import (
    EpsilonLogitsWarper,
    EtaLogitsWarper,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopHLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from .decoder import Chain
from .request import Request
from .settings import Settings

_LOWEST = -1e30  # an allowed token stays possible, whatever other options have done to its score


def apply_rules(scores: Tensor, requests: Sequence[Request], replies: Sequence[Sequence[int]]) -> None:
    """Apply the repetition penalty and the choices to each row of `scores`, in place. `replies` are what is written."""
    seen: dict[float, dict[int, list[int]]] = defaultdict(dict)  # penalty -> row -> tokens
    allowed: list[tuple[int, int]] = []  # rows and tokens
    for row, (request, reply) in enumerate(zip(requests, replies, strict=True)):
        settings = request.settings
        if settings.repetition_penalty != 1:
            tokens = list({*(request.ids if settings.penalize_prompt else ()), *reply} - {settings.slot_id})
            seen[float(settings.repetition_penalty)] |= {row: tokens} if tokens else {}
        if request.choices:
            allowed += [(row, token) for token in request.choices.allowed(reply, settings.end_ids)]
    for penalty, rows in seen.items():
        if rows:
            width = max(map(len, rows.values()))  # a token that is named twice is penalised once
            ids = torch.tensor([own + own[:1] * (width - len(own)) for own in rows.values()], device=scores.device)
            scores[list(rows)] = RepetitionPenaltyLogitsProcessor(penalty)(ids, scores[list(rows)])
    if allowed:
        places = tuple(torch.tensor(allowed, device=scores.device).T)
        kept = scores[places].clamp_min(_LOWEST)
        scores[places[0]] = -torch.inf
        scores[places] = kept


def next_tokens(logits: Tensor, chains: Sequence[Chain]) -> list[int]:
    """One token for each chain from its row of `logits`, which this may overwrite, by the rules of `generate`."""
    logits = logits.float()
    apply_rules(logits, [chain.request for chain in chains], [chain.tokens for chain in chains])
    alike: dict[Settings, list[int]] = defaultdict(list)
    for row, chain in enumerate(chains):
        alike[chain.request.settings].append(row)
    tokens: dict[int, int] = {}
    for settings, rows in alike.items():
        chosen = _choose(logits if len(alike) == 1 else logits[rows], [chains[row] for row in rows], settings)
        tokens.update(zip(rows, chosen, strict=True))
    return [tokens[row] for row in range(len(chains))]


def _choose(logits: Tensor, chains: Sequence[Chain], settings: Settings) -> list[int]:
    logits[:, settings.slot_id : settings.slot_id + 1] = -torch.inf  # an empty slice if it is past the vocabulary
    if not settings.do_sample:
        return logits.argmax(-1).tolist()

    config, candidates = settings.config, None
    if config.top_h is not None:
        dropped = TopHLogitsWarper(config.top_h)(None, logits / settings.temperature).isinf()
        logits = logits.masked_fill(dropped, -torch.inf)
    if 0 < settings.top_k < logits.shape[-1]:
        logits, candidates = logits.topk(settings.top_k)
    logits = logits / settings.temperature
    if settings.top_p < 1:
        logits = TopPLogitsWarper(settings.top_p)(None, logits)
    if config.min_p:
        logits = MinPLogitsWarper(config.min_p)(None, logits)
    if 0 < (config.typical_p or 0) < 1:
        logits = TypicalLogitsWarper(config.typical_p)(None, logits)
    if 0 < (config.epsilon_cutoff or 0) < 1:
        logits = EpsilonLogitsWarper(config.epsilon_cutoff)(None, logits)
    if 0 < (config.eta_cutoff or 0) < 1:
        logits = EtaLogitsWarper(config.eta_cutoff, device=logits.device)(None, logits)
    cumulative = logits.softmax(-1).cumsum(-1)
    draws = torch.tensor([[chain.draw()] for chain in chains], device=logits.device)
    chosen = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
    return (chosen if candidates is None else candidates.gather(1, chosen))[:, 0].tolist()
