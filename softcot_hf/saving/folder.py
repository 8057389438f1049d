"""Writing a model folder without harm to what it already holds."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers.utils import CONFIG_NAME

from ..configuration_softcot import SoftCoTConfig
from ..results import writing_to

QUESTIONS_NAME = "training_questions.txt"
_OPTIONAL_FILES = (QUESTIONS_NAME, "adapter_config.json", "adapter_model.safetensors")
# All that a save may replace, but for README.md, which keeps the text that it has.
MODEL_FILES = (
    *(CONFIG_NAME, "model.safetensors", "generation_config.json", "softcot_remote.py", "training_args.bin"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "chat_template.jinja", *_OPTIONAL_FILES),
)


def stored_model_type(folder: Path) -> str | None:
    """The `model_type` in the folder's config, if it has one that reads."""
    try:
        return json.loads((folder / CONFIG_NAME).read_bytes())["model_type"]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, RecursionError):
        return None


def holds_our_model(folder: Path) -> bool:
    return stored_model_type(folder) == SoftCoTConfig.model_type


def refuse_foreign_files(folder: Path) -> None:
    """Raise if saving a model in `folder` would replace a file that softcot_hf did not write."""
    if not holds_our_model(folder) and (found := [name for name in MODEL_FILES if (folder / name).exists()]):
        raise FileExistsError(
            f"{folder} already holds a model, or files with a model's names ({', '.join(found)}), which saving would "
            "replace. Move them, or choose another --output-dir."
        )


@contextmanager
def saving_to(folder: Path) -> Iterator[Path]:
    """Give an empty folder to write in. Its files move to `folder` only once all of them are whole."""
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file. Give a folder to save the model in.")
    if (model_type := stored_model_type(folder)) not in (None, SoftCoTConfig.model_type):
        raise FileExistsError(f"{folder} holds a {model_type} model, which saving would destroy. Give another folder.")
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix="_saving-", dir=folder))
        try:
            yield staging
            stale = [name for name in _OPTIONAL_FILES if model_type and not (staging / name).exists()]
            # The config goes first, because it marks the other files as ours.
            for path in sorted(staging.iterdir(), key=lambda path: path.name != CONFIG_NAME):
                path.replace(folder / path.name)
            for name in stale:
                (folder / name).unlink(missing_ok=True)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
