"""Telling one frozen model's weights from another's under the same name."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from xxhash import xxh3_64

_CHUNK_BYTES = 2**24
_VALUES_PER_TENSOR = 4096


def folder_fingerprint(folder: Path) -> str:
    """Of the weight files, so it is the same for every dtype, device and quantization, and for any copy."""
    digest = xxh3_64()
    for path in sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    return digest.hexdigest()


def memory_fingerprint(model: PreTrainedModel) -> str:
    """Of a sample of each weight. A model that was handed over loaded may differ from the files that it came from."""
    return _digest(_sample(weight) for weight in model.parameters() if _is_plain(weight))


def portable_fingerprint(model: PreTrainedModel, with_head: bool) -> str | None:
    """Of a sample of each weight that we use, whatever its name and its file, and alike in bf16 and fp32.

    It is None where loading has changed the weights or left some out: in fp16, quantized, offloaded or without layers.
    """
    named = (model if with_head else model.base_model).named_parameters()
    weights = [weight for name, weight in named if not name.startswith("pooler.")]  # an encoder's may be random
    is_exact = all(_is_plain(weight) and weight.dtype in (torch.float32, torch.bfloat16) for weight in weights)
    if not is_exact or getattr(model, "is_quantized", False) or (with_head and not model.can_generate()):
        return None
    return _digest(sorted(set(map(_sample, weights))))


def _is_plain(weight: Tensor) -> bool:
    return not weight.is_meta and type(weight.data) is torch.Tensor


def _sample(weight: Tensor) -> bytes:
    values = weight.detach().flatten()[:: max(1, weight.numel() // _VALUES_PER_TENSOR)]
    return values.to("cpu", torch.bfloat16).float().numpy().tobytes()


def _digest(parts: Iterable[bytes]) -> str:
    return xxh3_64(b"".join(parts)).hexdigest()
