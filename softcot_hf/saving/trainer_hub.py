"""What any `Trainer` does in place of its own pushes, when its model is ours.

Its own would upload the whole output folder, with the pickled token, local paths and the questions' hashes. They would
also replace the model card, and make a public repo for a model that stores values from its rows.
"""

import warnings
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from .card import CARD_NAME, add_metadata
from .hub import prepare_repo, push_checkpoint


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
