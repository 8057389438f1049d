"""`softcot eval`"""

import shlex
from argparse import Namespace
from dataclasses import asdict, replace

from ..evaluation.baselines import ALL_METHODS
from ..evaluation.options import EvalOptions
from ..evaluation.run import evaluate_model
from ..report.runs import Run
from ..report.tables import run_text
from ..results import ResultFolder
from ..scoring import function_scorer
from ..solving.processes import process_state
from ..tasks.source import DataSource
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
        "Data": [*DATA_FLAGS, "split", "limit", "train_data"],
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
    source, options, loading = build(DataSource, arguments), build(EvalOptions, arguments), build(Loading, arguments)
    if not arguments.model:
        if arguments.rivals:
            raise ValueError("--rivals go beside a trained MODEL. Give it first.")
        options.methods = _baselines(options.methods, loading)
    check(arguments)
    state = process_state()
    settings = {"embeddings_only": options.engine == "vllm", **prompting(arguments)}
    if arguments.model:
        model = loading.saved(arguments.model, **settings)
    elif "assist-cot" in (options.methods or ()):
        model = loading.new(projector_init="plain", **settings)
    else:  # the untrained method that needs no second model
        model = replace(loading, assistant=None).new(method="prompt-tuning", **settings)
    rivals = [loading.beside(model, name) for name in arguments.rivals]
    summary = evaluate_model(
        model, source, arguments.output_dir, rivals=rivals, scorer=arguments.scorer, **asdict(options)
    )
    if state.is_main_process:
        print(run_text(Run(ResultFolder(arguments.output_dir), summary, source.name)))
        print(f"\nFor plots, and the chains side by side: softcot report {shlex.quote(arguments.output_dir)}")


def _baselines(chosen: list[str] | None, loading: Loading) -> list[str]:
    if not loading.backbone:
        raise ValueError("Give a trained MODEL or, for the baselines alone, --backbone.")
    if trained := [name for name in chosen or () if ALL_METHODS[name].needs_projector]:
        raise ValueError(f"{trained[0]} needs a trained projector. Give its MODEL folder.")
    if "assist-cot" in (chosen or ()) and not loading.assistant:
        raise ValueError("assist-cot needs --assistant.")
    return chosen or ["zero-shot"]
