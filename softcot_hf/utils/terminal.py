"""Messages, paragraphs and tables for a terminal."""

import sys
import textwrap
from collections.abc import Sequence
from typing import TextIO

from tqdm.auto import tqdm

from .processes import process_state

_LINE_WIDTH = 100


def say(text: str, file: TextIO | None = None) -> None:
    """Print above any progress bar, and only once under a launcher."""
    if process_state().is_local_main_process:
        tqdm.write(text, file)
        sys.stdout.flush()


def wrapped(text: str) -> str:
    """A paragraph in lines, in which no flag or path is broken."""
    return textwrap.fill(text, _LINE_WIDTH, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table in columns. A label may hold a line break or a terminal's escape code, so those are blanked."""
    table = [["".join(c if c.isprintable() else " " for c in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
