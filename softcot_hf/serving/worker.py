"""The one thread that owns the engines. Other threads hand it orders, and it hands back pieces of text."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from ..engine import Engine
from ..engine.request import Event, Request, TokenScore, Written
from ..engine.solver import Vote
from ..engine.voting import Chain
from .models import ServedModel
from .protocol import ApiError, ChatRequest, as_api_error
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
    request: ChatRequest
    vote: Vote  # its chains, even where they are separate choices
    deliver: Callable[[Piece | Exception], None]
    request_ids: list[int] = field(default_factory=list)  # in its model's engine


class _ChainReader:
    """Turns one chain's events into pieces."""

    def __init__(self, order: Order, number: int) -> None:
        self.order, self.number, self.finished = order, number, False
        job, request = order.vote.job, order.request
        self.stream = TextStream(order.model.decode, request.stop, job.ids[-1:] if request.continues else [])
        self.splitter, self.written = ThinkingSplitter(job.opened_thinking), Written([], False)

    def read(self, event: Event) -> list[Piece]:
        self.written.add(event)
        request, vote, end_ids = self.order.request, self.order.vote, self.order.vote.solver.settings.end_ids
        if request.votes:  # the one choice is the winning chain, and comes whole
            self.finished = event.finished
            vote.add({self.number: self.written} if self.finished else {})
            return []
        text, tokens, confidence = "", 0, None
        for token in event.token_ids:
            if not self.stream.stopped:
                text += "" if token in end_ids else self.stream.add(token)
                tokens += 1
        if event.finished:
            text += self.stream.finish()
        self.finished = event.finished or self.stream.stopped
        reason = "length" if event.truncated and not self.stream.stopped else "stop"
        is_whole = event.finished and not self.stream.stopped and not request.continues
        if is_whole and (vote.solver.grammar or vote.solver.verifier or vote.job.confidence):
            confidence = _valid(vote.solver.chain(self.written, vote.job, vote.scorer)).confidence
        thinking, text = self.splitter.add(text, self.finished)
        scored = zip(event.token_ids[:tokens], event.scores, strict=False)
        logprobs = [self._logprobs(token, score) for token, score in scored if token not in end_ids]
        parts = text, tokens, reason if self.finished else None, confidence, thinking, logprobs
        # Greedy choices would all be the same, so one chain serves them all.
        return [Piece(index, *parts) for index in range(self.number, request.n, vote.total)]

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
        self._send(partial(self._drop, order, order.request_ids))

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
            if not order.vote.waits:
                order.deliver(_winner(order.vote))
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
                    self._read(event, order, chains)
                except Exception as error:
                    self._fail(order, error)

    def _read(self, event: Event, order: Order, chains: list[_ChainReader]) -> None:
        if event.error:
            raise event.error
        if not chains[event.chain].finished:
            for piece in chains[event.chain].read(event):
                order.deliver(piece)
        if all(chain.finished for chain in chains):
            self._drop(order, [event.request_id])  # it is still running if a stop string ended it
            if order.request.votes:
                self._start(order)

    def _fail(self, order: Order, error: Exception) -> None:
        # Nothing is logged of the client's own errors, or of an invalid reply, whose error quotes it.
        if not isinstance(error, ApiError) and as_api_error(error).status >= 500:
            logger.error("A request to %s failed.", order.model.name, exc_info=error)
        self._drop(order, order.request_ids)
        order.deliver(error)

    def _drop(self, order: Order, request_ids: list[int]) -> None:
        for request_id in request_ids:
            order.model.engine.abort(request_id)
            self._open[order.model.engine].pop(request_id, None)


def _valid(chain: Chain) -> Chain:
    if chain.error:
        raise ApiError(500, chain.error, "response_format", "invalid_reply")
    return chain


def _winner(vote: Vote) -> Piece:
    solution = vote.solution()
    tokens = sum(len(chain.token_ids) for chain in solution.chains)
    chain = _valid(solution.chains[solution.winner])
    thinking, text = ThinkingSplitter().add(chain.text, last=True)
    return Piece(0, text, tokens, "length" if chain.truncated else "stop", solution.confidence, thinking)


def _requests(order: Order) -> Iterator[tuple[Request, list[_ChainReader]]]:
    """Yield the order's next requests for the engine, each with a reader for each of its chains."""
    for request, numbers in order.vote.next_round():
        seeds, chains = request.seeds, [_ChainReader(order, number) for number in numbers]
        if order.request.stop:  # an engine aborts whole requests, and each chain must be able to stop alone
            if order.model.options.engine == "vllm":  # vLLM counts on from the first seed of a request
                seeds = range(seeds[0], seeds[0] + len(seeds))
            yield from ((replace(request, seeds=[seed]), [chain]) for seed, chain in zip(seeds, chains, strict=True))
        else:
            yield request, chains
