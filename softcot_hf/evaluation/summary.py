"""From a result folder's samples to its figures, which rest on the questions that have a score."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

from ..data.splits import row_key
from ..scoring import make_scorer, score_range
from ..utils.storage import FORMAT_VERSION
from .baselines import ALL_METHODS
from .results import ResultFolder, Sample
from .statistics import calibration_error, compare
from .verdict import BASELINE, CONTROLS, FEW_SHOT, UNTUNED, conclusion, verdict

# For each different question and each seed, the samples of its rows. A repeated question has several rows.
Grid = dict[str, list[list[Sample]]]
_SEEDED = {name for name, method in ALL_METHODS.items() if method.seeded}


def expects_shared_noise(*methods: str) -> bool:
    """Whether a seed can be lucky for all questions at once. A shuffle only deals out the same thoughts anew."""
    return any(method in _SEEDED and method not in CONTROLS for method in methods)


def summarise(folder: ResultFolder) -> dict[str, Any]:
    """The content of `summary.json`: the figures and the verdict of a result folder, finished or not."""
    return summarise_samples(folder.header(), folder.samples())


def summarise_samples(
    header: dict[str, Any], samples: Iterable[Sample], limits: Sequence[float] = ()
) -> dict[str, Any]:
    """The figures and the verdict of samples from anywhere. A method is scored on the rows that all its seeds have.

    The header's settings need `method`, `methods`, `seeds`, `questions`, `labels` and `scorer`, and samples of other
    methods are ignored. `limits` are the lowest and the highest score, if other folders share them.
    """
    settings = header["settings"]
    kept = [counted_part(sample) for sample in samples if sample["method"] in settings["methods"]]
    if len(metrics := {sample["metric"] for sample in kept}) > 1:
        raise ValueError("Some samples are scored by a text metric and some are not. Run their command again.")
    measure = "score" if settings["scorer"] else next(iter(metrics), None) or "accuracy"
    low, high = limits = limits or counted_range(kept)
    scores, methods = {}, {}
    for name in settings["methods"]:
        own = [sample for sample in kept if sample["method"] == name]
        if answered := _grid(own, settings["seeds"]):
            scored = _scored_grid(own, settings["seeds"], low)
            scores[name] = _scores(scored)
            methods[name] = _counts(answered) | _figures(scored, settings, low, high)
            methods[name] |= {"seeded": name in _SEEDED, "against": {}}

    pairs = _planned_pairs(settings)
    for name, other in pairs:
        both, shared_noise = (scores.get(name, {}), scores.get(other, {})), expects_shared_noise(name, other)
        if found := compare(*both, comparisons=len(pairs), shared_noise=shared_noise, limits=limits):
            methods[name]["against"][other] = found
    complete = all(methods.get(name, {}).get("questions") == settings["questions"] for name in settings["methods"])
    summary = {"format_version": FORMAT_VERSION, **header, "measure": measure, "score_range": [low, high]}
    summary |= {"complete": complete, "methods": methods}
    return summary | {"conclusion": conclusion(summary), "verdict": verdict(summary)}


def scored_by(summary: dict[str, Any]) -> str:
    """What gave the scores, in words. Two folders can be compared only if this is the same for both."""
    name, fingerprint = summary["settings"]["scorer"], summary["about"].get("scorer_fingerprint")
    return f"{name} ({fingerprint[:6]})" if name and fingerprint else name or summary["measure"]


def counted_score(sample: Sample, lowest: float = 0) -> float | None:
    """A sample's score in the figures. It is None if the prompt was too long to ask, or the reply was not judged.

    A reply that never finished thinking has no answer and a score of 0, which must not beat a negative reward.
    """
    if sample.get("too_long"):
        return None
    return min(0, lowest) if sample["score"] == 0 and sample.get("answer") is None else sample["score"]


def counted_range(samples: Sequence[Sample]) -> tuple[float, float]:
    """The range of the scores as they count in the figures. A 0 that only stands for no reply does not widen it."""
    lowest, _ = score_range(sample["score"] for sample in samples if sample["answer"] is not None)
    return score_range(counted_score(sample, lowest) for sample in samples)


def question_scores(samples: Iterable[Sample], seeds: Sequence[int] = (), lowest: float = 0) -> dict[str, list[float]]:
    """One method's score in each seed, for each different question, as `compare` takes them. Repeats are averaged.

    A row is left out if it lacks a score in one of `seeds` or of the samples' own. `lowest` is the lowest score of the
    methods that are compared.
    """
    return _scores(_scored_grid(map(counted_part, samples), seeds, lowest))


def counted_part(sample: Sample) -> Sample:
    """The part of a sample that the figures need. The texts of a long run can take gigabytes."""
    if "key" in sample:  # it is such a part already
        return sample
    chains, kept = sample["chains"], ("method", "seed", "id", "gold", "kind", "answer", "metric", "confidence")
    return {
        **{name: sample.get(name) for name in kept},
        "score": None if sample.get("too_long") else sample["score"],
        **{name: sample.get(name, 0) for name in ("too_long", "prompt_tokens", "seconds")},
        **{name: sum(chain.get(name, 0) for chain in chains) for name in ("truncated", "tokens")},
        "unparsed": sum(chain.get("answer") is None for chain in chains),
        "chains": len(chains),
        "key": row_key(sample),
    }


def _scored_grid(samples: Iterable[Sample], seeds: Sequence[int], lowest: float) -> Grid:
    counted = (sample | {"score": counted_score(sample, lowest)} for sample in samples)
    return _grid((sample for sample in counted if sample["score"] is not None), seeds)


def _grid(samples: Iterable[Sample], seeds: Sequence[int]) -> Grid:
    """Arrange the rows that every seed has answered by question and by seed."""
    by_seed: dict[int, dict[str, Sample]] = {seed: {} for seed in seeds}
    for sample in samples:
        by_seed.setdefault(sample["seed"], {})[sample["id"]] = sample
    columns = list(by_seed.values()) if seeds else [by_seed[seed] for seed in sorted(by_seed)]
    ids = defaultdict(list)
    for row_id in sorted(set.intersection(*map(set, columns or [{}]))):
        ids[columns[0][row_id]["key"]].append(row_id)
    return {key: [[column[row_id] for row_id in same] for column in columns] for key, same in ids.items()}


def _scores(grid: Grid) -> dict[str, list[float]]:
    return {key: [fmean([sample["score"] for sample in rows]) for rows in seeds] for key, seeds in grid.items()}


def _planned_pairs(settings: dict[str, Any]) -> list[tuple[str, str]]:
    """Each method with zero-shot, and the model's own method with other prompts, its controls and other models."""
    names, own = settings["methods"], settings["method"]
    others = FEW_SHOT, UNTUNED, *CONTROLS, *settings.get("rivals", ())
    pairs = [(name, BASELINE) for name in names] + [(own, other) for other in others]
    return [(name, other) for name, other in pairs if name != other and name in names and other in names]


