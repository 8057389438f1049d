"""`softcot report`"""

import sys
from argparse import Namespace
from pathlib import Path

from ..checkpoints.card import write_results
from ..checkpoints.weights import read_weights, weights_fingerprint
from ..experiments.outputs import check_outputs
from ..experiments.page import render_page
from ..experiments.plots import draw_plots
from ..experiments.runs import Pair, Run, load_runs, pair_folders
from ..experiments.tables import as_markdown, as_text
from ..results import write_atomically
from .parser import Parser

_FORMATS = {"text": as_text, "markdown": as_markdown}


def add_arguments(parser: Parser) -> None:
    parser.add_positional("dirs", nargs="+", help="Result folders, or folders that hold them.")
    parser.add_argument(
        "--format", choices=list(_FORMATS), default="text", help="Format of the printed tables. Default: text."
    )
    parser.add_argument("--output-dir", help="Folder for the plots and the page. Default: the first folder given.")
    parser.add_argument("--card", metavar="MODEL", help="Add the tables to the model card in this folder.")
    parser.add_argument(
        "--max-questions",
        type=int,
        default=50,
        help="How many won and lost questions the page shows for each method. Default: 50.",
    )


def run(arguments: Namespace) -> None:
    if arguments.max_questions < 0:
        raise ValueError("--max-questions must be at least 0.")
    runs = load_runs(arguments.dirs)
    folder = Path(arguments.output_dir or arguments.dirs[0]).expanduser()
    plots, pairs = draw_plots(runs), pair_folders(runs)
    images = {f"{name}.png": image for name, image in plots.items()}
    check_outputs(folder, ["report.html", *images])
    if arguments.card:
        _add_to_card(Path(arguments.card).expanduser(), runs, pairs)
    print(_FORMATS[arguments.format](runs, pairs))

    folder.mkdir(parents=True, exist_ok=True)
    for name, image in images.items():
        write_atomically(folder / name, image)
    write_atomically(folder / "report.html", render_page(runs, plots, arguments.max_questions, pairs))
    print(f"\nWrote {folder / 'report.html'}, with {' and '.join(images)} beside it.", file=sys.stderr)


def _add_to_card(model: Path, runs: list[Run], pairs: list[Pair]) -> None:
    if not model.is_dir():
        raise NotADirectoryError(f"--card takes a model folder on this machine, and {model} is not one.")
    fingerprint = weights_fingerprint(read_weights(model, {}))
    for run in runs:
        measured = [run.settings.get("projector"), *(own["weights"] for own in run.settings.get("rivals", {}).values())]
        if any(measured) and fingerprint not in measured:
            raise ValueError(f"{run.folder.path} was measured on another projector than the one in {model}.")
    write_results(model, fingerprint, as_markdown(runs, pairs))
