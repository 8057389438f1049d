"""The trained methods. Shared code reaches them through this module and the interface alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..configuration_softcot import SoftCoTConfig
from ..data.rows import Row
from .coconut import Coconut
from .interface import SPECIAL_PROJECTORS, Method, MethodPlan, Setting
from .lora import LoRA
from .probes.method import Probes
from .projectors import PROJECTORS
from .prompt_tuning import PromptTuning
from .softcot import SoftCoT
from .softcot_plus import SoftCoTPlusPlus
from .tokenized_rows import commonest_kind

# In the order of tables and help.
METHODS: dict[str, type[Method]] = {
    "softcot": SoftCoT,
    "softcot++": SoftCoTPlusPlus,
    "coconut": Coconut,
    "lora": LoRA,
    "prompt-tuning": PromptTuning,
}
SPECIAL_PROJECTORS["probes"] = Probes
BUILT_IN_PROJECTORS = (*PROJECTORS, *SPECIAL_PROJECTORS)


def register_projector(name: str, projector_class: type[nn.Module], exist_ok: bool = False) -> None:
    """Make a projector of your own known by name, as `AutoConfig.register` does for a model.

    `from_models(..., projector_init=name)` then builds it, and it trains, saves and pushes as a built-in one does. A
    folder records the name and no code, so call this again in each process, before you load that model.

    Args:
        name: The name that models record.
        projector_class: It is built as `projector_class(in_features, out_features)`, from the two models' widths. It
            maps states, `[batch, sets, slots, in_features]`, to thoughts, `[batch, sets, slots, out_features]`.
        exist_ok: Whether it may replace another class that you registered under this name.
    """
    if not isinstance(name, str) or not isinstance(projector_class, type) or not issubclass(projector_class, nn.Module):
        raise TypeError("register_projector takes a name and a subclass of nn.Module, not an instance of it.")
    if name in BUILT_IN_PROJECTORS:
        raise ValueError(f"{name!r} is a built-in projector. Choose another name.")
    if PROJECTORS.get(name, projector_class) is not projector_class and not exist_ok:
        raise ValueError(f"Another class is registered as {name!r}. To replace it, pass exist_ok=True.")
    PROJECTORS[name] = projector_class


def method_class(name: str, projector: str | None = None) -> type[Method]:
    if name not in METHODS:
        raise ValueError(f"This softcot_hf does not know the method {name!r}. It has: {', '.join(METHODS)}.")
    return special_projectors(name).get(projector or "", METHODS[name])


def method_of(config: SoftCoTConfig) -> type[Method]:
    return method_class(config.method, config.projector_init)


def special_projectors(method: str) -> dict[str, type[Method]]:
    return {name: own for name, own in SPECIAL_PROJECTORS.items() if own.name == method}


def settings_of(method: str) -> dict[str, Setting]:
    """All the settings that a method may have, whichever its projector."""
    classes = *special_projectors(method).values(), METHODS[method]
    return {name: setting for own in classes for name, setting in own.settings.items()}


def plan_method(
    model: PreTrainedModel,
    rows: Sequence[Row],
    labels: list[str] | None,
    recipe: str,
    settings: dict[str, Any],
    saved: Mapping[str, Any],
) -> MethodPlan:
    """Decide, without changing the model, which projector and settings it is trained with.

    `settings` are those that the `recipe` trains best with, and `saved` those of a run that is being resumed.
    """
    config, is_open, kind = model.config, model.open_settings, commonest_kind(rows)
    if model.assistant is None:
        return MethodPlan(kind, labels, settings)
    if "projector_init" not in is_open:
        asked = "it was asked for" if model.assistant.can_generate() else "the assistant is an encoder"
        projector, reason = config.projector_init, asked if model.is_untrained else "the model has it"
    elif saved:
        projector, reason = saved["projector_init"], "the run in this folder began with it"
    else:
        usual = METHODS[config.method].settings["projector_init"].default
        projector, reason = settings.get("projector_init", usual), "it suits the recipe"
        for name, special in special_projectors(config.method).items():
            if own_reason := special.reason_to_choose(rows, kind, recipe, is_open):
                projector, reason = name, own_reason
    plan_class = method_class(config.method, projector).plan_class
    plan = plan_class(kind, labels, settings | {"projector_init": projector}, reason)
    plan.prepare(model, rows, recipe, saved)
    return plan
