"""What lets other code handle the model as an ordinary one: trl's trainers, and a module that holds it."""

from typing import Any

from torch import Tensor, nn

from ..engine.loss import head_runs_alone
from ..prompting.examples import IGNORED
from ..upstream import on_host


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
    if "forward" not in vars(model):
        return args, kwargs
    given = {name: kwargs[name] for name in ("labels", "shift_labels") if kwargs.get(name) is not None}
    with_slots = {name: own for name, own in given.items() if (on_host(own) == model.slot_id).any()}
    return args, kwargs | {name: own.masked_fill(own == model.slot_id, IGNORED) for name, own in with_slots.items()}


def load_own_keys(model: Any, state: dict[str, Tensor], prefix: str, metadata: Any, _: bool, *reports: Any) -> None:
    """A pre-hook, so that a module that holds `model` can load its state dict. torch would seek each part's keys."""
    own = {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)}
    missing, unexpected, _errors = reports
    if own:
        result = model.load_state_dict(own, strict=False, assign=metadata.get("assign_to_params_buffers", False))
        unexpected += [prefix + name for name in result.unexpected_keys]
    model.missing_when_nested = [*missing, *([] if own else model.state_dict(prefix=prefix))]


def excuse_parts(model: Any, result: Any) -> None:
    """The post-hook that goes with `load_own_keys`. No key of a part is missing."""
    result.missing_keys[:] = vars(model).pop("missing_when_nested")
