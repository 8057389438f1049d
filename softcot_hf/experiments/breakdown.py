"""`softcot eval --breakdown`: what each part of a model adds, from the instruction to the verifier."""

from dataclasses import replace
from pathlib import Path

from ..engine.solver import Solver
from ..engine.voting import round_ends
from ..evaluation.baselines import NO_FRAME, NO_INSTRUCTION
from ..evaluation.named_models import check_evaluation, evaluate, load_model
from ..evaluation.results import ResultFolder
from ..evaluation.scale import Scale
from ..evaluation.settings import EvalOptions
from ..evaluation.verdict import BASELINE, listed
from ..utils.flags import build
from ..utils.processes import process_state
from . import outputs
from .grid import Arguments
from .measurements import Measurement, Revote, measure, pair, warnings_of
from .outputs import Point

NUM_CHAINS, MIN_CONFIDENCE = 8, 0.8
_NAMES = "breakdown.md", "breakdown.json", "breakdown.png"
_PLOTTED_CONFIDENCES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


def run_breakdown(arguments: Arguments) -> str:
    """Answer the questions greedily in `greedy/` and by votes in `vote/`. Write the table, and return it as text."""
    options, folder = build(EvalOptions, arguments), Path(arguments["output_dir"]).expanduser()
    if not arguments["model"] or arguments["rivals"]:
        raise ValueError("--breakdown takes one trained MODEL, and no --rivals.")
    if options.methods or options.do_sample is not None or not options.use_verifier:
        raise ValueError("--breakdown chooses the methods, the sampling and the votes itself. Leave those flags out.")
    outputs.check_outputs("eval", folder, _NAMES)
    check_evaluation(arguments | {"output_dir": folder / "greedy", "num_chains": 1})
    model = load_model(arguments)
    config, own, verifier = model.config, model.config.method, model.verifier
    count = options.num_chains if options.num_chains > 1 else NUM_CHAINS
    threshold = MIN_CONFIDENCE if options.min_confidence is None else options.min_confidence
    stopping = replace(options, num_chains=count, min_confidence=threshold if verifier else None)
    Solver(model, **stopping.for_solver())  # which may refuse the vote

    greedy, votes = ResultFolder(folder / "greedy"), ResultFolder(folder / "vote")
    trained = Measurement("+ frame" if config.tune_frame else f"+ {own}", greedy, own)
    steps = [
        Measurement("no instruction", greedy, NO_INSTRUCTION) if config.instruction else None,
        Measurement(BASELINE, greedy, BASELINE),
        Measurement("+ thoughts", greedy, NO_FRAME) if config.tune_frame else None,
        trained,
        Measurement(f"+ vote of {count}", votes, own, Revote(count, weighted=False)),
        Measurement("+ verifier", votes, own, Revote(count, verifier)) if verifier else None,
        Measurement(f"stopping at {threshold:g}", votes, own, Revote(count, verifier, threshold)) if verifier else None,
    ]
    rows = list(filter(None, steps))
    over = dict(zip(rows[1:], rows, strict=False))
    if model.assistant is not None:
        rows.append(Measurement("another question's thoughts", greedy, "shuffled"))
        over[rows[-1]] = trained
    for results, chains in ((greedy, 1), (votes, count)):
        cell = {"methods": [row.method for row in rows if row.folder is results], "output_dir": results.path}
        evaluate(model, arguments | cell | {"num_chains": chains, "min_confidence": None})
    if not process_state().is_main_process:
        return ""

    curves = {"plain vote": [Revote(chains, weighted=False) for chains in round_ends(count)]}
    if verifier:
        curves["with the verifier"] = [Revote(chains, verifier) for chains in round_ends(count)]
        curves["stopping when sure"] = [Revote(count, verifier, sure) for sure in _PLOTTED_CONFIDENCES]
    on_curves = [Measurement(name, votes, own, vote) for name in curves for vote in curves[name]]
    return _report(folder, rows, over, on_curves)


def _report(
    folder: Path, rows: list[Measurement], over: dict[Measurement, Measurement], curves: list[Measurement]
) -> str:
    """Write the table of `rows`, each paired with the row that it is `over`, and plot them with the `curves`."""
    measure([*rows, *curves])
    pairs, table, parts = {row: pair(row, over[row]) for row in over}, [], []
    scale, settings = Scale.of(rows[0].summary), rows[0].summary["settings"]
    for row in rows:
        lead, base = (pairs[row].comparison, over[row].name) if row in over else (None, None)
        tokens, error = row.figures["tokens_per_answer"], row.figures.get("calibration_error")
        own = {"name": row.name, "tokens": tokens, "calibration_error": error, "over": base, "lead": lead}
        parts.append(row.as_json() | own)
        cells = {"method": row.name, scale.measure: scale.number(row.figures["accuracy"]), "lead": scale.paired(lead)}
        cells |= {"over": base or "", "tokens": f"{tokens:.0f}"}
        table.append(cells | {"calibration error": "" if error is None else f"{error:.3f}"})
    legend = (
        f"{scale.title} on {settings['questions']} questions of {settings['task']}. A lead is paired, with a 95% "
        "interval that is not corrected for the number of rows. The votes are all taken among the same chains."
    )
    if NO_FRAME in (row.method for row in rows):
        legend += ' The row "+ thoughts" is the trained model with its frame\'s offsets left out.'
    warnings = warnings_of(rows, list(pairs.values()))
    points = [Point(row.name, row.figures["tokens_per_answer"], row.figures["accuracy"]) for row in curves + rows]
    drawn = {row.name: [(point.x, point.y) for point in points if point.series == row.name] for row in curves}
    figures = {"measure": scale.measure, "parts": parts, "curves": drawn, "warnings": warnings}
    blocks = [outputs.table_of(table), legend, *warnings]
    plot = outputs.plot(points, "Tokens written for a question", scale, "{}")
    outputs.write_results("eval", folder, "breakdown", blocks, figures, {"breakdown.png": plot})
    return f"{outputs.as_text(blocks)}\n\nWrote {listed(_NAMES)} in {folder}."
