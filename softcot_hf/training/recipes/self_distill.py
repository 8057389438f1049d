"""Imitate sampled chains that finished with the right answer: the bare backbone's, then the trained model's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ...data.rows import Row
from ...evaluation.verdict import BASELINE
from ...flags import option, require_positive
from ...methods import Method
from ...prompting.examples import Example
from ...results import ResultFolder, Sample
from ..clock import Workload
from .base import SAMPLES_DIR_HELP, Recipe, SamplingOptions


@dataclass
class SelfDistillOptions(SamplingOptions):
    temperature: float = option(0.7, "Sampling temperature (self-distill).")
    keep: Literal["shortest", "all"] = option("shortest", "Which of a question's right chains to learn (self-distill).")
    rounds: int = option(1, "Rounds of sampling and training. Later ones sample from the trained model (self-distill).")
    samples_dir: str | None = option(None, SAMPLES_DIR_HELP)

    def __post_init__(self) -> None:
        require_positive(self, "num_samples", "rounds")
        if not self.temperature > 0:
            raise ValueError(f"temperature must be above 0, not {self.temperature}.")
        if self.keep not in ("shortest", "all"):
            raise ValueError(f"keep must be shortest or all, not {self.keep!r}.")


class SelfDistill(Recipe):
    """Where scores are fractions, a question's right chains are its best ones, if those score above 0."""

    name, order, Options = "self-distill", 900, SelfDistillOptions  # it suits any rows, so it is asked late
    usable = "gave a chain that finished with the right answer"
    settings = ("num_samples", "temperature", "keep", "rounds", "max_new_tokens")

    @classmethod
    def suits(cls, rows: Sequence[Row], method: type[Method]) -> str | None:
        return "the rows have no replies to imitate, so the backbone's own right chains have to serve"

    @classmethod
    def shared_chains(cls, rows: Sequence[Row]) -> float:
        return SelfDistillOptions.num_samples

    def workload(self) -> Workload:
        return replace(super().workload(), stages=self.options.rounds, chains_before_stage=self.options.num_samples)

    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        with self.clock.part("sampling", len(self.rows)) as one_done:
            samples = {sample["id"]: sample for sample in self._samples(stage, resuming, one_done).samples()}
        chosen = [self._examples(row, samples[row["id"]]) for row in self.rows]
        remedy = "Raise --num-samples or --max-new-tokens, or give more or easier questions, or a stronger backbone."
        self.count_usable(sum(map(bool, chosen)), remedy)
        return [example for examples in chosen for example in examples]

    def _samples(self, stage: int, resuming: bool, one_done: Callable[[int], None]) -> ResultFolder:
        folder = Path(self.args.output_dir, "_samples", f"round-{stage + 1}")
        if resuming and folder.is_dir() and (stage or not self.options.samples_dir):
            return self.sampler.stored(folder, self.rows)
        if resuming and stage:  # the weights that wrote them are gone
            raise FileNotFoundError(f"This round was trained on the samples in {folder}, which is not there.")
        options = {"num_chains": self.options.num_samples, "temperature": self.options.temperature, "do_sample": True}
        options |= {"seed": self.args.seed + stage, "description": "Sampling chains to learn", "on_answer": one_done}
        if stage:
            return self.sampler.answer(self.model.config.method, self.rows, "train", folder, **options)
        # The number of thoughts has no effect here, and is fixed so that runs with any can share the samples.
        shared = Path(self.options.samples_dir or folder).expanduser()
        return self.sampler.answer(BASELINE, self.rows, "train", shared, num_thoughts=1, **options)

    def _examples(self, row: Row, sample: Sample) -> list[Example]:
        fitting = self.imitating(row, self.sampler.right_chains(row, sample))
        return fitting[:1] if self.options.keep == "shortest" else fitting
