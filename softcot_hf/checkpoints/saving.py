"""Writing a model's folder, and making sure beforehand that whatever trains will be in it."""

import copy
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME
from transformers.utils.logging import set_tqdm_hook

from ..configuration_softcot import SoftCoTConfig
from ..methods import method_of, settings_of
from ..methods.interface import weight_shapes
from ..utils.storage import writing_to
from .card import CARD_NAME, updated_card
from .config import read_config, record_changes
from .model_folder import (
    ASSISTANT_TOKENIZER_FOLDER,
    MEAN_NAME,
    MODEL_FILES,
    OPTIONAL_FILES,
    QUESTIONS_NAME,
    STAGING_PREFIX,
    VERIFIER_NAME,
    all_finite,
    files_in,
    holds_our_model,
    read_weights,
    stored_model_type,
    weights_fingerprint,
    with_variant,
)

_STALE_LIST = "_stale.json"  # in a staging folder that is whole: the earlier model's files that the new one lacks
_OF_WEIGHTS = ("format_version", "training", "sampling_temperature")  # which variants of one model may differ in
_REMEDIES = (
    "Only `model.method` is trained and stored. To adapt the backbone, use method='lora', or give `from_models` a "
    "backbone that you have already tuned. For layers of your own, use `register_projector`."
)


def save_model(model: PreTrainedModel, folder: Path, **kwargs: Any) -> None:
    """What `save_pretrained` does on this machine. `kwargs` are those of transformers."""
    refuse_unsaved_weights(model)
    if not all_finite(model.state_dict().values()):
        raise ValueError(
            "The trained weights hold NaN or infinity, so they were not saved. Training has diverged: go back to "
            "an earlier checkpoint, and lower the learning rate."
        )
    refuse_unloadable(model)
    for role, part in model.frozen.items():
        record_changes(model.config, part, getattr(model, role))
    model.drop_outdated_record()
    # A file of safetensors holds no tied weights.
    kwargs["state_dict"] = {name: own.clone() for name, own in (kwargs.get("state_dict") or model.state_dict()).items()}
    fingerprint, variant = model.weights_fingerprint(), kwargs.get("variant")
    with saving_to(folder, variant) as staging:
        card = updated_card(folder, model.config, fingerprint, str(folder))
        (staging / CARD_NAME).write_text(card, encoding="utf-8")
        with _without_progress_bars():  # one for a single small file, at each checkpoint of a run
            PreTrainedModel.save_pretrained(model, staging, **kwargs)
        model.tokenizer.save_pretrained(staging)
        if model.config.stores_assistant_tokenizer:
            model.reader.assistant_tokenizer.save_pretrained(staging / ASSISTANT_TOKENIZER_FOLDER)
        if model.training_questions:
            (staging / QUESTIONS_NAME).write_text("\n".join(sorted(model.training_questions)), encoding="utf-8")
        if verifier := model.verifier:
            save_file(vars(verifier), staging / with_variant(VERIFIER_NAME, variant), {"weights": fingerprint})
        if (mean := model.mean_thoughts) is not None:
            save_file({"thoughts": mean}, staging / with_variant(MEAN_NAME, variant), {"weights": fingerprint})
        model.method.save_extra_files(staging)
        if variant and holds_our_model(folder):
            _keep_only_variant(staging, folder, variant)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    hook = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(hook)


@contextmanager
def saving_to(folder: Path, variant: str | None = None) -> Iterator[Path]:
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
            for path in staging.rglob("*.safetensors"):  # which only their owner could read
                shutil.copymode(staging / CONFIG_NAME, path)
            # A variant stands beside the folder's other weights, and leaves them their files.
            stale = [name for name in OPTIONAL_FILES if model_type and not variant and not (staging / name).exists()]
            (staging / _STALE_LIST).write_text(json.dumps(stale), encoding="utf-8")
            (staging / CONFIG_NAME).replace(folder / CONFIG_NAME)
        finally:
            finish_saving(folder)
            (staging / _STALE_LIST).unlink(missing_ok=True)  # first, or a half-deleted folder would look decided
            shutil.rmtree(staging, ignore_errors=True)


