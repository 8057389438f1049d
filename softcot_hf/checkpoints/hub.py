"""Pushing a model's own files to the Hub, and nothing that is private."""

import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..configuration_softcot import SoftCoTConfig
from ..data.tasks import TASKS
from ..methods import method_of
from .card import CARD_NAME, add_metadata, join_cards, updated_card
from .model_folder import MODEL_FILES, QUESTIONS_NAME, files_in, stored_model_type
from .saving import save_model

_TRAINER_STATE, GRPO_STATE, SPIKES_STATE = "trainer_state.json", "grpo_state.safetensors", "loss_state.safetensors"
# In a checkpoint, these are all that resuming needs beside the model. `training_args.bin` holds local paths.
TRAINER_FILES = (
    _TRAINER_STATE,
    GRPO_STATE,
    SPIKES_STATE,
    "optimizer.pt",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*.pth",
)
_REPLACED_FILES = [*MODEL_FILES, "training_run.json"]  # which an earlier push may have left


def prepare_repo(
    config: SoftCoTConfig,
    repo_id: str,
    private: bool | None,
    token: bool | str | None,
    create_pr: bool = False,
    adds_examples: bool = False,
) -> str:
    """Create the repo if need be, and raise unless this model can safely be pushed there. Gives the repo's whole id.

    `adds_examples` says that training may yet give the model worked examples.
    """
    api, holds = HfApi(token=token), _stored_rows(config, adds_examples) if private is None else ""
    public = "To publish them, give private=False (--hub-private-repo false)."
    try:
        repo_id = api.create_repo(repo_id, private=bool(holds) or private, exist_ok=True).repo_id
        if not create_pr:  # which needs no right to write
            api.auth_check(repo_id, write=True)
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):
            raise PermissionError(
                f"The token may not write to {repo_id}. Log in with one that may (`hf auth login`), or pass it."
            ) from error
        if error.response.status_code != 404:  # a mirror may not know the check, and the push itself will tell
            raise
    info = api.model_info(repo_id)
    if (private or holds) and not info.private:
        reason = f"{holds} {public} Otherwise," if holds else "A private repo was asked for, so"
        raise ValueError(f"The repo {repo_id} is public. {reason} make it private or choose another.")
    with tempfile.TemporaryDirectory() as name:
        _download(api, repo_id, None, CONFIG_NAME, Path(name))
        if (model_type := stored_model_type(Path(name))) not in (None, SoftCoTConfig.model_type):
            raise FileExistsError(f"{repo_id} holds a {model_type} model, which a push would destroy. Give another.")
    if holds:
        warnings.warn(f"{holds} So it goes to {repo_id} as a private repo. {public}", stacklevel=3)
    return repo_id


def _stored_rows(config: SoftCoTConfig, adds_examples: bool) -> str:
    """What anyone who has the model can read of its training rows, as a sentence."""
    if config.examples:
        return "This model stores training rows as worked examples, which anyone who has it can read."
    if config.system_prompt_from_rows:
        return "This model stores the system prompt of its training rows."
    if adds_examples:
        return "This model may store a training row as a worked example, unless you give --num-examples 0."
    fields = method_of(config).stored_values(config)
    return f"This model stores values from its training rows, in the fields {', '.join(fields)}." if fields else ""


def push_model(
    model: PreTrainedModel,
    repo_id: str,
    token: bool | str | None,
    revision: str | None,
    card: str | os.PathLike[str] | None,
    tags: list[str] | None,
    **commit: Any,
) -> Any:
    """Upload the model to a repo that `prepare_repo` has passed.

    The card keeps the user's own text, from the repo's card and from `card`. `commit` goes to `upload_folder`.
    """
    api = HfApi(token=token)
    if revision and not revision.startswith("refs/pr"):
        try:
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        except HfHubHTTPError:
            if not commit.get("create_pr"):  # which needs no right to write, only a branch that exists
                raise
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "model")
        folder.mkdir()
        if on_hub := _download(api, repo_id, revision, CARD_NAME, Path(name)):
            shutil.copyfile(on_hub, folder / CARD_NAME)
        if card:
            join_cards(folder, Path(card))
        save_model(model, folder)
        add_metadata(folder, tags)
        _remove_local_facts(folder)
        public = updated_card(folder, SoftCoTConfig.from_pretrained(folder), model.weights_fingerprint(), repo_id)
        (folder / CARD_NAME).write_text(public, encoding="utf-8")
        return api.upload_folder(
            repo_id=repo_id, folder_path=folder, revision=revision, delete_patterns=_REPLACED_FILES, **commit
        )


def push_checkpoint(checkpoint: Path, repo_id: str, path_in_repo: str, token: bool | str | None, **commit: Any) -> None:
    """Upload what resuming needs, to a folder of a repo that `prepare_repo` has passed."""
    wanted = (*MODEL_FILES, *TRAINER_FILES)
    with tempfile.TemporaryDirectory() as name:
        folder = shutil.copytree(checkpoint, Path(name, "checkpoint"))
        _remove_local_facts(folder)
        _change_json(folder / _TRAINER_STATE, lambda state: state | {"best_model_checkpoint": None})
        HfApi(token=token).upload_folder(
            repo_id=repo_id,
            folder_path=folder,
            path_in_repo=path_in_repo,
            allow_patterns=[name for name in files_in(folder) if any(map(Path(name).match, wanted))],
            delete_patterns=[*wanted, CARD_NAME],
            **commit,
        )


def _download(api: HfApi, repo_id: str, revision: str | None, name: str, folder: Path) -> str | None:
    """Fetch a file, or give None if the repo lacks it. With the usual cache, an outage would give an old copy."""
    if name not in api.list_repo_files(repo_id, revision=revision):
        return None
    return api.hf_hub_download(repo_id, name, revision=revision, local_dir=folder)


def _remove_local_facts(folder: Path) -> None:
    """Paths and file names, and the questions' hashes, from which a short question can be guessed."""
    for name in (QUESTIONS_NAME, "training_args.bin"):
        (folder / name).unlink(missing_ok=True)
    _change_json(folder / CONFIG_NAME, _public_config)
    _change_json(folder / ADAPTER_CONFIG_NAME, _without_paths)


def _public_config(config: dict[str, Any]) -> dict[str, Any]:
    public = _without_paths(config)
    for role in ("backbone", "assistant"):
        if not public.get(f"{role}_name_or_path"):
            public[f"{role}_location"] = None
    if (training := config.get("training")) and training.get("data") not in TASKS:
        public["training"] = {name: fact for name, fact in training.items() if name not in ("data", "mean_over")}
    return public


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    local = [name for name, value in settings.items() if name.endswith("name_or_path") and os.path.isabs(value or "")]
    return settings | dict.fromkeys(local)


def _change_json(path: Path, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    if path.exists():
        path.write_text(json.dumps(change(json.loads(path.read_bytes())), indent=2) + "\n", encoding="utf-8")


def repo_name(args: Any) -> str:
    return args.hub_model_id or Path(args.output_dir).absolute().name
