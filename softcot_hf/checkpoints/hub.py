"""Pushing a model's own files to the Hub, and nothing that is private.

With our models, any `Trainer` calls `TRAINER_METHODS` in place of its own. Those would upload its whole output folder,
with the pickled token, local paths and the questions' hashes. They would also replace the model card, and make a public
repo for a model that stores values from its rows.
"""

import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..configuration_softcot import SoftCoTConfig
from ..data.tasks import TASKS
from ..methods.probes.fields import stored_value_fields
from .card import CARD_NAME, add_metadata, join_cards, write_card
from .model_folder import MODEL_FILES, QUESTIONS_NAME, files_in, stored_model_type

# In a checkpoint, these are all that resuming needs beside the model. `training_args.bin` holds local paths.
_TRAINER_STATE = "trainer_state.json"
TRAINER_FILES = (_TRAINER_STATE, "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth")
# An earlier push may have left these.
_REPLACED_FILES = [*MODEL_FILES, "training_run.json"]


def prepare_repo(
    config: SoftCoTConfig, repo_id: str, private: bool | None, token: bool | str | None, create_pr: bool = False
) -> str:
    """Create the repo if need be, and raise unless this model can safely be pushed there. Gives the repo's whole id."""
    api, fields = HfApi(token=token), stored_value_fields(config) if private is None else []
    holds = f"This model stores values from its training rows, in the fields {', '.join(fields)}."
    public = "To publish them, give private=False (--hub-private-repo false)."
    try:
        repo_id = api.create_repo(repo_id, private=bool(fields) or private, exist_ok=True).repo_id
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
    if (private or fields) and not info.private:
        reason = f"{holds} {public} Otherwise," if fields else "A private repo was asked for, so"
        raise ValueError(f"The repo {repo_id} is public. {reason} make it private or choose another.")
    with tempfile.TemporaryDirectory() as name:
        _download(api, repo_id, None, CONFIG_NAME, Path(name))
        if (model_type := stored_model_type(Path(name))) not in (None, SoftCoTConfig.model_type):
            raise FileExistsError(f"{repo_id} holds a {model_type} model, which a push would destroy. Give another.")
    if fields:
        warnings.warn(f"{holds} So it goes to {repo_id} as a private repo. {public}", stacklevel=3)
    return repo_id


def push_model(
    save: Callable[[Path], None],
    fingerprint: str,
    repo_id: str,
    *,
    token: bool | str | None,
    revision: str | None,
    card: Path | None,
    **commit: Any,
) -> Any:
    """Upload what `save(folder)` writes, to a repo that `prepare_repo` has passed.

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
            join_cards(folder, card)
        save(folder)
        _remove_local_facts(folder)
        write_card(folder, SoftCoTConfig.from_pretrained(folder), fingerprint, repo_id, keep_text=True)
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


def init_hf_repo(trainer: Any, token: str | None = None, private: bool | None = None) -> None:
    """A `Trainer` that pushes calls this as it is built, so a token that may not write fails before training."""
    args = trainer.args
    if trainer.is_world_process_zero():
        private = args.hub_private_repo if private is None else private
        trainer.hub_model_id = prepare_repo(trainer.model.config, repo_name(args), private, token or args.hub_token)
        trainer.push_in_progress = None


def create_model_card(
    trainer: Any,
    language: str | None = None,
    license: str | None = None,
    tags: str | list[str] | None = None,
    *_: Any,
    dataset_tags: str | list[str] | None = None,
    **__: Any,
) -> None:
    """Write the model's own card, with this metadata. The Trainer's other fields have no place in it."""
    if trainer.is_world_process_zero():
        (folder := Path(trainer.args.output_dir)).mkdir(parents=True, exist_ok=True)
        trainer.model.write_card(folder, trainer.hub_model_id)
        add_metadata(folder, tags, language=language, license=license, datasets=dataset_tags)


def push_to_hub(
    trainer: Any,
    commit_message: str | None = "End of training",
    blocking: bool = True,
    token: str | None = None,
    revision: str | None = None,
    private: bool | None = None,
    **card_fields: Any,
) -> Any:
    """Save the model, and push its files. `license`, `language`, `tags` and `dataset_tags` go in the card."""
    trainer.save_model(_internal_call=True)
    trainer.create_model_card(**card_fields)
    commit = _push_model(trainer, commit_message, token, revision, private)
    if blocking:
        return commit
    (done := Future[Any]()).set_result(commit)  # a few MB need no thread
    return done


def push_from_checkpoint(trainer: Any, checkpoint_folder: str) -> None:
    """Push the model as it is now and, if `hub_strategy` asks for it, the checkpoint to resume from."""
    args, folder, step = trainer.args, Path(checkpoint_folder), trainer.state.global_step
    if args.hub_strategy == "end" or not trainer.is_world_process_zero():
        return
    message = f"Training in progress, step {step}"
    try:
        if not getattr(trainer, "awaits_verdict", False):
            _push_model(trainer, message)
        if args.hub_strategy in ("checkpoint", "all_checkpoints"):
            place = "last-checkpoint" if args.hub_strategy == "checkpoint" else folder.name
            commit = {"commit_message": f"{message}, checkpoint", "revision": args.hub_revision}
            init_hf_repo(trainer)  # the model may have come to store values since the Trainer was built
            push_checkpoint(folder, trainer.hub_model_id, place, args.hub_token, **commit)
    except Exception as error:  # the HTTP client's errors share no other base class
        warnings.warn(f"Step {step} was not pushed, and training goes on: {error}", stacklevel=2)


def _push_model(
    trainer: Any,
    message: str | None,
    token: str | None = None,
    revision: str | None = None,
    private: bool | None = None,
) -> Any:
    if not trainer.is_world_process_zero():
        return None
    args, card = trainer.args, Path(trainer.args.output_dir, CARD_NAME)
    return trainer.model.push_to_hub(
        trainer.hub_model_id or repo_name(args),
        commit_message=message,
        private=args.hub_private_repo if private is None else private,
        token=token or args.hub_token,
        revision=revision or args.hub_revision,
        card=card if card.exists() else None,
    )


TRAINER_METHODS: dict[str, Callable[..., Any]] = {
    "init_hf_repo": init_hf_repo,
    "create_model_card": create_model_card,
    "push_to_hub": push_to_hub,
    "_push_from_checkpoint": push_from_checkpoint,
}
