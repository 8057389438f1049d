"""Telling one frozen model's weights from another's under the same name."""

from pathlib import Path

import torch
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
    digest = xxh3_64()
    for weight in model.parameters():
        if not weight.is_meta and type(weight.data) is torch.Tensor:
            sample = weight.detach().flatten()[:: max(1, weight.numel() // _VALUES_PER_TENSOR)]
            digest.update(sample.to("cpu", torch.bfloat16).float().numpy().tobytes())  # the same in bf16 and fp32
    return digest.hexdigest()
