"""What a run's validation shows: the verdict against the best untrained prompt, a table and a plot."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..data.splits import find_leaks
from ..evaluation.results import ResultFolder, Sample
from ..evaluation.scale import Scale
from ..evaluation.statistics import compare
from ..evaluation.summary import question_scores, summarise_samples
from ..evaluation.verdict import BASELINE, difference_text, score_text
from ..utils.storage import write_atomically
from ..utils.terminal import aligned
from .scores import judged, mean_scores
from .validation import Validation

PLOT_NAME = "training.png"


@dataclass
class Outcome:
    """The model's `answers` to the held-out rows, beside those of the `untrained` prompts."""

    validation: Validation
    answers: ResultFolder
    untrained: dict[str, ResultFolder]

    def __post_init__(self) -> None:
        self.method = self.validation.model.config.method
        named = self.untrained | {self.method: self.answers}
        self.samples = {name: [own | {"method": name} for own in folder.samples()] for name, folder in named.items()}
        # A prompt that is too long for some rows is no match for the others.
        least = len(judged(self.samples[BASELINE]))
        self.samples = {
            name: own for name, own in self.samples.items() if name == self.method or len(judged(own)) >= least
        }
        self.summary, self.against_zero_shot = self._summary(list(self.samples)), self._summary([BASELINE, self.method])
        self.comparison = self.against_zero_shot["methods"][self.method]["against"].get(BASELINE)

    @property
    def is_worse_than_zero_shot(self) -> bool:
        return bool(self.comparison) and self.comparison["verdict"] == "worse"

    def verdict(self) -> list[str]:
        """The scores in one sentence, and then what they show."""
        method, others = self.method, [name for name in self.samples if name != self.method]
        if not self.comparison:
            return [
                f"No held-out question has a score for both {method} and {BASELINE}.",
                *self.against_zero_shot["verdict"],
            ]
        means = dict(zip((method, BASELINE), self.comparison["means"], strict=True))
        scores = [
            f"{name}: {score_text(self.summary, name, means.get(name))} in {self._tokens(name):.0f} tokens an answer"
            for name in (method, *others)
        ]
        lines = [f"On {self.comparison['questions']} held-out questions, {'; '.join(scores)}."]
        ranked = zip(mean_scores([self.samples[name] for name in others]), others, strict=False)
        _, best = max(ranked, key=lambda pair: pair[0], default=(0, BASELINE))
        if best != BASELINE and (found := self._compared_with(best)):
            lines.append(difference_text(method, f"{best}, the best untrained prompt", found))
        return lines + self.against_zero_shot["verdict"]

    def table(self) -> str:
        scale = Scale.of(self.summary)
        rows = [
            [
                f"On {len(self.validation.rows)} held-out questions",
                scale.title,
                "Tokens",
                f"Lead of {self.method} (95% interval)",
            ]
        ]
        for name in self.samples:
            score, gap = self.summary["methods"][name]["accuracy"], name != self.method and self._compared_with(name)
            rows.append([name, scale.number(score), f"{self._tokens(name):.0f}", scale.paired(gap or None)])
        return aligned(rows)

    def write_plot(self, stage_names: Sequence[str]) -> Path:
        """Plot each validation's score and tokens. The stages follow one another, and the baselines are level lines."""
        figure, scale, first_step = Figure((9, 3.6), dpi=120, layout="constrained"), Scale.of(self.summary), 0
        (of_score, of_tokens), unit = figure.subplots(1, 2), 100 if scale.in_percent else 1
        for stage, group in groupby(self.validation.history, lambda own: own.stage):
            points = [own for own in group if own.score is not None]
            steps = [first_step + own.step for own in points]
            of_score.plot(steps, [unit * (own.score or 0) for own in points], "o-", label=stage_names[stage])
            of_tokens.plot(steps, [own.tokens for own in points], "o-")
            first_step = max(steps, default=first_step)
        for name, style in zip(self.validation.baselines, (":", "--"), strict=False):
            if (score := self.summary["methods"].get(name, {}).get("accuracy")) is not None:
                of_score.axhline(unit * score, color="grey", linestyle=style, label=name)
                of_tokens.axhline(self._tokens(name), color="grey", linestyle=style)
        of_score.set(xlabel="Steps", ylabel=f"{scale.title}, on held-out rows")
        of_tokens.set(xlabel="Steps", ylabel="Tokens in an answer", ylim=(0, 1.1 * of_tokens.get_ylim()[1]))
        figure.legend(loc="outside right upper")
        figure.savefig(content := io.BytesIO(), format="png")
        write_atomically(path := self.validation.path / PLOT_NAME, content.getvalue())
        return path

    def _tokens(self, name: str) -> float:
        return self.summary["methods"][name]["tokens_per_answer"]

    def _compared_with(self, name: str) -> dict[str, Any] | None:
        limits = self.summary["score_range"]
        return compare(
            *(question_scores(self.samples[own], (), limits[0]) for own in (self.method, name)), limits=limits
        )

    def _summary(self, names: list[str]) -> dict[str, Any]:
        header, validation = self.answers.header(), self.validation
        header["settings"] |= {"methods": names, "method": self.method}
        header["about"]["leaked"] = sum(find_leaks(validation.rows, validation.model.training_questions))
        samples: list[Sample] = [sample for name in names for sample in self.samples[name]]
        return summarise_samples(header, samples)
