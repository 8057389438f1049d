"""The choice of each chain's next token, on the device, with one transfer back for the whole batch."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor
from torch.nn.functional import pad
from transformers import (
    EpsilonLogitsWarper,
    EtaLogitsWarper,
    MinPLogitsWarper,
    TopHLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from ..upstream import to_device
from .attention import take_rows
from .constraints import Constraint
from .request import Settings, TokenScore
from .running import RunningChain

_LOWEST_ALLOWED_SCORE = -1e30  # an allowed token stays possible, whatever other options have done to its score


def next_tokens(logits: Tensor, chains: Sequence[RunningChain]) -> list[int]:
    """Choose each chain's token from its row of `logits`, by the rules of `generate`. This may overwrite `logits`.

    A chain for which none can be chosen gets a stand-in, and fails when that is written. The others are not affected.
    """
    scored = [row for row, chain in enumerate(chains) if chain.request.top_scores is not None]
    unchanged = take_rows(logits, scored) if scored else logits
    order, chosen = choose(logits, chains)
    tokens = [0] * len(chains)
    for row, token, log_prob in zip(order, *chosen.tolist(), strict=True):
        tokens[row], chain = int(token), chains[row]
        if math.isnan(log_prob) and not chain.progress.error:
            chain.progress.error = ValueError("No token can be chosen: the logits overflowed, or none is allowed.")
        if chain.request.wants_log_probs and chain.request.settings.do_sample:
            chain.log_probs[len(chain.tokens)] = log_prob
    if scored:
        _keep_scores(unchanged, [chains[row] for row in scored], [tokens[row] for row in scored])
    return tokens


def _keep_scores(logits: Tensor, chains: Sequence[RunningChain], tokens: list[int]) -> None:
    log_probs = logits.log_softmax(-1, torch.float32)
    written = log_probs.gather(1, to_device(torch.tensor(tokens), logits.device)[:, None])[:, 0].tolist()
    best = log_probs.topk(min(max(chain.request.top_scores or 0 for chain in chains) + 1, logits.shape[1]))
    for chain, log_prob, ids, values in zip(chains, written, best.indices.tolist(), best.values.tolist(), strict=True):
        likeliest = [pair for pair in zip(ids, values, strict=True) if pair[0] != chain.request.settings.slot_id]
        chain.scores[len(chain.tokens)] = TokenScore(log_prob, likeliest[: chain.request.top_scores])


def choose(logits: Tensor, chains: Sequence[RunningChain]) -> tuple[list[int], Tensor]:
    """The rows in some order, and for them `[2, rows]`: the tokens, and their log-probabilities (NaN for none)."""
    alike: dict[Settings, list[int]] = defaultdict(list)
    for row, chain in enumerate(chains):
        alike[chain.request.settings].append(row)
    logits, chosen = logits.float(), []
    for settings, rows in alike.items():
        scores, group = logits if len(alike) == 1 else take_rows(logits, rows), [chains[row] for row in rows]
        try:
            chosen.append(_sample(apply_rules(scores, group), group, settings))
        except Exception as error:
            if should_reduce_batch_size(error):
                raise
            for chain in group:
                chain.progress.error = error
            chosen.append(scores.new_zeros(2, len(rows)))
    return [row for rows in alike.values() for row in rows], torch.cat(chosen, 1)


def apply_rules(scores: Tensor, chains: Sequence[RunningChain]) -> Tensor:
    """Apply the penalties and the constraints in place, to the rows of chains that have the same settings."""
    settings = chains[0].request.settings
    if settings.repetition_penalty != 1:
        rows, tokens = _seen(chains, settings.penalize_prompt, scores.device)
        seen, penalty = scores[rows, tokens], settings.repetition_penalty
        scores[rows, tokens] = torch.where(seen < 0, seen * penalty, seen / penalty)
    if settings.presence_penalty or settings.frequency_penalty:
        rows, tokens = _seen(chains, False, scores.device)
        scores[rows, tokens] -= settings.presence_penalty  # once, however often a token is named
        scores.index_put_((rows, tokens), scores.new_full((), -settings.frequency_penalty), accumulate=True)
    constrained: dict[Constraint, list[int]] = defaultdict(list)
    for row, chain in enumerate(chains):
        if chain.request.constraint and not chain.stopped:
            constrained[chain.request.constraint].append(row)
    for constraint, numbers in constrained.items():
        replies, progress = [chains[n].tokens for n in numbers], [chains[n].progress for n in numbers]
        _forbid(scores, numbers, constraint.allowed(replies, progress, settings.end_ids))
    scores[:, settings.slot_id : settings.slot_id + 1] = -torch.inf  # an empty slice if it is past the vocabulary
    return scores


def _forbid(scores: Tensor, rows: list[int], bits: np.ndarray) -> None:
    """Leave these rows only the tokens whose bits are set."""
    packed, device = to_device(torch.from_numpy(bits), scores.device), scores.device
    places = to_device(torch.tensor([1 << place for place in range(8)], dtype=torch.uint8), device)
    allowed = pad((packed[..., None] & places).flatten(1), (0, scores.shape[1] - 8 * bits.shape[1])).bool()
    kept = torch.where(allowed, take_rows(scores, rows).clamp_min_(_LOWEST_ALLOWED_SCORE), -torch.inf)
    scores.index_copy_(0, to_device(torch.tensor(rows), device), kept)


def _seen(chains: Sequence[RunningChain], with_prompt: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """The row and the id of each token that the chains have so far, apart from the slots."""
    parts = [chain.seen(with_prompt) for chain in chains]
    tokens = np.frombuffer(b"".join(parts), np.int32)
    rows = np.repeat(np.arange(len(parts), dtype=np.int32), [len(part) // tokens.itemsize for part in parts])
    words = tokens != chains[0].request.settings.slot_id
    both = to_device(torch.from_numpy(np.stack([rows[words], tokens[words]])), device).long()
    return both[0], both[1]


def _sample(logits: Tensor, chains: Sequence[RunningChain], settings: Settings) -> Tensor:
    if not settings.do_sample:
        best, tokens = logits.max(-1)
        return torch.stack([tokens.float(), best * 0])  # which is NaN unless the best is finite

    config, candidates = settings.config, None
    if config.top_h is not None:
        dropped = TopHLogitsWarper(config.top_h)(None, logits / settings.temperature).isinf()
        logits = logits.masked_fill(dropped, -torch.inf)
    if 0 < settings.top_k < logits.shape[-1]:
        logits, candidates = logits.topk(settings.top_k)
    logits = logits.div_(settings.temperature)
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
    probabilities = logits.softmax(-1)
    cumulative = probabilities.cumsum(-1)
    draws = to_device(torch.tensor([chain.draw() for chain in chains]), logits.device)[:, None]
    chosen = torch.searchsorted(cumulative, draws * cumulative[:, -1:]).clamp_max_(logits.shape[1] - 1)  # for NaN
    tokens = chosen if candidates is None else candidates.gather(1, chosen)
    return torch.cat([tokens.float(), probabilities.gather(1, chosen).log()], 1).T  # fp32 holds any id exactly
