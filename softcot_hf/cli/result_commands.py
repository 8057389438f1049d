"""The commands that write and read result folders: `softcot eval` and `report`."""

import shlex
import sys
import warnings
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from transformers.hf_argparser import string_to_bool

from ..data.source import DataSource
from ..evaluation.baselines import ALL_METHODS
from ..evaluation.evaluate import evaluate_model
from ..evaluation.results import ResultFolder
from ..evaluation.settings import EvalOptions
from ..evaluation.verdict import BASELINE, can_export, listed
from ..experiments.breakdown import NAMES as BREAKDOWN_NAMES
from ..experiments.breakdown import run_breakdown
from ..experiments.report import PAGE_NAME, Report, run_text
from ..experiments.runs import Run, load_runs
from ..scoring.row_scorers import function_scorer
from ..utils.processes import process_state
from .loading import DATA_FLAGS, PROMPTING, Loading, add_prompting, add_scorer, prompting
from .parser import Command, Parser, as_flags, build, changed_fields

_REPORT_FORMATS = {"text": Report.as_text, "markdown": Report.as_markdown}


def _add_eval_arguments(parser: Parser) -> None:
    parser.add_positional("model", nargs="?", help="A model folder or Hub id. The baselines need only --backbone.")
    parser.add_argument("--output-dir", required=True, metavar="DIR", help="The result folder.")
    parser.add_argument(
        "--rivals", nargs="+", default=[], metavar="MODEL", help="Models of other methods, to score beside MODEL."
    )
    parser.add_argument(
        "--breakdown",
        type=string_to_bool,
        nargs="?",
        const=True,
        default=False,
        help="Show what each part of MODEL adds: the instruction, the thoughts, the frame, the vote and the verifier.",
    )
    parser.add_options(DataSource, EvalOptions, Loading)
    add_prompting(parser, saved=True)
    add_scorer(parser)
    parser.groups = {
        "Data": [*DATA_FLAGS, "split", "limit", "sample", "train_data"],
        "What is compared": [
            "output_dir",
            "breakdown",
            "methods",
            "rivals",
            "seeds",
            "num_examples",
            "backbone",
            "assistant",
        ],
        "Prompt": ["num_thoughts", *PROMPTING[:-1]],
        "Decoding": [
            "num_chains",
            "min_confidence",
            "max_new_tokens",
            "do_sample",
            "temperature",
            "constrain_labels",
            "constrain_json",
            "batch_size",
        ],
        "Running": ["dtype", "device_map", "quantization", "engine", "base_url", "config"],
    }


def check_eval(arguments: Namespace) -> None:
    """Raise for a mistake in the data or the scorer, before the models are fetched."""
    if arguments.scorer:
        function_scorer(arguments.scorer)
    build(DataSource, arguments).rows(build(EvalOptions, arguments).split, keep_columns=bool(arguments.scorer))


def _run_eval(arguments: Namespace) -> None:
    if arguments.breakdown:
        return _run_breakdown(arguments)
    summary = evaluate(arguments)
    if process_state().is_main_process:
        print(run_text(Run(ResultFolder(arguments.output_dir), summary, summary["settings"]["task"])))
        if can_export(summary):
            print(f"\nTo do without the assistant: {_export_command(arguments)}")
        print(f"\nFor plots, and the chains side by side: softcot report {shlex.quote(arguments.output_dir)}")


def _run_breakdown(arguments: Namespace) -> None:
    if not arguments.model or arguments.rivals:
        raise ValueError("--breakdown takes one trained MODEL, and no --rivals.")
    options, folder = build(EvalOptions, arguments), Path(arguments.output_dir).expanduser()
    check_eval(arguments)
    process_state()  # under a launcher, this joins the other processes
    settings = {"embeddings_only": options.engine == "vllm", **prompting(arguments)}
    model = build(Loading, arguments).saved(arguments.model, **settings)
    if table := run_breakdown(model, build(DataSource, arguments), folder, options, arguments.scorer):
        print(f"{table}\n\nWrote {listed(BREAKDOWN_NAMES)} in {folder}.")


def evaluate(arguments: Namespace) -> dict[str, Any]:
    """Run `softcot eval` without printing its verdict, and return the summary."""
    source, options, loading = build(DataSource, arguments), build(EvalOptions, arguments), build(Loading, arguments)
    if not arguments.model:
        if arguments.rivals:
            raise ValueError("--rivals go beside a trained MODEL. Give it first.")
        options.methods = _baselines(options.methods, loading)
    check_eval(arguments)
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


def _export_command(arguments: Namespace) -> str:
    """The command that exports the mean thoughts, with every flag that decided them."""
    chosen = changed_fields(build(EvalOptions, arguments))
    flags = changed_fields(build(DataSource, arguments)) | changed_fields(build(Loading, arguments))
    flags |= {name: chosen[name] for name in ("split", "limit", "sample", "num_thoughts") if name in chosen}
    flags |= prompting(arguments) | {"output_dir": f"{Path(arguments.model).resolve().name}-mean"}
    return shlex.join(["softcot", "export", arguments.model, *as_flags(flags)])


def _baselines(chosen: list[str] | None, loading: Loading) -> list[str]:
    """The methods to run where there is no trained model."""
    if not loading.backbone:
        raise ValueError("Give a trained MODEL or, for the baselines alone, --backbone.")
    if trained := [name for name in chosen or () if ALL_METHODS[name].needs_projector]:
        raise ValueError(f"{trained[0]} needs a trained projector. Give its MODEL folder.")
    if "assist-cot" in (chosen or ()) and not loading.assistant:
        raise ValueError("assist-cot needs --assistant.")
    return chosen or [BASELINE]


def _add_report_arguments(parser: Parser) -> None:
    parser.add_positional("dirs", nargs="+", help="Result folders, or folders that hold them.")
    parser.add_argument("--format", choices=list(_REPORT_FORMATS), default="text", help="Format of the printed tables.")
    parser.add_argument("--output-dir", help="Folder for the plots and the page. Default: the first folder given.")
    parser.add_argument("--card", metavar="MODEL", help="Add the tables to the model card in this folder.")
    parser.add_argument(
        "--max-questions", type=int, default=50, help="How many won and lost questions the page shows for each method."
    )


def _run_report(arguments: Namespace) -> None:
    if arguments.max_questions < 0:
        raise ValueError("--max-questions must be at least 0.")
    report, folder = Report(load_runs(arguments.dirs)), Path(arguments.output_dir or arguments.dirs[0]).expanduser()
    print(_REPORT_FORMATS[arguments.format](report))
    plots = report.write(folder, arguments.max_questions, Path(arguments.card).expanduser() if arguments.card else None)
    print(f"\nWrote {folder / PAGE_NAME}, with {' and '.join(plots)} beside it.", file=sys.stderr)


EVAL = Command(_add_eval_arguments, _run_eval)
REPORT = Command(_add_report_arguments, _run_report)
