"""A model's folder: which files it has, and reading them."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_NAME

from ..configuration_softcot import SoftCoTConfig
from ..engine.voting import Verifier
from ..prompting.layout import is_laid_out
from ..upstream import cause_of, optional_file

QUESTIONS_NAME, VERIFIER_NAME = "training_questions.txt", "verifier.safetensors"
MEAN_NAME = "mean_thoughts.safetensors"
ASSISTANT_TOKENIZER_FOLDER = "assistant_tokenizer"
STAGING_PREFIX = "_saving-"
_MAIN_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_TOKENIZER_FILES = (
    *(*_MAIN_TOKENIZER_FILES, "tokenizer.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
)
# The files that one model has and the next may not.
OPTIONAL_FILES = (
    *(QUESTIONS_NAME, VERIFIER_NAME, MEAN_NAME, "adapter_config.json", "adapter_model.safetensors", *_TOKENIZER_FILES),
    *(f"{ASSISTANT_TOKENIZER_FOLDER}/{name}" for name in _TOKENIZER_FILES),
)
# All that a save may replace, but for README.md, which keeps the text that it has.
MODEL_FILES = (
    *(CONFIG_NAME, "model.safetensors", "generation_config.json", "softcot_remote.py", "training_args.bin"),
    *OPTIONAL_FILES,
)
_REMEDY = "Copy or download it again, or load an earlier checkpoint."


def stored_model_type(folder: Path) -> str | None:
    """The `model_type` in the folder's config, if it has one that reads."""
    try:
        return json.loads((folder / CONFIG_NAME).read_bytes())["model_type"]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, RecursionError):
        return None


def holds_our_model(folder: Path) -> bool:
    return stored_model_type(folder) == SoftCoTConfig.model_type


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


def with_variant(name: str, variant: str | None) -> str:
    """A weights file's name, as transformers writes it for a `variant`."""
    return name.replace(".safetensors", f".{variant}.safetensors") if variant else name


def stored_questions(folder: str | os.PathLike[str], hub_options: dict[str, Any] | None = None) -> set[str]:
    """The hashes of the questions that the folder's model was trained on."""
    path = optional_file(folder, QUESTIONS_NAME, **hub_options) if hub_options else Path(folder, QUESTIONS_NAME)
    return set(Path(path).read_text("utf-8", "replace").split()) if path and os.path.exists(path) else set()


def read_tokenizer(repo: str, hub_options: dict[str, Any], role: str) -> PreTrainedTokenizerBase | None:
    """A frozen model's tokenizer. The backbone's may be missing, but with a part of it the prompts would differ."""
    if role == "assistant":
        hub_options = hub_options | {"subfolder": Path(hub_options["subfolder"], ASSISTANT_TOKENIZER_FOLDER).as_posix()}
    found = {name: path for name in _MAIN_TOKENIZER_FILES if (path := optional_file(repo, name, **hub_options))}
    if not found and role == "assistant":
        raise OSError(f"{repo} lacks its folder {ASSISTANT_TOKENIZER_FOLDER}. {_REMEDY}")
    if not found:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(repo, trust_remote_code=False, **hub_options)
    except Exception as error:  # `tokenizers` raises the base class
        damaged = [path for name, path in found.items() if name.endswith(".json") and not _is_json_object(path)]
        what = damaged[0] if damaged else f"The tokenizer in {repo} (tokenizer.json or tokenizer_config.json)"
        raise OSError(f"{what} is missing or damaged ({cause_of(error)}). {_REMEDY}") from error
    if "tokenizer_config.json" not in found:
        raise OSError(f"{repo} has no tokenizer_config.json, which names the tokenizer's special tokens. {_REMEDY}")
    if role == "backbone" and not is_laid_out(tokenizer):
        raise OSError(f"The chat_template.jinja in {repo} is missing or damaged, and the prompts need it. {_REMEDY}")
    return tokenizer


def read_generation_config(repo: str, hub_options: dict[str, Any]) -> GenerationConfig:
    try:
        return GenerationConfig.from_pretrained(repo, GENERATION_CONFIG_NAME, **hub_options)
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = cause_of(error)
        raise OSError(f"The {GENERATION_CONFIG_NAME} in {repo} is missing or damaged ({cause}). {_REMEDY}") from error


def read_weights(
    repo: str | os.PathLike[str], hub_options: dict[str, Any], variant: str | None = None
) -> dict[str, Tensor]:
    path = optional_file(repo, name := with_variant(SAFE_WEIGHTS_NAME, variant), **hub_options)
    if path is None:
        raise OSError(f"{repo} has no {name}, the file that holds the projector. {_REMEDY}")
    try:
        weights = load_file(path)
    except SafetensorError as error:
        raise OSError(f"The projector's file {path} is truncated or damaged ({error}). {_REMEDY}") from error
    if not weights or not all_finite(weights.values()):
        raise OSError(f"The projector's file {path} is damaged: it is empty, or holds NaN or infinity. {_REMEDY}")
    return weights


def read_verifier(repo: str, hub_options: dict[str, Any], variant: str | None) -> tuple[Verifier, str] | None:
    """The folder's verifier, if it has one, and the fingerprint of the weights whose chains it was fitted to."""
    return _read_fitted(
        Verifier, "verifier's", optional_file(repo, with_variant(VERIFIER_NAME, variant), **hub_options)
    )


def read_mean(repo: str, hub_options: dict[str, Any], variant: str | None) -> tuple[Tensor, str] | None:
    """The folder's mean thoughts, if it has them, and the fingerprint of the weights that gave them."""
    path = optional_file(repo, with_variant(MEAN_NAME, variant), **hub_options)
    return _read_fitted(lambda thoughts: thoughts, "mean thoughts'", path)


def _read_fitted(build: Callable[..., Any], whose: str, path: str | None) -> tuple[Any, str] | None:
    if path is None:
        return None
    try:
        with safe_open(path, "pt") as file:
            return build(**load_file(path)), file.metadata()["weights"]
    except (SafetensorError, TypeError, KeyError) as error:
        raise OSError(f"The {whose} file {path} is truncated or damaged ({error}). {_REMEDY}") from error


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


def _is_json_object(path: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(Path(path).read_bytes()), dict)
    return False
