"""The table, the plot and the advice that `softcot compare` ends with."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm
from transformers.utils import SAFE_WEIGHTS_NAME

from ..evaluation.baselines import ANY_QUESTION
from ..evaluation.scale import Scale
from ..evaluation.verdict import UNTUNED, WARNING, listed
from ..methods import METHODS
from . import outputs
from .cells import training_facts, training_warnings
from .grid import Cell
from .measurements import Measurement, measure, pair, warnings_of
from .recommendation import Choice, choose

REPORT_NAMES = "compare.md", "compare.json", "compare.png", "request.json"
_URL = "http://127.0.0.1:8000/v1/chat/completions"
_MANY_TRUNCATED = 0.1


def write_comparison(folder: Path, cells: list[Cell], plan: dict[str, Any], serve_flags: list[str]) -> str:
    """Write the report on the finished cells, of which zero-shot is the first, and return it as text."""
    rows = [Measurement(cell.method, cell.results, cell.method) for cell in cells]
    measure(rows)
    scale = Scale.of(*(row.summary for row in rows))
    seconds = {row.method: row.figures["seconds_per_answer"] for row in rows}
    choice = choose({row.method: row.scores for row in rows}, seconds, scale)
    methods = [row.as_json() | _trained(cell) for row, cell in zip(rows, cells, strict=True)]
    questions = max(len(row.scores) for row in rows)
    legend = (
        f"{scale.title} on {questions} questions, with Wilson's 95% interval. The difference from the best is paired, "
        f"and corrected for {choice.comparisons} comparisons. ↓ shows one that the test detects. Seconds are for "
        "answers written in batches, and include any assistant's work. Stored is the size of the trained weights."
    )
    if plan["questions"] < plan["available"]:
        legend += f" The questions were drawn at random from {plan['available']} rows."
        legend += "" if plan["settings"].get("sample") else " More --minutes would test more."
    baseline = next((row for row in rows if row.method == choice.best_prompt), rows[0])
    warnings = warnings_of(rows, [pair(row, baseline) for row in rows if row is not baseline])
    warnings += training_warnings(cells)
    lost = {row.method: row.figures["wrong_and_truncated"] for row in rows}
    if cut := listed(f"{share:.0%} of {name}'s" for name, share in lost.items() if share >= _MANY_TRUNCATED):
        warnings.append(f"{WARNING}some answers were wrong and ran out of tokens: {cut}. Raise --max-new-tokens.")
    if not any(row.figures["accuracy"] for row in rows):
        warnings.append(f"{WARNING}no method scored at all. Read the replies, and check --kind or --scorer.")

    chosen = next(cell for cell in cells if cell.method == choice.chosen)
    request, how_to_ask = _request(chosen)
    # A server offers the bare backbone beside any model.
    serve = ["softcot", "serve", chosen.model or next(cell.model for cell in cells if cell.train), *serve_flags]
    ask = ["curl", _URL, "-H", "Content-Type: application/json", "-d", f"@{folder / 'request.json'}"]
    table = outputs.table_of([_table_row(row, own, choice, scale) for row, own in zip(rows, methods, strict=True)])
    blocks = [table, legend, _effort(cells, plan), *warnings, *choice.explanation, how_to_ask]
    blocks.append(outputs.Commands(f"{shlex.join(serve)}\n{shlex.join(ask)}"))

    names = {name: f"{name} (chosen)" if name == choice.chosen else name for name in seconds}
    points = [
        outputs.Point(names[row.method], seconds[row.method], row.figures["accuracy"], row.interval) for row in rows
    ]
    figures = {"measure": scale.measure, "questions": questions, "methods": methods, "choice": asdict(choice)}
    plots = {"compare.png": outputs.plot(points, "Seconds per answer", scale)}
    outputs.write_results("compare", folder, "compare", blocks, figures | {"warnings": warnings}, plots)
    outputs.write_outputs("compare", folder, {"request.json": json.dumps(request, indent=2, ensure_ascii=False) + "\n"})
    return outputs.as_text(blocks)


def _trained(cell: Cell) -> dict[str, Any]:
    """The figures that only a trained method has."""
    if cell.method not in METHODS:
        return dict.fromkeys(("model", "training", "stored_bytes", "training_seconds"))
    size, facts = Path(cell.model, SAFE_WEIGHTS_NAME).stat().st_size, training_facts(cell)
    return {"model": cell.model, "training": facts, "stored_bytes": size, "training_seconds": facts.get("seconds")}


def _table_row(row: Measurement, own: dict[str, Any], choice: Choice, scale: Scale) -> dict[str, str]:
    unpaired = "the best" if row.method == choice.best else "left out"
    return {
        "method": row.method,
        scale.measure: row.score_text(scale),
        "against the best": scale.paired(choice.against_best.get(row.method)) or unpaired,
        "prompt tokens": f"{own['prompt_tokens']:.0f}",
        "reply tokens": f"{own['reply_tokens']:.0f}",
        "s/answer": f"{own['seconds_per_answer']:.3g}",
        "stored": tqdm.format_sizeof(own["stored_bytes"], "B") if own["model"] else "",
        "training": duration_text(own["training_seconds"]) if own["training_seconds"] is not None else "",
    }


def duration_text(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else f"{seconds / 60:.1f} min"


def _effort(cells: list[Cell], plan: dict[str, Any]) -> str:
    """How the methods were trained."""
    facts = {cell.method: training_facts(cell) for cell in cells if cell.method in METHODS}
    each = (
        f"{name} by {own['recipe']}, on {own['rows']} rows at a learning rate of {own['learning_rate']:g}"
        + (f" (it left out {own['left_out']})" if "left_out" in own else "")
        for name, own in facts.items()
        if "learning_rate" in own
    )
    kept = "best validated" if all("validation" in own for own in facts.values()) else "last"
    shared = f" The prompt of {listed([UNTUNED, *plan['examples']])} has one worked example." * bool(plan["examples"])
    return (
        f"Each method could train for {duration_text(plan['training']['seconds'])}, with any assistant's pass and any "
        f"validation: {'; '.join(each)}. No rate was searched, and each kept its {kept} weights.{shared}"
    )


def _request(chosen: Cell) -> tuple[dict[str, Any], str]:
    """The body of a request to the chosen method as it was tested, and a paragraph on how to use it."""
    header = chosen.results.header()
    settings, name, messages = header["settings"], chosen.method, [{"role": "user", "content": ANY_QUESTION}]
    how = f'To serve it, and to ask it once you have put a question in place of "{ANY_QUESTION}" in request.json:'
    if name not in METHODS:
        backbone, messages = settings["backbone_name_or_path"], header["about"]["chats"][chosen.method]
        name = Path(backbone).name if Path(backbone).is_absolute() else backbone
        flags = listed(f"--{key.replace('_', '-')}" for key in ("prompt_date", "constrain_labels") if settings[key])
        caveat = f"The bare backbone is served without {flags}, so its replies may differ. " if flags else ""
        how = (
            f"It needs only the backbone, which is served beside any model as {name}. request.json holds the chat that "
            f"was tested, with any worked examples. Send all of it with each question. {caveat}{how}"
        )
    request: dict[str, Any] = {"user": "softcot compare", "model": name, "messages": messages}  # `user` signs the file
    request |= {"temperature": settings["temperature"] or 0, "max_tokens": settings["max_new_tokens"]}
    if settings["num_chains"] > 1:
        request |= {key: settings[key] for key in ("num_chains", "min_confidence") if settings[key]}
    own = (
        "constrain_labels" if chosen.method in METHODS else "chat_template_kwargs"
    )  # a trained model stores its variables
    request |= {own: settings[own]} if settings[own] else {}
    return request, how
