"""Checking and running the cells of a sweep or of a comparison."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelerate.utils.memory import clear_device_cache

from ..checkpoints.config import read_config
from ..checkpoints.model_folder import holds_our_model
from ..evaluation.model_loading import PROMPTING
from ..evaluation.named_models import check_evaluation, evaluate, load_model
from ..evaluation.verdict import UNTUNED, WARNING
from ..training.divergence import DivergedError
from ..training.new_model import METHOD_SETTINGS, check_training, refuse_other_run, train_new_model
from ..training.run_folder import saved_settings
from ..utils.storage import read_json, reading, refuse_other_settings
from .grid import Arguments, Cell

ARGUMENTS_NAME, REMEDY = "_arguments.json", "Choose another --output-dir."
# A run stores these only as the models or the rows decided them, which does not show whether they were given.
_RECORDED = (
    *METHOD_SETTINGS,
    *PROMPTING,
    *("recipe", "num_samples", "own_chains", "validation_rows", "select_by", "max_new_tokens", "dtype", "quantization"),
    *("do_sample", "temperature", "top_p", "top_k", "repetition_penalty", "response_format", "constrain_json"),
    *("min_confidence", "use_verifier", "hint_tokens", "num_examples", "learning_rate"),
)


def check_cells(cells: Sequence[Cell]) -> None:
    """Raise if a cell has a mistake, or if its folders hold another run. No model is loaded, and nothing is written."""
    for arguments in {cell.model: cell.train for cell in cells if cell.train}.values():
        check_training(arguments)
        refuse_other_run(arguments)
        if holds_our_model(model := Path(arguments["output_dir"])):
            stored, given = read_config(model, {}, {}).backbone_name_or_path, arguments["backbone"]
            if stored not in (given, os.path.abspath(os.path.expanduser(given))):
                raise ValueError(f"{model} holds a model for the backbone {stored}. {REMEDY}")
    for cell in cells:
        check_evaluation(cell.eval)


def check_arguments(folder: Path, cells: Sequence[Cell]) -> dict[str, Arguments]:
    """Raise if the sweep no longer gives an argument that one of its runs began with.

    Returns, for each model or result folder in `folder`, the arguments that it began with or will begin with.
    """
    path = folder / ARGUMENTS_NAME
    record = read_json(path) if path.exists() else {"runs": {}}
    with reading(path):
        recorded = {name: dict(arguments) for name, arguments in record["runs"].items()}
    runs = [(cell.train, saved_settings(Path(cell.model))) for cell in cells if cell.train]
    runs += [(cell.eval, cell.results.stored_settings()) for cell in cells]
    for arguments, has_begun in runs:
        run = Path(arguments["output_dir"])
        name = run.relative_to(folder).as_posix()
        if has_begun and name in recorded:
            refuse_other_settings(run, recorded[name], arguments, REMEDY)
        else:
            # An added argument shows in the run's own settings, which hold all but the number of validation rows.
            recorded[name] = {"validation_rows": None}
            recorded[name] |= {key: arguments[key] for key in _RECORDED if arguments.get(key) is not None}
    return recorded


def run_cells(cells: Sequence[Cell]) -> None:
    """Train and test each cell, or go on with it. A finished model is never trained again, so its results stay true."""
    for number, cell in enumerate(cells, 1):
        print(f"\n[{number}/{len(cells)}] {cell.results.path}", flush=True)
        if cell.train and not holds_our_model(Path(cell.model)):
            clear_device_cache(garbage_collection=True)
            with suppress(DivergedError):  # its last good weights are tested, and the table says so
                train_new_model(cell.train)
        if is_zero_shot(cell):
            continue
        clear_device_cache(garbage_collection=True)
        model = load_model(cell.eval)
        has_confidence = model.verifier or model.judges_replies  # or else it draws all its chains
        evaluate(model, cell.eval if has_confidence else cell.eval | {"min_confidence": None})
        del model


def is_zero_shot(cell: Cell) -> bool:
    """Whether it is `untuned` for a model that came to have no worked example, so that it would repeat zero-shot."""
    return cell.method == UNTUNED and holds_our_model(Path(cell.model)) and not read_config(cell.model, {}, {}).examples


def training_facts(cell: Cell) -> dict[str, Any]:
    """What the cell's model records of its training. It is empty for a baseline."""
    has_model = cell.train and holds_our_model(Path(cell.model))
    return (read_config(cell.model, {}, {}).training or {}) if has_model else {}


def training_warnings(cells: Sequence[Cell]) -> list[str]:
    """A warning for each model whose training diverged."""
    stopped = {cell.model: training_facts(cell).get("stopped") for cell in cells}
    return [f"{WARNING}{model}: {cause}" for model, cause in stopped.items() if cause]
