"""From a result folder's samples to its figures. Shares run from 0 to 1."""

from collections import Counter, defaultdict
from statistics import fmean, stdev
from typing import Any

from ..results import FORMAT_VERSION, ResultFolder, Sample
from .paired import compare
from .verdict import BASELINE, CONTROLS, own_method, verdict

Marks = dict[int, dict[str, Counter[str]]]  # seed -> question -> counts


def summarise(folder: ResultFolder) -> dict[str, Any]:
    """Also of an unfinished run: each method is scored on the questions that all its seeds have."""
    header = folder.header()
    settings = header["settings"]
    marks: dict[str, Marks] = defaultdict(lambda: {seed: {} for seed in settings["seeds"]})
    for sample in folder.samples():
        marks[sample["method"]].setdefault(sample["seed"], {})[sample["id"]] = _counts(sample)

    methods, scores = {}, {}
    for name in settings["methods"]:
        seeds = list(marks[name].values())
        if ids := sorted(set.intersection(*map(set, seeds))):
            scores[name] = {key: fmean(seed[key]["correct"] for seed in seeds) for key in ids}
            methods[name] = _figures([[seed[key] for key in ids] for seed in seeds])
    for name, figures in methods.items():
        others = [BASELINE, *((*CONTROLS, *settings.get("rivals", ())) if name == own_method(settings) else ())]
        compared = {
            other: compare(scores[name], scores[other]) for other in others if other != name and other in scores
        }
        figures["against"] = {other: comparison for other, comparison in compared.items() if comparison}
    complete = all(methods.get(name, {}).get("questions") == settings["questions"] for name in settings["methods"])
    summary = {"format_version": FORMAT_VERSION, **header, "complete": complete, "methods": methods}
    return summary | {"verdict": verdict(summary)}


def _counts(sample: Sample) -> Counter[str]:
    chains = sample["chains"]
    truncated = sum(bool(chain.get("truncated")) for chain in chains)
    unparsed = sum(chain.get("answer") is None for chain in chains)
    return Counter(
        correct=sample["correct"],
        chains=len(chains),
        truncated=truncated,
        unparsed=unparsed,
        wrong_and_truncated=bool(truncated) and not sample["correct"],
        wrong_and_unparsed=bool(unparsed) and not sample["correct"],
        too_long=sample.get("too_long", False),
        tokens=sum(chain.get("tokens", 0) for chain in chains),
        prompt_tokens=sample.get("prompt_tokens", 0),
        seconds=sample.get("seconds", 0),
    )


def _figures(seeds: list[list[Counter[str]]]) -> dict[str, Any]:
    accuracies = [fmean(counts["correct"] for counts in seed) for seed in seeds]
    total: Counter[str] = Counter()
    for seed in seeds:
        for counts in seed:
            total.update(counts)
    answers = len(seeds) * len(seeds[0])
    written = max(1, answers - total["too_long"])
    return {
        "questions": len(seeds[0]),
        "accuracy": fmean(accuracies),
        "accuracy_sd": stdev(accuracies) if len(seeds) > 1 else None,
        "accuracy_by_seed": accuracies,
        **{name: total[name] / max(1, total["chains"]) for name in ("truncated", "unparsed")},
        **{name: total[name] / answers for name in ("wrong_and_truncated", "wrong_and_unparsed")},
        "too_long": max(sum(counts["too_long"] for counts in seed) for seed in seeds),
        "tokens_per_answer": total["tokens"] / written,
        "prompt_tokens": total["prompt_tokens"] / written,
        "seconds": round(total["seconds"] / len(seeds), 2),
    }
