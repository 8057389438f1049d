"""The base classes of the three decoders, and the choice of the next token, which the two local ones share."""

import warnings
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from random import Random

import proclimits
import psutil
import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor
from transformers import (
    EpsilonLogitsWarper,
    EtaLogitsWarper,
    MinPLogitsWarper,
    PreTrainedModel,
    RepetitionPenaltyLogitsProcessor,
    TopHLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from .request import Event, Request, Settings
from .states import watched_layers

_LOWEST_ALLOWED_SCORE = -1e30  # an allowed token stays possible, whatever other options have done to its score


@dataclass(eq=False)
class RunningChain:
    """A chain that is waiting or being written."""

    request_id: int
    number: int  # an index into the request's seeds
    request: Request
    stream: bool  # whether its tokens are wanted before it ends
    tokens: list[int] = field(default_factory=list)
    stopped: bool = False  # finished, failed or aborted
    state_sum: Tensor | None = None  # over the positions that chose its tokens
    last_state: Tensor | None = None
    log_probs: dict[int, float] = field(default_factory=dict)  # by position
    _draws: list[float] = field(default_factory=list)

    def draw(self) -> float:
        """Return the random number in (0, 1] for the next token. It depends only on the seed and the position."""
        while len(self._draws) <= len(self.tokens):
            self._draws.append(1 - self._random.random())
        return self._draws[len(self.tokens)]

    @cached_property
    def _random(self) -> Random:
        return Random(self.request.seeds[self.number])

    def write(self, tokens: list[int], ended: bool = False) -> Event:
        """Add tokens. The chain finishes at an end token, at its limit, or if something else has `ended` it."""
        self.tokens += tokens
        ended = ended or (bool(tokens) and tokens[-1] in self.request.settings.end_ids)
        self.stopped = ended or len(self.tokens) >= self.request.max_new_tokens
        event = Event(self.request_id, self.number, tokens, self.stopped, self.stopped and not ended)
        if self.stopped and self.state_sum is not None and self.last_state is not None:
            event.states = torch.cat([self.state_sum / len(self.tokens), self.last_state]).cpu()
        if self.stopped and self.log_probs:
            event.log_probs = [self.log_probs[position] for position in range(len(self.tokens))]
        return event

    def fail(self, error: Exception) -> Event:
        self.stopped = True
        return Event(self.request_id, self.number, finished=True, error=error)


class Decoder(ABC):
    """One way to write chains. It works on at most `batch_size` of them at a time."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.waiting: deque[list[RunningChain]] = deque()  # the chains of a group have the same prompt and tokens

    def check(self, settings: Settings) -> None:  # noqa: B027
        """Raise a ValueError for settings that this decoder cannot apply."""

    def check_states(self) -> None:  # noqa: B027
        """Raise a ValueError if this decoder cannot give the backbone's states."""

    def accepts(self, settings: Settings) -> bool:
        """Whether this decoder takes a request with these settings. If not, the engine asks its next decoder."""
        return True

    def wake(self) -> None:  # noqa: B027
        """Make a `step` that is waiting for a server return. Any thread may call this."""

    @abstractmethod
    def step(self) -> list[Event]:
        """Write more tokens, and drop the chains that were aborted."""

    @abstractmethod
    def free_memory(self) -> None:
        """Drop everything that was computed from the weights. The engine calls this once every chain has stopped."""


class LocalDecoder(Decoder):
    """A decoder on this machine. When memory runs out, it halves the batch and keeps every token written."""

    def __init__(self, model: PreTrainedModel, batch_size: int) -> None:
        super().__init__(batch_size)
        self.model, self.full_batch_size = model, batch_size
        self.running: list[RunningChain] = []
        self.events: list[Event] = []

    @abstractmethod
    def advance(self) -> None:
        """Move chains from `waiting` to `running`, write tokens, and add to `events`."""

    @abstractmethod
    def drop_batch(self) -> None:
        """Drop what has been computed for the running chains."""

    def check_states(self) -> None:
        if not watched_layers(self.model):
            raise ValueError(f"The verifier cannot find the layers of the {self.model.config.model_type} model.")

    def step(self) -> list[Event]:
        while self.waiting and all(chain.stopped for chain in self.waiting[0]):
            self.waiting.popleft()
        batch_size = self.batch_size
        try:
            self.advance()
        except Exception as error:
            if self._should_halve(error):
                self.batch_size = self._largest_batch() // 2
                warnings.warn(f"Out of memory: going on with batch_size={self.batch_size}.", stacklevel=2)
            else:
                # With nothing running, it was the first waiting request that could not start.
                failed = self.running or (self.waiting.popleft() if self.waiting else [])
                self.events += [chain.fail(error) for chain in failed if not chain.stopped]
            self._requeue()
        except BaseException:  # an interrupt, which may have left the batch half written
            self._requeue()
            raise
        if self.batch_size < batch_size:  # outside the handler, whose traceback holds the failed batch's tensors
            clear_device_cache(garbage_collection=True)
        events, self.events = self.events, []
        return events

    def free_memory(self) -> None:
        self.drop_batch()
        self.running, self.batch_size = [], self.full_batch_size

    def admit(self, limit: int) -> tuple[list[RunningChain], Tensor] | None:
        """Start up to `limit` chains of the first waiting group. Return them and their prompt, unless they stopped."""
        group = [chain for chain in self.waiting[0] if not chain.stopped]
        try:
            embeds = group[0].request.checked_embeds(self.model) if group else None
        except Exception as error:
            if self._should_halve(error):
                raise
            self.events += [chain.fail(error) for chain in group]
            embeds = None
        self.waiting.popleft()
        if embeds is None:
            return None
        if group[limit:]:
            self.waiting.appendleft(group[limit:])
        self.running += group[:limit]
        return group[:limit], embeds

    def _largest_batch(self) -> int:
        return min(self.batch_size, len(self.running) + sum(map(len, self.waiting)))

    def _should_halve(self, error: Exception) -> bool:
        return self._largest_batch() > 1 and should_reduce_batch_size(error)

    def _requeue(self) -> None:
        """Put the running chains back at the front of the queue, each with the tokens that it has."""
        self.drop_batch()
        self.waiting.extendleft([chain] for chain in reversed(self.running) if not chain.stopped)
        self.running = []


def add_states(chains: Sequence[RunningChain], states: Tensor) -> None:
    """Give each chain the state, `[chains, width]`, from which its next token was chosen."""
    zeros = torch.zeros_like(states[0])
    sums = torch.stack([zeros if chain.state_sum is None else chain.state_sum for chain in chains]).add_(states)
    for chain, state_sum, state in zip(chains, sums, states, strict=True):
        if chain.request.wants_states:
            chain.state_sum, chain.last_state = state_sum, state


def available_bytes() -> int:
    """Return the free memory of the machine or its container, whichever is less. Idle page cache counts as free."""
    machine, container = psutil.virtual_memory().available, proclimits.get_memory_budget()
    return min(machine, container.available) if container else machine


def apply_rules(scores: Tensor, requests: Sequence[Request], replies: Sequence[Sequence[int]]) -> None:
    """Apply the repetition penalty and the choices to each row of `scores` in place, given the replies so far."""
    seen: dict[float, dict[int, list[int]]] = defaultdict(dict)  # penalty -> row -> tokens
    allowed: list[tuple[int, int]] = []  # rows and tokens
    for row, (request, reply) in enumerate(zip(requests, replies, strict=True)):
        settings = request.settings
        if settings.repetition_penalty != 1:
            tokens = list({*(request.ids if settings.penalize_prompt else ()), *reply} - {settings.slot_id})
            if tokens:
                seen[float(settings.repetition_penalty)][row] = tokens
        if request.choices:
            allowed += [(row, token) for token in request.choices.allowed(reply, settings.end_ids)]
    for penalty, rows in seen.items():
        width = max(map(len, rows.values()))  # rows are padded with their first token, which is still penalised once
        padded = [tokens + tokens[:1] * (width - len(tokens)) for tokens in rows.values()]
        ids = torch.tensor(padded, device=scores.device)
        scores[list(rows)] = RepetitionPenaltyLogitsProcessor(penalty)(ids, scores[list(rows)])
    if allowed:
        places = tuple(torch.tensor(allowed, device=scores.device).T)
        kept = scores[places].clamp_min(_LOWEST_ALLOWED_SCORE)
        scores[places[0]] = -torch.inf
        scores[places] = kept


def next_tokens(logits: Tensor, chains: Sequence[RunningChain]) -> list[int]:
    """Choose each chain's token from its row of `logits`, by the rules of `generate`. This may overwrite `logits`."""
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


def _choose(logits: Tensor, chains: Sequence[RunningChain], settings: Settings) -> list[int]:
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
    probabilities = logits.softmax(-1)
    cumulative = probabilities.cumsum(-1)
    draws = torch.tensor([[chain.draw()] for chain in chains], device=logits.device)
    chosen = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
    if any(chain.request.wants_log_probs for chain in chains):
        for chain, log_prob in zip(chains, probabilities.gather(1, chosen)[:, 0].log().tolist(), strict=True):
            chain.log_probs[len(chain.tokens)] = log_prob
    return (chosen if candidates is None else candidates.gather(1, chosen))[:, 0].tolist()
