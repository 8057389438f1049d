"""Marked chains for training and validation rows: stored as they finish, and shared out among the processes."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..data.rows import Row
from ..engine.samples import chain_scores, mark_again, process_state, store_samples, wait_for_everyone
from ..engine.solver import Solver
from ..evaluation.baselines import ALL_METHODS
from ..evaluation.evaluate import IMPLIED_SETTINGS, result_settings
from ..modeling_softcot import SoftCoTForCausalLM
from ..results import ResultFolder, Sample, sole_run
from ..scoring.marking import Marking
from .arguments import RunOptions


@dataclass
class Sampler:
    model: SoftCoTForCausalLM
    task: str  # the data's name
    marking: Marking
    options: RunOptions
    progress: bool
    _marked: set[Path] = field(default_factory=set, init=False)  # the folders whose marks are this run's

    def answer(
        self,
        method: str,
        rows: Sequence[Row],
        split: str,
        path: Path,
        *,
        description: str,
        on_answer: Callable[[int], None],
        seed: int = 0,
        num_thoughts: int | None = None,
        worked_examples: Sequence[Row] = (),
        **decoding: Any,
    ) -> ResultFolder:
        """Give the result folder at `path` a sample for each row, by a baseline or by the model's own method."""
        model, folder, count = self.model.eval(), ResultFolder(path), num_thoughts or self.model.config.num_thoughts
        contender = ALL_METHODS[method](model, rows, self.marking, count, worked_examples, len(worked_examples))
        solver = Solver(model, bare=not contender.needs_projector, **self.options.decoding() | decoding)
        settings = result_settings(self.task, split, [seed], model, count, {method: contender}, solver)
        is_main = process_state().is_main_process
        with sole_run(folder.path) if is_main else nullcontext():
            if is_main:
                folder.claim(settings, {"model": None}, IMPLIED_SETTINGS)
                self._mark_once(folder, rows)
            wait_for_everyone()
            bar = description if self.progress else None
            store_samples(folder, method, contender, solver, self.marking, rows, [seed], bar, on_answer)
            wait_for_everyone()
        return folder

    def stored(self, path: Path, rows: Sequence[Row]) -> ResultFolder:
        """The result folder that `answer` wrote for `rows`, perhaps in an earlier run, with this run's marks."""
        folder = ResultFolder(path)
        if process_state().is_main_process:
            with sole_run(folder.path):
                self._mark_once(folder, rows)
        wait_for_everyone()
        return folder

    def _mark_once(self, folder: ResultFolder, rows: Sequence[Row]) -> None:
        if folder.path not in self._marked:
            mark_again(folder, self.marking, rows)
            self._marked.add(folder.path)

    def right_chains(self, row: Row, sample: Sample) -> list[str]:
        """The different ones that finished, shortest first. A near miss by a text metric is not right.

        Where the user's scorer gives fractions, they are the best, if above 0.
        """
        scorer = self.marking(row)
        scores = [float(score == 1) if scorer.metric else score for score in chain_scores(sample, scorer, row)]
        scored = zip(sample["chains"], scores, strict=True)
        finished = [
            (chain, score) for chain, score in scored if score and chain["text"].strip() and not chain["truncated"]
        ]
        best = [chain for chain, score in finished if score == max(score for _, score in finished)]
        return list(dict.fromkeys(chain["text"] for chain in sorted(best, key=lambda chain: chain["tokens"])))
