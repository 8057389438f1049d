"""`softcot train`"""

import shlex
from argparse import Namespace
from collections import defaultdict
from typing import Any

from transformers.hf_argparser import string_to_bool

from ..conversion.static_model import checked_loss, refuse_dynamic, refuse_family, stored_thoughts
from ..data.source import DataSource
from ..evaluation.model_loading import PROMPTING, Loading
from ..methods import METHODS
from ..methods.interface import Setting
from ..training import ProjectorTrainingArguments
from ..training.arguments import TrainingOptions
from ..training.new_model import METHOD_SETTINGS, train_new_model
from ..training.recipes import RECIPES
from ..utils.flags import build
from .parser import Parser, as_flags, changed_fields
from .shared_flags import DATA_FLAGS, add_prompting, add_scorer

_GROUPS = {
    "Required": ["backbone", "data", "output_dir"],
    "Data": [*DATA_FLAGS[1:], "rationale_column"],
    "What is trained": [
        "assistant",
        "method",
        "recipe",
        "num_examples",
        "num_thoughts",
        "tune_frame",
        *PROMPTING[:-1],
        "verifier",
    ],
    "Steps": [
        *("num_train_epochs", "max_steps", "train_minutes", "learning_rate", "per_device_train_batch_size"),
        *("gradient_accumulation_steps", "seed"),
    ],
    "Validation": [
        *("validation_data", "validation_rows", "eval_steps", "select_by"),
        *("max_new_tokens", "constrain_labels", "keep_worse"),
    ],
    "Hardware": ["dtype", "device_map", "quantization", "engine", "base_url"],
    "Sharing and logging": ["push_to_hub", "hub_model_id", "hub_private_repo", "report_to", "config"],
}
_REWORDED = {
    "backbone": ("The frozen model that writes the replies: a Hub id or a folder.", "MODEL"),
    "assistant": ("A small frozen model that reads the question, as in the paper. Default: none.", "MODEL"),
    "output_dir": ("The folder for the model. After a kill, the same command goes on from there.", "DIR"),
    "max_steps": ("Steps in each stage, or rounds of grpo, in place of --num-train-epochs. Default: no limit.", None),
    "repetition_penalty": ("Validate and store the model with this penalty. Default: none.", None),
    "gradient_accumulation_steps": ("Batches in a step.", None),
    "seed": ("The seed for the order of the rows, and for sampling.", None),
    "push_to_hub": ("Push the model's files to the Hub, once it has passed validation.", None),
    "hub_model_id": ("The repo to push to. Default: the output folder's name.", None),
    "hub_private_repo": ("Whether the repo is private. Default: if the model stores any part of its rows.", None),
    "report_to": ("Loggers, such as tensorboard or trackio. They get each validation's accuracy too.", None),
}


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--method",
        choices=list(METHODS),
        help="What is trained. Default: softcot with an --assistant, and prompt-tuning without.",
    )
    recipes = "What it learns from. Several run in order. Default: from the data."
    parser.add_argument("--recipe", nargs="+", choices=list(RECIPES), metavar="NAME", help=recipes)
    parser.add_argument("--validation-data", help="Rows to validate on. Default: some of --data are held out.")
    parser.add_argument("--validation-rows", type=int, help="Rows to validate on. Default: a tenth, from 30 to 200.")
    parser.add_options(Loading, DataSource, TrainingOptions, ProjectorTrainingArguments)
    add_prompting(parser, saved=False)
    add_scorer(parser)
    for name in METHOD_SETTINGS:
        _add_setting(parser, name, {key: own.settings[name] for key, own in METHODS.items() if name in own.settings})
    for name, (description, metavar) in _REWORDED.items():
        parser.describe(name, description, metavar)
    rates = _defaults({name: method.learning_rate for name, method in METHODS.items()})
    parser.describe("learning_rate", f"The peak learning rate. Default: {rates}.")
    parser.groups = dict(_GROUPS)


def run(arguments: Namespace) -> None:
    trainer = train_new_model(vars(arguments))
    if not trainer.is_world_process_zero():
        return
    folder = shlex.quote(arguments.output_dir)
    print(f"Saved in {folder}. To test it on other questions:")
    print(f"  softcot eval {folder} --data TEST_DATA {shlex.join(_eval_flags(arguments))} --output-dir RESULTS")
    if trainer.facts.get("needs_assistant") is False:
        print("The assistant adds nothing that these questions show. For a model that does without it:")
        print(f"  softcot export {folder} --data TRAINING_DATA --split train --output-dir SMALLER")
    try:
        refuse_dynamic(config := trainer.model.config)
        refuse_family(config, trainer.model.backbone.config)
        if comparison := stored_thoughts(trainer.model)[1]:
            checked_loss(comparison)
    except ValueError:
        print(f"To serve it:\n  softcot serve {folder}")
    else:
        print("For an ordinary model, which runs in vLLM, llama.cpp and Ollama:")
        print(f"  softcot export {folder} --standalone --output-dir MY_MODEL")


def _eval_flags(arguments: Namespace) -> list[str]:
    """The flags with which `softcot eval` reads and scores rows as this run did."""
    flags = changed_fields(build(DataSource, vars(arguments)))
    flags = {"train_data": flags.pop("data"), **flags}
    flags |= {"quantization": arguments.quantization} if arguments.quantization else {}
    return as_flags(flags) + [part for name in arguments.scorer or () for part in ("--scorer", name)]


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
