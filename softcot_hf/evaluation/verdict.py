"""The figures in plain words."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from .scale import Scale
from .statistics import ALPHA, CANNOT_TELL, UNDETECTED

BASELINE, FEW_SHOT, UNTUNED = UNTRAINED = "zero-shot", "few-shot", "untuned"
CONTROLS = ("shuffled", "mean")
WARNING = "Warning: "

_PROMPT_SETTINGS = {
    "instruction": "instructions",
    "examples": "worked examples",
    "system_prompt": "system prompts",
    "chat_template_kwargs": "template variables",
    "max_new_tokens": "token limits",
}
_RELATIONS = {
    "better": "is better than",
    "worse": "is worse than",
    UNDETECTED: "shows no detectable difference from",
    CANNOT_TELL: "cannot be told by this metric from",
}
# Why a question may have no score.
_UNSCORED = {"too_long": "are too long for", "unjudged": "got no score, or timed out in scoring, for"}
# What can make a right chain count as wrong, and the remedy.
_ARTEFACTS = {
    "wrong_and_truncated": ("truncation", "ran out of tokens", "Raise --max-new-tokens."),
    "wrong_and_unparsed": ("parsing", "had a chain with no answer to extract", "Read those chains."),
}


def score_text(summary: dict[str, Any], method: str, mean: float | None = None) -> str:
    """A method's figure, or `mean`, called what it is: `62.5% right` or `a mean chrF of 48.1`."""
    measure, mean = summary["measure"], summary["methods"][method]["accuracy"] if mean is None else mean
    if mean is None:
        return "no score"
    return f"{mean:.1%} right" if measure == "accuracy" else f"a mean {measure} of {_figure(mean, summary)}"


def _figure(mean: float | None, summary: dict[str, Any]) -> str:
    scale = Scale.of(summary)
    is_share = mean is not None and scale.in_percent and scale.measure in ("accuracy", "score")
    return f"{mean:.1%}" if is_share else scale.number(mean)


def _with_score(name: str, summary: dict[str, Any], mean: float | None = None) -> str:
    """The method's name, with this mean score or else with its own."""
    figure = _figure(summary["methods"][name]["accuracy"] if mean is None else mean, summary)
    return f"{name} ({figure})" if figure.endswith(("%", "no score")) else f"{name} ({summary['measure']} {figure})"


def conclusion(summary: dict[str, Any]) -> str:
    """The verdict in brief: how the model's own method stands against the others, and whether to keep its assistant."""
    methods, own = summary["methods"], summary["settings"]["method"]
    sentences = []
    for name in [own] if own in methods else [name for name in methods if name not in CONTROLS]:
        by_verdict, on_fewer = defaultdict(list), []
        for other, found in _without_controls(methods[name]["against"]).items():
            first, second = map(_with_score, (name, other), (summary, summary), found["means"])
            if (paired := found["questions"]) == methods[name]["scored"] == methods[other]["scored"]:
                by_verdict[_RELATIONS[found["verdict"]]].append(second)
            else:
                on_fewer.append(
                    f"On the {paired} questions scored for both, {first} {_RELATIONS[found['verdict']]} {second}."
                )
        if clauses := ", and ".join(f"{relation} {listed(others)}" for relation, others in by_verdict.items()):
            sentences.append(f"{_with_score(name, summary)} {clauses}.")
        sentences += on_fewer
    if not sentences:
        scores = listed(_with_score(name, summary) for name in methods) or "nothing yet"
        sentences.append(f"There is no comparison. This run measured {scores}.")
    if _mean_does_no_worse(summary):
        sentences.append("The mean thoughts do no worse, so the assistant may not be needed.")
    return " ".join(sentences)


def can_export(summary: dict[str, Any]) -> bool:
    """Whether to advise `softcot export`. It refuses a model whose thoughts predict each reply."""
    return _mean_does_no_worse(summary) and not summary["about"].get("holds_sketch")


def _mean_does_no_worse(summary: dict[str, Any]) -> bool:
    """Whether the model was compared with its mean thoughts, by a metric that can tell, and did not beat them."""
    against = summary["methods"].get(summary["settings"]["method"], {}).get("against", {})
    return "mean" in against and against["mean"]["verdict"] not in ("better", CANNOT_TELL)


