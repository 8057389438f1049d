"""Choosing the instruction that a frame is tuned from, by what the bare backbone scores with each on training rows."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..data.rows import Row
from ..data.splits import sample_rows
from ..evaluation.verdict import BASELINE
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.texts import REASONING_INSTRUCTIONS
from ..scoring import UserScorer
from ..scoring.row_scorers import RowScorers
from ..utils.processes import process_state
from .arguments import TrainingOptions
from .recipes import Recipe
from .sampling import Sampler
from .time_limit import answers_in_time
from .validation import mean_scores

TRIAL_ROWS = 200  # for each instruction, at most
TRIAL_SHARE = 0.15  # of a run's chains or of its time, which is the most that trying the instructions may take


def instruction_for(recipe: Recipe) -> str:
    """The best instruction on as many of a recipe's rows as its length allows."""
    work, options, share = recipe.workload(), recipe.options, TRIAL_SHARE / len(REASONING_INSTRUCTIONS)
    count = min(TRIAL_ROWS, ceil(share * work.steps * work.chains_in_step))
    if options.train_minutes:
        count = min(count, answers_in_time(recipe.model, work, options, share * 60 * options.train_minutes))
    return _best(recipe.sampler, sample_rows(recipe.rows, count), recipe.shared_samples / "instructions")


def best_instruction(
    model: SoftCoTForCausalLM, rows: Sequence[Row], scorer: UserScorer | None = None, **options: Any
) -> str:
    """The best instruction on these rows, outside a run. `options` are those of `GenerationOptions`."""
    with TemporaryDirectory() as folder:
        sampler = Sampler(model, RowScorers(rows, (), scorer), TrainingOptions(**options), progress=False)
        return _best(sampler, rows, Path(folder))


def _best(sampler: Sampler, rows: Sequence[Row], folder: Path) -> str:
    """The built-in instruction after which greedy answers score best. The answers are stored in `folder`."""
    answers = []
    for number, text in enumerate(REASONING_INSTRUCTIONS, 1):
        description = f"Trying instruction {number} of {len(REASONING_INSTRUCTIONS)}"
        answers.append(sampler.answer(rows, folder, description, BASELINE, instruction=text, in_subfolder=True))
    scores = dict(zip(REASONING_INSTRUCTIONS, mean_scores(answers) or [0.0] * len(answers), strict=True))
    if process_state().is_main_process:
        listed = "".join(f"\n  {score:6.3f}  {text or '(none)'}" for text, score in scores.items())
        print(f"On {len(rows)} training rows, the bare backbone has this mean score with each instruction:{listed}")
        print("Training starts from the best, and zero-shot gets the same one.", flush=True)
    return max(scores, key=scores.__getitem__)
