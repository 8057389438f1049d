"""The trained weights: the only ones that are ever stored."""

import hashlib
import os
from collections.abc import Iterable
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_NAME

from ..upstream import optional_file

_FROZEN = ("backbone.", "assistant.", "tuned.")  # of `tuned`, a copy of the backbone, `model.tuned_keys` are stored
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


def keep_frozen_out(model: nn.Module) -> None:
    """Leave the frozen models out of `state_dict()`, and ask only for the trained weights in `load_state_dict()`."""
    model.register_state_dict_post_hook(_drop_frozen)
    model.register_load_state_dict_pre_hook(_check_trained)
    model.register_load_state_dict_post_hook(_excuse_frozen)


def _drop_frozen(model: Any, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    for key in [key for key in state if key.startswith(tuple(prefix + name for name in _FROZEN))]:
        if key.removeprefix(prefix) not in model.tuned_keys:
            del state[key]


def _check_trained(model: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    own = model.state_dict(prefix=prefix)
    if kept := model.method.kept_weights():  # `state` is a copy of the caller's
        for key in [key for key in state if key.startswith(prefix + kept)]:
            del state[key]
        state |= {key: weight for key, weight in own.items() if key.startswith(prefix + kept)}
    # The Trainer loads with strict=False, which would go on with an untrained projector.
    for key, expected in own.items():
        if key not in state:
            raise ValueError(f"The projector's weights lack {key!r}. {_REMEDY}")
        if state[key].shape != expected.shape:
            raise ValueError(
                f"The stored {key!r} has shape {list(state[key].shape)}, and this model's has {list(expected.shape)}: "
                "it was trained between other models."
            )


def _excuse_frozen(model: nn.Module, result: Any) -> None:
    result.missing_keys[:] = [
        key for key in result.missing_keys if not any(f".{name}" in f".{key}" for name in _FROZEN)
    ]