def verdict(summary: dict[str, Any]) -> list[str]:
    """What a summary shows, as sentences. The warnings come last, and start with "Warning"."""
    methods, own = summary["methods"], summary["settings"]["method"]
    lines = [difference_text(name, BASELINE, found) for name, found in _against_baseline(methods).items()]
    if BASELINE not in summary["settings"]["methods"]:
        lines.append(f"There is no verdict against {BASELINE}, because it is not among the methods.")
    against = methods.get(own, {}).get("against", {})
    lines += [difference_text(own, other, against[other]) for other in _without_controls(against) if other != BASELINE]
    lines += _controls(own, against, can_export(summary))
    return [*lines, *_notes(summary), *(WARNING + line for line in cautions(summary))]


def prompt_differences(settings: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """What differs between two models' prompts or token limits, in words."""
    known = [key for key in _PROMPT_SETTINGS if key in settings and key in other]
    return [_PROMPT_SETTINGS[key] for key in known if (settings[key] or "") != (other[key] or "")]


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


def comparison_text(comparison: dict[str, Any]) -> str:
    """The difference, the interval and the p-value of a paired comparison."""
    p = p_text(comparison["p_value"])
    p = p.replace("<", "< ") if "<" in p else f"= {p}"
    scale = Scale(*comparison["score_range"])
    return f"{scale.gap(comparison['difference'])}{scale.unit}, 95% interval {scale.gap_interval(comparison)}, p {p}"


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
    if scorer := summary["settings"]["scorer"]:
        yield (
            f"The figures and tests are of the mean score that {scorer} gives. A reply counts as right if it scores "
            "at least 1, and one that never finished thinking gets 0, or the lowest score if that is less."
        )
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
    return f"{name} {_RELATIONS[comparison['verdict']]} {other} ({comparison_text(comparison)})."


def _without_controls(by_method: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in by_method.items() if name not in CONTROLS}


def _against_baseline(methods: dict[str, Any]) -> dict[str, Any]:
    return {
        name: own["against"][BASELINE] for name, own in _without_controls(methods).items() if BASELINE in own["against"]
    }


def cautions(summary: dict[str, Any]) -> Iterator[str]:
    """Why the figures may mislead: one line for each cause, however many methods it concerns."""
    methods, settings = summary["methods"], summary["settings"]
    # A gap between two untrained prompts that may be chance needs no explanation.
    compared = _against_baseline(methods)
    compared = {name: own for name, own in compared.items() if name not in UNTRAINED or own["verdict"] != UNDETECTED}
    yield from artefacts(methods, compared, BASELINE)
    differences = {name: prompt_differences(settings, other) for name, other in settings.get("rivals", {}).items()}
    if unlike := [name for name in differences if differences[name]]:
        what = listed(dict.fromkeys(words for name in unlike for words in differences[name]))
        own = f"{settings['method']} has" if settings["method"] else "the baselines have"
        yield (
            f"{listed(unlike)} {'were' if unlike[1:] else 'was'} trained with other {what} than "
            f"{own} here, so a gap between them may come from the prompt and not from the method."
        )
    for key, cause in _UNSCORED.items():
        for number in dict.fromkeys(figures[key] for figures in methods.values() if figures[key]):
            names = listed(name for name, figures in methods.items() if figures[key] == number)
            yield f"{number} of {settings['questions']} questions {cause} {names}, and count in no score or test."
    if leaked := summary["about"].get("leaked"):
        yield f"{leaked} of {settings['questions']} test questions occur in the training data."
    if not summary["complete"]:
        yield "this run is unfinished, and short answers finish first. Run its command again."


def artefacts(methods: dict[str, Any], comparisons: dict[str, Any], other: str) -> Iterator[str]:
    """Warn where the one that is behind, in a comparison with `other`, lost enough in one way to cover half the gap."""
    gaps = {name: own["difference"] / Scale(*own["score_range"]).width for name, own in comparisons.items()}
    behind = {name: other if gap > 0 else name for name, gap in gaps.items()}
    for key, (cause, what, remedy) in _ARTEFACTS.items():
        if names := [name for name, gap in gaps.items() if methods[behind[name]][key] >= abs(gap) / 2 > 0]:
            losers = dict.fromkeys(behind[name] for name in names)
            shares = listed(f"{methods[name][key]:.1%} of {name}'s answers" for name in losers)
            between = f"gaps between {other} and each of {listed(names)}"
            between = between if names[1:] else f"gap between {names[0]} and {other}"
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
