"""Choosing an engine."""

from functools import partial
from typing import Any

from transformers import PreTrainedModel

from ..decoding.local import decode_locally
from .base import Decoder, Engine
from .request import DEFAULT_BATCH_SIZE, Event

ENGINES = ("transformers", "vllm")


class _WholeBatches(Decoder):
    def __init__(self, decode: Any, batch_size: int) -> None:
        super().__init__(batch_size)
        self.decode = decode
        self.rest()

    def step(self) -> list[Event]:
        if (item := next(self.finished, None)) is None:
            self.groups = [group for group in self.waiting if not group[0].stopped]
            self.waiting.clear()
            requests = [group[0].request for group in self.groups]
            self.finished = self.decode(requests, requests[0].settings, self.batch_size)
            return []
        group = self.groups[item[0]]
        ends, limit = group[0].request.settings.end_ids, group[0].request.max_new_tokens
        pairs = zip(group, item[1], strict=True)
        return [chain.write(ids, True, len(ids) >= limit and ids[-1] not in ends) for chain, ids in pairs]

    def rest(self) -> None:
        self.finished: Any = iter(())


def open_engine(
    model: PreTrainedModel,
    batch_size: int = DEFAULT_BATCH_SIZE,
    engine: str = "transformers",
    base_url: str | None = None,
    served_name: str | None = None,
) -> Engine:
    """Open an engine for a language model.

    Args:
        model: The language model. With vLLM it may have no layers.
        batch_size: How many chains are written at a time.
        engine: "transformers" decodes on this machine. "vllm" uses a server started with `--enable-prompt-embeds`.
        base_url: The vLLM server's address.
        served_name: The model that the vLLM server must serve. Default: the name that `model` was loaded from.

    Returns:
        An engine with no requests.
    """
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
    if engine not in ENGINES:
        raise ValueError(f"Unknown engine {engine!r}. Choose from {', '.join(ENGINES)}.")
    if (engine == "vllm") != (base_url is not None):
        raise ValueError("The vllm engine and base_url go together: --engine vllm --base-url http://HOST:8000/v1")
    if base_url is None:
        return Engine(_WholeBatches(partial(decode_locally, model), batch_size))
    from ..decoding.vllm import VllmServer  # needs the `vllm` extra

    return Engine(_WholeBatches(VllmServer(base_url, served_name or model.name_or_path).decode, batch_size))
