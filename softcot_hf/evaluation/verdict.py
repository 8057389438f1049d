"""The figures in plain words."""

from typing import Any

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


def verdict(summary: dict[str, Any]) -> list[str]:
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
    lines += _controls(own, against)
    for name, figures in methods.items():
        if count := figures["too_long"]:
            lines.append(f"Warning: {count} of {questions} questions are too long for {name}, and count as wrong.")
    if leaked := summary["about"].get("leaked"):
        lines.append(f"Warning: {leaked} of {questions} test questions occur in the training data.")
    if not summary["complete"]:
        lines.append("Warning: this run is unfinished, and short answers finish first. Run its command again.")
    return lines


def p_text(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def _figures(comparison: dict[str, Any]) -> str:
    low, high = (100 * end for end in comparison["interval"])
    p = p_text(comparison["p_value"])
    p = p.replace("<", "< ") if "<" in p else f"= {p}"
    return f"{100 * comparison['difference']:+.1f} points, 95% interval {low:+.1f} to {high:+.1f}, p {p}"


def _against(name: str, other: str, comparison: dict[str, Any]) -> str:
    word = comparison["verdict"]
    said = f"is {word} than" if word in ("better", "worse") else f"shows {word} from"
    return f"{name} {said} {other} ({_figures(comparison)})."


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
        lines.append(f"{said} ({_figures(shuffled)}).")
    if mean := against.get("mean"):
        said = {
            "better": f"The assistant adds to this projector, though a trained static prompt might too: {name} beats "
            "the mean thought",
            "worse": f"The assistant does harm: the mean thought, the same for every question, beats {name}",
        }.get(mean["verdict"], f"No sign that the assistant is needed: {name} does not beat the mean thought")
        lines.append(f"{said} ({_figures(mean)}).")
    return lines