def keep_earlier_model(folder: Path) -> Path:
    """Copy the folder's model, which is about to be replaced, to a subfolder that nothing deletes."""
    with saving_to(kept := folder / f"earlier-model-{weights_fingerprint(read_weights(folder, {}))}") as staging:
        for name in (name for name in (*MODEL_FILES, CARD_NAME) if (folder / name).exists()):
            (staging / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, staging / name)
    return kept


def finish_saving(folder: Path) -> None:
    """Move the remaining files of a save that has been decided. Several processes may do so at once."""
    for stale_list in folder.glob(f"{STAGING_PREFIX}*/{_STALE_LIST}"):
        staging = stale_list.parent
        if (staging / CONFIG_NAME).exists():
            continue
        with suppress(FileNotFoundError):  # another process has finished it
            for name in set(json.loads(stale_list.read_bytes())) & set(OPTIONAL_FILES):
                (folder / name).unlink(missing_ok=True)
            for name in set(files_in(staging)) - {_STALE_LIST}:
                (folder / name).parent.mkdir(exist_ok=True)
                with suppress(FileNotFoundError):
                    (staging / name).replace(folder / name)
        shutil.rmtree(staging, ignore_errors=True)


def _keep_only_variant(staging: Path, folder: Path, variant: str) -> None:
    """Let a variant add its weights to a folder, and change nothing of the model that is there."""
    old, new = (read_config(place, {}, {}).to_dict() for place in (folder, staging))
    if other := [name for name in SoftCoTConfig.__annotations__ if old[name] != new[name] and name not in _OF_WEIGHTS]:
        raise ValueError(
            f"A variant shares the config in {folder}, whose {other[0]} differs. Save it in another folder."
        )
    for name in files_in(staging):
        if not name.endswith(f".{variant}.safetensors"):
            (staging / name).unlink()
    shutil.copyfile(folder / CONFIG_NAME, staging / CONFIG_NAME)


def method_settings(config: SoftCoTConfig) -> dict[str, Any]:
    return {name: copy.deepcopy(getattr(config, name)) for name in ("method", *settings_of(config.method))}


def refuse_unloadable(model: PreTrainedModel) -> None:
    """Raise if the config, as it is now, would not build the model's method again."""
    model.layout.refresh()
    model.method.check_parts()
    built, config = model.built_settings, copy.copy(model.config)
    if changed := [name for name, value in method_settings(config).items() if value != built.get(name)]:
        with torch.random.fork_rng([]):
            fresh = method_of(config)(config, model.method.frozen)
        if weight_shapes(fresh) != weight_shapes(model.method):
            raise ValueError(
                f"The config's {', '.join(changed)} changed after the model was built, and no longer fits its weights, "
                "so it could not be loaded. Set that back, or give it to `from_models`."
            )


def built_weights(model: PreTrainedModel) -> dict[str, torch.Size | None]:
    """The name of each weight that loading the model would give it, with its shape if it is one that is stored."""
    stored = weight_shapes(model.method, "method.")
    return {name: stored.get(name) for name, _ in model.named_parameters(remove_duplicate=False)}


def refuse_unsaved_weights(model: PreTrainedModel) -> None:
    """Raise if the model has come to have a weight, or to train one, that a save would lose."""
    if not isinstance(model, PreTrainedModel):  # as peft's wrapper is not
        raise ValueError(f"A {type(model).__name__} around the model would not save all that trains. {_REMEDIES}")
    built = model.built_weights | {f"method.{name}": shape for name, shape in model.method.assigned_shapes.items()}
    for name, weight in model.named_parameters():
        if name not in built or built[name] not in (None, weight.shape):
            raise ValueError(
                f"The weight {name} was added to the model, and would be lost when it is saved. {_REMEDIES}"
            )
        if weight.requires_grad and built[name] is None:
            raise ValueError(f"The weight {name} would be trained, and then lost when the model is saved. {_REMEDIES}")
