"""The HTTP side of the server: the routes and their limits, the replies, and the metrics."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Annotated, Any
from uuid import uuid4

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .models import ServedModel
from .options import ServingOptions
from .protocol import CLIENT_LEFT, ApiError, ChatRequest, as_api_error
from .worker import Order, Piece, Worker

BODY_SECONDS = 60
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
_ERROR_HEADERS[500] = {"Connection": "close"}  # uvicorn closes it after an unexpected error, so no client may reuse it
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # so that a proxy does not buffer
_LATENCY_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class Metrics:
    """The figures that `/metrics` shows."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ["model", *labels], "softcot", registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, ["model"], "softcot", registry=registry, buckets=_LATENCY_BUCKETS)

        self.requests = counter("requests", "Chat completions and errors. 499 is a client that left.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in prompts, with the thoughts.")
        self.completion_tokens = counter("completion_tokens", "Tokens in replies.")
        self.first_token = seconds("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.duration = seconds("request_duration_seconds", "From a request's arrival to its last token.")
        self.chains = Gauge("softcot_chains_in_flight", "Chains of the unfinished requests.", registry=registry)


class Completion:
    """One reply, whole or as server-sent events. It belongs to the event loop, but any thread may call `deliver`."""

    def __init__(self, request: ChatRequest, metrics: Metrics, arrival: float) -> None:
        self.request, self.metrics, self.arrival = request, metrics, arrival
        self.prompt_tokens = self.completion_tokens = 0
        self.status = CLIENT_LEFT  # until it ends in another way
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[Piece | Exception] = asyncio.Queue()
        self._head = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time()), "model": request.model}

    def deliver(self, item: Piece | Exception) -> None:
        with suppress(RuntimeError):  # the loop has closed, because the server was stopped by force
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, item)

    async def start(self, prompt_tokens: int) -> None:
        """Wait for the first token, so that even a stream can report an early failure by its status."""
        self._first, self.prompt_tokens = await self._next(), prompt_tokens
        self.metrics.first_token.labels(self.request.model).observe(time.perf_counter() - self.arrival)
        self.metrics.prompt_tokens.labels(self.request.model).inc(prompt_tokens)

    async def whole(self) -> dict[str, Any]:
        choices: list[dict[str, Any]] = [
            {"index": index, "message": {"role": "assistant", "content": ""}, "logprobs": self._logprobs([])}
            for index in range(self.request.n)
        ]
        async for piece in self._pieces():
            choice = choices[piece.index]
            for name, text in _delta(piece).items():
                choice["message"][name] = choice["message"].get(name, "") + text
            if piece.logprobs:
                choice["logprobs"]["content"] += piece.logprobs
            choice |= {"finish_reason": piece.finish_reason} | _confidence(piece)
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        with_usage = self.request.stream_options.include_usage
        head = self._head | {"object": "chat.completion.chunk"} | ({"usage": None} if with_usage else {})

        def chunk(index: int, delta: dict[str, str], reason: str | None = None, **more: Any) -> str:
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": reason, **more}
            return _event(head | {"choices": [choice]})

        yield "".join(chunk(index, {"role": "assistant", "content": ""}) for index in range(self.request.n))
        try:
            async for piece in self._pieces():
                if piece.text or piece.thinking or piece.logprobs:
                    yield chunk(piece.index, _delta(piece), logprobs=self._logprobs(piece.logprobs))
                if piece.finish_reason:
                    yield chunk(piece.index, {}, piece.finish_reason, **_confidence(piece))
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
        if isinstance(item := await self._inbox.get(), Exception):
            raise as_api_error(item)
        return item

    def _logprobs(self, entries: list[dict[str, Any]]) -> dict[str, Any] | None:
        return {"content": entries} if self.request.logprobs else None

    def _usage(self) -> dict[str, int]:
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        return usage | {"total_tokens": sum(usage.values())}


def _delta(piece: Piece) -> dict[str, str]:
    return {"content": piece.text} | ({"reasoning_content": piece.thinking} if piece.thinking else {})


def _confidence(piece: Piece) -> dict[str, float]:
    return {} if piece.confidence is None else {"confidence": piece.confidence}


def _event(data: dict[str, Any]) -> str:
    # The JSON is in ASCII, because some clients split lines at U+2028 too.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


async def _after_response() -> AsyncIterator[ExitStack]:
    """Yield a stack of callbacks that run once the response is over, however it ends."""
    with ExitStack() as stack:
        yield stack


