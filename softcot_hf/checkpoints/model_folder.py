"""A model's folder: reading the trained weights, and writing without harm to what it already holds."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME

from ..configuration_softcot import SoftCoTConfig
from ..engine.voting import Verifier
from ..upstream import optional_file
from ..utils.storage import writing_to

QUESTIONS_NAME, VERIFIER_NAME = "training_questions.txt", "verifier.safetensors"
ASSISTANT_TOKENIZER_FOLDER = "assistant_tokenizer"
STAGING_PREFIX = "_saving-"
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "chat_template.jinja"),
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
)
# The files that one model has and the next may not.
_OPTIONAL_FILES = (
    *(QUESTIONS_NAME, VERIFIER_NAME, "adapter_config.json", "adapter_model.safetensors", *_TOKENIZER_FILES),
    *(f"{ASSISTANT_TOKENIZER_FOLDER}/{name}" for name in _TOKENIZER_FILES),
)
# All that a save may replace, but for README.md, which keeps the text that it has.
MODEL_FILES = (
    *(CONFIG_NAME, "model.safetensors", "generation_config.json", "softcot_remote.py", "training_args.bin"),
    *_OPTIONAL_FILES,
)
_STALE_LIST = "_stale.json"  # in a staging folder that is whole: the earlier model's files that the new one lacks
_REMEDY = "Copy or download it again, or load an earlier checkpoint."


def stored_model_type(folder: Path) -> str | None:
    """The `model_type` in the folder's config, if it has one that reads."""
    try:
        return json.loads((folder / CONFIG_NAME).read_bytes())["model_type"]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, RecursionError):
        return None


def holds_our_model(folder: Path) -> bool:
    return stored_model_type(folder) == SoftCoTConfig.model_type


def stored_questions(folder: str | Path) -> set[str]:
    """The hashes of the questions that the folder's model was trained on."""
    path = Path(folder, QUESTIONS_NAME)
    return set(path.read_text(encoding="utf-8").split()) if path.exists() else set()


def files_in(folder: Path) -> list[str]:
    """The relative paths of all the files below a folder."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def refuse_foreign_files(folder: Path) -> None:
    """Raise if saving a model in `folder` would replace a file that softcot_hf did not write."""
    if not holds_our_model(folder) and (found := [name for name in MODEL_FILES if (folder / name).exists()]):
        raise FileExistsError(
            f"{folder} already holds a model, or files with a model's names ({', '.join(found)}), which saving would "
            "replace. Move them, or choose another --output-dir."
        )


@contextmanager
def saving_to(folder: Path) -> Iterator[Path]:
    """Give an empty folder to write in. Its files move to `folder` only once all of them are whole.

    Moving `config.json` decides the save. A kill before that leaves the old model, and after it, `finish_saving`
    completes the new one.
    """
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file. Give a folder to save the model in.")
    if (model_type := stored_model_type(folder)) not in (None, SoftCoTConfig.model_type):
        raise FileExistsError(f"{folder} holds a {model_type} model, which saving would destroy. Give another folder.")
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        finish_saving(folder)
        staging = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=folder))
        try:
            yield staging
            stale = [name for name in _OPTIONAL_FILES if model_type and not (staging / name).exists()]
            (staging / _STALE_LIST).write_text(json.dumps(stale), encoding="utf-8")
            (staging / CONFIG_NAME).replace(folder / CONFIG_NAME)
        finally:
            finish_saving(folder)
            (staging / _STALE_LIST).unlink(missing_ok=True)  # first, or a half-deleted folder would look decided
            shutil.rmtree(staging, ignore_errors=True)


def finish_saving(folder: Path) -> None:
    """Move the remaining files of a save that has been decided. Several processes may do so at once."""
    for stale_list in folder.glob(f"{STAGING_PREFIX}*/{_STALE_LIST}"):
        staging = stale_list.parent
        if (staging / CONFIG_NAME).exists():
            continue
        with suppress(FileNotFoundError):  # another process has finished it
            for name in set(json.loads(stale_list.read_bytes())) & set(_OPTIONAL_FILES):
                (folder / name).unlink(missing_ok=True)
            for name in set(files_in(staging)) - {_STALE_LIST}:
                (folder / name).parent.mkdir(exist_ok=True)
                with suppress(FileNotFoundError):
                    (staging / name).replace(folder / name)
        shutil.rmtree(staging, ignore_errors=True)


def read_weights(repo: str | os.PathLike[str], hub_options: dict[str, Any]) -> dict[str, Tensor]:
    path = optional_file(repo, SAFE_WEIGHTS_NAME, **hub_options)
    if path is None:
        raise OSError(f"{repo} has no {SAFE_WEIGHTS_NAME}, the file that holds the projector. {_REMEDY}")
    try:
        return load_file(path)
    except SafetensorError as error:
        raise OSError(f"The projector's file {path} is truncated or damaged ({error}). {_REMEDY}") from error


def read_verifier(repo: str | os.PathLike[str], hub_options: dict[str, Any]) -> tuple[Verifier, str] | None:
    """The folder's verifier, if it has one, and the fingerprint of the weights whose chains it was fitted to."""
    if (path := optional_file(repo, VERIFIER_NAME, **hub_options)) is None:
        return None
    try:
        with safe_open(path, "pt") as file:
            return Verifier(**load_file(path)), file.metadata()["weights"]
    except (SafetensorError, TypeError, KeyError) as error:
        raise OSError(
            f"The verifier's file {path} is truncated or damaged ({error}). Copy or download it again."
        ) from error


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
