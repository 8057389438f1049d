"""SoftCoT for Hugging Face transformers. Importing this package registers it with the Auto classes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .configuration_softcot import SoftCoTConfig
from .conversion.convert import convert_projection
from .data import load_task
from .data.source import DataSource
from .data.tokenizing import tokenize_example
from .engine.voting import Chain, Solution
from .methods import register_projector
from .methods.probes.fitting import fit_probes
from .modeling_softcot import CoconutForCausalLM, LoRAForCausalLM, PromptTuningForCausalLM, SoftCoTForCausalLM
from .scoring import extract_answer, is_correct

if TYPE_CHECKING:
    from .conversion.mean_thoughts import export_mean_thoughts
    from .conversion.standalone import export_standalone
    from .evaluation.evaluate import evaluate_model
    from .evaluation.metric import AnswerAccuracy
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

__version__ = "0.2.0"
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
    "export_standalone",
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
# The other names load on first use, because they bring in the Trainer, `datasets` or `evaluate`.
_MODULES = {
    "export_mean_thoughts": ".conversion.mean_thoughts",
    "export_standalone": ".conversion.standalone",
    "evaluate_model": ".evaluation.evaluate",
    "AnswerAccuracy": ".evaluation.metric",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES.get(name, ".training"), __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
