"""Telling a frozen model from another of the same name, by its weights, its adapters and its config."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from xxhash import xxh3_64

_CHUNK_BYTES = 2**24
_VALUES_PER_TENSOR, _EMBEDDING_VALUES = 4096, 16
# These say how a model is loaded or run, and not what it computes.
_NO_PART_OF_MODEL = {
    *("architectures", "auto_map", "dtype", "model_type", "quantization_config", "transformers_version", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "output_attentions", "output_hidden_states", "return_dict"),
}


def folder_fingerprint(folder: Path) -> str:
    """Hash the weight files, which are the same for every dtype, device and quantization, and in any copy."""
    digest = xxh3_64()
    for path in sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    return digest.hexdigest()


def memory_fingerprint(model: PreTrainedModel) -> str:
    """Hash a sample of each weight. A model that was handed over loaded may differ from its files."""
    return _digest(_sample(weight) for weight in model.parameters() if _is_plain(weight))


def portable_fingerprint(model: PreTrainedModel, with_head: bool) -> str | None:
    """Hash a sample of each weight that we use, whatever its name and its file, and alike in bf16 and fp32.

    It is None where loading has changed the weights or left some out: in fp16, quantized, offloaded or without layers.
    """
    named = (model if with_head else model.base_model).named_parameters()
    weights = [weight for name, weight in named if not name.startswith("pooler.")]  # an encoder's may be random
    is_exact = all(_is_plain(weight) and weight.dtype in (torch.float32, torch.bfloat16) for weight in weights)
    if not is_exact or getattr(model, "is_quantized", False) or (with_head and not model.can_generate()):
        return None
    return _digest(sorted(set(map(_sample, weights))))


def adapters_fingerprint(model: PreTrainedModel) -> str | None:
    """Hash the weights that peft has added, which quantizing leaves alone, and how they are used. None without any."""
    if not (adapters := set(getattr(model, "peft_config", ()))):
        return None
    weights = [weight for name, weight in model.named_parameters() if adapters & set(name.split("."))]
    layers: list[Any] = [layer for layer in model.modules() if hasattr(layer, "adapter_layer_names")]
    use = [(getattr(layer, "scaling", None), layer.active_adapters, layer.disable_adapters) for layer in layers]
    return _digest([*map(_sample, filter(_is_plain, weights)), repr(use).encode()]) if weights else None


def weight_samples(model: PreTrainedModel) -> dict[str, Tensor]:
    return {
        name: _values(weight).to("cpu", torch.float32, copy=True)
        for name, weight in model.named_parameters()
        if _is_plain(weight)
    }


def has_changed(model: PreTrainedModel, samples: dict[str, Tensor]) -> bool:
    """Whether the weights differ from earlier `weight_samples` by more than a cast to bf16 or fp16 would make them."""
    now, names = weight_samples(model), dict(model.named_parameters(remove_duplicate=False))
    pairs = ((old, now[name]) for name, old in samples.items() if name in now)
    return not samples.keys() <= names.keys() or any(
        old.shape != new.shape or not torch.allclose(new, old, rtol=2**-7, atol=1e-7) for old, new in pairs
    )


def model_settings(config: PreTrainedConfig) -> dict[str, Any]:
    """Those fields of a config that decide what its model computes, as JSON would store them."""
    fields = json.loads(json.dumps(config.get_text_config().to_dict(), default=str))
    return {name: value for name, value in fields.items() if name not in _NO_PART_OF_MODEL and name[0] != "_"}


def embedding_sample(model: PreTrainedModel) -> list[float]:
    """A few entries of the embedding table, which any dtype only rounds, and quantization leaves alone."""
    table = model.get_input_embeddings().weight
    if not _is_plain(table) or not table.is_floating_point():
        return []
    return table.detach().flatten()[:: table.numel() // _EMBEDDING_VALUES + 1].float().tolist()


def _is_plain(weight: Tensor) -> bool:
    return not weight.is_meta and type(weight.data) is torch.Tensor


def _values(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:: max(1, weight.numel() // _VALUES_PER_TENSOR)]


def _sample(weight: Tensor) -> bytes:
    return _values(weight).to("cpu", torch.bfloat16).float().numpy().tobytes()


def _digest(parts: Iterable[bytes]) -> str:
    return xxh3_64(b"".join(parts)).hexdigest()
