"""Choosing the instruction that a frame is tuned from, by what the bare backbone scores with each on training rows."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from ..data.rows import Row
from ..prompting.texts import REASONING_INSTRUCTIONS
from .sampling import Sampler

TRIAL_ROWS = 200  # for each instruction, at most
TRIAL_SHARE = 0.15  # of a run's chains or of its time, which is the most that trying the instructions may take


def best_instruction(sampler: Sampler, rows: Sequence[Row], folder: Path, announce: bool) -> str:
    """The built-in instruction after which greedy answers score best. The answers are stored in `folder`."""
    model, scores = sampler.model, {}
    given = model.config.instruction
    try:
        for number, instruction in enumerate(REASONING_INSTRUCTIONS, 1):
            model.config.instruction = instruction
            description = f"Trying instruction {number} of {len(REASONING_INSTRUCTIONS)}"
            answers = sampler.answer(rows, folder / f"{len(rows)}-rows-{number}", description, bare=True)
            scores[instruction] = fmean(sample["score"] for sample in answers.samples())
    finally:
        model.config.instruction = given
    best = max(scores, key=scores.__getitem__)
    if announce:
        listed = "".join(f"\n  {score:6.1%}  {text or '(none)'}" for text, score in scores.items())
        print(f"On {len(rows)} training rows, the bare backbone scores this with each instruction:{listed}")
        print("Training starts from the best, and zero-shot gets the same one.", flush=True)
    return best
