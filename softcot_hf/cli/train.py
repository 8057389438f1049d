"""`softcot train`"""

import shlex
import textwrap
from argparse import Namespace
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import set_seed
from transformers.hf_argparser import string_to_bool

from ..data.rows import Row
from ..data.source import DataSource
from ..methods import METHODS
from ..methods.interface import Setting
from ..methods.tokenized_rows import commonest_kind
from ..scoring.row_scorers import function_scorer
from ..training import ProjectorTrainer, ProjectorTrainingArguments, train_projector
from ..training.arguments import TrainingOptions, refuse_sharding
from ..training.recipes import RECIPES
from ..training.run_folder import refuse_foreign_work
from ..training.trainer import held_out_losses
from ..training.training_rows import read_validation_rows
from .loading import DATA_FLAGS, PROMPTING, Loading, add_prompting, add_scorer, prompting
from .parser import Parser, build

_SETTINGS = dict.fromkeys(name for method in METHODS.values() for name, own in method.settings.items() if own.help)
_GROUPS = {
    "Required": ["backbone", "assistant", "data", "output_dir"],
    "Data": [*DATA_FLAGS[1:], "rationale_column"],
    "What is trained": ["method", "recipe", "num_thoughts", "tune_frame", *PROMPTING[:-1], "verifier"],
    "Steps": [
        *("num_train_epochs", "max_steps", "train_minutes", "learning_rate", "per_device_train_batch_size"),
        *("gradient_accumulation_steps", "seed"),
    ],
    "Validation": [
        "validation_data",
        "validation_rows",
        "eval_steps",
        "select_by",
        "max_new_tokens",
        "constrain_labels",
        "keep_worse",
    ],
    "Hardware": ["dtype", "device_map", "quantization", "engine", "base_url"],
    "Sharing and logging": ["push_to_hub", "hub_model_id", "hub_private_repo", "report_to", "config"],
}
_REWORDED = {
    "backbone": ("The frozen model that writes the replies: a Hub id or a folder.", "MODEL"),
    "assistant": ("The frozen model that reads the question. Only softcot and softcot++ need one.", "MODEL"),
    "output_dir": ("The folder for the model. After a kill, the same command goes on from there.", "DIR"),
    "max_steps": (
        "Train for this many steps, or rounds of grpo, in place of --num-train-epochs. Default: no limit.",
        None,
    ),
    "per_device_train_batch_size": ("Rows in a batch, for each process. With grpo, chains in a pass.", None),
    "gradient_accumulation_steps": ("Batches in a step.", None),
    "seed": ("The seed for the order of the rows, and for sampling.", None),
    "push_to_hub": ("Push the model's files to the Hub, once it has passed validation.", None),
    "hub_model_id": ("The repo to push to. Default: the output folder's name.", None),
    "hub_private_repo": ("Whether the repo is private. Default: if the model stores JSON values from its rows.", None),
    "report_to": ("Loggers, such as tensorboard or trackio. They get each validation's accuracy too.", None),
}


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--method", choices=list(METHODS), default="softcot", help="What is trained.")
    parser.add_argument("--recipe", choices=list(RECIPES), help="What it learns from. Default: from the data.")
    parser.add_argument("--validation-data", help="Rows to validate on. Default: some of --data are held out.")
    parser.add_argument("--validation-rows", type=int, help="Rows to validate on. Default: a tenth, at most 200.")
    parser.add_options(Loading, DataSource, TrainingOptions, ProjectorTrainingArguments)
    add_prompting(parser, saved=False)
    add_scorer(parser)
    for name in _SETTINGS:
        _add_setting(parser, name, {key: own.settings[name] for key, own in METHODS.items() if name in own.settings})
    for name, (description, metavar) in _REWORDED.items():
        parser.describe(name, description, metavar)
    rates = _defaults({name: method.learning_rate for name, method in METHODS.items()})
    parser.describe("learning_rate", f"The peak learning rate. Default: {rates}.")
    parser.set_defaults(learning_rate=None)
    parser.groups = dict(_GROUPS)


def check(arguments: Namespace) -> list[Row]:
    """A mistake in the data, the scorer or the folder shows before the models are fetched. Gives the rows."""
    if arguments.scorer:
        function_scorer(arguments.scorer)
    source, keep_columns = build(DataSource, arguments), bool(arguments.scorer)
    rows = source.rows("train", keep_columns)
    if arguments.validation_data:
        read_validation_rows(arguments.validation_data, source, commonest_kind(rows), keep_columns)
    return rows


