"""The commands that write and read result folders: `softcot eval` and `report`."""

import shlex
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from transformers.hf_argparser import string_to_bool

from ..data.source import DataSource
from ..evaluation.baselines import ALL_METHODS
from ..evaluation.model_loading import PROMPTING, Loading, prompting
from ..evaluation.named_models import check_evaluation, evaluate, load_model
from ..evaluation.settings import EvalOptions
from ..evaluation.verdict import BASELINE, can_export
from ..experiments.breakdown import run_breakdown
from ..experiments.report import PAGE_NAME, Report
from ..utils.flags import build
from ..utils.processes import process_state
from .parser import Command, Parser, as_flags, changed_fields
from .shared_flags import DATA_FLAGS, add_prompting, add_scorer

_REPORT_FORMATS = {"text": Report.as_text, "markdown": Report.as_markdown}


def _add_eval_arguments(parser: Parser) -> None:
    parser.add_positional("model", nargs="?", help="A model folder or Hub id. The baselines need only --backbone.")
    parser.add_argument("--output-dir", required=True, metavar="DIR", help="The result folder.")
    others = "Models of other methods, to score beside MODEL."
    parser.add_argument("--rivals", nargs="+", default=[], metavar="MODEL", help=others)
    breakdown = "Show what each part of MODEL adds: its instruction, thoughts, frame, vote and verifier."
    parser.add_argument("--breakdown", type=string_to_bool, nargs="?", const=True, default=False, help=breakdown)
    parser.add_options(DataSource, EvalOptions, Loading)
    add_prompting(parser, saved=True)
    add_scorer(parser)
    parser.groups = {
        "Data": [*DATA_FLAGS, "split", "limit", "sample", "train_data"],
        "What is compared": ["output_dir", "breakdown", "methods", "rivals", "seeds", "num_examples"],
        "Without MODEL": ["backbone", "assistant"],
        "Prompt": ["num_thoughts", *PROMPTING[:-1]],
        "Decoding": ["num_chains", "min_confidence", "max_new_tokens", "do_sample", "temperature", "batch_size"],
        "Constraints": ["constrain_labels", "constrain_json"],
        "Running": ["dtype", "device_map", "quantization", "engine", "base_url", "config"],
    }


def _run_eval(arguments: Namespace) -> None:
    values = vars(arguments)
    if arguments.breakdown:
        if table := run_breakdown(values):
            print(table)
        return
    if not arguments.model:
        arguments.model, arguments.methods = None, _baselines(arguments)
    check_evaluation(values)
    summary = evaluate(load_model(values), values)
    if process_state().is_main_process:
        print(Report([arguments.output_dir]).as_text(brief=True))
        if can_export(summary):
            print(f"\nTo do without the assistant: {_export_command(values)}")
        print(f"\nFor plots, and the chains side by side: softcot report {shlex.quote(arguments.output_dir)}")


def _export_command(values: dict[str, Any]) -> str:
    """The command that exports the mean thoughts, with every flag that decided them."""
    chosen = changed_fields(build(EvalOptions, values))
    flags = changed_fields(build(DataSource, values)) | changed_fields(build(Loading, values))
    flags |= {name: chosen[name] for name in ("split", "limit", "sample", "num_thoughts") if name in chosen}
    flags |= prompting(values) | {"output_dir": f"{Path(values['model']).resolve().name}-mean"}
    return shlex.join(["softcot", "export", values["model"], *as_flags(flags)])


def _baselines(arguments: Namespace) -> list[str]:
    """The methods to run where there is no trained model."""
    if arguments.rivals or not arguments.backbone:
        raise ValueError("Give a trained MODEL or, for the baselines alone, --backbone and no --rivals.")
    chosen = build(EvalOptions, vars(arguments)).methods or [BASELINE]
    if trained := [name for name in chosen if ALL_METHODS[name].needs_projector]:
        raise ValueError(f"{trained[0]} needs a trained projector. Give its MODEL folder.")
    if "assist-cot" in chosen and not arguments.assistant:
        raise ValueError("assist-cot needs --assistant.")
    return chosen


def _add_report_arguments(parser: Parser) -> None:
    parser.add_positional("dirs", nargs="+", help="Result folders, or folders that hold them.")
    parser.add_argument("--format", choices=list(_REPORT_FORMATS), default="text", help="Format of the printed tables.")
    parser.add_argument("--output-dir", help="Folder for the plots and the page. Default: the first folder given.")
    parser.add_argument("--card", metavar="MODEL", help="Add the tables to the model card in this folder.")
    parser.add_argument("--max-questions", type=int, default=50, help="Won and lost questions shown for each method.")


def _run_report(arguments: Namespace) -> None:
    if arguments.max_questions < 0:
        raise ValueError("--max-questions must be at least 0.")
    report, folder = Report(arguments.dirs), Path(arguments.output_dir or arguments.dirs[0]).expanduser()
    print(_REPORT_FORMATS[arguments.format](report))
    plots = report.write(folder, arguments.max_questions, Path(arguments.card).expanduser() if arguments.card else None)
    print(f"\nWrote {folder / PAGE_NAME}, with {' and '.join(plots)} beside it.", file=sys.stderr)


EVAL = Command(_add_eval_arguments, _run_eval)
REPORT = Command(_add_report_arguments, _run_report)
