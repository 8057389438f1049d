"""The one thread that owns the engines. Other threads hand it orders, and it hands back pieces of text."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from ..engine import Engine, Event, Request, Written
from ..engine.request import TokenScore
from ..engine.solver import Vote
from ..prompting.reader import PromptTooLongError
from .models import ServedModel
from .reply_text import TextStream, ThinkingSplitter

logger = logging.getLogger(__name__)

_LOWEST_LOGPROB = -9999.0  # as in OpenAI's API. JSON has no infinity


@dataclass(frozen=True)
class Piece:
    """The next part of the text of one choice."""

    index: int
    text: str
    tokens: int  # the number written since the choice's last piece
    finish_reason: str | None
    confidence: float | None = None  # in its last piece, if the model has a means to tell
    thinking: str = ""
    logprobs: list[dict[str, Any]] = field(default_factory=list)  # of those tokens, if they were asked for


@dataclass(eq=False)
class Order:
    """One chat request. `deliver` is called in the worker's thread, and after an exception it is not called again."""

    model: ServedModel
    poll: Vote
    votes: bool  # if so, the one choice is the winning chain, and comes whole
    num_choices: int
    stops: Sequence[str]
    continues: bool  # whether the prompt holds the start of the reply
    deliver: Callable[[Piece | Exception], None]
    request_ids: list[int] = field(default_factory=list)  # in its model's engine


@dataclass
class _ChainReader:
    """Turns one chain's events into pieces."""

    order: Order
    number: int
    choices: range  # greedy choices would all be the same, so one chain serves them all
    stream: TextStream
    opening: str  # a thinking block that the prompt left open
    splitter: ThinkingSplitter = field(default_factory=ThinkingSplitter)
    finished: bool = False
    written: Written = field(default_factory=lambda: Written([], False))

    def read(self, event: Event) -> list[Piece]:
        self.written.add(event)
        poll, end_ids = self.order.poll, self.order.poll.solver.settings.end_ids
        if self.order.votes:
            self.finished = event.finished
            poll.add({self.number: self.written} if self.finished else {})
            return []
        text, tokens, self.opening = self.opening, 0, ""
        for token in event.token_ids:
            if not self.stream.stopped:
                text += "" if token in end_ids else self.stream.add(token)
                tokens += 1
        if event.finished:
            text += self.stream.finish()
        self.finished = event.finished or self.stream.stopped
        reason = "length" if event.truncated and not self.stream.stopped else "stop"
        is_whole = event.finished and not self.stream.stopped and not self.order.continues
        is_judged = is_whole and (poll.solver.verifier or poll.job.confidence)
        confidence = poll.solver.chain(self.written, poll.job, poll.scorer).confidence if is_judged else None
        thinking, text = self.splitter.add(text, self.finished)
        scored = zip(event.token_ids[:tokens], event.scores, strict=False)
        logprobs = [self._logprobs(token, score) for token, score in scored if token not in end_ids]
        parts = text, tokens, reason if self.finished else None, confidence, thinking, logprobs
        return [Piece(index, *parts) for index in self.choices]

    def _logprobs(self, token: int, score: TokenScore) -> dict[str, Any]:
        def entry(token: int, log_prob: float) -> dict[str, Any]:
            return self.order.model.spelling(token) | {"logprob": max(log_prob, _LOWEST_LOGPROB)}

        return entry(token, score.log_prob) | {"top_logprobs": [entry(*pair) for pair in score.likeliest]}


class Worker:
    """Steps the engines in turn. Any thread may call `submit`, `cancel` and `stop`."""

    def __init__(self, engines: Iterable[Engine]) -> None:
        self._open: dict[Engine, dict[int, tuple[Order, list[_ChainReader]]]] = {engine: {} for engine in engines}
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def submit(self, order: Order) -> None:
        self._send(partial(self._start, order))

    def cancel(self, order: Order) -> None:
        """Abort the order's chains, if any are unfinished."""
        self._send(partial(self._drop, order))

    def stop(self) -> None:
        self._send(None)

    def run(self) -> None:
        """Work until `stop`."""
        while True:
            while not self._inbox.empty() or not any(self._open.values()):
                if (task := self._inbox.get()) is None:
                    return
                task()
            for engine, requests in self._open.items():
                if requests:
                    self._step(engine)

    def _send(self, task: Callable[[], None] | None) -> None:
        self._inbox.put(task)
        for engine in self._open:
            engine.wake()

    def _start(self, order: Order) -> None:
        """Add the order's requests, or those of a vote's next round. A vote that is over is delivered."""
        engine, is_later_round = order.model.engine, bool(order.request_ids)
        try:
            for request, chains in _requests(order):
                order.request_ids.append(engine.add(request, first=is_later_round))
                self._open[engine][order.request_ids[-1]] = order, chains
            if order.votes and not order.poll.waits:
                order.deliver(_winner(order.poll))
        except Exception as error:
            self._fail(order, error)

    def _step(self, engine: Engine) -> None:
        requests = self._open[engine]
        try:
            events = engine.step()
        except Exception as error:
            events = [Event(request_id, 0, error=error) for request_id in requests]
        for event in events:
            if event.request_id in requests:
                order, chains = requests[event.request_id]
                try:
                    if event.error:
                        raise event.error
                    if not chains[event.chain].finished:
                        for piece in chains[event.chain].read(event):
                            order.deliver(piece)
                except Exception as error:
                    self._fail(order, error)
                else:
                    if all(chain.finished for chain in chains):
                        engine.abort(event.request_id)  # it is still running if a stop string ended it
                        del requests[event.request_id]
                        if order.votes:
                            self._start(order)

    def _fail(self, order: Order, error: Exception) -> None:
        if not isinstance(error, PromptTooLongError):
            logger.error("A request to %s failed.", order.model.name, exc_info=error)
        self._drop(order)
        order.deliver(error)

    def _drop(self, order: Order) -> None:
        for request_id in order.request_ids:
            order.model.engine.abort(request_id)
            self._open[order.model.engine].pop(request_id, None)


def _winner(poll: Vote) -> Piece:
    solution = poll.solution()
    chain, tokens = solution.chains[solution.winner], sum(len(own.token_ids) for own in solution.chains)
    thinking, text = ThinkingSplitter().add(chain.text, last=True)
    return Piece(0, text, tokens, "length" if chain.truncated else "stop", solution.confidence, thinking)


def _requests(order: Order) -> Iterator[tuple[Request, list[_ChainReader]]]:
    """Yield the order's requests for the engine, each with a reader for each of its chains."""
    job = order.poll.job
    count = sum(len(request.seeds) for request in job.requests)

    def reader(number: int) -> _ChainReader:
        stream = TextStream(order.model.decode, order.stops, job.ids[-1:] if order.continues else [])
        return _ChainReader(order, number, range(number, order.num_choices, count), stream, job.opened_thinking)

    if order.votes:
        yield from ((request, list(map(reader, numbers))) for request, numbers in order.poll.next_round())
        return
    for part, request in enumerate(job.requests):
        chains = list(map(reader, range(part, count, len(job.requests))))
        if order.stops:  # an engine aborts whole requests, and each chain must be able to stop alone
            seeds = request.seeds
            if order.model.options.engine == "vllm":  # vLLM counts on from the first seed of a request
                seeds = range(seeds[0], seeds[0] + len(seeds))
            for seed, chain in zip(seeds, chains, strict=True):
                yield replace(request, seeds=[seed]), [chain]
        else:
            yield request, chains
