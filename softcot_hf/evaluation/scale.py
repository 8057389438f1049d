"""How scores are written: in per cent if they lie between 0 and 1, and otherwise as the rewards that they are."""

from dataclasses import dataclass
from itertools import count
from typing import Any

from .statistics import wilson_interval

_ARROWS = {"better": " ↑", "worse": " ↓"}


@dataclass(frozen=True)
class Scale:
    """The range of some scores, and what they are: `accuracy`, `chrF`, or `score` under a user's scorer."""

    low: float = 0
    high: float = 1
    measure: str = "score"

    @classmethod
    def of(cls, *summaries: dict[str, Any]) -> "Scale":
        """The scale that holds the scores of all these summaries."""
        lows, highs = zip(*(summary["score_range"] for summary in summaries), strict=True)
        return cls(min(lows), max(highs), " or ".join(sorted({summary["measure"] for summary in summaries})))

    @property
    def width(self) -> float:
        return self.high - self.low

    @property
    def in_percent(self) -> bool:
        return (self.low, self.high) == (0, 1)

    @property
    def unit(self) -> str:
        """What follows a difference in a sentence."""
        return " points" if self.in_percent else f" in mean {self.measure}"

    @property
    def title(self) -> str:
        """The measure and its unit, for the start of a sentence. A name such as chrF keeps its spelling."""
        name = self.measure.capitalize() if self.measure.islower() else self.measure
        return f"{name} in per cent" if self.in_percent else f"Mean {self.measure}"

    def number(self, score: float | None) -> str:
        if score is None:
            return "no score"
        return f"{100 * score:.1f}" if self.in_percent else f"{score:.4g}"

    def gap(self, difference: float) -> str:
        """A difference with its sign. Percentage points get one decimal, or as many more as show that it is not 0."""
        if not difference:
            return "0.0"
        if not self.in_percent:
            return f"{difference:+.3g}"
        digits = next(digits for digits in count(1) if round(100 * difference, digits))
        return f"{100 * difference:+.{digits}f}"

    def gap_interval(self, comparison: dict[str, Any]) -> str:
        return " to ".join(map(self.gap, comparison["interval"]))

    def interval(self, mean: float, questions: int) -> list[float]:
        """Wilson's 95% interval of a mean score, stretched over the range."""
        share = round((mean - self.low) / self.width, 12)
        return [self.low + self.width * end for end in wilson_interval(share, questions)]

    def paired(self, comparison: dict[str, Any] | None) -> str:
        """A paired difference for a table, with its interval and its arrow."""
        if not comparison:
            return ""
        return f"{self.gap(comparison['difference'])} ({self.gap_interval(comparison)}){arrow(comparison)}"


def arrow(comparison: dict[str, Any] | None) -> str:
    """The sign that follows a figure whose paired test detects a difference."""
    return _ARROWS.get(comparison["verdict"], "") if comparison else ""
