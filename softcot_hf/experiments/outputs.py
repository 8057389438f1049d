"""The tables, plots and files that `report`, `sweep` and `compare` have in common.

Each file carries a mark, which tells it from a user's own file of the same name.
"""

import io
import os
import re
import textwrap
from collections.abc import Iterable, Mapping
from math import ceil
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from ..checkpoints.card import markdown_text
from ..evaluation.scale import Scale
from ..utils.storage import write_atomically, write_json

Table = list[list[str]]  # the header, and then the rows

BLUE, GREY, ORANGE = "#0072b2", "#7d7d7d", "#d55e00"
LINE_WIDTH = 100
_PANELS_PER_ROW = 3
_PNG_MARK = "softcot"
_MARKDOWN_MARK = "<!-- Written by softcot {}. -->"
_BYTES_AT_EACH_END = 4096  # of a text file, in which its mark is looked for


def arrow(comparison: Mapping[str, Any] | None) -> str:
    """The sign that follows a figure whose paired test detects a difference."""
    return {"better": " ↑", "worse": " ↓"}.get(comparison["verdict"], "") if comparison else ""


def difference_cell(comparison: dict[str, Any]) -> str:
    """A paired difference in percentage points, with its interval and its arrow."""
    return f"{Scale().gap(comparison['difference'])} ({Scale().gap_interval(comparison)}){arrow(comparison)}"


def score_cell(mean: float, interval: tuple[float, float]) -> str:
    """A mean score and its interval, in per cent."""
    return f"{100 * mean:.1f} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"


def measure_name(measures: Iterable[str]) -> str:
    """What to call figures of which some may be accuracies, and some those of a metric or a user's function."""
    return " or ".join(sorted(set(measures)))


def capitalised(measure: str) -> str:
    """A measure's name at the start of a sentence. A name such as chrF keeps its spelling."""
    return measure.capitalize() if measure.islower() else measure


def text_table(table: Table) -> str:
    """The table in aligned columns. A label may hold a line break or a terminal's escape code, so those are blanked."""
    table = [["".join(c if c.isprintable() else " " for c in cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def markdown_table(table: Table) -> str:
    header, *rows = ("| " + " | ".join(map(markdown_text, row)) + " |" for row in table)
    return "\n".join([header, "|---" * len(table[0]) + "|", *rows])


def markdown_file(command: str, table: Table, paragraphs: Iterable[str]) -> str:
    """The content of a command's Markdown file: its table, the paragraphs, and its mark."""
    return "\n\n".join([markdown_table(table), *paragraphs, _MARKDOWN_MARK.format(command)]) + "\n"


def wrapped(lines: Iterable[str]) -> str:
    """Wrap each line for a terminal, without breaking a flag or a path."""
    options: dict[str, Any] = {"subsequent_indent": "  ", "break_on_hyphens": False, "break_long_words": False}
    return "\n".join(textwrap.fill(line, LINE_WIDTH, **options) for line in lines)


def make_panels(count: int, width: float, height: float, share_x: bool = False) -> tuple[Figure, list[Axes]]:
    """A figure with `count` panels in rows. `width` and `height` are those of one panel, in inches."""
    columns, rows = min(_PANELS_PER_ROW, count), ceil(count / _PANELS_PER_ROW)
    figure = Figure((width * columns, height * rows), dpi=120, layout="constrained")
    panels: list[Axes] = []
    for number in range(1, count + 1):
        panels.append(figure.add_subplot(rows, columns, number, sharex=panels[0] if panels and share_x else None))
        panels[-1].spines[["top", "right"]].set_visible(False)
    return figure, panels


def as_png(figure: Figure) -> bytes:
    figure.savefig(image := io.BytesIO(), format="png", metadata={"Software": _PNG_MARK})
    return image.getvalue()


def write_outputs(command: str, folder: Path, files: Mapping[str, bytes | str | dict[str, Any]]) -> None:
    """Write the files by name, unless one would replace a user's own. A dict is written as JSON, with the mark."""
    check_outputs(command, folder, files)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if isinstance(content, dict):
            write_json(folder / name, {"written_by": f"softcot {command}"} | content)
        else:
            write_atomically(folder / name, content)


def check_outputs(command: str, folder: Path, names: Iterable[str]) -> None:
    """Raise an `OSError` if writing these files would replace one that `softcot COMMAND` did not write."""
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file. The output needs a folder.")
    for path in (folder / name for name in names):
        if os.path.lexists(path) and not (path.is_file() and _has_mark(path, command)):
            raise FileExistsError(
                f"{path} would be replaced, and it is not an earlier output of this command. Move it, or choose "
                "another --output-dir."
            )


def _has_mark(path: Path, command: str) -> bool:
    if path.suffix == ".png":
        try:
            with Image.open(path, formats=["PNG"]) as image:
                return image.info.get("Software") == _PNG_MARK
        except (OSError, ValueError, Image.DecompressionBombError):
            return False
    # Both ends must be ours, because a table with the user's notes above or below it is theirs.
    start, end = {
        ".html": (rf'(?s)<!doctype html>.*<meta name="generator" content="softcot {command}">', "</html>"),
        ".json": (rf'\{{\s+("format_version": \d+,\s+"written_by"|"user"): "softcot {command}"', "}"),
        ".md": (r"\| (task \| )?method \|", _MARKDOWN_MARK.format(command)),
    }[path.suffix]
    with path.open("rb") as file:
        head = file.read(_BYTES_AT_EACH_END).decode(errors="replace")
        file.seek(max(0, path.stat().st_size - _BYTES_AT_EACH_END))
        tail = file.read().decode(errors="replace")
    return bool(re.match(start, head)) and tail.rstrip().endswith(end)
