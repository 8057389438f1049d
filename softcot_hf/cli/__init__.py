"""The `softcot` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from huggingface_hub.utils import enable_progress_bars
from tqdm.auto import tqdm
from transformers.utils import logging

from .. import __version__
from .parser import Parser

COMMANDS = {
    "demo": "Train a small projector and test it, in minutes on a CPU.",
    "train": "Train a projector, or a rival method, on questions and answers.",
    "ask": "Answer one question.",
    "eval": "Compare a projector with baselines and controls.",
    "sweep": "Train and evaluate a grid of settings, and give its table and plots.",
    "report": "Turn result folders into tables, plots and a page.",
    "inspect": "Show the tokens nearest to each thought, and how much the thoughts vary.",
    "convert": "Turn a projection.bin from the authors' code into a model folder.",
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    top = Parser(prog="softcot", description="Soft thoughts from a small assistant for a frozen LLM.")
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", required=True)
    for name, description in COMMANDS.items():
        commands.add_parser(name, help=description)
    name = top.parse_args(argv[:1]).command

    parser = Parser(prog=f"softcot {name}", description=COMMANDS[name])
    command = import_module(f"{__name__}.{name}")
    command.add_arguments(parser)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a reply may hold characters that the terminal lacks
    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        logging.disable_progress_bar()  # a bar for every model loaded and every file saved
        enable_progress_bars()  # downloads keep theirs
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            command.run(parser.parse_with_config(argv[1:]))
    except KeyboardInterrupt:
        parser.exit(130, "Stopped. The same command goes on from what was saved.\n")
    except (ValueError, OSError, ImportError, StrictDataclassError) as error:
        if os.environ.get("SOFTCOT_DEBUG"):
            raise
        parser.error(str(error), status=1)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)
