"""`softcot serve` puts trained models behind OpenAI's chat API."""

import gc
import logging
import os
from argparse import Namespace
from collections.abc import Sequence

from ..checkpoints.config import read_config
from ..configuration_softcot import SoftCoTConfig
from ..evaluation.model_loading import Loading
from ..modeling_softcot import SoftCoTForCausalLM
from ..serving.options import MOST_NEW_TOKENS, ServingOptions
from ..utils.flags import build
from .parser import Parser

# On a CPU, oneDNN and torch each keep 1,024 compiled kernels. Each number of rows in a step needs its own, so over a
# server's first thousands of requests they would grow past 600 MiB. These sizes still hold a decoding batch's.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "192", "LRU_CACHE_CAPACITY": "192"}


def add_arguments(parser: Parser) -> None:
    parser.add_positional("model", nargs="+", help="Model folders or Hub ids, all trained on the same backbone.")
    parser.add_options(ServingOptions, Loading)
    parser.describe("batch_size", "Chains written at once, and the largest n. Default: 32, or up to 256 on a GPU.")
    parser.describe("max_new_tokens", f"The cap on any reply. Default: {MOST_NEW_TOKENS}, or a model's higher limit.")
    parser.groups = {
        "Listening": ["host", "port", "api_key"],
        "Limits": ["batch_size", "max_queue", "max_body_bytes", "max_prompt_tokens", "max_new_tokens"],
        "Running": ["dtype", "device_map", "quantization", "engine", "base_url", "repetition_penalty", "config"],
    }


def run(arguments: Namespace) -> None:
    from ..serving.server import Server, listen

    for variable, size in _KERNEL_CACHES.items():
        os.environ.setdefault(variable, size)
    if arguments.api_key is None:
        arguments.api_key = os.environ.get("SOFTCOT_API_KEY")
    options = build(ServingOptions, vars(arguments))
    listen(options).close()  # report a port that is taken before the models load
    server = Server(load(arguments.model, build(Loading, vars(arguments)), options.engine == "vllm"), options)
    for name in ("uvicorn", "softcot_hf.serving"):
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logging.getLogger(name).handlers = [handler]
    logging.getLogger("uvicorn.access").setLevel(logging.INFO)
    gc.freeze()  # otherwise a body of many small values makes the collector walk all of torch again and again
    print(f"Serving {', '.join(server.models)} at {server.url}/v1", flush=True)
    server.run()


def load(names: Sequence[str], loading: Loading, embeddings_only: bool) -> dict[str, SoftCoTForCausalLM]:
    """Load the models by id, with one backbone and one copy of each assistant. Clashes are refused before loading."""
    from ..serving.models import check_ids, model_id

    configs = {name: read_config(os.path.expanduser(name), {}, {}) for name in names}
    first = configs[names[0]]
    for name, config in configs.items():
        if _source(config, "backbone") != _source(first, "backbone"):
            raise ValueError(
                f"One server has one backbone, but {names[0]} needs {_source(first, 'backbone')} and {name} needs "
                f"{_source(config, 'backbone')}. Start a server for each."
            )
    check_ids([*map(model_id, names), model_id(first.backbone_name_or_path or "backbone")])
    loaded: dict[str, SoftCoTForCausalLM] = {}
    # A model with an assistant comes first, because --assistant applies to the first alone.
    for name in sorted(names, key=lambda name: not configs[name].assistant_name_or_path):
        assistant = _source(configs[name], "assistant")
        nearest = min(loaded.values(), key=lambda model: _source(model.config, "assistant") != assistant, default=None)
        if nearest is None:
            loaded[name] = loading.saved(name, embeddings_only=embeddings_only)
        else:
            loaded[name] = loading.beside(nearest, os.path.expanduser(name))
    return {model_id(name): loaded[name] for name in names}


def _source(config: SoftCoTConfig, role: str) -> str:
    """Describe where the backbone or the assistant is loaded from."""
    parts = (getattr(config, f"{role}_{key}") for key in ("name_or_path", "revision", "location"))
    return " ".join(str(part) for part in parts if part)
