"""Scored chains for training and validation rows: stored as they finish, and shared out among the processes."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..data.rows import Row
from ..engine.solver import Solver
from ..evaluation.baselines import ALL_METHODS
from ..evaluation.results import ResultFolder, Sample
from ..evaluation.samples import rescore, store_samples
from ..evaluation.settings import run_identity, solver_settings
from ..modeling_softcot import SoftCoTForCausalLM
from ..scoring.row_scorers import RowScorers
from ..utils.processes import process_state, wait_for_everyone
from ..utils.storage import digest, refuse_other_settings, sole_run
from .arguments import TrainingOptions
from .time_limit import TimeLimit


@dataclass
class Sampler:
    model: SoftCoTForCausalLM
    scorers: RowScorers
    options: TrainingOptions
    progress: bool
    limit: TimeLimit | None = None
    seconds_per_answer: float = field(default=0, init=False)  # of the bare backbone, once a timed run has seen some
    _scored: set[Path] = field(default_factory=set, init=False)  # the folders whose scores are this run's

    def answer(
        self,
        rows: Sequence[Row],
        path: Path,
        description: str,
        method: str | None = None,
        worked_examples: Sequence[Row] = (),
        *,
        seed: int = 0,
        in_subfolder: bool = False,
        **decoding: Any,
    ) -> ResultFolder:
        """Give the result folder at `path` a scored sample for each row that lacks one.

        `method` is a baseline or a control of `softcot eval`, by default the model's own. `decoding` are arguments of
        `Solver`, on top of the run's. A folder whose samples were drawn in another way is refused, which
        `in_subfolder` avoids by using a subfolder that is named for the samples' identity.
        """
        model, name = self.model.eval(), method or self.model.config.method
        parts = model, rows, self.scorers, model.config.num_thoughts, worked_examples, len(worked_examples)
        prompts = ALL_METHODS[name](*parts)
        is_trained = prompts.needs_projector
        solver = Solver(model, bare=not is_trained, use_verifier=False, **self.options.decoding() | decoding)
        # The dtype does not count, so that a run can move to another machine.
        options = {"methods": [name], "seeds": [seed], **solver_settings(solver)}
        options |= {"projector": model.weights_fingerprint()} if is_trained else {}
        settings = run_identity(model, rows, self.scorers, options, is_trained)
        folder = ResultFolder(path / f"{name}-{digest(settings)}" if in_subfolder else path)
        is_main = process_state().is_main_process
        with sole_run(folder.path) if is_main else nullcontext():
            if is_main and (stored := folder.stored_settings()):
                shared = {key: stored[key] for key in settings.keys() & stored.keys()}
                refuse_other_settings(folder.path, shared, settings, "Choose another --samples-dir or --output-dir.")
            elif is_main:
                folder.claim(settings, {"model": None})
            self._score_once(folder, rows)
            if self.limit:
                self.limit.bar.activity = description
            store_samples(
                folder, name, prompts, solver, [seed], description if self.progress and not self.limit else None
            )
            wait_for_everyone()
        return folder

    def stored(self, path: Path, rows: Sequence[Row]) -> ResultFolder:
        """The folder that `answer` wrote for `rows`, perhaps before a kill, with this run's scores."""
        self._score_once(folder := ResultFolder(path), rows)
        return folder

    def right_chains(self, row: Row, sample: Sample) -> list[str]:
        """The different right chains that finished, shortest first. A near miss by a text metric is not right.

        Where the user's scorer gives other scores than 0 and 1, they are the best, if above 0.
        """
        least = 1 if self.scorers(row).metric else 0
        scored = (chain for chain in sample["chains"] if chain["score"] and chain["score"] >= least)
        finished = [chain for chain in scored if chain["text"].strip() and not chain["truncated"]]
        best = [chain for chain in finished if chain["score"] == max(other["score"] for other in finished)]
        return list(dict.fromkeys(chain["text"] for chain in sorted(best, key=lambda chain: chain["tokens"])))

    def _score_once(self, folder: ResultFolder, rows: Sequence[Row]) -> None:
        if process_state().is_main_process and folder.path not in self._scored:
            rescore(folder, self.scorers, rows)
            self._scored.add(folder.path)
        wait_for_everyone()
