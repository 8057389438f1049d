"""Running a subcommand, with one line for each warning and for an error."""

import io
import os
import sys
import warnings
from types import ModuleType
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from huggingface_hub.utils import enable_progress_bars
from tqdm.auto import tqdm
from transformers.utils import logging

from .parser import Parser


def run_command(command: ModuleType, name: str, description: str, argv: list[str]) -> None:
    parser = Parser(prog=f"softcot {name}", description=description)
    command.add_arguments(parser)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a reply may hold characters that the terminal lacks
    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        logging.disable_progress_bar()  # a bar for every model loaded and every file saved
        enable_progress_bars()  # downloads keep theirs
    shown: set[str] = set()

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        if (text := str(message)) not in shown:  # a file is read once to check it, and again to use it
            shown.add(text)
            tqdm.write(f"warning: {text}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            command.run(parser.parse_with_config(argv))
    except KeyboardInterrupt:
        parser.exit(130, "Stopped. The same command goes on from what was saved.\n")
    except (ValueError, OSError, ImportError, MemoryError, StrictDataclassError) as error:
        if os.environ.get("SOFTCOT_DEBUG"):
            raise
        parser.error(str(error) or "Out of memory.", status=1)
