"""One chat completion, as a whole reply or as server-sent events, and what `/metrics` counts of it."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any
from uuid import uuid4

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..engine import UnconstrainedReplyError
from ..prompting.reader import PromptTooLongError
from .models import too_long
from .protocol import ApiError, ChatRequest
from .worker import Piece

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ["model", *labels], "softcot", registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, ["model"], "softcot", registry=registry, buckets=_SECONDS)

        self.requests = counter("requests", "Chat completions and errors. 499 is a client that left.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in prompts, with the thoughts.")
        self.completion_tokens = counter("completion_tokens", "Tokens in replies.")
        self.first_token = seconds("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.duration = seconds("request_duration_seconds", "From a request's arrival to its last token.")
        self.chains = Gauge("softcot_chains_in_flight", "Chains of the unfinished requests.", registry=registry)


CLIENT_LEFT = 499  # as in nginx's logs


def as_api_error(error: Exception) -> ApiError:
    """What a client may know of a failure. Its details can name files and hosts, so they go only to the log."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, PromptTooLongError):
        return too_long(error)
    if isinstance(error, UnconstrainedReplyError):
        return ApiError(502, str(error), "constrain_labels")
    if isinstance(error, ConnectionError):
        return ApiError(502, "The vLLM server behind this one failed. This server's log has the cause.")
    return ApiError(500, "The server failed to answer this request. Its log has the cause.")


class Completion:
    """It belongs to the event loop, but any thread may call `deliver`."""

    def __init__(self, request: ChatRequest, metrics: Metrics, arrival: float) -> None:
        self.request, self.metrics, self.arrival = request, metrics, arrival
        self.prompt_tokens = self.completion_tokens = 0
        self.status = CLIENT_LEFT  # until it ends in another way
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[Piece | Exception] = asyncio.Queue()
        self._head = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time()), "model": request.model}

    def deliver(self, news: Piece | Exception) -> None:
        with suppress(RuntimeError):  # the loop has closed, because the server was stopped by force
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)

    async def start(self, prompt_tokens: int) -> None:
        """Wait for the first token, so that even a stream can report an early failure by its status."""
        self._first, self.prompt_tokens = await self._next(), prompt_tokens
        self.metrics.first_token.labels(self.request.model).observe(time.perf_counter() - self.arrival)
        self.metrics.prompt_tokens.labels(self.request.model).inc(prompt_tokens)

    async def whole(self) -> dict[str, Any]:
        choices: list[dict[str, Any]] = [
            {"index": index, "message": {"role": "assistant", "content": ""}, "logprobs": None}
            for index in range(self.request.n)
        ]
        async for piece in self._pieces():
            choices[piece.index]["message"]["content"] += piece.text
            choices[piece.index]["finish_reason"] = piece.finish_reason
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        with_usage = self.request.stream_options.include_usage
        head = self._head | {"object": "chat.completion.chunk"} | ({"usage": None} if with_usage else {})

        def chunk(index: int, delta: dict[str, str], reason: str | None = None) -> str:
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": reason}
            return _event(head | {"choices": [choice]})

        yield "".join(chunk(index, {"role": "assistant", "content": ""}) for index in range(self.request.n))
        try:
            async for piece in self._pieces():
                if piece.text:
                    yield chunk(piece.index, {"content": piece.text})
                if piece.finish_reason:
                    yield chunk(piece.index, {}, piece.finish_reason)
        except ApiError as error:
            self.status = error.status
            yield _event(error.body)
        else:
            if with_usage:
                yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    async def _pieces(self) -> AsyncIterator[Piece]:
        piece, unfinished = self._first, self.request.n
        written = self.metrics.completion_tokens.labels(self.request.model)
        while True:
            self.completion_tokens += piece.tokens
            written.inc(piece.tokens)
            yield piece
            if not (unfinished := unfinished - bool(piece.finish_reason)):
                break
            piece = await self._next()
        self.status = 200
        self.metrics.duration.labels(self.request.model).observe(time.perf_counter() - self.arrival)

    async def _next(self) -> Piece:
        if isinstance(news := await self._news.get(), Exception):
            raise as_api_error(news)
        return news

    def _usage(self) -> dict[str, int]:
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        return usage | {"total_tokens": sum(usage.values())}


def _event(data: dict[str, Any]) -> str:
    # In ASCII, because some clients split lines at U+2028 too.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
