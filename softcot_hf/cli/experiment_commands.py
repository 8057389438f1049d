"""The commands that train and evaluate many models: `softcot compare` and `sweep`."""

import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ..data.source import DataSource
from ..evaluation.evaluate import rescore_results
from ..evaluation.results import ResultFolder
from ..evaluation.settings import EvalOptions
from ..evaluation.verdict import listed
from ..experiments.comparison import REPORT_NAMES, CompareOptions, ComparisonRun
from ..experiments.grid import Arguments, make_plan
from ..experiments.sweep import report_sweep, run_sweep
from . import train
from .loading import DATA_FLAGS, PROMPTING, Loading, add_prompting, add_scorer
from .parser import Command, Parser, as_flags, build, changed_fields, read_yaml
from .result_commands import EVAL, check_eval, evaluate

# The flags of `softcot sweep` that every cell's commands take.
_OVERRIDES = {"train": ("data_dir", "max_steps"), "eval": ("data_dir", "limit", "max_new_tokens")}


@dataclass
class _CellCommands:
    """Parses and runs a cell's arguments as `softcot train` and `softcot eval` do."""

    path: Path  # the file that the arguments came from, for messages
    prints_results: bool
    _checked: list[tuple[Any, ...]] = field(default_factory=list)

    def check(self, command: str, arguments: Arguments) -> None:
        parsed = self._parse(command, arguments)
        reading = build(DataSource, parsed), *map(vars(parsed).get, ("split", "scorer", "validation_data"))
        if reading not in self._checked:  # many cells read the same data
            (train.check if command == "train" else check_eval)(parsed)
            self._checked.append(reading)

    def run(self, command: str, arguments: Arguments) -> None:
        printing, silent = (train.run, train.train) if command == "train" else (EVAL.run, evaluate)
        (printing if self.prints_results else silent)(self._parse(command, arguments))

    def rescore(self, arguments: Arguments) -> None:
        parsed = self._parse("eval", arguments)
        source, options = build(DataSource, parsed), build(EvalOptions, parsed)
        rescore_results(ResultFolder(parsed.output_dir), source, options, parsed.scorer)

    def _parse(self, command: str, arguments: Arguments) -> Namespace:
        parser = Parser(prog=f"softcot {command}")
        (train if command == "train" else EVAL).add_arguments(parser)
        return parser.parse_values(arguments, self.path)


def _add_compare_arguments(parser: Parser) -> None:
    parser.add_options(CompareOptions, DataSource, Loading)
    add_prompting(parser, saved=False)
    add_scorer(parser)
    for name, metavar in {"test_data": "DATA", "output_dir": "DIR", "methods": "NAME"}.items():
        parser.describe(name, metavar=metavar)
    parser.describe("backbone", "The frozen model that writes the replies: a Hub id or a folder.", "MODEL")
    parser.describe("assistant", "The frozen model that reads the question. Without one, SoftCoT is left out.", "MODEL")
    parser.describe("data", "The training rows: a task's name, a file, a folder or a Hub data set.", "DATA")
    parser.groups = {
        "Main": ["backbone", "assistant", "data", "test_data", "output_dir", "minutes"],
        "Data": [*DATA_FLAGS[1:], "rationale_column", "sample"],
        "What is compared": ["methods", "recipe", "num_examples", "num_thoughts", *PROMPTING[:-1]],
        "Training": ["num_train_epochs", "lora_learning_rate"],
        "Decoding": ["num_chains", "min_confidence", "max_new_tokens", "constrain_labels", "batch_size"],
        "Running": ["dtype", "device_map", "quantization", "config"],
    }


def _run_compare(arguments: Namespace) -> None:
    options, loading = build(CompareOptions, arguments), build(Loading, arguments)
    source = build(DataSource, arguments)
    prompting = {name: getattr(arguments, name) for name in PROMPTING}
    commands = _CellCommands(Path(arguments.output_dir), prints_results=False)
    comparison = ComparisonRun(options, source, asdict(loading), prompting, arguments.scorer, commands, loading.new)
    serve_flags = as_flags(changed_fields(replace(loading, backbone=None, assistant=None)))
    with redirect_stdout(sys.stderr):  # so that stdout holds the report alone
        report = comparison.run(serve_flags)
    print(f"\nWrote {listed(REPORT_NAMES)} in {comparison.folder}.\n", file=sys.stderr)
    print(report)


def _add_sweep_arguments(parser: Parser) -> None:
    parser.add_positional("file", help="The YAML file that describes the sweep.")
    parser.add_argument("--output-dir", required=True, help="Folder for the models, results, table and plots.")
    parser.add_argument("--data-dir", help="Folder with copies of the tasks, to use in place of the Hub.")
    parser.add_argument("--max-steps", type=int, help="Train every cell for this many steps, as a trial.")
    parser.add_argument("--limit", type=int, help="Test every cell on this many questions, as a trial.")
    parser.add_argument("--max-new-tokens", type=int, help="Stop every chain at this many tokens, as a trial.")
    parser.add_argument(
        "--report-only", action="store_true", help="Run nothing, and show the cells that have finished."
    )


def _run_sweep(arguments: Namespace) -> None:
    path, folder = Path(arguments.file).expanduser(), Path(arguments.output_dir).expanduser()
    overrides = {
        command: {name: value for name in names if (value := getattr(arguments, name)) is not None}
        for command, names in _OVERRIDES.items()
    }
    plan = make_plan(read_yaml(path), path, folder, overrides)
    if not arguments.report_only:
        with redirect_stdout(sys.stderr):  # so that stdout holds the table alone
            run_sweep(plan, _CellCommands(path, prints_results=True))
    table, written = report_sweep(plan)
    print(f"\n{table}")
    print(f"\nWrote {', '.join(written)} in {folder}.", file=sys.stderr)


COMPARE = Command(_add_compare_arguments, _run_compare)
SWEEP = Command(_add_sweep_arguments, _run_sweep)
