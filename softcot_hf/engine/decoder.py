"""What the three ways of decoding have in common."""

import warnings
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from random import Random

from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor
from transformers import PreTrainedModel

from .request import Event, Request
from .settings import Settings


@dataclass(eq=False)
class Chain:
    """A chain that is waiting or being written."""

    request_id: int
    number: int
    request: Request
    stream: bool  # whether its tokens are wanted before it ends
    tokens: list[int] = field(default_factory=list)
    stopped: bool = False  # finished, failed or aborted
    _draws: list[float] = field(default_factory=list)

    def draw(self) -> float:
        """The random number in (0, 1] for the next token. It depends only on the seed and the token's position."""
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
        return Event(self.request_id, self.number, tokens, self.stopped, self.stopped and not ended)

    def fail(self, error: Exception) -> Event:
        self.stopped = True
        return Event(self.request_id, self.number, finished=True, error=error)


class Decoder(ABC):
    """One way to write chains. It works on at most `batch_size` of them at a time."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.waiting: deque[list[Chain]] = deque()  # the chains of a group have the same prompt and tokens

    def check(self, settings: Settings) -> None:  # noqa: B027
        """Raise a ValueError for settings that this decoder cannot apply."""

    def accepts(self, settings: Settings) -> bool:
        """False leaves the request to the engine's next decoder."""
        return True

    @abstractmethod
    def step(self) -> list[Event]:
        """Do some of the work. A chain that was stopped from outside is dropped."""

    @abstractmethod
    def rest(self) -> None:
        """Every chain has stopped: free the memory, and keep nothing that was computed from the weights."""


class LocalDecoder(Decoder):
    """A decoder on this machine. Out of memory, it goes on with half the batch, and keeps every token written."""

    def __init__(self, model: PreTrainedModel, batch_size: int) -> None:
        super().__init__(batch_size)
        self.model, self.full_batch_size = model, batch_size
        self.running: list[Chain] = []
        self.events: list[Event] = []

    @abstractmethod
    def advance(self) -> None:
        """Move chains from `waiting` to `running`, write tokens, and add to `events`."""

    @abstractmethod
    def release(self) -> None:
        """Drop what has been computed for the running chains."""

    def step(self) -> list[Event]:
        while self.waiting and all(chain.stopped for chain in self.waiting[0]):
            self.waiting.popleft()
        batch_size = self.batch_size
        try:
            self.advance()
        except Exception as error:
            if self._should_halve(error):
                self.batch_size = min(batch_size, len(self.running) + sum(map(len, self.waiting))) // 2
                warnings.warn(f"Out of memory: going on with batch_size={self.batch_size}.", stacklevel=2)
            else:
                # With nothing running, it was the first waiting request that could not start.
                failed = self.running or (self.waiting.popleft() if self.waiting else [])
                self.events += [chain.fail(error) for chain in failed if not chain.stopped]
            self._start_again()
        except BaseException:  # an interrupt, which may have left the batch half written
            self._start_again()
            raise
        if self.batch_size < batch_size:  # outside the handler, whose traceback holds the failed batch's tensors
            clear_device_cache(garbage_collection=True)
        events, self.events = self.events, []
        return events

    def rest(self) -> None:
        self.release()
        self.running, self.batch_size = [], self.full_batch_size

    def admit(self, most: int) -> tuple[list[Chain], Tensor] | None:
        """Start up to `most` chains of the first waiting group. Gives them and their prompt, unless they are over."""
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
        if rest := group[most:]:
            self.waiting.appendleft(rest)
        self.running += group[:most]
        return group[:most], embeds

    def _should_halve(self, error: Exception) -> bool:
        several = min(self.batch_size, len(self.running) + sum(map(len, self.waiting))) > 1
        return several and should_reduce_batch_size(error)

    def _start_again(self) -> None:
        """The running chains go back to the front of the queue, each with the tokens that it has."""
        self.release()
        self.waiting.extendleft([chain] for chain in reversed(self.running) if not chain.stopped)
        self.running = []
