"""The base classes of the three decoders."""

import warnings
from abc import ABC, abstractmethod
from collections import deque
from itertools import islice
from statistics import fmean

from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor
from transformers import PreTrainedModel

from .memory import default_batch_size
from .request import Event, Settings
from .running import RunningChain
from .states import watched_layers

_USUAL_REPLY_TOKENS = 320  # that a batch's chains have on average when it is at its largest, if they may have more
_PROMPTS_MEASURED = 256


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

    def drop_prefixes(self) -> None:  # noqa: B027
        """Drop the prompts' common starts, which are otherwise kept for later requests."""

    @abstractmethod
    def step(self) -> list[Event]:
        """Write more tokens, and drop the chains that were aborted."""

    @abstractmethod
    def free_memory(self) -> None:
        """Drop what was computed for the chains. The engine calls this once every chain has stopped."""


class LocalDecoder(Decoder):
    """A decoder on this machine. When a step fails, it halves the batch and keeps every token written."""

    largest_default: int | None = None  # of the batch size, however much memory is free

    def __init__(self, model: PreTrainedModel, batch_size: int | None) -> None:
        """With no `batch_size`, it follows from the free memory and the requests, whenever work starts."""
        super().__init__(batch_size or 0)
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
        batch_size = self.batch_size = self.batch_size or self.full_batch_size or self._default_batch_size()
        try:
            self.advance()
        except Exception as error:
            self._recover(error)
            self._requeue()
        except BaseException:  # an interrupt, which may have left the batch half written
            self._requeue()
            raise
        if 0 < self.batch_size < batch_size:  # outside the handler, whose traceback holds the failed batch's tensors
            clear_device_cache(garbage_collection=True)
        events, self.events = self.events, []
        return events

    def free_memory(self) -> None:
        self.drop_batch()
        self.running, self.batch_size = [], 0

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

    def _recover(self, error: Exception) -> None:
        """Go on with a smaller batch, until the request that is the cause fails alone."""
        if self._should_halve(error):
            self.batch_size = self._largest_batch() // 2
            warnings.warn(f"Out of memory: going on with batch_size={self.batch_size}.", stacklevel=3)
        elif len({chain.request_id for chain in self.running}) > 1:
            self.batch_size = len(self.running) // 2
        else:  # with nothing running, it was the first waiting request that could not start
            failed = self.running or (self.waiting.popleft() if self.waiting else [])
            self.events += [chain.fail(error) for chain in failed if not chain.stopped]
            self.batch_size = 0  # so the next step takes the full size again

    def _default_batch_size(self) -> int:
        requests = [group[0].request for group in islice(self.waiting, _PROMPTS_MEASURED)]
        tokens = fmean([len(one.ids) + min(one.max_new_tokens, _USUAL_REPLY_TOKENS) for one in requests] or [1])
        size = default_batch_size(self.model, tokens)
        return min(size, self.largest_default or size)

    def _largest_batch(self) -> int:
        return min(self.batch_size, len(self.running) + sum(map(len, self.waiting)))

    def _should_halve(self, error: Exception) -> bool:
        return self._largest_batch() > 1 and should_reduce_batch_size(error)

    def _requeue(self) -> None:
        """Put the running chains back at the front of the queue, each with the tokens that it has."""
        self.drop_batch()
        self.waiting.extendleft([chain] for chain in reversed(self.running) if not chain.stopped)
        self.running = []
