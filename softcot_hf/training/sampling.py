"""Marked chains for training and validation rows: stored as they finish, and shared out among the processes."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

from ..data.rows import Row
from ..data.source import rows_fingerprint
from ..engine.prompts import Prompt
from ..engine.solver import Solver
from ..evaluation.baselines import ALL_METHODS
from ..evaluation.results import ResultFolder, Sample
from ..evaluation.samples import Prompter, rescore, store_samples
from ..evaluation.settings import prompt_settings
from ..evaluation.verdict import BASELINE
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.examples import other_wording, worked_example
from ..prompting.texts import with_instruction
from ..scoring.row_scorers import RowScorers
from ..utils.processes import process_state, wait_for_everyone
from ..utils.storage import refuse_other_settings, sole_run
from .arguments import TrainingOptions


@dataclass
class _Prompts:
    """Asks each row of the trained model or, with `bare`, of the backbone alone, after any worked examples."""

    model: SoftCoTForCausalLM
    scorers: RowScorers
    bare: bool
    worked_examples: Sequence[Row]
    seeded: bool = False

    def prepare(self, rows: Sequence[Row], batch_size: int | None) -> None:
        """Nothing is computed ahead."""

    def prompt(self, row: Row, seed: int) -> Prompt:
        turns = row.get("earlier_turns") or ()
        if not self.bare:
            return self.model.prompt_for(row["question"], turns)
        drawn = Random(seed).sample(self.worked_examples, len(self.worked_examples))
        examples = [worked_example(own["question"], self.scorers.reply(own)) for own in drawn]
        question = with_instruction(self.scorers.instruction(row), row["question"])
        return Prompt.build(self.model.tokenizer, question, turns, 0, other_wording(examples=examples))


@dataclass
class Sampler:
    model: SoftCoTForCausalLM
    scorers: RowScorers
    options: TrainingOptions
    progress: bool
    _marked: set[Path] = field(default_factory=set, init=False)  # the folders whose marks are this run's

    def answer(
        self,
        rows: Sequence[Row],
        path: Path,
        description: str,
        *,
        bare: bool = False,
        worked_examples: Sequence[Row] = (),
        seed: int = 0,
        control: str | None = None,
        **decoding: Any,
    ) -> ResultFolder:
        """Give the folder at `path` a marked sample for each row that lacks one.

        Args:
            rows: The rows to answer.
            path: The folder. If it holds samples that were drawn in another way, it is refused.
            description: For the progress bar.
            bare: Ask the backbone alone, and not the trained model.
            worked_examples: Rows that the bare backbone is shown first.
            seed: For sampling.
            control: The name of a control of `softcot eval`, whose thoughts take the place of the model's.
            **decoding: Arguments of `Solver`, on top of the run's.

        Returns:
            The folder.
        """
        solver = Solver(self.model.eval(), bare=bare, use_verifier=False, **self.options.decoding() | decoding)
        name = "few-shot" if worked_examples else BASELINE if bare else control or self.model.config.method
        folder, settings = ResultFolder(path), self._settings(name, rows, seed, solver, bare)
        is_main = process_state().is_main_process
        with sole_run(folder.path) if is_main else nullcontext():
            if is_main and (stored := folder.stored_settings()):
                shared = {key: stored[key] for key in settings.keys() & stored.keys()}
                refuse_other_settings(folder.path, shared, settings, "Choose another --samples-dir or --output-dir.")
                self._mark_once(folder, rows)
            elif is_main:
                folder.claim(settings, {"model": None})
                self._marked.add(folder.path)
            wait_for_everyone()
            prompts: Prompter = _Prompts(self.model, self.scorers, bare, worked_examples)
            if control:
                prompts = ALL_METHODS[control](self.model, rows, self.scorers, self.model.config.num_thoughts)
            bar = description if self.progress else None
            store_samples(folder, name, prompts, solver, self.scorers, rows, [seed], bar)
            wait_for_everyone()
        return folder

    def stored(self, path: Path, rows: Sequence[Row]) -> ResultFolder:
        """The folder that `answer` wrote for `rows`, perhaps before a kill, with this run's marks."""
        folder = ResultFolder(path)
        if process_state().is_main_process:
            with sole_run(folder.path):
                self._mark_once(folder, rows)
        wait_for_everyone()
        return folder

    def right_chains(self, row: Row, sample: Sample) -> list[str]:
        """The different right chains that finished, shortest first. A near miss by a text metric is not right.

        Where the user's scorer gives fractions, they are the best, if above 0.
        """
        least = 1 if self.scorers(row).metric else 0
        scored = (chain for chain in sample["chains"] if chain["score"] and chain["score"] >= least)
        finished = [chain for chain in scored if chain["text"].strip() and not chain["truncated"]]
        best = [chain for chain in finished if chain["score"] == max(other["score"] for other in finished)]
        return list(dict.fromkeys(chain["text"] for chain in sorted(best, key=lambda chain: chain["tokens"])))

    def _mark_once(self, folder: ResultFolder, rows: Sequence[Row]) -> None:
        if folder.path not in self._marked:
            rescore(folder, self.scorers, rows)
            self._marked.add(folder.path)

    def _settings(self, name: str, rows: Sequence[Row], seed: int, solver: Solver, bare: bool) -> dict[str, Any]:
        """What decides the chains. The dtype does not count, so that a run can move to another machine."""
        model, decoding = self.model, solver.settings
        sampling = ("temperature", "top_p", "top_k") if decoding.do_sample else ()
        return {
            **{"methods": [name], "seeds": [seed], "questions": len(rows), "data": rows_fingerprint(rows)},
            **{key: getattr(model.config, key) for key in ("backbone_name_or_path", "instruction", "layout")},
            **{"backbone_fingerprint": model.frozen["backbone"].fingerprint, **prompt_settings(model)},
            **{"num_chains": solver.num_chains, "max_new_tokens": solver.max_new_tokens},
            **{key: getattr(decoding, key) for key in ("do_sample", "repetition_penalty", *sampling)},
            **self.scorers.settings(),
            **({} if bare else {"method": name, "projector": model.weights_fingerprint()}),
        }
