"""`softcot sweep`"""

import sys
import textwrap
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from types import ModuleType

from accelerate.utils.memory import clear_device_cache

from ..data.source import DataSource
from ..experiments.display import draw_curves, legend, plotted_axes, table
from ..experiments.grid import Arguments, Plan, make_plan
from ..experiments.outputs import MARKDOWN_MARK, check_outputs
from ..experiments.points import measure, read_published
from ..experiments.tables import aligned, markdown_table
from ..results import sole_run, write_atomically, write_json
from . import eval as evaluate
from . import train
from .parser import Parser, build, read_yaml

_OVERRIDES = {"train": ("data_dir", "max_steps"), "eval": ("data_dir", "limit", "max_new_tokens")}


def add_arguments(parser: Parser) -> None:
    parser.add_positional("file", help="The YAML file that describes the sweep.")
    parser.add_argument("--output-dir", required=True, help="Folder for the models, results, table and plots.")
    parser.add_argument("--data-dir", help="Folder with copies of the tasks, to use in place of the Hub.")
    parser.add_argument("--max-steps", type=int, help="Train every cell for this many steps, as a trial.")
    parser.add_argument("--limit", type=int, help="Test every cell on this many questions, as a trial.")
    parser.add_argument("--max-new-tokens", type=int, help="Stop every chain at this many tokens, as a trial.")
    parser.add_argument(
        "--report-only",
        action="store_true",
        help="Run nothing, and show the cells that have finished.",
    )


def run(arguments: Namespace) -> None:
    path, folder = Path(arguments.file).expanduser(), Path(arguments.output_dir).expanduser()
    overrides = {
        command: {name: value for name in names if (value := getattr(arguments, name)) is not None}
        for command, names in _OVERRIDES.items()
    }
    plan = make_plan(read_yaml(path), path, folder, overrides)
    check_outputs(folder, _output_names(plan, path).values())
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
                job = parse_job(command, values, path)
                jobs[job.output_dir] = command, job
                read = build(DataSource, job), *map(vars(job).get, ("split", "scorer", "validation_data"))
                if read not in checked:
                    command.check(job)
                    checked.append(read)
    return list(jobs.values())


def parse_job(command: ModuleType, values: Arguments, path: Path) -> Namespace:
    parser = Parser(prog=f"softcot {command.__name__.rpartition('.')[2]}")
    command.add_arguments(parser)
    return parser.parse_values(values, path)


def _output_names(plan: Plan, path: Path) -> dict[str, str]:
    """Named after the sweep's file, so that sweeps can share a folder and the cells that they have in common."""
    plots = {axis: f"{path.stem}-{axis.replace('_', '-')}.png" for axis in plotted_axes(plan.cells, plan.num_chains)}
    return {"table": f"{path.stem}.md", "figures": f"{path.stem}.json", **plots}


def _report(plan: Plan, path: Path, folder: Path) -> None:
    points = measure(plan)
    if not points:
        raise ValueError(f"{folder} has no finished cell of {path}.")
    notes = legend(points)
    if left := len(plan.cells) - len(points) // len(plan.num_chains):
        notes += f" {left} of {len(plan.cells)} cells are unfinished, and left out."
    print(f"\n{aligned(table(points))}\n\n{textwrap.fill(notes, 100)}")

    names, plots = _output_names(plan, path), draw_curves(points)
    written = [names[key] for key in ("table", "figures", *plots)]
    check_outputs(folder, written)  # again, because the cells may have taken days
    figures = {"written_by": "softcot sweep", "backbone": plan.backbone, "points": list(map(asdict, points))}
    write_json(folder / names["figures"], figures)
    write_atomically(folder / names["table"], f"{markdown_table(table(points))}\n\n{notes}\n\n{MARKDOWN_MARK}\n")
    for axis, image in plots.items():
        write_atomically(folder / names[axis], image)
    print(f"\nWrote {', '.join(written)} in {folder}.", file=sys.stderr)
