"""Writing a model's folder, and making sure beforehand that whatever trains will be in it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel

from .card import CARD_NAME, updated_card
from .model_folder import ASSISTANT_TOKENIZER_FOLDER, QUESTIONS_NAME, VERIFIER_NAME, all_finite, saving_to, with_variant

_REMEDIES = (
    "Only `model.method` is trained and stored. To adapt the backbone, use method='lora', or give `from_models` a "
    "backbone that you have already tuned. For layers of your own, use `register_projector`."
)


def save_model(model: PreTrainedModel, folder: Path, tags: Iterable[str] = (), **kwargs: Any) -> None:
    """What `save_pretrained` does on this machine. `kwargs` are those of transformers."""
    refuse_unsaved_weights(model)
    if not all_finite(model.state_dict().values()):
        raise ValueError(
            "The trained weights hold NaN or infinity, so they were not saved. Training has diverged: go back to "
            "an earlier checkpoint, and lower the learning rate."
        )
    model.layout.refresh()
    if frame := model.method.frame:
        frame.check_tokens(frame.tokens)
    model.drop_outdated_record()
    fingerprint, variant = model.weights_fingerprint(), kwargs.get("variant")
    with saving_to(folder, variant) as staging:
        card = updated_card(folder, model.config, fingerprint, str(folder), tags=list(tags))
        (staging / CARD_NAME).write_text(card, encoding="utf-8")
        PreTrainedModel.save_pretrained(model, staging, **kwargs)
        model.tokenizer.save_pretrained(staging)
        if model.config.stores_assistant_tokenizer:
            model.reader.assistant_tokenizer.save_pretrained(staging / ASSISTANT_TOKENIZER_FOLDER)
        if model.training_questions:
            (staging / QUESTIONS_NAME).write_text("\n".join(sorted(model.training_questions)), encoding="utf-8")
        if verifier := model.verifier:
            save_file(vars(verifier), staging / with_variant(VERIFIER_NAME, variant), {"weights": fingerprint})
        model.method.save_extra_files(staging)


def built_weights(model: PreTrainedModel) -> dict[str, torch.Size | None]:
    """The name of each weight that loading the model would give it, with its shape if it is one that is stored."""
    stored = {f"method.{name}": weight.shape for name, weight in model.method.state_dict().items()}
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
