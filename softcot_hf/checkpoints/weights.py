"""The trained weights: the only ones that are ever stored."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_NAME

from ..upstream import optional_file

_REMEDY = "Copy or download it again, or load an earlier checkpoint."


def read_weights(repo: str | os.PathLike[str], hub_options: dict[str, Any]) -> dict[str, Tensor]:
    path = optional_file(repo, SAFE_WEIGHTS_NAME, **hub_options)
    if path is None:
        raise OSError(f"{repo} has no {SAFE_WEIGHTS_NAME}, the file that holds the projector. {_REMEDY}")
    try:
        return load_file(path)
    except SafetensorError as error:
        raise OSError(f"The projector's file {path} is truncated or damaged ({error}). {_REMEDY}") from error


def weights_fingerprint(weights: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(weights.items()):
        digest.update(tensor.to("cpu", torch.float32).numpy().tobytes())
    return digest.hexdigest()[:16]


def all_finite(weights: Iterable[Tensor]) -> bool:
    return bool(torch.stack([weight.isfinite().all().cpu() for weight in weights]).all())


def load_trained_weights(method: nn.Module, weights: Mapping[str, Tensor], strict: bool, assign: bool) -> Any:
    """Load a method's weights. A missing one is always an error, because the Trainer loads with `strict=False`."""
    try:
        result = method.load_state_dict(weights, strict=False, assign=assign)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()
        raise ValueError(f"These weights do not fit, so they were trained between other models: {detail}") from error
    own = method.state_dict()  # which lacks what a tuned copy borrows from the backbone
    if missing := [name for name in result.missing_keys if name in own]:
        raise ValueError(f"The projector's weights lack {missing[0]!r}. {_REMEDY}")
    if strict and result.unexpected_keys:
        raise ValueError(f"The weights hold {result.unexpected_keys[0]!r}, so they belong to another sort of model.")
    return result._replace(missing_keys=[])
