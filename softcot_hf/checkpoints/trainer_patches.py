"""All that this package changes in transformers' `Trainer`. With any other model, a Trainer acts as it always did.

A model cannot add a callback, and no callback decides what is uploaded. The stock methods would upload the whole output
folder, with the pickled token, local paths and the questions' hashes. They would also replace the model card, and make
a public repo for a model that stores values from its rows.
"""

import copy
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial, wraps
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from ..configuration_softcot import SoftCoTConfig
from ..upstream import use_one_gpu
from .card import CARD_NAME, add_metadata
from .config import check_frozen, read_config
from .hub import prepare_repo, push_checkpoint, repo_name
from .model_folder import holds_our_model
from .saving import refuse_unloadable, refuse_unsaved_weights

_CHECKED_EXAMPLES = 8


def patch_trainer(module: ModuleType) -> None:
    """Patch the class in `transformers.trainer`. The package has this called once that module has been imported."""
    patches: dict[str, Callable[..., Any]] = {
        "init_hf_repo": init_hf_repo,
        "create_model_card": create_model_card,
        "push_to_hub": push_to_hub,
        "_push_from_checkpoint": push_from_checkpoint,
        "_save": partial(_save_without_token, module.Trainer._save),
        "train": partial(_train, module.Trainer.train),
        "evaluate": partial(_evaluate, module.Trainer.evaluate),
        "predict": partial(_evaluate, module.Trainer.predict),
    }
    for name, own in patches.items():
        setattr(module.Trainer, name, _for_our_models(own, getattr(module.Trainer, name)))


def _for_our_models(own: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def method(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        return (own if _is_ours(trainer.model) else stock)(trainer, *args, **kwargs)

    return method


def _is_ours(model: Any) -> bool:
    """This goes by the config, which wrappers such as `torch.compile`'s hand on."""
    return isinstance(getattr(model, "config", None), SoftCoTConfig)


def _save_without_token(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> None:
    token, trainer.args.hub_token = trainer.args.hub_token, None  # the arguments are pickled into the folder
    try:
        stock(trainer, *args, **kwargs)
    finally:
        trainer.args.hub_token = token


def _evaluate(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    _prepare(trainer)
    own = copy.deepcopy(trainer.model.generation_config)  # to which a Seq2SeqTrainer adds a length of 20
    try:
        return stock(trainer, *args, **kwargs)
    finally:
        vars(trainer.model.generation_config).update(vars(own))


def _train(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """First refuse what could not be trained or saved, and a checkpoint that is another model's."""
    from transformers.trainer_utils import get_last_checkpoint  # which imports peft

    _prepare(trainer)
    model, rows = getattr(trainer.model, "_orig_mod", trainer.model), trainer.train_dataset
    refuse_unsaved_weights(model)
    refuse_unloadable(model)
    model.method.check_examples(islice(() if rows is None else rows, _CHECKED_EXAMPLES), model.given_settings)
    checkpoint = args[0] if args else kwargs.get("resume_from_checkpoint")
    checkpoint = get_last_checkpoint(trainer.args.output_dir) if checkpoint is True else checkpoint
    if checkpoint and holds_our_model(Path(checkpoint)):
        stored, own = read_config(checkpoint, {}, {}), model.config
        if (stored.method, stored.projector_init) != (own.method, own.projector_init):
            raise ValueError(f"{checkpoint} has another method or projector than this model, so it cannot be resumed.")
        check_frozen(stored, list(model.frozen.values()), [getattr(model, role) for role in model.frozen], False)
    return stock(trainer, *args, **kwargs)


def _prepare(trainer: Any) -> None:
    """Keep a Trainer off `DataParallel`, and give trl a frozen copy as its reference model.

    trl loads that by name, which for a new model is the bare backbone.
    """
    if trainer.args.n_gpu > 1:
        use_one_gpu(trainer.args)
        trainer._train_batch_size = trainer.args.train_batch_size
    reference, model = getattr(trainer, "ref_model", None), trainer.model
    if reference is not None and not _is_ours(trainer.accelerator.unwrap_model(reference)):
        frozen = [getattr(model, role) for role in model.frozen]
        weights = [tensor for part in frozen for tensor in (*part.parameters(), *part.buffers())]
        shared = *frozen, *weights, model.tokenizer, model.backbone.config, model.reader, model.frozen
        reference = copy.deepcopy(model, {id(part): part for part in shared}).requires_grad_(False).eval()
        trainer.ref_model = trainer.accelerator.prepare_model(reference, evaluation_mode=True)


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
    commit = _push_model(trainer, commit_message=commit_message, token=token, revision=revision, private=private)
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
            _push_model(trainer, commit_message=message)
        if args.hub_strategy in ("checkpoint", "all_checkpoints"):
            place = "last-checkpoint" if args.hub_strategy == "checkpoint" else folder.name
            commit = {"commit_message": f"{message}, checkpoint", "revision": args.hub_revision}
            init_hf_repo(trainer)  # the model may have come to store values since the Trainer was built
            push_checkpoint(folder, trainer.hub_model_id, place, args.hub_token, **commit)
    except Exception as error:  # the HTTP client's errors share no other base class
        warnings.warn(f"Step {step} was not pushed, and training goes on: {error}", stacklevel=2)


def _push_model(trainer: Any, **given: Any) -> Any:
    """Push with the `given` options of the model's `push_to_hub`. For any that is None, the Trainer's stands."""
    if not trainer.is_world_process_zero():
        return None
    args, card = trainer.args, Path(trainer.args.output_dir, CARD_NAME)
    options = {"private": args.hub_private_repo, "token": args.hub_token, "revision": args.hub_revision}
    options |= {name: value for name, value in given.items() if value is not None}
    repo_id = trainer.hub_model_id or repo_name(args)
    return trainer.model.push_to_hub(repo_id, card=card if card.exists() else None, **options)
