"""Building and training a model from the arguments of `softcot train`, given by name. None stands for the default."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import set_seed

from ..data.source import DataSource, rows_fingerprint
from ..data.splits import sample_rows
from ..evaluation.model_loading import Loading, prompting
from ..methods import METHODS, method_class
from ..scoring import function_scorer
from ..utils.flags import build
from ..utils.storage import refuse_other_settings
from .arguments import ProjectorTrainingArguments, TrainingOptions, asked_length, refuse_sharding
from .held_out import read_validation_rows
from .plan import THEN
from .run import train_projector
from .run_folder import refuse_foreign_work, saved_settings
from .trainer import ProjectorTrainer

METHOD_SETTINGS = dict.fromkeys(name for own in METHODS.values() for name, one in own.settings.items() if one.help)


def train_new_model(values: Mapping[str, Any]) -> ProjectorTrainer:
    """Do what `softcot train` does. A mistake in the arguments shows before the models are fetched."""
    check_training(values)
    values, args, options = _parsed(values)
    set_seed(args.seed)
    settings = {name: values[name] for name in METHOD_SETTINGS if name in values} | prompting(values)
    model = build(Loading, values).new(method=values["method"], examples=values.get("examples"), **settings)
    own = {name: values.get(name) for name in ("recipe", "validation_data", "validation_rows", "scorer")}
    return train_projector(model, build(DataSource, values), args, **own, **asdict(options))


def check_training(values: Mapping[str, Any]) -> None:
    """Raise for a mistake in the options, the data, the scorer or the folder. This loads no model."""
    values, args, _ = _parsed(values)
    refuse_sharding(args)
    with args.main_process_first():
        refuse_foreign_work(Path(args.output_dir))
        _data_and_scorer(values)


def refuse_other_run(values: Mapping[str, Any]) -> None:
    """Raise if the folder holds a run of another identity or length, as far as that can be told without the models."""
    values, args, options = _parsed(values)
    if not (stored := saved_settings(folder := Path(args.output_dir), with_length=True)):
        return
    given = {name: value for name, value in asdict(options).items() if value is not None}
    wanted = vars(args) | values | given | asked_length(args, options) | _data_and_scorer(values)
    wanted["learning_rate"] = values.get("learning_rate", stored["learning_rate"])
    wanted["recipe"] = THEN.join(values.get("recipe", [stored["recipe"]]))
    wanted |= {"system_prompt": None} if values.get("system_prompt") == "" else {}  # as it is stored
    # These are stored as the model applies them.
    names = stored.keys() & wanted.keys() - {"quantization", "prompt_date", "examples"}
    refuse_other_settings(folder, {name: stored[name] for name in names}, wanted, "Choose another --output-dir.")


def _parsed(values: Mapping[str, Any]) -> tuple[dict[str, Any], ProjectorTrainingArguments, TrainingOptions]:
    given = {name: value for name, value in values.items() if value is not None}
    given.setdefault("method", "softcot" if given.get("assistant") else "prompt-tuning")
    if missing := [name for name in (*method_class(given["method"]).roles, "output_dir") if not given.get(name)]:
        raise ValueError(f"Give {' and '.join('--' + name.replace('_', '-') for name in missing)}.")
    given |= {"recipe": [given["recipe"]]} if isinstance(given.get("recipe"), str) else {}
    given |= {"use_cpu": True} if given.get("device_map") == "cpu" else {}
    return given, build(ProjectorTrainingArguments, given), build(TrainingOptions, given)


def _data_and_scorer(values: dict[str, Any]) -> dict[str, Any]:
    """Read the rows and load the scorer, and give their part of the run's identity."""
    scorer, source, held = values.get("scorer"), build(DataSource, values), values.get("validation_data")
    name, rows = scorer and function_scorer(scorer).name, source.rows("train", bool(scorer))
    held = held and read_validation_rows(held, source, rows, bool(scorer), values.get("validation_rows"))
    data = rows_fingerprint(sample_rows(rows, values.get("max_rows")))
    return {"data": data, "validation_data": rows_fingerprint(held) if held else None, "scorer": name}
