"""`softcot eval --breakdown`: what each part of a model adds, from the instruction to the verifier."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from ..data.source import DataSource
from ..engine.solver import Solver
from ..engine.voting import Chain, Verifier, decide, round_ends
from ..evaluation.baselines import NO_FRAME, NO_INSTRUCTION
from ..evaluation.evaluate import evaluate_model
from ..evaluation.results import ResultFolder, Sample
from ..evaluation.settings import EvalOptions
from ..evaluation.statistics import calibration_error, compare
from ..evaluation.summary import question_scores
from ..evaluation.verdict import BASELINE, WARNING, cautions
from ..modeling_softcot import SoftCoTForCausalLM
from ..scoring import Scorer, make_scorer
from ..scoring.row_scorers import UserScorer, function_scorer
from ..utils.processes import process_state
from . import outputs

NAMES = _TABLE, _FIGURES, _PLOT = "breakdown.md", "breakdown.json", "breakdown.png"
NUM_CHAINS, MIN_CONFIDENCE = 8, 0.8
_SHUFFLED = "shuffled"
_PLOTTED_CONFIDENCES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


@dataclass(frozen=True)
class Part:
    """One row of the table."""

    name: str
    accuracy: float
    tokens: float  # for a question, in all its chains
    calibration_error: float | None
    over: str | None  # the row that it is compared with
    lead: dict[str, Any] | None


def run_breakdown(
    model: SoftCoTForCausalLM, source: DataSource, folder: Path, options: EvalOptions, scorer: UserScorer | None
) -> str:
    """Answer the questions greedily in `greedy/` and by votes in `vote/`. Write the figures, and give them as text."""
    if options.methods or options.do_sample is not None or not options.use_verifier:
        raise ValueError("--breakdown chooses the methods, the sampling and the votes itself. Leave those flags out.")
    outputs.check_outputs("eval", folder, NAMES)
    config, own, verifier = model.config, model.config.method, model.verifier
    count = options.num_chains if options.num_chains > 1 else NUM_CHAINS
    threshold = MIN_CONFIDENCE if options.min_confidence is None else options.min_confidence
    voting = replace(options, num_chains=count, min_confidence=None, methods=[own])
    Solver(model, **replace(voting, min_confidence=threshold if verifier else None).for_solver())  # may refuse
    has = {NO_INSTRUCTION: config.instruction, NO_FRAME: config.tune_frame, _SHUFFLED: model.assistant is not None}
    single = replace(voting, num_chains=1, methods=[BASELINE, own, *(name for name in has if has[name])])
    summaries = [
        evaluate_model(model, source, folder / name, scorer=scorer, **asdict(chosen))
        for name, chosen in {"greedy": single, "vote": voting}.items()
    ]
    if not process_state().is_main_process:
        return ""

    greedy, votes = (_by_method(ResultFolder(folder / name)) for name in ("greedy", "vote"))
    given = None if scorer is None else function_scorer(scorer)

    def voted(verifier: Verifier | None, sure: float | None = None, chains: int = count) -> list[Sample]:
        return [
            _vote_again(sample, given or make_scorer(sample["kind"], config.labels), verifier, chains, sure)
            for sample in votes[own]
        ]

    chain_of_parts = {
        "no instruction": greedy.get(NO_INSTRUCTION),
        BASELINE: greedy[BASELINE],
        "+ thoughts": greedy.get(NO_FRAME),
        "+ frame" if config.tune_frame else f"+ {own}": greedy[own],
        f"+ vote of {count}": voted(None),
        "+ verifier": verifier and voted(verifier),
        f"stopping at {threshold:g}": verifier and voted(verifier, threshold),
    }
    rows = {name: samples for name, samples in chain_of_parts.items() if samples}
    over = dict(zip(list(rows)[1:], rows, strict=False))
    if _SHUFFLED in greedy:
        rows["another question's thoughts"] = greedy[_SHUFFLED]
        over["another question's thoughts"] = next(name for name in rows if rows[name] is greedy[own])
    parts = [_part(name, rows, over.get(name)) for name in rows]
    curves = {"plain vote": [_point(voted(None, chains=chains)) for chains in round_ends(count)]}
    if verifier:
        curves["with the verifier"] = [_point(voted(verifier, chains=chains)) for chains in round_ends(count)]
        curves["stopping when sure"] = [_point(voted(verifier, sure)) for sure in _PLOTTED_CONFIDENCES]

    measure, table = summaries[0]["measure"], _table(parts, summaries[0]["measure"])
    notes = [
        f"{summaries[0]['settings']['questions']} questions of {source.name}. A lead is paired, with a 95% interval "
        "that is not corrected for the number of rows. The votes are all taken among the same chains.",
        *(["The row `+ thoughts` is the trained model with its frame's offsets left out."] * config.tune_frame),
        *dict.fromkeys(WARNING + line for summary in summaries for line in cautions(summary)),
    ]
    files: dict[str, Any] = {
        _TABLE: outputs.markdown_file("eval", table, [*map(outputs.markdown_text, notes), f"![The plot]({_PLOT})"]),
        _FIGURES: {"measure": measure, "parts": list(map(asdict, parts)), "curves": curves},
        _PLOT: _draw(parts, curves, measure),
    }
    outputs.write_outputs("eval", folder, files)
    return f"{outputs.text_table(table)}\n\n{outputs.wrapped(notes)}"


def _by_method(folder: ResultFolder) -> dict[str, list[Sample]]:
    found: dict[str, list[Sample]] = {}
    for sample in folder.samples():
        chains = [chain | {"text": ""} for chain in sample["chains"]]  # the texts of a long run can take gigabytes
        found.setdefault(sample["method"], []).append(sample | {"chains": chains})
    return found


def _vote_again(sample: Sample, scorer: Scorer, verifier: Verifier | None, most: int, sure: float | None) -> Sample:
    """The sample as if it had had at most `most` chains, and had stopped once it was `sure`."""
    if not (stored := sample["chains"][:most]):
        return sample
    judged = ("confidence", "weight") if verifier else ()
    chains = [Chain("", [], own["answer"], own["truncated"], **{key: own[key] for key in judged}) for own in stored]
    for count in [len(chains)] if sure is None else round_ends(len(chains)):
        solution = decide(chains[:count], scorer, verifier)
        if (solution.confidence or 0) >= (sure or 0):
            break
    return sample | {
        "chains": stored[:count],
        "score": stored[solution.winner]["score"],
        "confidence": solution.confidence,
    }


def _point(samples: Sequence[Sample]) -> tuple[float, float]:
    """The tokens for a question, and the mean score."""
    tokens = fmean(sum(chain["tokens"] for chain in sample["chains"]) for sample in samples)
    return tokens, fmean(map(fmean, question_scores(samples).values()))


def _part(name: str, rows: dict[str, list[Sample]], over: str | None) -> Part:
    (tokens, accuracy), sure = _point(rows[name]), [own for own in rows[name] if own.get("confidence") is not None]
    error = calibration_error([own["confidence"] for own in sure], [own["score"] for own in sure]) if sure else None
    lead = compare(question_scores(rows[name]), question_scores(rows[over])) if over else None
    return Part(name, accuracy, tokens, error, over, lead)


def _table(parts: Sequence[Part], measure: str) -> outputs.Table:
    return [["method", measure, "lead", "over", "tokens", "calibration error"]] + [
        [
            *(part.name, f"{100 * part.accuracy:.1f}", outputs.difference_cell(part.lead) if part.lead else ""),
            *(part.over or "", f"{part.tokens:.0f}"),
            "" if part.calibration_error is None else f"{part.calibration_error:.3f}",
        ]
        for part in parts
    ]


def _draw(parts: Sequence[Part], curves: dict[str, list[tuple[float, float]]], measure: str) -> bytes:
    figure, (axes,) = outputs.make_panels(1, 8.4, 4.4)
    for (name, points), colour in zip(curves.items(), (outputs.GREY, outputs.BLUE, outputs.ORANGE), strict=False):
        axes.plot(*zip(*((tokens, 100 * score) for tokens, score in points), strict=True), color=colour, label=name)
    for part, marker in zip(parts, "v^<*soDPX", strict=False):
        colour = outputs.GREY if part.name.startswith((BASELINE, "no ", "another")) else outputs.BLUE
        axes.plot(part.tokens, 100 * part.accuracy, marker, color=colour, markersize=8, label=part.name)
    axes.set(xlabel="Tokens written for a question", ylabel=f"{outputs.capitalised(measure)}, %")
    axes.set_xlim(0, None)
    figure.legend(frameon=False, loc="outside right center")
    return outputs.as_png(figure)
