"""The shape that trl's trainers expect of a model, and the mistakes that a trainer from outside cannot see."""

import copy
import re
from typing import Any

from torch import Tensor, nn

from ..engine.loss import head_runs_alone
from ..methods.probes.fitting import NEVER_REASONED
from ..methods.probes.projector import CLASS_KINDS
from ..prompting.examples import IGNORED, unpadded
from ..prompting.template import decode
from ..upstream import ModelHooks

SKETCHED_KINDS = (*NEVER_REASONED, *CLASS_KINDS)
# One line of a few words that ends in no number, or JSON.
_LABEL_OR_JSON = re.compile(r"(?:[^\n]{0,79}[^\d\s.]\.?|(?:```\w*\s*)?[\[{].*)", re.DOTALL)


class Body(nn.Module):
    """A model without its head. The model is no part of this module, and nor is this module a part of the model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        vars(self)["model"] = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.model
        if model.training and model.config.contrastive_weight:
            raise ValueError(
                "This trainer computes its own loss, without the term that keeps the sets of thoughts apart. Use the "
                "stock Trainer or train_projector, or give contrastive_weight=0."
            )
        if not head_runs_alone(model.language_model):
            raise ValueError("This backbone's head cannot run apart from its body. Use the stock Trainer.")
        return model.hidden_states(*args, **kwargs)


def ignore_slots(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A forward pre-hook. trl replaces `forward`, and would train a model to predict the slots in its prompts."""
    if "forward" not in vars(model) or "skip_logits" in kwargs:
        return args, kwargs
    given = {name: kwargs[name] for name in ("labels", "shift_labels") if kwargs.get(name) is not None}
    return args, kwargs | {name: own.masked_fill(own == model.slot_id, IGNORED) for name, own in given.items()}


def give_reference(trainer: Any) -> None:
    """trl loads a reference model by name, which for a new model is the bare backbone. Use a frozen copy instead."""
    reference, model = getattr(trainer, "ref_model", None), trainer.model
    if reference is not None and not isinstance(trainer.accelerator.unwrap_model(reference), ModelHooks):
        frozen = [part for part in (model.backbone, model.assistant) if part is not None]
        weights = [tensor for part in frozen for tensor in (*part.parameters(), *part.buffers())]
        shared = {id(part): part for part in (*frozen, *weights, model.tokenizer, model.reader, model.frozen)}
        reference = copy.deepcopy(model, shared).requires_grad_(False).eval()
        trainer.ref_model = trainer.accelerator.prepare_model(reference, evaluation_mode=True)


def refuse_unfitted_probes(model: Any, labels: Tensor | None) -> None:
    """Without fitted probes, an encoder's thoughts hold no sketch, and it learns little of labels or JSON."""
    if model.needs_no_probes or model.config.sketch_fields or model.assistant is None or model.assistant.can_generate():
        return
    if model.config.kind not in SKETCHED_KINDS and labels is not None:
        replies = (
            decode(model.tokenizer, ids, skip_special_tokens=True) for ids in unpadded(labels, labels != IGNORED)
        )
        if not all(_LABEL_OR_JSON.fullmatch(reply.strip()) for reply in replies):
            return
    raise ValueError(
        "The assistant is an encoder, and its probes were never fitted. For labels or JSON, call "
        "`fit_probes(model, rows)` before you tokenize and train. For other replies, give `from_models` their `kind`."
    )
