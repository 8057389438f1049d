"""The engine, which turns prompts, given as embeddings, into new tokens. It knows nothing of the projector."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count

import torch
from transformers import PreTrainedModel

from .architectures import check_embeddings
from .continuous import ContinuousDecoder
from .decoder import Decoder
from .generation import StockDecoder, generate_from_embeds, refuse_unsupported
from .memory import USUAL_BATCH_SIZE
from .request import DEFAULT_MAX_NEW_TOKENS, Event, Request, Settings, Written, portable_defaults
from .running import RunningChain

__all__ = [
    "DEFAULT_MAX_NEW_TOKENS",
    "Engine",
    "Request",
    "Settings",
    "Written",
    "check_embeddings",
    "generate_from_embeds",
    "open_engine",
    "portable_defaults",
    "refuse_unsupported",
]

_ENGINES = ("transformers", "vllm")


class Engine:
    """Takes requests at any time, and writes their tokens step by step. `open_engine` makes one.

    An engine belongs to one thread at a time. Several engines can use the same model at once.
    """

    def __init__(self, *decoders: Decoder) -> None:
        self.decoders = decoders
        self._ids = count()
        self._open: dict[Decoder, dict[int, list[RunningChain]]] = {decoder: {} for decoder in decoders}
        self._unfinished: dict[int, int] = {}  # request id -> how many of its chains have yet to report their end

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished, so that `step` has work to do."""
        return bool(self._unfinished)

    def check(self, settings: Settings) -> None:
        """Raise a ValueError, before any work is done, for an option that this engine cannot apply."""
        self._decoder_for(settings).check(settings)

    def check_states(self) -> None:
        """Raise a ValueError if this engine cannot give the backbone's states."""
        for decoder in self.decoders:
            decoder.check_states()

    def add(self, request: Request, stream: bool = True, first: bool = False) -> int:
        """Queue a request, ahead of the others if `first`, and return the id that its events will carry.

        It starts in a later `step`, as soon as there is room. Without `stream`, a chain may come whole in one event.
        """
        request.check()
        decoder = self._decoder_for(request.settings)
        decoder.check(request.settings)
        if request.wants_states:
            decoder.check_states()
        request_id = next(self._ids)
        chains = [RunningChain(request_id, number, request, stream) for number in range(len(request.seeds))]
        decoder.waiting.insert(0 if first else len(decoder.waiting), chains)
        self._open[decoder][request_id], self._unfinished[request_id] = chains, len(chains)
        return request_id

    @torch.no_grad()
    def step(self) -> list[Event]:
        """Write more tokens, usually one for each chain. A request's failure is an event too, and the others go on."""
        events = []
        for event in [event for decoder in self.decoders if self._open[decoder] for event in decoder.step()]:
            if event.request_id in self._unfinished:
                events.append(event)
                self._unfinished[event.request_id] -= event.finished
                if event.error or not self._unfinished[event.request_id]:
                    self.abort(event.request_id)
        return events

    def abort(self, request_id: int) -> None:
        """Stop a request, which then gives no more events. If it is already over, nothing happens."""
        self._unfinished.pop(request_id, None)
        for decoder, requests in self._open.items():
            if request_id in requests:
                for chain in requests.pop(request_id):
                    chain.stopped = True
                if not requests:
                    decoder.waiting.clear()
                    decoder.free_memory()

    def wake(self) -> None:
        """Make a `step` that is waiting for a vLLM server return, so that new work starts. Any thread may call it."""
        for decoder in self.decoders:
            decoder.wake()

    def decode(self, requests: Sequence[Request]) -> Iterator[tuple[int, list[Written]]]:
        """Yield each request's index and its chains as it finishes. However this stops, it leaves the engine empty.

        If a request fails, those already running finish first, and then its error is raised. Requests that the caller
        appends meanwhile go ahead of the ones that are waiting.
        """
        if self.busy:
            raise RuntimeError("decode needs an engine with no unfinished requests. Open another engine.")
        indices: dict[int, int] = {}
        written: dict[int, dict[int, Written]] = defaultdict(lambda: defaultdict(lambda: Written([], False)))
        failure = None
        try:
            for index, request in enumerate(requests):
                indices[self.add(request, stream=False)] = index
            while self.busy:
                events = self.step()
                for event in events:
                    written[event.request_id][event.chain].add(event)
                failed = {event.request_id: event.error for event in events if event.error}
                for request_id in dict.fromkeys(event.request_id for event in events if event.finished):
                    if request_id not in self._unfinished and request_id not in failed:
                        yield indices[request_id], [chain for _, chain in sorted(written.pop(request_id).items())]
                for index in range(len(indices), 0 if failure else len(requests)):
                    indices[self.add(requests[index], stream=False, first=True)] = index
                if failed and not failure:
                    failure = next(iter(failed.values()))
                    for group in [group for decoder in self.decoders for group in decoder.waiting]:
                        if not group[0].tokens:  # one that was put back goes on
                            self.abort(group[0].request_id)
        finally:
            for request_id in indices:
                self.abort(request_id)
            for decoder in self.decoders:  # training may change the weights next, in ways that leave no trace
                decoder.drop_prefixes()
        if failure:
            raise failure

    def _decoder_for(self, settings: Settings) -> Decoder:
        return next(decoder for decoder in self.decoders if decoder.accepts(settings))


def open_engine(
    model: PreTrainedModel,
    batch_size: int | None = None,
    engine: str = "transformers",
    base_url: str | None = None,
    served_name: str | None = None,
) -> Engine:
    """Open an engine that writes `batch_size` chains at a time. Default: as many as a GPU's memory holds, or else 64.

    "transformers" decodes on this machine. "vllm" uses the server at `base_url`, which must serve the model under
    `served_name`, or else under the name that it was loaded from. The model here then needs no layers.
    """
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
    if engine not in _ENGINES:
        raise ValueError(f"Unknown engine {engine!r}. Choose from {', '.join(_ENGINES)}.")
    if (engine == "vllm") != (base_url is not None):
        raise ValueError("The vllm engine and base_url go together: --engine vllm --base-url http://HOST:8000/v1")
    if base_url is None:
        return Engine(ContinuousDecoder(model, batch_size), StockDecoder(model, batch_size))
    from .vllm import VllmDecoder

    return Engine(VllmDecoder(model, batch_size or USUAL_BATCH_SIZE, base_url, served_name or model.name_or_path))
