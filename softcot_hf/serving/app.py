"""The routes, the key and the limits."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .completion import CLIENT_LEFT, Completion, Metrics, as_api_error
from .models import ServedModel
from .options import ServingOptions
from .protocol import ApiError, ChatRequest
from .worker import Order, Worker

BODY_SECONDS = 60
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # so that a proxy holds nothing back


async def _after_response() -> AsyncIterator[ExitStack]:
    """Callbacks that run once the response is over, however it ends."""
    with ExitStack() as stack:
        yield stack


class Routes:
    """Everything here runs in the event loop, so it needs no locks."""

    def __init__(self, models: Mapping[str, ServedModel], worker: Worker, options: ServingOptions) -> None:
        self.models, self.worker, self.options = models, worker, options
        self.created, self.chains, self.metrics = int(time.time()), 0, Metrics()
        self.metrics.chains.set_function(lambda: self.chains)
        # Long prompts are tokenized one at a time, so that their memory does not add up and no short one waits.
        self._long_prompts = ThreadPoolExecutor(1, "softcot-long-prompts")

    def app(self) -> FastAPI:
        app, keyed = FastAPI(openapi_url=None), [Depends(self.check_key)]
        app.post("/v1/chat/completions", dependencies=keyed)(self.complete)
        app.get("/v1/models", dependencies=keyed)(self.list_models)
        app.get("/v1/models/{name:path}", dependencies=keyed)(self.describe_model)
        app.get("/metrics", dependencies=keyed)(self.show_metrics)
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
        self._reserve(asked.n, after)
        threads = self._long_prompts if asked.is_long() else None
        job = await asyncio.get_running_loop().run_in_executor(threads, model.job, asked)

        completion = Completion(asked, self.metrics, arrival)
        order = Order(model, job, asked.n, asked.stop, completion.deliver)
        self.worker.submit(order)
        after.callback(self.worker.cancel, order)
        after.callback(asyncio.create_task(_watch_client(request, completion)).cancel)
        await completion.start(len(job.ids))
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

    def _reserve(self, chains: int, after: ExitStack) -> None:
        batch_size, max_queue = self.options.batch_size, self.options.max_queue
        if chains > batch_size:
            raise ApiError(400, f"n must be at most {batch_size}, which is this server's batch size.", "n")
        if self.chains + chains > batch_size + max_queue:
            raise ApiError(429, f"The queue of {max_queue} chains is full. Try again shortly.", code="queue_full")
        self.chains += chains
        after.callback(self._release, chains)

    def _release(self, chains: int) -> None:
        self.chains -= chains


async def _watch_client(request: Request, completion: Completion) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    completion.deliver(ApiError(CLIENT_LEFT, "The client left."))
