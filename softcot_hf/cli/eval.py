"""`softcot eval`"""

import json
import shlex
import warnings
from argparse import Namespace
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from ..data.source import DataSource
from ..engine.samples import process_state
from ..evaluation.baselines import ALL_METHODS
from ..evaluation.evaluate import evaluate_model, mark_results_again
from ..evaluation.options import EvalOptions
from ..evaluation.verdict import can_export
from ..experiments.runs import Run
from ..experiments.tables import run_text
from ..results import ResultFolder
from ..scoring.marking import function_scorer
from .loading import DATA_FLAGS, PROMPTING, Loading, add_prompting, add_scorer, prompting
from .parser import Parser, build


def add_arguments(parser: Parser) -> None:
    parser.add_positional("model", nargs="?", help="A model folder or Hub id. The baselines need only --backbone.")
    parser.add_argument("--output-dir", required=True, metavar="DIR", help="The result folder.")
    parser.add_argument(
        "--rivals", nargs="+", default=[], metavar="MODEL", help="Models of other methods, to score beside MODEL."
    )
    parser.add_options(DataSource, EvalOptions, Loading)
    add_prompting(parser, saved=True)
    add_scorer(parser)
    parser.groups = {
        "Data": [*DATA_FLAGS, "split", "limit", "sample", "train_data"],
        "What is compared": ["output_dir", "methods", "rivals", "seeds", "num_examples", "backbone", "assistant"],
        "Prompt": ["num_thoughts", *PROMPTING[:-1]],
        "Decoding": ["num_chains", "max_new_tokens", "do_sample", "temperature", "constrain_labels", "batch_size"],
        "Running": ["dtype", "device_map", "quantization", "engine", "base_url", "config"],
    }


def check(arguments: Namespace) -> None:
    """A mistake in the data or the scorer shows before the models are fetched."""
    if arguments.scorer:
        function_scorer(arguments.scorer)
    build(DataSource, arguments).rows(build(EvalOptions, arguments).split, keep_columns=bool(arguments.scorer))


def run(arguments: Namespace) -> None:
    summary = evaluate(arguments)
    if process_state().is_main_process:
        print(run_text(Run(ResultFolder(arguments.output_dir), summary, summary["settings"]["task"])))
        if can_export(summary):
            print(f"\nTo do without the assistant: {_export_command(arguments)}")
        print(f"\nFor plots, and the chains side by side: softcot report {shlex.quote(arguments.output_dir)}")


def evaluate(arguments: Namespace) -> dict[str, Any]:
    """Gives the summary."""
    source, options, loading = build(DataSource, arguments), build(EvalOptions, arguments), build(Loading, arguments)
    if not arguments.model:
        if arguments.rivals:
            raise ValueError("--rivals go beside a trained MODEL. Give it first.")
        options.methods = _baselines(options.methods, loading)
    check(arguments)
    process_state()  # under a launcher, this joins the other processes
    settings = {"embeddings_only": options.engine == "vllm", **prompting(arguments)}
    if arguments.model:
        model = loading.saved(arguments.model, **settings)
    elif "assist-cot" in (options.methods or ()):
        model = loading.new(projector_init="plain", **settings)
    else:  # the untrained method that needs no second model
        model = replace(loading, assistant=None).new(method="prompt-tuning", **settings)
    rivals = [loading.beside(model, name) for name in arguments.rivals]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* test questions occur in the training data")  # the verdict says so
        return evaluate_model(
            model, source, arguments.output_dir, rivals=rivals, scorer=arguments.scorer, **asdict(options)
        )


def mark_again(arguments: Namespace) -> None:
    """Bring the marks of a finished run up to date. No model is loaded."""
    source, options = build(DataSource, arguments), build(EvalOptions, arguments)
    mark_results_again(ResultFolder(arguments.output_dir), source, options, arguments.scorer)


def _export_command(arguments: Namespace) -> str:
    """With every flag that decided the mean thoughts."""
    defaults = {field.name: field.default for options in (DataSource, Loading) for field in fields(options)}
    defaults |= {"split": "test", **dict.fromkeys(("limit", "sample", "num_thoughts", *PROMPTING))}
    given = {name: value for name in defaults if (value := getattr(arguments, name)) != defaults[name]}
    folder = f"{Path(arguments.model).resolve().name}-mean"
    return shlex.join(["softcot", "export", arguments.model, *as_flags(given | {"output_dir": folder})])


def as_flags(values: dict[str, Any]) -> list[str]:
    texts = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in values.items()}
    return [f"--{name.replace('_', '-')}={text}" for name, text in texts.items()]


def _baselines(chosen: list[str] | None, loading: Loading) -> list[str]:
    if not loading.backbone:
        raise ValueError("Give a trained MODEL or, for the baselines alone, --backbone.")
    if trained := [name for name in chosen or () if ALL_METHODS[name].needs_projector]:
        raise ValueError(f"{trained[0]} needs a trained projector. Give its MODEL folder.")
    if "assist-cot" in (chosen or ()) and not loading.assistant:
        raise ValueError("assist-cot needs --assistant.")
    return chosen or ["zero-shot"]
