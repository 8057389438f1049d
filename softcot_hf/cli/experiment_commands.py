"""The commands that train and evaluate many models: `softcot compare` and `sweep`."""

import sys
from argparse import ArgumentError, Namespace
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from ..data.source import DataSource
from ..evaluation.model_loading import PROMPTING, Loading
from ..evaluation.settings import EvalOptions
from ..evaluation.verdict import listed
from ..experiments.comparison import CompareOptions, Comparison
from ..experiments.comparison_report import REPORT_NAMES
from ..experiments.grid import Grid
from ..experiments.sweep import run_sweep
from ..utils.flags import build
from . import train
from .parser import Command, Parser, as_flags, changed_fields, read_yaml
from .result_commands import EVAL
from .shared_flags import DATA_FLAGS, add_prompting, add_scorer

_COMPARE_DECODING = ("num_chains", "min_confidence", "max_new_tokens", "constrain_labels", "batch_size")
# The flags of `softcot sweep` that every cell takes.
_OVERRIDES = {"train": ("data_dir", "max_steps"), "eval": ("data_dir", "limit", "max_new_tokens")}


def _add_compare_arguments(parser: Parser) -> None:
    parser.add_options(CompareOptions, DataSource, Loading)
    parser.add_options(EvalOptions, only=(*_COMPARE_DECODING, "num_thoughts", "num_examples", "limit", "sample"))
    add_prompting(parser, saved=False)
    add_scorer(parser)
    for name, metavar in {"test_data": "DATA", "output_dir": "DIR", "methods": "NAME", "recipe": "NAME"}.items():
        parser.describe(name, metavar=metavar)
    parser.describe("backbone", "The frozen model that writes the replies: a Hub id or a folder.", "MODEL")
    parser.describe("assistant", "The frozen model that reads the question. Without one, SoftCoT is left out.", "MODEL")
    parser.describe("data", "The training rows: a task's name, a file, a folder or a Hub data set.", "DATA")
    parser.describe("sample", "Test on a random sample of this many rows. Default: as many as there is time for.")
    parser.describe("num_thoughts", "For SoftCoT and prompt tuning. Default: as for `softcot train`.")
    parser.describe("max_new_tokens", "The most tokens in any method's reply. Default: as for `softcot train`.")
    parser.groups = {
        "Main": ["backbone", "assistant", "data", "test_data", "output_dir", "minutes"],
        "Data": [*DATA_FLAGS[1:], "rationale_column", "sample"],
        "What is compared": ["methods", "recipe", "num_examples", "num_thoughts", *PROMPTING[:-1]],
        "Training": ["num_train_epochs", "lora_learning_rate"],
        "Decoding": _COMPARE_DECODING,
        "Running": ["dtype", "device_map", "quantization", "config"],
    }


def _run_compare(arguments: Namespace) -> None:
    comparison = Comparison({name: value for name, value in vars(arguments).items() if name != "config"})
    serve_flags = as_flags(changed_fields(replace(build(Loading, vars(arguments)), backbone=None, assistant=None)))
    with redirect_stdout(sys.stderr):  # so that stdout holds the report alone
        report = comparison.run(serve_flags)
        print(f"\nWrote {listed(REPORT_NAMES)} in {comparison.folder}.\n")
    print(report)


def _add_sweep_arguments(parser: Parser) -> None:
    parser.add_positional("file", help="The YAML file that describes the sweep.")
    parser.add_argument("--output-dir", required=True, help="Folder for the models, results, table and plots.")
    parser.add_argument("--data-dir", help="Folder with copies of the tasks, to use in place of the Hub.")
    parser.add_argument("--max-steps", type=int, help="Train every cell for this many steps, as a trial.")
    parser.add_argument("--limit", type=int, help="Test every cell on this many questions, as a trial.")
    parser.add_argument("--max-new-tokens", type=int, help="Stop every chain at this many tokens, as a trial.")
    parser.add_argument("--report-only", action="store_true", help="Run nothing, and show the finished cells.")


def _run_sweep(arguments: Namespace) -> None:
    path, folder = Path(arguments.file).expanduser(), Path(arguments.output_dir).expanduser()
    values, given = read_yaml(path), {name: value for name, value in vars(arguments).items() if value is not None}
    overrides = {key: {name: given[name] for name in names if name in given} for key, names in _OVERRIDES.items()}
    train.add_arguments(training := Parser(prog="softcot train", exit_on_error=False))
    EVAL.add_arguments(testing := Parser(prog="softcot eval", exit_on_error=False))
    try:
        grid = Grid(values, folder, overrides)
        for cell in grid.cells:  # the file's values get their types as those of a --config file do
            cell.train = cell.train and training.typed(cell.train)
            cell.eval = testing.typed(cell.eval) | {"model": cell.model or None}
    except (ValueError, ArgumentError) as error:
        raise ValueError(f"{path}: {error}") from error
    with redirect_stdout(sys.stderr):  # so that stdout holds the table alone
        table, written = run_sweep(grid, path, arguments.report_only)
        print(f"\nWrote {listed(written)} in {folder}.\n")
    print(table)


COMPARE = Command(_add_compare_arguments, _run_compare)
SWEEP = Command(_add_sweep_arguments, _run_sweep)
