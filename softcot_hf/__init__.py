"""SoftCoT for Hugging Face transformers. Importing this package registers it with the Auto classes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import modeling_softcot  # noqa: F401 (it registers the Auto classes)

if TYPE_CHECKING:
    from .configuration_softcot import SoftCoTConfig
    from .conversion.convert import convert_projection
    from .conversion.mean_thoughts import export_mean_thoughts
    from .data import load_task
    from .data.source import DataSource
    from .data.tokenizing import tokenize_example
    from .engine.voting import Chain, Solution
    from .evaluation.evaluate import evaluate_model
    from .evaluation.metric import AnswerAccuracy
    from .methods import register_projector
    from .methods.probes.fitting import fit_probes
    from .modeling_softcot import CoconutForCausalLM, LoRAForCausalLM, PromptTuningForCausalLM, SoftCoTForCausalLM
    from .scoring import extract_answer, is_correct
    from .training import (
        ProjectorTrainer,
        ProjectorTrainingArguments,
        fit_verifier,
        recipe_settings,
        train_equations,
        train_gold,
        train_grpo,
        train_projector,
        train_self_distill,
    )

__version__ = "0.1.0"
__all__ = [
    "AnswerAccuracy",
    "Chain",
    "CoconutForCausalLM",
    "DataSource",
    "LoRAForCausalLM",
    "ProjectorTrainer",
    "ProjectorTrainingArguments",
    "PromptTuningForCausalLM",
    "SoftCoTConfig",
    "SoftCoTForCausalLM",
    "Solution",
    "convert_projection",
    "evaluate_model",
    "export_mean_thoughts",
    "extract_answer",
    "fit_probes",
    "fit_verifier",
    "is_correct",
    "load_task",
    "recipe_settings",
    "register_projector",
    "tokenize_example",
    "train_equations",
    "train_gold",
    "train_grpo",
    "train_projector",
    "train_self_distill",
]
# Each name loads on first use, because some bring in `datasets`, `evaluate` or scipy.
_MODULES = {
    ".configuration_softcot": ["SoftCoTConfig"],
    ".conversion.convert": ["convert_projection"],
    ".conversion.mean_thoughts": ["export_mean_thoughts"],
    ".evaluation.evaluate": ["evaluate_model"],
    ".evaluation.metric": ["AnswerAccuracy"],
    ".modeling_softcot": [name for name in __all__ if name.endswith("ForCausalLM")],
    ".data.tokenizing": ["tokenize_example"],
    ".methods": ["register_projector"],
    ".methods.probes.fitting": ["fit_probes"],
    ".scoring": ["extract_answer", "is_correct"],
    ".engine.voting": ["Chain", "Solution"],
    ".data": ["load_task"],
    ".data.source": ["DataSource"],
    ".training": [
        "fit_verifier",
        "recipe_settings",
        *(name for name in __all__ if name.startswith(("train_", "Projector"))),
    ],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
