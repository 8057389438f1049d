"""The figures in plain words."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from .statistics import ALPHA, CANNOT_TELL

BASELINE, FEW_SHOT = "zero-shot", "few-shot"
CONTROLS = ("shuffled", "mean")
WARNING = "Warning: "

_PROMPT_SETTINGS = {
    "instruction": "instructions",
    "system_prompt": "system prompts",
    "chat_template_kwargs": "template variables",
}

# What can make a right chain count as wrong, and the remedy.
_ARTEFACTS = {
    "wrong_and_truncated": ("truncation", "ran out of tokens", "Raise --max-new-tokens."),
    "wrong_and_unparsed": ("parsing", "had a chain with no answer to extract", "Read those chains."),
}


def score_text(summary: dict[str, Any], method: str) -> str:
    """Call a method's figure what it is.

    Args:
        summary: What `summarise` gives.
        method: One of its methods.

    Returns:
        Such as `62.5% right`, `a mean chrF of 48.1`, or under the user's scorer `a mean score of 62.5%`.
    """
    measure, mean = summary["measure"], summary["methods"][method]["accuracy"]
    in_words = {"accuracy": f"{mean:.1%} right", "score": f"a mean score of {mean:.1%}"}
    return in_words.get(measure, f"a mean {measure} of {100 * mean:.1f}")


def conclusion(summary: dict[str, Any]) -> str:
    """The verdict in brief: how the model's own method stands against the others, and whether to keep its assistant."""
    methods, own = summary["methods"], summary["settings"]["method"]
    sentences = []
    for name in [own] if own in methods else [name for name in methods if name not in CONTROLS]:
        against = {other: found for other, found in methods[name]["against"].items() if other not in CONTROLS}
        clauses = [
            f"{_relation(word)} {listed(others)}"
            for word in dict.fromkeys(found["verdict"] for found in against.values())
            if (others := [_with_score(other, summary) for other in against if against[other]["verdict"] == word])
        ]
        sentences += [f"{_with_score(name, summary)} {', and '.join(clauses)}."] if clauses else []
    if not sentences:
        scores = listed(_with_score(name, summary) for name in methods) or "nothing yet"
        sentences.append(f"There is no comparison. This run measured {scores}.")
    if _mean_does_no_worse(summary):
        sentences.append("The mean thoughts do no worse, so the assistant may not be needed.")
    return " ".join(sentences)


def can_export(summary: dict[str, Any]) -> bool:
    """Whether to advise `softcot export`. It refuses a model whose thoughts hold a sketch of the reply."""
    return _mean_does_no_worse(summary) and not summary["about"].get("holds_sketch")


def _mean_does_no_worse(summary: dict[str, Any]) -> bool:
    """Whether the model was compared with its mean thoughts, by a metric that can tell, and did not beat them."""
    against = summary["methods"].get(summary["settings"]["method"], {}).get("against", {})
    return "mean" in against and against["mean"]["verdict"] not in ("better", CANNOT_TELL)


def verdict(summary: dict[str, Any]) -> list[str]:
    """What a summary shows, as sentences. Those that cast doubt on the others come last, and start with "Warning"."""
    methods, own = summary["methods"], summary["settings"]["method"]
    lines = [difference_text(name, BASELINE, found) for name, found in _against_baseline(methods).items()]
    if BASELINE not in summary["settings"]["methods"]:
        lines.append(f"There is no verdict without {BASELINE} among the methods.")
    against = methods.get(own, {}).get("against", {})
    lines += [difference_text(own, other, against[other]) for other in against if other not in (BASELINE, *CONTROLS)]
    lines += _controls(own, against, can_export(summary))
    return [*lines, *_notes(summary), *(WARNING + line for line in cautions(summary))]


