"""Decoding on a vLLM server that was started with `--enable-prompt-embeds`."""

import base64
import io
import os
from collections.abc import Iterator
from queue import SimpleQueue
from threading import Thread
from typing import Any

import torch
from transformers import PreTrainedModel

from ..prompting.reader import PromptTooLongError
from ..upstream import embedding_scale
from .constraints import UnconstrainedReplyError
from .decoder import Decoder
from .request import Event, Request, Settings, TokenScore
from .running import RunningChain

try:
    import openai
except ImportError as error:
    raise ImportError("The vllm engine needs the `openai` package: pip install openai") from error

TIMEOUT_SECONDS = 1800
RETRIES = 3

_TRUNCATED = {"stop": False, "length": True, "repetition": True}  # any other finish_reason is a failure
_UNCONSTRAINED = (
    "The vLLM server wrote a reply that is none of the labels, or no JSON. A server that runs with --reasoning-parser "
    "applies a constraint only after the thinking has ended, which it cannot see in a prompt of embeddings. Start it "
    "without --reasoning-parser, or with --structured-outputs-config.enable_in_reasoning=True."
)


class VllmDecoder(Decoder):
    """Makes one call to the server for each request, in a thread of its own."""

    def __init__(self, model: PreTrainedModel, batch_size: int, base_url: str, served_name: str) -> None:
        super().__init__(batch_size)
        self.model, self.base_url = model, base_url.rstrip("/").removesuffix("/v1") + "/v1"
        # Without an explicit key, the client would send the user's OpenAI key to this server.
        key = os.environ.get("VLLM_API_KEY", "none")
        self.client = openai.OpenAI(base_url=self.base_url, api_key=key, timeout=TIMEOUT_SECONDS, max_retries=RETRIES)
        try:
            served = list(self.client.models.list(timeout=30))
        except openai.OpenAIError as error:
            raise self._failure(error) from error
        matching = [entry for entry in served if served_name in (entry.id, getattr(entry, "root", None))]
        if not matching:
            raise ValueError(
                f"The server at {self.base_url} serves {', '.join(entry.id for entry in served)}, not the backbone "
                f"{served_name}. If that is a copy of it, start the server with --served-model-name {served_name}."
            )
        self.served_name = matching[0].id
        self.context: int | None = getattr(matching[0], "max_model_len", None)  # which may be less than the model's
        self.free_memory()

    def check(self, settings: Settings) -> None:
        # A penalty with prompt_embeds can crash the server, which has no prompt ids to penalise.
        if settings.repetition_penalty != 1:
            raise ValueError(
                f"The vllm engine cannot apply repetition_penalty={settings.repetition_penalty}, and replies would "
                "differ without it. Use the transformers engine, or turn the penalty off with --repetition-penalty 1 "
                "(in Python, repetition_penalty=1.0)."
            )
        penalties = [name for name in ("presence_penalty", "frequency_penalty") if getattr(settings, name)]
        if refused := settings.beyond_sampling() + penalties:
            raise ValueError(
                f"The vllm engine cannot apply {', '.join(refused)}. Use the transformers engine, or leave it out of "
                "the call and of the model's generation_config.json."
            )

    def check_states(self) -> None:
        raise ValueError("The verifier reads the backbone's states, which a vLLM server does not give.")

    def free_memory(self) -> None:
        self.running: list[RunningChain] = []
        self.inbox: SimpleQueue[tuple[RunningChain, dict[str, Any] | Exception] | None] = SimpleQueue()

    def wake(self) -> None:
        self.inbox.put(None)

    def step(self) -> list[Event]:
        self.running = [chain for chain in self.running if not chain.stopped]
        while self.waiting and (not self.running or len(self.running) + len(self.waiting[0]) <= self.batch_size):
            chains = self.waiting.popleft()
            if not chains[0].stopped:
                try:
                    body = self._body(chains[0])
                except Exception as error:
                    return [chains[0].fail(error)]
                self.running += chains
                Thread(target=self._call, args=(chains, body, self.inbox), daemon=True).start()
        events: list[Event] = []
        while not self.inbox.empty() or (self.running and not events):
            if (item := self.inbox.get()) is None:
                break
            chain, choice = item
            try:
                events += [] if chain.stopped else [self._event(chain, choice)]
            except Exception as error:
                events.append(chain.fail(error))
        return events

    def _max_tokens(self, request: Request) -> int:
        """Return the largest number of new tokens to ask the server for."""
        max_tokens = request.max_new_tokens
        if self.context:  # the server refuses a reply that might not fit, where a local engine cuts it short
            max_tokens = min(max_tokens, self.context - len(request.ids))
        return min(max_tokens, (request.constraint and request.constraint.most_tokens) or max_tokens)

    def _body(self, chain: RunningChain) -> dict[str, Any]:
        request, settings, embeds = chain.request, chain.request.settings, io.BytesIO()
        if (max_tokens := self._max_tokens(request)) < 1:
            raise PromptTooLongError(
                f"The prompt is too long for the vLLM server: it needs {len(request.ids) + 1} tokens and the limit is "
                f"{self.context}. Shorten it, or start the server with a larger --max-model-len."
            )
        # vLLM applies this scale to embeddings too. The result is a new tensor: a view would bring its whole storage.
        torch.save(request.checked_embeds(self.model).cpu() / embedding_scale(self.model), embeds)
        body = {
            "model": self.served_name,
            "prompt_embeds": base64.b64encode(embeds.getvalue()).decode(),
            "n": len(request.seeds),
            "seed": request.seeds[0],
            "max_tokens": max_tokens,
            # Everything is stated, or the server would fill it in from its own generation config.
            "temperature": settings.temperature if settings.do_sample else 0,
            "top_p": settings.top_p or 1,  # vLLM refuses 0, which keeps only the likeliest token
            "top_k": settings.top_k if settings.top_p else 1,
            "min_p": (settings.do_sample and settings.config.min_p) or 0,
            "repetition_penalty": 1,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "ignore_eos": not request.constraint,  # the server's own end tokens, which only its grammars need
            "stop_token_ids": sorted(settings.end_ids),
            "return_token_ids": True,
            "stream": chain.stream and not request.constraint,  # which is checked before any of it is passed on
        }
        if request.constraint:
            body["structured_outputs"] = request.constraint.for_vllm()
        if request.top_scores is not None:
            body |= {"logprobs": request.top_scores, "return_tokens_as_token_ids": True}
        return body

    def _call(self, chains: list[RunningChain], body: dict[str, Any], inbox: SimpleQueue[Any]) -> None:
        """Put what the server says for each chain, or its failure, into `inbox`. This runs in a thread."""
        unfinished = dict(enumerate(chains))
        try:
            for choice in self._choices(body):
                if all(chain.stopped for chain in chains):
                    return  # closing the connection aborts the request on the server
                inbox.put((chains[choice["index"]], choice))
                if choice.get("finish_reason"):
                    del unfinished[choice["index"]]
            failure = self._failure("Its reply ended without a finish_reason.")
        except Exception as error:
            failure = self._failure(error)
            failure.__cause__ = error
        for chain in unfinished.values():
            inbox.put((chain, failure))

    def _choices(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        # The client has deprecated its typed method for this route, which is the one that takes embeddings.
        stream, kind = body["stream"], openai.Stream[object]
        reply: Any = self.client.post("/completions", body=body, cast_to=object, stream=stream, stream_cls=kind)
        if stream:
            with reply:
                yield from (choice for chunk in reply for choice in chunk["choices"])
        else:
            for choice in reply["choices"]:  # these are whole, even if a proxy has dropped the reason
                ended = not set(body["stop_token_ids"]).isdisjoint(choice.get("token_ids") or ())
                yield {"finish_reason": "stop" if ended else "length"} | choice

    def _event(self, chain: RunningChain, choice: dict[str, Any] | Exception) -> Event:
        if isinstance(choice, Exception):
            raise choice
        reason, tokens = choice.get("finish_reason"), choice.get("token_ids")
        if reason and reason not in _TRUNCATED:
            raise self._failure(f"It gave up on a request (finish_reason: {reason}).")
        if tokens is None and choice.get("text"):
            raise self._failure("Its reply has no token_ids, so it may be too old.")
        request, truncated = chain.request, _TRUNCATED.get(reason or "", False)
        chain.tokens += (tokens := tokens or [])
        if reason == "length" and len(chain.tokens) < (max_tokens := self._max_tokens(request)):
            raise ConnectionError(
                f"The vLLM server at {self.base_url} cut a reply at {len(chain.tokens)} of {max_tokens} tokens, "
                "as it does when its generation config has max_new_tokens. Start it without that limit."
            )
        if request.constraint and not request.constraint.include(tokens if truncated else tokens[:-1], not truncated):
            raise UnconstrainedReplyError(_UNCONSTRAINED)
        chain.stopped = bool(reason)
        kept = [place for place, token in enumerate(tokens) if token != request.settings.slot_id]
        event = Event(chain.request_id, chain.number, [tokens[place] for place in kept], chain.stopped, truncated)
        if request.top_scores is not None and (found := choice.get("logprobs")):
            event.scores = [_score(found, place, request.top_scores) for place in kept]
        return event

    def _failure(self, cause: Exception | str) -> ConnectionError:
        return ConnectionError(
            f"The vLLM server at {self.base_url} failed: {cause} "
            "Check that it is running, and was started with --enable-prompt-embeds."
        )


def _score(found: dict[str, Any], place: int, count: int) -> TokenScore:
    """vLLM names a token as `token_id:7`, and adds the chosen one to the likeliest."""
    pairs = ((int(name.partition(":")[2]), value) for name, value in (found["top_logprobs"][place] or {}).items())
    return TokenScore(found["token_logprobs"][place], sorted(pairs, key=lambda pair: -pair[1])[:count])
