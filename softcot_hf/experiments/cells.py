"""Checking and running the cells of a sweep or of a comparison."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelerate.utils.memory import clear_device_cache

from ..checkpoints.config import read_config
from ..checkpoints.model_folder import holds_our_model
from ..evaluation.named_models import check_evaluation, evaluate, load_model
from ..evaluation.verdict import WARNING
from ..training.divergence import DivergedError
from ..training.new_model import check_training, refuse_other_run, train_new_model
from .grid import Cell


def check_cells(cells: Sequence[Cell]) -> None:
    """Raise if a cell has a mistake, or if its folders hold another run. No model is loaded, and nothing is written."""
    for arguments in {cell.model: cell.train for cell in cells if cell.train}.values():
        check_training(arguments)
        refuse_other_run(arguments)
        if holds_our_model(model := Path(arguments["output_dir"])):
            stored, given = read_config(model, {}, {}).backbone_name_or_path, arguments["backbone"]
            if stored not in (given, os.path.abspath(os.path.expanduser(given))):
                raise ValueError(f"{model} holds a model for the backbone {stored}. Choose another --output-dir.")
    for cell in cells:
        check_evaluation(cell.eval)


def run_cells(cells: Sequence[Cell]) -> None:
    """Train and test each cell, or go on with it. A finished model is never trained again, so its results stay true."""
    for number, cell in enumerate(cells, 1):
        print(f"\n[{number}/{len(cells)}] {cell.results.path}", flush=True)
        if cell.train and not holds_our_model(Path(cell.model)):
            clear_device_cache(garbage_collection=True)
            with suppress(DivergedError):  # its last good weights are tested, and the table says so
                train_new_model(cell.train)
        clear_device_cache(garbage_collection=True)
        model = load_model(cell.eval)
        has_confidence = model.verifier or model.judges_replies  # or else it draws all its chains
        evaluate(model, cell.eval if has_confidence else cell.eval | {"min_confidence": None})
        del model


def training_facts(cell: Cell) -> dict[str, Any]:
    """What the cell's model records of its training. It is empty for a baseline."""
    has_model = cell.train and holds_our_model(Path(cell.model))
    return (read_config(cell.model, {}, {}).training or {}) if has_model else {}


def training_warnings(cells: Sequence[Cell]) -> list[str]:
    """A warning for each model whose training diverged."""
    stopped = {cell.model: training_facts(cell).get("stopped") for cell in cells}
    return [f"{WARNING}{model}: {cause}" for model, cause in stopped.items() if cause]
