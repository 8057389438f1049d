"""The figures in plain words."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from .paired import ALPHA

BASELINE = "zero-shot"
CONTROLS = ("shuffled", "mean")

# What can make a right chain count as wrong, and the remedy.
_ARTEFACTS = {
    "wrong_and_truncated": ("truncation", "ran out of tokens", "Raise --max-new-tokens."),
    "wrong_and_unparsed": ("parsing", "had a chain with no answer to extract", "Read those chains."),
}


def own_method(settings: dict[str, Any]) -> str:
    """The method of the model that was evaluated. Folders that name none are of SoftCoT."""
    return settings.get("method", "softcot")


def measure(settings: dict[str, Any]) -> str:
    """What the mean score is called. A user's scorer need not measure right answers."""
    return "score" if settings.get("scorer") else "accuracy"


def verdict(summary: dict[str, Any]) -> list[str]:
    """What a summary shows, as sentences. Those that cast doubt on the others start with "Warning"."""
    methods, questions = summary["methods"], summary["settings"]["questions"]
    lines = []
    for name, figures in methods.items():
        if name not in CONTROLS and (comparison := figures["against"].get(BASELINE)):
            lines += [_against(name, BASELINE, comparison), *_artefacts(name, methods, comparison["difference"])]
    if BASELINE not in summary["settings"]["methods"]:
        lines.append(f"There is no verdict without {BASELINE} among the methods.")
    own = own_method(summary["settings"])
    against = methods.get(own, {}).get("against", {})
    lines += [_against(own, rival, against[rival]) for rival in against if rival not in (BASELINE, *CONTROLS)]
    lines += [*_controls(own, against), *_notes(summary)]
    for name, figures in methods.items():
        if too_long := figures["too_long"]:
            lines.append(f"Warning: {too_long} of {questions} questions are too long for {name}, and count as wrong.")
    if leaked := summary["about"].get("leaked"):
        lines.append(f"Warning: {leaked} of {questions} test questions occur in the training data.")
    if not summary["complete"]:
        lines.append("Warning: this run is unfinished, and short answers finish first. Run its command again.")
    return lines


def p_text(p_value: float) -> str:
    """Three decimals, or as many more as show which side of 0.05 the value is on."""
    if p_value < 0.001:
        return "<0.001"
    digits = next(digits for digits in count(3) if round(p_value, digits) != ALPHA or p_value == ALPHA)
    return f"{p_value:.{digits}f}"


def points_text(share: float) -> str:
    """A difference in percentage points. One decimal, or as many more as show that it is not 0."""
    if not share:
        return "0.0"
    digits = next(digits for digits in count(1) if round(100 * share, digits))
    return f"{100 * share:+.{digits}f}"


def interval_text(comparison: dict[str, Any]) -> str:
    return " to ".join(map(points_text, comparison["interval"]))


def comparison_text(comparison: dict[str, Any]) -> str:
    p = p_text(comparison["p_value"])
    p = p.replace("<", "< ") if "<" in p else f"= {p}"
    return f"{points_text(comparison['difference'])} points, 95% interval {interval_text(comparison)}, p {p}"


def correction_text(comparisons: int) -> str:
    return (
        f"The paired tests and their intervals are corrected for {comparisons} comparisons (Bonferroni), so that the "
        "chance of any false verdict among them stays near 5%."
    )


def _notes(summary: dict[str, Any]) -> Iterator[str]:
    """How far the comparisons can be trusted."""
    methods = summary["methods"]
    pairs = {(name, other): found for name, figures in methods.items() for other, found in figures["against"].items()}
    if (comparisons := max((found.get("comparisons", 1) for found in pairs.values()), default=1)) > 1:
        yield correction_text(comparisons)
    for (name, other), found in pairs.items():
        if found.get("hidden_by_seeds"):
            yield f"The gap between {name} and {other} could be luck of the seeds. More --seeds would tell."
    for name, figures in methods.items():
        if figures.get("seeded") and len(figures["accuracy_by_seed"]) == 1 and any(name in pair for pair in pairs):
            yield (
                f"{name} depends on the seed and had only one, so the noise between seeds cannot be seen. "
                "Several --seeds would show it."
            )
    most: dict[str, Any] = max(methods.values(), key=lambda figures: figures.get("repeats", 0), default={})
    if repeats := most.get("repeats"):
        yield (
            f"{repeats} of the {most['questions']} questions are repeats. A question counts once, so the figures rest "
            f"on {most['questions'] - repeats}."
        )


def _against(name: str, other: str, comparison: dict[str, Any]) -> str:
    word = comparison["verdict"]
    said = f"is {word} than" if word in ("better", "worse") else f"shows {word} from"
    return f"{name} {said} {other} ({comparison_text(comparison)})."


def _artefacts(name: str, methods: dict[str, Any], gap: float) -> list[str]:
    """Warn where the method that is behind lost enough answers this way to cover half the gap."""
    behind = BASELINE if gap > 0 else name
    return [
        f"Warning: {cause} could explain the gap between {name} and {BASELINE}: {methods[behind][key]:.1%} of "
        f"{behind}'s answers were wrong and {what}. {remedy}"
        for key, (cause, what, remedy) in _ARTEFACTS.items()
        if gap and methods[behind][key] >= abs(gap) / 2
    ]


def _controls(name: str, against: dict[str, Any]) -> list[str]:
    lines = []
    if shuffled := against.get("shuffled"):
        said = {
            "better": f"The thoughts depend on the question: {name} beats another question's thoughts",
            "worse": "The thoughts depend on the question, for the worse: another question's thoughts beat its own",
        }.get(shuffled["verdict"], f"No sign that the thoughts depend on the question: {name} does not beat shuffled")
        lines.append(f"{said} ({comparison_text(shuffled)}).")
    if mean := against.get("mean"):
        said = {
            "better": f"The assistant adds to this projector, though a trained static prompt might too: {name} beats "
            "the mean thought",
            "worse": f"The assistant does harm: the mean thought, the same for every question, beats {name}",
        }.get(mean["verdict"], f"No sign that the assistant is needed: {name} does not beat the mean thought")
        lines.append(f"{said} ({comparison_text(mean)}).")
    return lines