def prompt_differences(settings: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """What differs between two models' prompts, in words."""
    return [words for key, words in _PROMPT_SETTINGS.items() if (settings.get(key) or "") != (other.get(key) or "")]


def listed(names: Iterable[str]) -> str:
    """Join names as in `a, b and c`."""
    *others, last = list(names) or [""]
    return f"{', '.join(others)} and {last}" if others else last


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
    """The interval of a paired comparison, in percentage points."""
    return " to ".join(map(points_text, comparison["interval"]))


def comparison_text(comparison: dict[str, Any]) -> str:
    """The difference, the interval and the p-value of a paired comparison."""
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
    if any(found["verdict"] == CANNOT_TELL for found in pairs.values()):
        yield "Read the replies, then check --kind and --max-new-tokens, or give a --scorer that credits a near miss."
    if (error := methods.get(own := summary["settings"]["method"], {}).get("calibration_error")) is not None:
        yield f"The confidence of {own} has an expected calibration error of {error:.3f}."
    if summary["measure"] == "chrF":
        yield (
            "The replies are written text, so each is scored by chrF, from 0 to 100. It measures how closely the "
            "characters match the gold answer's, and not whether the meaning does."
        )
    if (comparisons := max((found["comparisons"] for found in pairs.values()), default=1)) > 1:
        yield correction_text(comparisons)
    for (name, other), found in pairs.items():
        if found["hidden_by_seeds"]:
            yield f"The gap between {name} and {other} could be luck of the seeds. More --seeds would tell."
    for name, figures in methods.items():
        if figures["seeded"] and len(figures["accuracy_by_seed"]) == 1 and any(name in pair for pair in pairs):
            yield (
                f"{name} depends on the seed and had only one, so the noise between seeds cannot be seen. "
                "Several --seeds would show it."
            )
    most: dict[str, Any] = max(methods.values(), key=lambda figures: figures["repeats"], default={})
    if repeats := most.get("repeats"):
        yield (
            f"{repeats} of the {most['questions']} questions are repeats. A question counts once, so the figures rest "
            f"on {most['questions'] - repeats}."
        )


def difference_text(name: str, other: str, comparison: dict[str, Any]) -> str:
    """A paired comparison's verdict and figures, as a sentence."""
    if comparison["verdict"] == CANNOT_TELL:
        return f"This metric cannot tell {name} from {other}: no reply of either is right, and all have one score."
    return f"{name} {_relation(comparison['verdict'])} {other} ({comparison_text(comparison)})."


def _relation(word: str) -> str:
    if word == CANNOT_TELL:
        return "cannot be told by this metric from"
    return f"is {word} than" if word in ("better", "worse") else f"shows {word} from"


def _with_score(name: str, summary: dict[str, Any]) -> str:
    measure, mean = summary["measure"], summary["methods"][name]["accuracy"]
    return f"{name} ({mean:.1%})" if measure in ("accuracy", "score") else f"{name} ({measure} {100 * mean:.1f})"


def _against_baseline(methods: dict[str, Any]) -> dict[str, Any]:
    paired = ((name, figures["against"].get(BASELINE)) for name, figures in methods.items() if name not in CONTROLS)
    return {name: found for name, found in paired if found}


def cautions(summary: dict[str, Any]) -> Iterator[str]:
    """What casts doubt on the figures: one line for each cause, however many methods it concerns."""
    methods, settings = summary["methods"], summary["settings"]
    yield from _artefacts(methods)
    rivals = {name: prompt_differences(settings, rival) for name, rival in settings.get("rivals", {}).items()}
    if unlike := [name for name in rivals if rivals[name]]:
        what = listed(dict.fromkeys(words for name in unlike for words in rivals[name]))
        own = f"{settings['method']} has" if settings["method"] else "the baselines have"
        yield (
            f"{listed(unlike)} {'were' if unlike[1:] else 'was'} trained with other {what} than "
            f"{own} here, so a gap between them may come from the prompt and not from the method."
        )
    for too_long in dict.fromkeys(figures["too_long"] for figures in methods.values() if figures["too_long"]):
        names = listed(name for name, figures in methods.items() if figures["too_long"] == too_long)
        yield f"{too_long} of {settings['questions']} questions are too long for {names}, and count as wrong."
    if leaked := summary["about"].get("leaked"):
        yield f"{leaked} of {settings['questions']} test questions occur in the training data."
    if not summary["complete"]:
        yield "this run is unfinished, and short answers finish first. Run its command again."


def _artefacts(methods: dict[str, Any]) -> Iterator[str]:
    """Warn where the method that is behind lost enough answers this way to cover half the gap."""
    gaps = {name: found["difference"] for name, found in _against_baseline(methods).items() if found["difference"]}
    behind = {name: BASELINE if gap > 0 else name for name, gap in gaps.items()}
    for key, (cause, what, remedy) in _ARTEFACTS.items():
        if names := [name for name, gap in gaps.items() if methods[behind[name]][key] >= abs(gap) / 2]:
            losers = dict.fromkeys(behind[name] for name in names)
            shares = listed(f"{methods[name][key]:.1%} of {name}'s answers" for name in losers)
            between = f"gaps between {BASELINE} and each of {listed(names)}"
            between = between if names[1:] else f"gap between {names[0]} and {BASELINE}"
            yield f"{cause} could explain the {between}: {shares} were wrong and {what}. {remedy}"


def _controls(name: str, against: dict[str, Any], advise_export: bool) -> list[str]:
    """What the comparisons with the shuffled and the mean thoughts show."""
    blind = [control for control in CONTROLS if against.get(control, {}).get("verdict") == CANNOT_TELL]
    lines = [difference_text(name, control, against[control]) for control in blind]
    against = {other: found for other, found in against.items() if other not in blind}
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
        export = " `softcot export` stores that thought as a tuned prompt." if advise_export else ""
        lines.append(f"{said} ({comparison_text(mean)}).{export}")
    return lines
