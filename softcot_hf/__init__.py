"""SoftCoT for Hugging Face transformers. Importing this package registers it with the Auto classes."""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import moved

if TYPE_CHECKING:
    from .checkpoints.convert import convert_projection
    from .configuration_softcot import SoftCoTConfig
    from .data import load_task
    from .data.source import DataSource
    from .engine.solver import Chain, Solution
    from .evaluation import evaluate_model, export_mean_thoughts
    from .modeling_softcot import CoconutForCausalLM, LoRAForCausalLM, PromptTuningForCausalLM, SoftCoTForCausalLM
    from .prompting.examples import tokenize_example
    from .scoring import extract_answer, is_correct
    from .scoring.metric import AnswerAccuracy
    from .training import (
        ProjectorTrainer,
        ProjectorTrainingArguments,
        fit_probes,
        recipe_settings,
        train_equations,
        train_gold,
        train_grpo,
        train_projector,
        train_self_distill,
    )

_COMMAND = "softcot"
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
# Each name loads on first use, because some bring in `datasets`, `evaluate` or scipy.
_MODULES = {
    ".configuration_softcot": ["SoftCoTConfig"],
    ".convert": ["convert_projection"],
    ".evaluation": ["evaluate_model", "export_mean_thoughts"],
    ".evaluation.metric": ["AnswerAccuracy"],
    ".modeling_softcot": [name for name in __all__ if name.endswith("ForCausalLM")],
    ".processing.examples": ["tokenize_example"],
    ".scoring": ["extract_answer", "is_correct"],
    ".solving": ["Chain", "Solution"],
    ".tasks": ["load_task"],
    ".tasks.source": ["DataSource"],
    ".training": [
        "fit_probes",
        "recipe_settings",
        *(name for name in __all__ if name.startswith(("train_", "Projector"))),
    ],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(module, __name__), name)
    if f"{__name__}.{name}" in moved.MOVED or name == "answers":
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _starting_the_command() -> bool:
    """The command imports the model itself, once it knows that it has more to do than print its help."""
    program = Path(sys.argv[0]).name.removesuffix(".exe") if sys.argv else ""
    as_module = program == "-m" and sys.orig_argv[-len(sys.argv)] == __name__
    return as_module or program == _COMMAND


moved.install()
if not _starting_the_command():
    import_module(".modeling_softcot", __name__)  # which registers the Auto classes
