"""A chain that is being written."""

from array import array
from dataclasses import dataclass, field
from random import Random

from .constraints import Progress
from .request import Event, Request, TokenScore


@dataclass(eq=False, slots=True)
class RunningChain:
    """A chain that is waiting or being written."""

    request_id: int
    number: int  # an index into the request's seeds
    request: Request
    stream: bool  # whether its tokens are wanted before it ends
    tokens: list[int] = field(default_factory=list)
    stopped: bool = False  # finished, failed or aborted
    log_probs: dict[int, float] = field(default_factory=dict)  # by position
    scores: dict[int, TokenScore] = field(default_factory=dict)  # by position
    progress: Progress = field(default_factory=Progress)
    _draws: list[float] = field(default_factory=list)
    _random: Random | None = None
    _seen: "array[int] | None" = None

    def draw(self) -> float:
        """Return the random number in (0, 1] for the next token. It depends only on the seed and the position."""
        while len(self._draws) <= len(self.tokens):
            self._random = self._random or Random(self.request.seeds[self.number])
            self._draws.append(1 - self._random.random())
        return self._draws[len(self.tokens)]

    def seen(self, with_prompt: bool) -> bytes:
        """Its tokens as 32-bit numbers, which can be joined with those of many other chains at little cost."""
        seen = self._seen = self._seen or array("i", self.request.ids)
        seen.extend(self.tokens[len(seen) - len(self.request.ids) :])
        return (seen if with_prompt else seen[len(self.request.ids) :]).tobytes()

    def write(self, tokens: list[int], ended: bool = False, cut_short: bool = False) -> Event | None:
        """Add tokens. The chain finishes at an end token, at its limit, or if something else has stopped it.

        One that is not streamed gives no event until then, which saves Python's time in a large batch. If the
        choice of the tokens failed, the event is that error.
        """
        if self.progress.error:
            return self.fail(self.progress.error)
        self.tokens += tokens
        ended = ended or (bool(tokens) and tokens[-1] in self.request.settings.end_ids)
        self.stopped = ended or cut_short or len(self.tokens) >= self.request.max_new_tokens
        if not (self.stopped or self.stream):
            return None
        new, length = tokens if self.stream else self.tokens, len(self.tokens)
        event = Event(self.request_id, self.number, new, self.stopped, self.stopped and not ended)
        if self.scores:
            event.scores = [self.scores.pop(position) for position in range(length - len(new), length)]
        if self.stopped and self.log_probs:
            event.log_probs = [self.log_probs[position] for position in range(length)]
        return event

    def fail(self, error: Exception) -> Event:
        self.stopped = True
        return Event(self.request_id, self.number, finished=True, error=error)