class Routes:
    """The server's endpoints. They all run in the event loop, so they need no locks."""

    def __init__(self, models: Mapping[str, ServedModel], worker: Worker, options: ServingOptions) -> None:
        self.models, self.worker, self.options = models, worker, options
        self.created, self.chains, self.metrics = int(time.time()), 0, Metrics()
        self.metrics.chains.set_function(lambda: self.chains)
        # Long prompts are tokenized one at a time, so that their memory does not add up and no short one waits.
        self._long_prompts = ThreadPoolExecutor(1, "softcot-long-prompts")

    def app(self) -> FastAPI:
        app, needs_key = FastAPI(openapi_url=None), [Depends(self.check_key)]
        app.post("/v1/chat/completions", dependencies=needs_key)(self.complete)
        app.get("/v1/models", dependencies=needs_key)(self.list_models)
        app.get("/v1/models/{name:path}", dependencies=needs_key)(self.describe_model)
        app.get("/metrics", dependencies=needs_key)(self.show_metrics)
        app.get("/health")(self.health)
        for kind in (ApiError, HTTPException, Exception):
            app.add_exception_handler(kind, self.show_error)
        return app

    async def check_key(self, request: Request) -> None:
        if key := self.options.api_key:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            # Starlette decodes a header's bytes as Latin-1.
            matches = secrets.compare_digest(given.encode("latin-1").strip(), key.strip().encode())
            if not matches or scheme.lower() != "bearer":
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                raise ApiError(401, message, code="invalid_api_key")

    async def complete(self, request: Request, after: Annotated[ExitStack, Depends(_after_response)]) -> Response:
        arrival = time.perf_counter()
        asked = ChatRequest.read(await self._body(request), self.options.max_prompt_tokens)
        model = self._model(asked.model)
        request.state.model = model.name
        self._reserve(*((asked.num_chains, "num_chains") if asked.votes else (asked.n, "n")), after)
        threads = self._long_prompts if asked.is_long() else None
        vote = await asyncio.get_running_loop().run_in_executor(threads, model.prepare, asked)

        completion = Completion(asked, self.metrics, arrival)
        order = Order(model, asked, vote, completion.deliver)
        self.worker.submit(order)
        after.callback(self.worker.cancel, order)
        after.callback(asyncio.create_task(_watch_client(request, completion)).cancel)
        await completion.start(len(vote.job.ids))
        response = (
            StreamingResponse(completion.events(), media_type="text/event-stream", headers=_STREAM_HEADERS)
            if asked.stream
            else JSONResponse(await completion.whole())
        )
        # An error up to here is counted by `show_error`.
        after.callback(lambda: self.metrics.requests.labels(model.name, completion.status).inc())
        return response

    async def list_models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.describe_model(name) for name in self.models]}

    async def describe_model(self, name: str) -> dict[str, Any]:
        return {"id": self._model(name).name, "object": "model", "created": self.created, "owned_by": "softcot"}

    async def show_metrics(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def health(self) -> dict[str, str]:
        return {"status": "ok"}

    async def show_error(self, request: Request, error: Exception) -> Response:
        headers = None
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {request.url.path:.80}. Chats go to POST /v1/chat/completions."
            headers, error = error.headers, ApiError(error.status_code, message)
        error = as_api_error(error)
        self.metrics.requests.labels(getattr(request.state, "model", ""), error.status).inc()
        return JSONResponse(error.body, error.status, headers or _ERROR_HEADERS.get(error.status))

    def _model(self, name: str) -> ServedModel:
        if name not in self.models:
            message = f"There is no model {name!r:.80}. Choose from {', '.join(self.models)}."
            raise ApiError(404, message, "model", "model_not_found")
        return self.models[name]

    async def _body(self, request: Request) -> bytearray:
        body, limit = bytearray(), self.options.max_body_bytes
        too_large = f"The body is larger than the limit of {limit} bytes."
        if int(request.headers.get("content-length", 0)) > limit:
            raise ApiError(413, too_large)
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():  # a chunked body states no length
                    if len(body) + len(chunk) > limit:
                        raise ApiError(413, too_large)
                    body += chunk
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
        except ClientDisconnect:
            raise ApiError(CLIENT_LEFT, "The client left.") from None
        return body

    def _reserve(self, chains: int, name: str, after: ExitStack) -> None:
        """Reserve places for a request's chains until its response is over, or refuse it."""
        batch_size, max_queue = self.options.batch_size, self.options.max_queue
        assert batch_size
        if chains > batch_size:
            raise ApiError(400, f"{name} must be at most {batch_size}, which is this server's batch size.", name)
        if self.chains + chains > batch_size + max_queue:
            raise ApiError(429, f"The queue of {max_queue} chains is full. Try again shortly.", code="queue_full")
        self.chains += chains
        after.callback(self._release, chains)

    def _release(self, chains: int) -> None:
        self.chains -= chains


async def _watch_client(request: Request, completion: Completion) -> None:
    """End the completion when its client disconnects."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    completion.deliver(ApiError(CLIENT_LEFT, "The client left."))
