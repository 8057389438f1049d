"""Exporting a trained model as an ordinary one, which runs without this library."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer
from transformers.utils import CONFIG_NAME

from ..checkpoints.card import CARD_NAME
from ..checkpoints.config import read_config
from ..checkpoints.frozen import Source
from ..data.source import Data, DataSource, as_source
from ..evaluation.settings import EvalOptions
from ..modeling_softcot import SoftCoTForCausalLM
from ..scoring import UserScorer
from ..utils.storage import sole_run, writing_to
from . import export_card
from .backbone_files import BackboneFiles
from .export_check import check_embeddings, new_token_probability
from .modelfile import modelfile
from .new_tokens import NewTokens
from .static_model import (
    checked_loss,
    measured_thoughts,
    open_without_layers,
    refuse_dynamic,
    refuse_family,
    stored_thoughts,
)

_STAGING, _LOCK = "_exporting", "_run.lock"


@torch.no_grad()
def export_standalone(
    model: SoftCoTForCausalLM | str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    data: Data | DataSource | None = None,
    scorer: UserScorer | None = None,
    split: str | None = None,
    limit: int | None = None,
    sample: int | None = None,
    backbone: Source | None = None,
    allow_other_weights: bool = False,
) -> dict[str, Any]:
    """Write an ordinary model for transformers, vLLM, llama.cpp and Ollama, as `softcot export --standalone` does.

    Each tuned vector becomes a new token, which the chat template writes, and LoRA is merged. An assistant is replaced
    by its mean thoughts, unless they lose more than 2 points. Any worked examples can be read in the new folder.

    Args:
        model: A trained model, or its folder or Hub id. From those two, the backbone is never loaded whole.
        output_dir: A new or empty folder.
        data: Rows to measure the mean thoughts on, for a model that has no record of them. Those that it was trained on
            are left out.
        scorer: The reward function for that, if the model was trained with one.
        split: The split of `data`. Default: `validation`, or all of a file.
        limit: Measure on only this many rows, from the start.
        sample: Measure on a fixed random sample of this many rows. Default: 200.
        backbone: For a folder or Hub id, a copy of its backbone, to use in place of the named one.
        allow_other_weights: Take a `backbone` whose weights are not those that were trained with.

    Returns:
        The number of `new_tokens`, the most `new_token_probability` that they got in the check, the `notes` that the
        command prints, and the `commands` for each runtime.
    """
    folder, options = Path(output_dir).expanduser(), EvalOptions(limit=limit, sample=sample)
    refuse_occupied(folder)
    if isinstance(model, SoftCoTForCausalLM):
        model.method.check_parts()
        model.drop_outdated_record()
    elif data is not None and read_config(repo := os.path.expanduser(model), {}, {}).assistant_hidden_size:
        model = SoftCoTForCausalLM.from_pretrained(repo, backbone, allow_other_weights=allow_other_weights)
    else:
        model = open_without_layers(os.path.expanduser(model), backbone, allow_other_weights)
    refuse_dynamic(model.config)
    refuse_family(model.config, model.frozen["backbone"].config)

    if data is not None and not model.config.assistant_hidden_size:
        warnings.warn("This model has no assistant, so its export has no use for data.", stacklevel=3)
        data = None
    thoughts, comparison = (
        stored_thoughts(model) if data is None else measured_thoughts(model, as_source(data), scorer, split, options)
    )
    notes = [*([checked_loss(comparison)] if comparison else []), *export_card.notes(model)]
    with _staging(folder) as (staged, scratch):
        return _write(model, thoughts, BackboneFiles(model, staged, scratch), folder, notes)


def refuse_occupied(folder: Path) -> None:
    """Raise unless the folder is new or empty, but for what a killed export has left."""
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file. The output needs a folder.")
    if folder.exists() and {path.name for path in folder.iterdir()} - {_STAGING, _LOCK}:
        raise FileExistsError(f"{folder} is not empty. Remove it, or choose another --output-dir.")


def _write(
    model: SoftCoTForCausalLM, thoughts: Tensor | None, files: BackboneFiles, destination: Path, notes: list[str]
) -> dict[str, Any]:
    folder, new, weights, vocab_size = files.folder, NewTokens(model, thoughts), files.weights(), None
    first_id = files.write_tokenizer(new.tokens, new.chat_template)
    new_ids = range(first_id, first_id + len(new.tokens))
    if new_ids:
        vocab_size = weights.add_tokens(first_id, torch.stack(new.vectors))
    else:
        model.method.save_extra_files(files.scratch)
        weights.merge_adapter(files.scratch)
    weights.write(folder)
    generation = files.write_configs(vocab_size, new_ids)

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    embeds, reply_length = check_embeddings(model, thoughts, folder, tokenizer)
    probability = new_token_probability(folder, files.scratch, embeds, reply_length, new_ids) if new_ids else 0.0
    facts = {"new_tokens": len(new_ids), "new_token_probability": probability, "notes": notes}

    # The card knows the folder by its name alone.
    name, limit = destination.resolve().name, generation["max_new_tokens"]
    public = facts | {"commands": export_card.commands(model, Path(name), limit)}
    card = export_card.card(model, name, files.find_optional(CARD_NAME), public)
    (folder / CARD_NAME).write_text(card, encoding="utf-8")
    (folder / "Modelfile").write_text(modelfile(model, tokenizer, generation), encoding="utf-8")
    return facts | {"commands": export_card.commands(model, destination, limit)}


@contextmanager
def _staging(folder: Path) -> Iterator[tuple[Path, Path]]:
    """A place for the model's files, and one for any others. The config, which makes it a model, moves in last."""
    staging, is_new = folder / _STAGING, not folder.exists()
    staged, scratch = staging / "model", staging / "scratch"
    with writing_to(folder), sole_run(folder):
        try:
            shutil.rmtree(staging, ignore_errors=True)
            staged.mkdir(parents=True)
            scratch.mkdir()
            yield staged, scratch
            refuse_occupied(folder)
            for path in sorted(staged.iterdir(), key=lambda path: path.name == CONFIG_NAME):
                path.rename(folder / path.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            with suppress(OSError):
                (folder / _LOCK).unlink()
                if is_new:
                    folder.rmdir()  # which removes only an empty one
