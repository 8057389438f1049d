"""`softcot eval`"""

import shlex
from argparse import Namespace
from dataclasses import asdict

from ..baselines import ALL_METHODS
from ..evaluation.options import EvalOptions
from ..evaluation.run import evaluate_model, process_state
from ..report.runs import Run
from ..report.tables import run_text
from ..results import ResultFolder
from ..tasks.source import DataSource
from .loading import Loading
from .parser import Parser, build


def add_arguments(parser: Parser) -> None:
    parser.add_positional("model", nargs="?", help="A model folder or Hub id. Baselines need only --backbone.")
    parser.add_argument("--output-dir", "--output_dir", required=True, help="The result folder.")
    parser.add_argument("--instruction", help="What the backbone reads before the question, if not the model's own.")
    parser.add_argument("--rivals", nargs="+", default=[], help="Models of other methods, to score beside MODEL.")
    parser.add_options(DataSource, EvalOptions, Loading)


def run(arguments: Namespace) -> None:
    source, options, loading = build(DataSource, arguments), build(EvalOptions, arguments), build(Loading, arguments)
    if not arguments.model:
        if arguments.rivals:
            raise ValueError("--rivals go beside a trained MODEL. Give it first.")
        options.methods = _baselines(options.methods, loading)
    source.rows(options.split)  # a mistake in the data shows before the models are fetched
    state = process_state()
    extras = {"embeddings_only": options.engine == "vllm"}
    if arguments.instruction is not None:
        extras["instruction"] = arguments.instruction
    model = (
        loading.saved(arguments.model, **extras) if arguments.model else loading.new(projector_init="plain", **extras)
    )
    rivals = [loading.beside(model, name) for name in arguments.rivals]
    summary = evaluate_model(model, source, arguments.output_dir, rivals=rivals, **asdict(options))
    if state.is_main_process:
        print(run_text(Run(ResultFolder(arguments.output_dir), summary, source.name)))
        print(f"\nFor plots, and the chains side by side: softcot report {shlex.quote(arguments.output_dir)}")


def _baselines(chosen: list[str] | None, loading: Loading) -> list[str]:
    if not loading.backbone:
        raise ValueError("Give a trained MODEL or, for the baselines alone, --backbone and --assistant.")
    if trained := [name for name in chosen or () if ALL_METHODS[name].needs_projector]:
        raise ValueError(f"{trained[0]} needs a trained projector. Give its MODEL folder.")
    if "assist-cot" in (chosen or ()) and not loading.assistant:
        raise ValueError("assist-cot needs --assistant.")
    return chosen or ["zero-shot"]
