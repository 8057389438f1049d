"""Choosing an engine."""

from transformers import PreTrainedModel

from .base import Engine
from .continuous import ContinuousDecoder
from .request import DEFAULT_BATCH_SIZE
from .stock import StockDecoder

ENGINES = ("transformers", "vllm")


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
        return Engine(ContinuousDecoder(model, batch_size), StockDecoder(model, batch_size))
    from .vllm import VllmDecoder  # needs the `vllm` extra

    return Engine(VllmDecoder(model, batch_size, base_url, served_name or model.name_or_path))
