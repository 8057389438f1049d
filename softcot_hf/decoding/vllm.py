"""Decoding on a vLLM server that was started with `--enable-prompt-embeds`."""

import base64
import io
import os
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any

import torch

from .request import Finished, Prompt, Settings

try:
    import openai
except ImportError as error:
    raise ImportError("The vllm engine needs the `openai` package: pip install openai") from error

TIMEOUT_SECONDS = 1800
RETRIES = 3


class VllmServer:
    def __init__(self, base_url: str, backbone: str | None) -> None:
        self.base_url = base_url.rstrip("/").removesuffix("/v1") + "/v1"
        # An explicit key, or the client would send the user's OpenAI key to this server.
        key = os.environ.get("VLLM_API_KEY", "none")
        self.client = openai.OpenAI(base_url=self.base_url, api_key=key, timeout=TIMEOUT_SECONDS, max_retries=RETRIES)
        try:
            served = list(self.client.models.list(timeout=30))
        except openai.OpenAIError as error:
            raise self._failure(error) from error
        matching = [model.id for model in served if backbone in (model.id, getattr(model, "root", None))]
        if not matching:
            raise ValueError(
                f"The server at {self.base_url} serves {', '.join(model.id for model in served)}, not the backbone "
                f"{backbone}. If that is a copy of it, start the server with --served-model-name {backbone}."
            )
        self.model = matching[0]

    def decode(self, prompts: Sequence[Prompt], settings: Settings, batch_size: int) -> Finished:
        """Keep about `batch_size` chains in flight. If the server fails, give what had finished, then raise."""
        # Penalties with prompt_embeds can crash the server, which has no prompt ids to penalise.
        if refused := settings.beyond_sampling() + ["repetition_penalty"] * (settings.repetition_penalty != 1):
            raise ValueError(
                f"The vllm engine cannot apply {', '.join(refused)}. Leave it out, or turn it off if the backbone's "
                "generation config sets it (repetition_penalty=1)."
            )
        waiting = enumerate(prompts)
        running: dict[Future[list[list[int]]], int] = {}
        width = max(1, batch_size // len(prompts[0].seeds)) if prompts else 1
        failure = None
        pool = ThreadPoolExecutor(width)
        try:
            while True:
                for index, prompt in islice(waiting, 0 if failure else width - len(running)):
                    running[pool.submit(self._complete, prompt, _serialise(prompt), settings)] = index
                if not running:
                    break
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    index = running.pop(future)
                    if future.exception() is None:
                        yield index, future.result()
                    failure = failure or future.exception()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if failure:
            raise self._failure(failure) from failure

    def _complete(self, prompt: Prompt, embeds: str, settings: Settings) -> list[list[int]]:
        request = {
            "model": self.model,
            "prompt_embeds": embeds,
            "n": len(prompt.seeds),
            "seed": prompt.seeds[0],
            "max_tokens": prompt.max_new_tokens,
            # Everything is stated, or the server would fill it in from its own generation config.
            "temperature": settings.temperature if settings.do_sample else 0,
            "top_p": settings.top_p,
            "top_k": settings.top_k,
            "min_p": 0,
            "repetition_penalty": 1,
            "stop_token_ids": sorted(settings.end_ids),
            "return_token_ids": True,
        }
        # The client has deprecated its typed method for this route, which is the one that takes embeddings.
        reply: Any = self.client.post("/completions", body=request, cast_to=object)
        choices = sorted(reply["choices"], key=lambda choice: choice["index"])
        return [[token for token in choice["token_ids"] if token != settings.slot_id] for choice in choices]

    def _failure(self, error: BaseException) -> ConnectionError:
        return ConnectionError(
            f"The vLLM server at {self.base_url} failed: {error} "
            "Check that it is running, and was started with --enable-prompt-embeds."
        )


@torch.no_grad()
def _serialise(prompt: Prompt) -> str:
    buffer = io.BytesIO()
    torch.save(prompt.embeds().cpu().clone(), buffer)  # a view would bring its whole storage along
    return base64.b64encode(buffer.getvalue()).decode()
