"""From a result folder's samples to its figures. Shares run from 0 to 1."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

from ..data.splits import row_key
from ..scoring import make_scorer
from ..utils.storage import FORMAT_VERSION
from .baselines import ALL_METHODS
from .results import ResultFolder, Sample
from .statistics import calibration_error, compare
from .verdict import BASELINE, CONTROLS, FEW_SHOT, conclusion, verdict

# For each different question and each seed, the samples of its rows. A repeated question has several rows.
Grid = dict[str, list[list[Sample]]]


def is_seeded(method: str) -> bool:
    """Whether the seed changes the method's prompts."""
    return method in ALL_METHODS and ALL_METHODS[method].seeded


def expects_shared_noise(*methods: str) -> bool:
    """Whether a seed can be lucky for all questions at once. A shuffle only deals out the same thoughts anew."""
    return any(is_seeded(method) and method not in CONTROLS for method in methods)


def summarise(folder: ResultFolder) -> dict[str, Any]:
    """The figures and the verdict of a result folder, finished or not.

    Args:
        folder: A folder that `softcot eval` wrote.

    Returns:
        The content of `summary.json`.
    """
    return summarise_samples(folder.header(), folder.samples())


def summarise_samples(header: dict[str, Any], samples: Iterable[Sample]) -> dict[str, Any]:
    """The figures and the verdict of samples from anywhere. A method is scored on the rows that all its seeds have.

    Args:
        header: `settings` and `about`, as `ResultFolder.header` gives them. The settings need `method`, `methods`,
            `seeds`, `questions`, `labels` and `scorer`.
        samples: As `ResultFolder.samples` gives them. Those of methods that the settings do not name are ignored.

    Returns:
        The content of `summary.json`.
    """
    settings, by_method = header["settings"], defaultdict(list)
    metrics = set()
    for sample in samples:
        if sample["method"] in settings["methods"]:
            by_method[sample["method"]].append(_without_text(sample))
            metrics.add(sample.get("metric"))
    if len(metrics) > 1:
        raise ValueError("Some samples are scored by a text metric and some are not. Run their command again.")
    measure = "score" if settings["scorer"] else next(iter(metrics), None) or "accuracy"
    grids = {name: grid for name in settings["methods"] if (grid := _grid(by_method[name], settings["seeds"]))}
    scores = {name: _scores(grid) for name, grid in grids.items()}
    methods = {name: _figures(grid, scores[name], settings) for name, grid in grids.items()}
    for name, figures in methods.items():
        figures |= {"seeded": is_seeded(name), "against": {}}

    pairs = _planned_pairs(settings)
    for name, other in pairs:
        both, shared_noise = (scores.get(name, {}), scores.get(other, {})), expects_shared_noise(name, other)
        if found := compare(*both, comparisons=len(pairs), shared_noise=shared_noise):
            methods[name]["against"][other] = found
    complete = all(methods.get(name, {}).get("questions") == settings["questions"] for name in settings["methods"])
    summary = {"format_version": FORMAT_VERSION, **header, "measure": measure, "complete": complete, "methods": methods}
    return summary | {"conclusion": conclusion(summary), "verdict": verdict(summary)}


def marked_by(summary: dict[str, Any]) -> str:
    """What gave the scores, in words. Two folders can be compared only if this is the same for both."""
    name, fingerprint = summary["settings"]["scorer"], summary["about"].get("scorer_fingerprint")
    return f"{name} ({fingerprint[:6]})" if name and fingerprint else name or summary["measure"]


def question_scores(samples: Iterable[Sample], seeds: Sequence[int] = ()) -> dict[str, list[float]]:
    """One method's scores, as `compare` takes them.

    Args:
        samples: The method's samples.
        seeds: The seeds that a row must have, besides those that occur in the samples.

    Returns:
        For each different question, its score in each seed. That is a mean if the question is repeated.
    """
    return _scores(_grid(map(_without_text, samples), seeds))


def _without_text(sample: Sample) -> Sample:
    """The part of a sample that the figures need. The texts of a long run can take gigabytes."""
    chains = sample["chains"]
    return {
        **{
            name: sample.get(name) for name in ("seed", "id", "gold", "kind", "answer", "score", "metric", "confidence")
        },
        **{name: sample.get(name, 0) for name in ("too_long", "prompt_tokens", "seconds")},
        **{name: sum(chain.get(name, 0) for chain in chains) for name in ("truncated", "tokens")},
        "unparsed": sum(chain.get("answer") is None for chain in chains),
        "chains": len(chains),
        "key": row_key(sample),
    }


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
    """Each method with zero-shot, and the model's own method with few-shot, its controls and its rivals."""
    names, own = settings["methods"], settings["method"]
    others = FEW_SHOT, *CONTROLS, *settings.get("rivals", ())
    pairs = [(name, BASELINE) for name in names] + [(own, other) for other in others]
    return [(name, other) for name, other in pairs if name != other and name in names and other in names]


def _figures(grid: Grid, scores: dict[str, list[float]], settings: dict[str, Any]) -> dict[str, Any]:
    """One method's entry in the summary, apart from its comparisons."""
    accuracies = [fmean(seed) for seed in zip(*scores.values(), strict=True)]
    cells = [rows for seeds in grid.values() for rows in seeds]
    samples = [sample for rows in cells for sample in rows]
    counts = ("chains", "truncated", "unparsed", "too_long", "tokens", "prompt_tokens", "seconds")
    total = {name: sum(sample[name] for sample in samples) for name in counts}
    questions, written = len(samples) // len(accuracies), max(1, len(samples) - total["too_long"])
    figures = {
        "questions": questions,
        "repeats": questions - len(grid),
        "accuracy": fmean(accuracies),
        "accuracy_sd": stdev(accuracies) if len(accuracies) > 1 else None,
        "accuracy_by_seed": accuracies,
        **{name: total[name] / max(1, total["chains"]) for name in ("truncated", "unparsed")},
        **{
            f"wrong_and_{name}": fmean([sum(1 - s["score"] for s in rows if s[name]) / len(rows) for rows in cells])
            for name in ("truncated", "unparsed")
        },
        "too_long": len({sample["id"] for sample in samples if sample["too_long"]}),
        "tokens_per_answer": total["tokens"] / written,
        "prompt_tokens": total["prompt_tokens"] / written,
        "seconds": round(total["seconds"] / len(accuracies), 4),
    }
    if sure := [(sample["confidence"], sample["score"]) for sample in samples if sample["confidence"] is not None]:
        figures["calibration_error"] = calibration_error(*zip(*sure, strict=True))
    if samples[0]["metric"]:
        figures["exact_match"] = fmean([fmean([sample["score"] == 1 for sample in rows]) for rows in cells])
    if (kind := samples[0]["kind"]) and not settings["scorer"]:
        pairs = [(first["answer"], first["gold"]) for first, *_ in cells]
        figures |= make_scorer(kind, settings["labels"]).figures(pairs)
    return figures