def run(arguments: Namespace) -> None:
    trainer = train(arguments)
    if trainer.is_world_process_zero():
        _report(trainer, trainer.model.config.training or {}, arguments.scorer)


def train(arguments: Namespace) -> ProjectorTrainer:
    method = METHODS[arguments.method]
    if arguments.learning_rate is None:
        arguments.learning_rate = method.learning_rate
    if missing := [name for name in (*method.roles, "output_dir") if not getattr(arguments, name)]:
        raise ValueError(f"Give {' and '.join('--' + name.replace('_', '-') for name in missing)}.")
    arguments.use_cpu |= arguments.quantization == "int8" or arguments.device_map == "cpu"
    args, options = build(ProjectorTrainingArguments, arguments), asdict(build(TrainingOptions, arguments))
    refuse_sharding(args)
    with args.main_process_first():
        refuse_foreign_work(Path(args.output_dir))
        check(arguments)
    given = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    set_seed(args.seed)
    model = build(Loading, arguments).new(method=method.name, **given, **prompting(arguments))
    options |= {name: getattr(arguments, name) for name in ("recipe", "validation_data", "validation_rows", "scorer")}
    return train_projector(model, build(DataSource, arguments), args, **options)


def _add_setting(parser: Parser, name: str, by_method: dict[str, Setting]) -> None:
    settings = list(by_method.values())
    defaults = {method: setting.default for method, setting in by_method.items() if setting.default is not None}
    defaults = defaults or dict.fromkeys(by_method)
    by_recipe = [
        f"; {recipe.model_settings[name]!r} with the recipe {recipe.name}"
        for recipe in RECIPES.values()
        if name in recipe.model_settings
    ]
    scope = f" For {', '.join(by_method)}." if len(by_method) <= len(METHODS) / 2 else ""
    text = " ".join(dict.fromkeys(setting.help for setting in reversed(settings)))
    description = f"{text}{scope} Default: {_defaults(defaults)}{''.join(by_recipe)}."
    value: dict[str, Any] = {"type": settings[0].type, "choices": settings[0].choices}
    value = {"type": string_to_bool, "nargs": "?", "const": True} if settings[0].type is bool else value
    parser.add_argument(f"--{name.replace('_', '-')}", help=description, **value)


def _defaults(by_method: dict[str, Any]) -> str:
    """Word a default that differs between methods, such as `4; 6 for coconut`."""
    methods = defaultdict(list)
    for method, default in by_method.items():
        methods[default].append(method)
    usual, *others = methods
    return "; ".join([repr(usual), *(f"{default!r} for {' and '.join(methods[default])}" for default in others)])


def _report(trainer: ProjectorTrainer, facts: dict[str, Any], scorer: str | None) -> None:
    each = f" in the last of {facts['stages']} stages" if "stages" in facts else ""
    print(
        f"\nTrained for {trainer.state.global_step} steps{each} by {facts['recipe']}, drawing on {facts['rows']} rows."
    )
    if "usable_rows" in facts:
        print(f"{facts['usable_rows']} of them {RECIPES[facts['recipe']].usable}.")
    if "own_chain_rows" in facts:
        print(
            f"{facts['equation_rows']} taught their equations, and {facts['own_chain_rows']} the backbone's own chain."
        )
    if "held_out_loss" in facts:
        steps = ", ".join(f"{loss:.3f} at step {step}" for step, loss in held_out_losses(trainer).items())
        print(f"Loss on {facts['held_out_rows']} held-out rows: {steps}.")
    for line in facts.get("validation", ["No held-out question was answered, so it may be worse than zero-shot."]):
        print(textwrap.fill(line, 100, subsequent_indent="  "))
    if "verifier" in facts:
        print(textwrap.fill(facts["verifier"], 100, subsequent_indent="  "))
    folder, own = shlex.quote(trainer.args.output_dir), f" --scorer {shlex.quote(scorer)}" if scorer else ""
    print(f"Saved in {folder}. To test it on other questions:")
    print(f"  softcot eval {folder} --data TEST_DATA{own} --output-dir RESULTS")
    if facts.get("needs_assistant") is False:
        print("The assistant adds nothing that these questions show. For a model that does without it:")
        print(f"  softcot export {folder} --data TRAINING_DATA --split train --output-dir SMALLER")
