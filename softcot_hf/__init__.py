"""SoftCoT for Hugging Face transformers. Importing this package registers it with the Auto classes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .answers import extract_answer, is_correct
from .checkpoint.pretrained import MODEL_CLASSES
from .configuration_softcot import SoftCoTConfig
from .convert import convert_projection
from .modeling_softcot import SoftCoTForCausalLM
from .processing.examples import tokenize_example
from .rivals import CoconutForCausalLM, LoRAForCausalLM, PromptTuningForCausalLM
from .solving import Chain, Solution
from .tasks import load_task
from .tasks.source import DataSource

if TYPE_CHECKING:
    from .evaluation import evaluate_model
    from .evaluation.metric import AnswerAccuracy
    from .training import (
        ProjectorTrainingArguments,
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
    "ProjectorTrainingArguments",
    "PromptTuningForCausalLM",
    "SoftCoTConfig",
    "SoftCoTForCausalLM",
    "Solution",
    "convert_projection",
    "evaluate_model",
    "extract_answer",
    "is_correct",
    "load_task",
    "recipe_settings",
    "tokenize_example",
    "train_equations",
    "train_gold",
    "train_grpo",
    "train_projector",
    "train_self_distill",
]
# These bring in `datasets`, `evaluate` or scipy, so they load on first use.
_LAZY = {
    "AnswerAccuracy": ".evaluation.metric",
    "ProjectorTrainingArguments": ".training",
    "evaluate_model": ".evaluation",
    "recipe_settings": ".training",
    **{name: ".training" for name in __all__ if name.startswith("train_")},
}

AutoConfig.register(SoftCoTConfig.model_type, SoftCoTConfig, exist_ok=True)
AutoModel.register(SoftCoTConfig, SoftCoTForCausalLM, exist_ok=True)
AutoModelForCausalLM.register(SoftCoTConfig, SoftCoTForCausalLM, exist_ok=True)
# The Trainer shifts the labels for label smoothing, and pipelines accept a model, only if its class is named here.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.update(
    {
        name if name == SoftCoTConfig.model_type else f"softcot-{name}": cls.__name__
        for name, cls in MODEL_CLASSES.items()
    }
)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)
