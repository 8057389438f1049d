"""`softcot report`"""

import sys
from argparse import Namespace
from pathlib import Path

from ..checkpoint.weights import read_weights, weights_fingerprint
from ..model_card import write_results
from ..report.page import render_page
from ..report.plots import draw_plots
from ..report.runs import Run, load_runs
from ..report.tables import as_markdown, as_text
from .parser import Parser

_FORMATS = {"text": as_text, "markdown": as_markdown}


def add_arguments(parser: Parser) -> None:
    parser.add_positional("dirs", nargs="+", help="Result folders, or folders of them.")
    parser.add_argument("--format", choices=list(_FORMATS), default="text", help="Of the tables that are printed.")
    parser.add_argument("--output-dir", "--output_dir", help="For the plots and the page. Unless told, the first DIR.")
    parser.add_argument("--card", metavar="MODEL", help="A model folder whose card gets these results.")
    parser.add_argument("--max-questions", type=int, default=50, help="Wins, and losses, shown for each method.")


def run(arguments: Namespace) -> None:
    if arguments.max_questions < 0:
        raise ValueError("--max-questions must be at least 0.")
    runs = load_runs(arguments.dirs)
    if arguments.card:
        _add_to_card(Path(arguments.card).expanduser(), runs)
    print(_FORMATS[arguments.format](runs))

    folder = Path(arguments.output_dir or arguments.dirs[0]).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    plots = draw_plots(runs)
    for name, image in plots.items():
        (folder / f"{name}.png").write_bytes(image)
    page = folder / "report.html"
    page.write_text(render_page(runs, plots, arguments.max_questions), encoding="utf-8", errors="replace")
    print(f"\nWrote {page}, with {' and '.join(f'{name}.png' for name in plots)} beside it.", file=sys.stderr)


def _add_to_card(model: Path, runs: list[Run]) -> None:
    if not model.is_dir():
        raise NotADirectoryError(f"--card takes a model folder on this machine, and {model} is not one.")
    fingerprint = weights_fingerprint(read_weights(model, {}))
    for run in runs:
        measured = [run.settings.get("projector"), *(own["weights"] for own in run.settings.get("rivals", {}).values())]
        if any(measured) and fingerprint not in measured:
            raise ValueError(f"{run.folder.path} was measured on another projector than the one in {model}.")
    write_results(model, fingerprint, as_markdown(runs))
