"""What one method scored in one result folder, the paired test between two of those, and their warnings."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..checkpoints.migrations import with_chain_scores
from ..engine.voting import Chain, Verifier, decide, round_ends
from ..evaluation.results import ResultFolder, Sample
from ..evaluation.scale import Scale
from ..evaluation.statistics import compare
from ..evaluation.summary import (
    counted_part,
    counted_range,
    expects_shared_noise,
    question_scores,
    scored_by,
    summarise_samples,
)
from ..evaluation.verdict import WARNING, artefacts, cautions, listed, prompt_differences
from ..scoring import Scorer, make_scorer


@dataclass(frozen=True)
class Revote:
    """Takes a sample's vote again among its first chains, so that one set of samples serves every size of vote."""

    num_chains: int
    verifier: Verifier | None = None  # gives the vote's confidence
    min_confidence: float | None = None
    weighted: bool = True  # by the stored weights, which are 1 unless a verifier read the chains

    def __call__(self, sample: Sample, settings: dict[str, Any]) -> Sample:
        # A user's function is not needed here: its scores are stored, and a vote compares only the replies.
        scorer = Scorer() if settings["scorer"] else make_scorer(sample["kind"], settings["labels"])
        if not (stored := with_chain_scores(sample, lambda *both: bool(scorer.same(*both)))["chains"]):
            return sample
        judged = {"confidence", "weight"} if self.weighted else set()
        chains = [Chain("", [], own["answer"], False, **{k: own[k] for k in judged & own.keys()}) for own in stored]
        most = min(len(chains), self.num_chains)
        for count in [most] if self.min_confidence is None else round_ends(most):
            solution = decide(chains[:count], scorer, self.verifier)
            if (solution.confidence or 0) >= (self.min_confidence or 0):
                break
        won = {name: stored[solution.winner][name] for name in ("answer", "score")}
        return sample | won | {"chains": stored[:count], "confidence": solution.confidence}


@dataclass(eq=False)
class Measurement:
    """One method in one result folder, which is a row of a table. `measure` fills in its figures."""

    name: str
    folder: ResultFolder
    method: str
    revise: Callable[[Sample, dict[str, Any]], Sample] = lambda sample, settings: sample
    summary: dict[str, Any] = field(init=False)  # of this method alone
    scores: dict[str, list[float]] = field(init=False)  # for each question, its score in each seed
    scorer: str = field(init=False)  # the kind of answer, the metric or the user's function

    @property
    def figures(self) -> dict[str, Any]:
        return self.summary["methods"][self.method]

    @property
    def interval(self) -> list[float] | None:
        return Scale.of(self.summary).interval(self.figures["accuracy"], len(self.scores)) if self.scores else None

    def score_text(self, scale: Scale) -> str:
        """The mean score and its interval, for a table."""
        interval = f" ({' to '.join(map(scale.number, self.interval))})" if self.interval else ""
        return scale.number(self.figures["accuracy"]) + interval

    def as_json(self) -> dict[str, Any]:
        figures = self.figures
        own = {"method": self.method, "measure": self.summary["measure"], "questions": len(self.scores)}
        own |= {"interval": self.interval, "reply_tokens": figures["tokens_per_answer"]}
        shared = ("accuracy", "repeats", "truncated", "prompt_tokens", "seconds_per_answer")
        return own | {name: figures[name] for name in shared}


def measure(measurements: Sequence[Measurement]) -> None:
    """Read and summarise each one's samples. Those that have one scorer share the range of its scores."""
    read, by_scorer = [], defaultdict[str | None, list[Sample]](list)
    for own in measurements:
        header = own.folder.header()
        settings = header["settings"]
        settings["methods"] = [own.method]
        stored = (sample for sample in own.folder.samples() if sample["method"] == own.method)
        samples = [counted_part(own.revise(sample, settings)) for sample in stored]
        by_scorer[settings["scorer"]] += samples
        read.append((own, header, samples))
    ranges = {scorer: counted_range(samples) for scorer, samples in by_scorer.items()}
    for own, header, samples in read:
        limits = ranges[header["settings"]["scorer"]]
        own.summary = summarise_samples(header, samples, limits)
        own.scores = question_scores(samples, header["settings"]["seeds"], limits[0])
        own.scorer = samples[0]["kind"] if own.summary["measure"] == "accuracy" else scored_by(own.summary)


@dataclass(eq=False)
class Pair:
    """Two measurements and their paired test, which is None if they share no question."""

    first: Measurement
    second: Measurement
    comparison: dict[str, Any] | None


def pair(first: Measurement, second: Measurement, comparisons: int = 1) -> Pair:
    """Test `first` against `second`, as one of so many `comparisons`."""
    noise, limits = expects_shared_noise(first.method, second.method), first.summary["score_range"]
    found = compare(first.scores, second.scores, comparisons=comparisons, shared_noise=noise, limits=limits)
    return Pair(first, second, found)


def warnings_of(measurements: Sequence[Measurement], pairs: Sequence[Pair]) -> list[str]:
    """The warnings for a table of measurements and its paired differences, apart from `prompt_warnings`."""
    lines = folder_warnings((own.name, own.summary) for own in measurements)
    figures = {own.name: own.figures for own in measurements}
    for other in dict.fromkeys(own.second for own in pairs):
        against = {own.first.name: own.comparison for own in pairs if own.second is other and own.comparison}
        lines += [WARNING + line for line in artefacts(figures, against, other.name)]
    return lines


def folder_warnings(summaries: Iterable[tuple[str, dict[str, Any]]]) -> list[str]:
    """Each warning of the named summaries once. One that does not hold for all of them says for which it does."""
    places, named = defaultdict(list), list(summaries)
    for name, summary in named:
        for line in cautions(summary):
            places[line].append(name)
    return [WARNING + line + f" (In {listed(names)}.)" * (len(names) < len(named)) for line, names in places.items()]


def prompt_warnings(pairs: Sequence[Pair]) -> list[str]:
    """A warning if methods that are paired had different prompts."""

    def settings(own: Measurement) -> dict[str, Any]:
        return own.summary["settings"]["rivals"].get(own.method, own.summary["settings"])

    differences = {own: prompt_differences(settings(own.first), settings(own.second)) for own in pairs}
    if not (between := "; ".join(f"{own.first.name} and {own.second.name}" for own in pairs if differences[own])):
        return []
    what = listed(dict.fromkeys(words for found in differences.values() for words in found))
    return [f"{WARNING}these had different {what}, which could explain a gap between them: {between}."]
