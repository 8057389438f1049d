"""What depends on the inner workings of transformers, torch and accelerate.

Each function says why no public interface does its job, and tests/test_upstream.py fails when its assumption does.
"""

import inspect
from typing import Any

import torch
from transformers import Cache, PreTrainedModel


def input_device(model: PreTrainedModel) -> torch.device:
    """Where the model takes its ids. accelerate keeps an offloaded table on "meta", and fetches ids from anywhere."""
    device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


def with_cache(model: PreTrainedModel, cache: Cache) -> dict[str, Any]:
    """The arguments that make `model` continue from `cache`, which transformers 5.17 calls `past_key_values`."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}