def _counts(grid: Grid) -> dict[str, Any]:
    """The figures of one method that need no score."""
    samples = [sample for seeds in grid.values() for rows in seeds for sample in rows]
    counts = ("chains", "truncated", "unparsed", "too_long", "tokens", "prompt_tokens", "seconds")
    total = {name: sum(sample[name] for sample in samples) for name in counts}
    questions, written = len({sample["id"] for sample in samples}), max(1, len(samples) - total["too_long"])
    return {
        "questions": questions,
        "repeats": questions - len(grid),
        "too_long": len({sample["id"] for sample in samples if sample["too_long"]}),
        "unjudged": len({sample["id"] for sample in samples if sample["score"] is None and not sample["too_long"]}),
        **{name: total[name] / max(1, total["chains"]) for name in ("truncated", "unparsed")},
        "tokens_per_answer": total["tokens"] / written,
        "prompt_tokens": total["prompt_tokens"] / written,
        "seconds_per_answer": total["seconds"] / written,
        "seconds": round(total["seconds"] * questions / len(samples), 4),
    }


def _figures(grid: Grid, settings: dict[str, Any], low: float, high: float) -> dict[str, Any]:
    """The figures of one method's scores. If it has none, its accuracy is None."""
    accuracies = [fmean(seed) for seed in zip(*_scores(grid).values(), strict=True)]
    cells = [rows for seeds in grid.values() for rows in seeds]

    def lacking(sample: Sample) -> float:
        return (high - sample["score"]) / (high - low)

    figures: dict[str, Any] = {
        "scored": len(grid),
        "accuracy": fmean(accuracies) if accuracies else None,
        "accuracy_sd": stdev(accuracies) if len(accuracies) > 1 else None,
        "accuracy_by_seed": accuracies,
    }
    for name in ("truncated", "unparsed"):
        figures[f"wrong_and_{name}"] = fmean([fmean(lacking(s) * bool(s[name]) for s in rows) for rows in cells] or [0])
    if sure := [(s["confidence"], 1 - lacking(s)) for rows in cells for s in rows if s["confidence"] is not None]:
        figures["calibration_error"] = calibration_error(*zip(*sure, strict=True))
    if cells and cells[0][0]["metric"]:
        figures["exact_match"] = fmean([fmean([sample["score"] >= 1 for sample in rows]) for rows in cells])
    if cells and (kind := cells[0][0]["kind"]) and not settings["scorer"]:
        pairs = [(first["answer"], first["gold"]) for first, *_ in cells]
        figures |= make_scorer(kind, settings["labels"]).figures(pairs)
    return figures
