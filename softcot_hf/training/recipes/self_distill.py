"""Imitate sampled chains that finished with the right answer: the bare backbone's, then the trained model's."""

from collections.abc import Sequence
from typing import Any

from ...data.rows import Row
from ...evaluation.results import ResultFolder, Sample
from ...evaluation.verdict import BASELINE
from ...methods.interface import Method
from ...prompting.examples import Example
from .recipe import Recipe

_SAMPLES = 4


class SelfDistill(Recipe):
    """Where scores are fractions, a question's right chains are its best ones, if those score above 0."""

    name = "self-distill"
    usable = "gave a chain that finished with the right answer"
    option_names = ("temperature", "keep", "rounds", "max_new_tokens")

    @classmethod
    def suits(cls, rows: Sequence[Row], method: type[Method]) -> str | None:
        return f"the answers have to be worked out, and {method.name} does not take grpo"

    @classmethod
    def shared_chains(cls, rows: Sequence[Row]) -> float:
        return _SAMPLES

    def prepare(self) -> None:
        self.stages, self.num_samples = self.options.rounds, self.options.num_samples or _SAMPLES

    def settings(self) -> dict[str, Any]:
        return {"num_samples": self.num_samples} | super().settings()

    def dataset(self, stage: int, resuming: bool) -> list[Any]:
        samples = {sample["id"]: sample for sample in self._samples(self.first_stage + stage, resuming).samples()}
        chosen = [self._examples(row, samples[row["id"]]) for row in self.rows]
        remedy = "Raise --num-samples or --max-new-tokens, or give more or easier questions, or a stronger backbone."
        self.count_usable(sum(map(bool, chosen)), remedy)
        return [example for examples in chosen for example in examples]

    def _samples(self, stage: int, resuming: bool) -> ResultFolder:
        """The bare backbone writes them for the run's first stage, and the model for the later ones."""
        is_shared = self.options.samples_dir and not stage
        folder = self.shared_samples if is_shared else self.own_samples / f"round-{stage + 1}"
        if resuming and folder.is_dir() and not is_shared:
            return self.sampler.stored(folder, self.rows)
        if resuming and stage:  # the weights that wrote them are gone
            raise FileNotFoundError(f"This round was trained on the samples in {folder}, which is not there.")
        options: dict[str, Any] = {"num_chains": self.num_samples, "temperature": self.options.temperature}
        options |= {"do_sample": True, "seed": self.args.seed + stage}
        return self.sampler.answer(
            self.rows, folder, "Sampling chains to learn", None if stage else BASELINE, **options
        )

    def _examples(self, row: Row, sample: Sample) -> list[Example]:
        fitting = self.imitating(row, self.sampler.right_chains(row, sample))
        return fitting[:1] if self.options.keep == "shortest" else fitting
