"""`softcot sweep`"""

import sys
import textwrap
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from types import ModuleType

from accelerate.utils.memory import clear_device_cache

from ..evaluation.options import EvalOptions
from ..report.tables import aligned, markdown_table
from ..results import sole_run, write_json
from ..sweep.display import LEGEND, draw_curves, table
from ..sweep.plan import Arguments, Plan, make_plan
from ..sweep.points import measure, read_published
from ..tasks.source import DataSource
from . import eval as evaluate
from . import train
from .parser import Parser, build, read_yaml

_OVERRIDES = {"train": ("data_dir", "max_steps"), "eval": ("data_dir", "limit", "max_new_tokens")}


def add_arguments(parser: Parser) -> None:
    parser.add_positional("file", help="The sweep, in YAML.")
    parser.add_argument("--output-dir", "--output_dir", required=True, help="For the models, results, table and plots.")
    parser.add_argument("--data-dir", "--data_dir", help="Copies of the tasks, to use in place of the Hub.")
    parser.add_argument("--max-steps", "--max_steps", type=int, help="For a trial run: training steps in every cell.")
    parser.add_argument("--limit", type=int, help="For a trial run: test rows in every cell.")
    parser.add_argument("--max-new-tokens", "--max_new_tokens", type=int, help="For a trial run: tokens in a chain.")
    parser.add_argument("--report-only", "--report_only", action="store_true", help="Show the finished cells.")


def run(arguments: Namespace) -> None:
    path, folder = Path(arguments.file).expanduser(), Path(arguments.output_dir).expanduser()
    overrides = {
        command: {name: value for name in names if (value := getattr(arguments, name)) is not None}
        for command, names in _OVERRIDES.items()
    }
    plan = make_plan(read_yaml(path), path, folder, overrides)
    if not arguments.report_only:
        jobs = _jobs(plan, path)
        with sole_run(folder), redirect_stdout(sys.stderr):
            for number, (command, job) in enumerate(jobs, 1):
                print(f"\n[{number}/{len(jobs)}] {job.output_dir}", flush=True)
                command.run(job)
                clear_device_cache(garbage_collection=True)
    _report(plan, path, folder)


def _jobs(plan: Plan, path: Path) -> list[tuple[ModuleType, Namespace]]:
    """Each command once, in order. A mistake in any argument or data set shows before the first one runs."""
    read_published(plan.published)
    jobs, checked = {}, []
    for cell in plan.cells:
        for command, values in ((train, cell.train), (evaluate, cell.eval)):
            if values and values["output_dir"] not in jobs:
                job = _parse(command, values, path)
                jobs[job.output_dir] = command, job
                split = "train" if command is train else build(EvalOptions, job).split
                if (source := build(DataSource, job), split) not in checked:
                    source.rows(split)
                    checked.append((source, split))
    return list(jobs.values())


def _parse(command: ModuleType, values: Arguments, path: Path) -> Namespace:
    parser = Parser(prog=f"softcot {command.__name__.rpartition('.')[2]}")
    command.add_arguments(parser)
    return parser.parse_values(values, path)


def _report(plan: Plan, path: Path, folder: Path) -> None:
    points = measure(plan)
    if not points:
        raise ValueError(f"{folder} has no finished cell of {path}.")
    legend = LEGEND
    if left := len(plan.cells) - len(points) // len(plan.num_chains):
        legend += f" {left} of {len(plan.cells)} cells are unfinished, and left out."
    print(f"\n{aligned(table(points))}\n\n{textwrap.fill(legend, 100)}")
    # Named for the file, so that several sweeps can share one folder and the cells that they have in common.
    write_json(folder / f"{path.stem}.json", {"backbone": plan.backbone, "points": list(map(asdict, points))})
    (folder / f"{path.stem}.md").write_text(f"{markdown_table(table(points))}\n\n{legend}\n", encoding="utf-8")
    written = [f"{path.stem}.md", f"{path.stem}.json"]
    for axis, image in draw_curves(points).items():
        written.append(f"{path.stem}-{axis.replace('_', '-')}.png")
        (folder / written[-1]).write_bytes(image)
    print(f"\nWrote {', '.join(written)} in {folder}.", file=sys.stderr)
