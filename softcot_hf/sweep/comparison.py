"""The figures of `softcot compare`: one point for each method, and the choice among them. Shares run from 0 to 1."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.utils import SAFE_WEIGHTS_NAME

from ..evaluation.choice import Choice, choose
from ..evaluation.summary import question_scores, summarise
from ..evaluation.verdict import BASELINE, FEW_SHOT, cautions
from ..results import ResultFolder
from ..saving.config import read_config
from ..training.time_limit import training_seconds
from .budget import seconds_per_answer
from .plan import Cell, Plan
from .points import wilson_interval

# From the simplest to deploy. LoRA changes the backbone's layers, and SoftCoT needs a second model.
UNTRAINED, TRAINED = (BASELINE, FEW_SHOT), ("prompt-tuning", "lora", "softcot")
# The others take the rate of `softcot train`. LoRA's, 1e-4, suits long runs and holds it back in short ones.
LEARNING_RATES = {"lora": 5e-4}
_MANY_TRUNCATED = 0.1


@dataclass(frozen=True)
class Measured:
    method: str
    accuracy: float
    interval: tuple[float, float]
    prompt_tokens: float
    reply_tokens: float
    seconds_per_answer: float
    model: str | None = None  # the folder, and all below, of a trained method
    stored_bytes: int | None = None
    training_seconds: float | None = None
    training: dict[str, Any] | None = None


@dataclass(frozen=True)
class Comparison:
    measure: str  # accuracy, chrF, or score under a user's scorer
    questions: int  # without the repeats
    methods: list[Measured]
    choice: Choice
    warnings: list[str]

    def __getitem__(self, method: str) -> Measured:
        return next(own for own in self.methods if own.method == method)


def measure_cells(plan: Plan) -> Comparison:
    folders = {cell.method: ResultFolder(cell.results) for cell in plan.cells}
    summaries = {name: summarise(folder) for name, folder in folders.items()}
    scores = {name: question_scores(folder.samples()) for name, folder in folders.items()}
    methods = [_measured(cell, summaries[cell.method], len(scores[cell.method])) for cell in plan.cells]
    choice = choose(scores, {own.method: own.seconds_per_answer for own in methods})

    figures = {name: summary["methods"][name] for name, summary in summaries.items()}
    warnings = list(cautions(summaries[BASELINE] | {"methods": figures}))
    lost = {name: own["wrong_and_truncated"] for name, own in figures.items()}
    if cut := [f"{share:.0%} of {name}'s" for name, share in lost.items() if share >= _MANY_TRUNCATED]:
        warnings.append(f"some answers were wrong and ran out of tokens: {', '.join(cut)}. Raise --max-new-tokens.")
    warnings += [f"{own.method}: {stop}" for own in methods if (stop := (own.training or {}).get("stopped"))]
    if not any(own.accuracy for own in methods):
        warnings.append("no method scored at all. Read the replies, and check --kind or --scorer.")
    return Comparison(summaries[BASELINE]["measure"], len(scores[BASELINE]), methods, choice, warnings)


def _measured(cell: Cell, summary: dict[str, Any], questions: int) -> Measured:
    figures, trained = summary["methods"][cell.method], {}
    if cell.train:
        folder = Path(cell.train["output_dir"])
        trained = {
            "model": str(folder),
            "stored_bytes": (folder / SAFE_WEIGHTS_NAME).stat().st_size,
            "training_seconds": training_seconds(folder),
            "training": read_config(folder, {}, {}).training,
        }
    return Measured(
        cell.method,
        figures["accuracy"],
        wilson_interval(figures["accuracy"], questions),
        figures["prompt_tokens"],
        figures["tokens_per_answer"],
        seconds_per_answer(summary)[cell.method],
        **trained,  # type: ignore[arg-type]
    )
