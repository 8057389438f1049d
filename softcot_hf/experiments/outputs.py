"""The tables, Markdown, plots and files of `report`, `sweep`, `compare` and `eval --breakdown`.

Each file carries a signature, which tells it from a user's own file of the same name.
"""

import io
import os
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image

from ..checkpoints.card import markdown_text
from ..evaluation.scale import Scale
from ..utils.storage import write_atomically, write_json
from ..utils.terminal import aligned, wrapped

Table = Sequence[Sequence[str]]  # the header, and then the rows
Block = Table | str  # a part of a document. A plain string is a paragraph

_PANELS_PER_ROW, _MARKERS = 3, "os^Dv*P<X"
_PNG_SIGNATURE, _MARKDOWN_SIGNATURE = "softcot", "<!-- Written by softcot {}. -->"
_BYTES_AT_EACH_END = 4096  # of a text file, in which its signature is looked for


class Heading(str):
    """The title of a document's section."""


class Commands(str):
    """Lines to type, which are neither wrapped nor escaped."""


class Point(NamedTuple):
    """A figure in a plot. The points of one series are joined by a line."""

    series: str
    x: float | str | None  # text is a category, and None is a level across the whole panel
    y: Any  # a point with None is left out
    interval: Sequence[float] | None = None
    panel: str = ""


def table_of(rows: Sequence[Mapping[str, str]]) -> Table:
    """The table of rows that are given by column. Columns that would be empty are left out."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    return [columns, *([row[name] for name in columns] for row in rows)]


def as_text(blocks: Iterable[Block]) -> str:
    """A document for a terminal."""
    return "\n\n".join(map(_text, blocks))


def _text(block: Block) -> str:
    if isinstance(block, Commands):
        return textwrap.indent(block, "  ")
    return wrapped(block) if isinstance(block, str) else aligned(block)


def as_markdown(blocks: Iterable[Block]) -> str:
    """A document in Markdown, in which users' text stays text."""
    return "\n\n".join(map(_markdown, blocks))


def _markdown(block: Block) -> str:
    if isinstance(block, Commands):
        return textwrap.indent(block, "    ")
    if isinstance(block, str):
        return f"### {markdown_text(block)}" if isinstance(block, Heading) else markdown_text(block)
    header, *rows = ("| " + " | ".join(map(markdown_text, row)) + " |" for row in block)
    return "\n".join([header, "|---" * len(block[0]) + "|", *rows])


@rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})  # a name may hold a $
def plot(points: Sequence[Point], x_label: str, scale: Scale, y_label: str = "{}, with a 95% interval") -> bytes:
    """The points as a PNG, in their panels. A series looks the same in each. `y_label` may hold the scale's title."""
    panels, series = (list(dict.fromkeys(getattr(point, key) for point in points)) for key in ("panel", "series"))
    columns, rows = min(_PANELS_PER_ROW, len(panels)), ceil(len(panels) / _PANELS_PER_ROW)
    figure, key = Figure((5.6 * columns + 2, 4.2 * rows), dpi=120, layout="constrained"), dict[str, Any]()
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number, sharey=next(iter(figure.axes), None))
        axes.set(title=textwrap.fill(panel, 50), xlabel=x_label, ylabel=y_label.format(scale.title))
        key |= _draw(axes, [point for point in points if point.panel == panel and point.y is not None], series)
        if scale.in_percent:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(key.values(), list(key), frameon=False, loc="outside right upper")
    figure.savefig(image := io.BytesIO(), format="png", metadata={"Software": _PNG_SIGNATURE})
    return image.getvalue()


def _draw(axes: Axes, points: Sequence[Point], series: list[str]) -> dict[str, Any]:
    """Draw one panel, and return each series' line."""
    categories, lines = list(dict.fromkeys(point.x for point in points if isinstance(point.x, str))), {}
    for name in dict.fromkeys(point.series for point in points):
        line, number = [point for point in points if point.series == name], series.index(name)
        colour, (lows, highs) = f"C{number}", zip(*(own.interval or (own.y, own.y) for own in line), strict=True)
        if line[0].x is None:
            lines[name] = axes.axhline(line[0].y, linestyle="--", color=colour)
            axes.axhspan(lows[0], highs[0], alpha=0.1, linewidth=0, color=colour)
            continue
        shift = 0.2 * ((number + 0.5) / len(series) - 0.5)  # or the intervals of a category would hide one another
        places: list[Any] = [categories.index(own.x) + shift if isinstance(own.x, str) else own.x for own in line]
        (lines[name],) = axes.plot(places, [own.y for own in line], f"{_MARKERS[number % len(_MARKERS)]}-{colour}")
        axes.vlines(places, lows, highs, linewidth=1, color=colour)
    if categories:
        axes.set_xticks(range(len(categories)), categories, rotation=20 if len("".join(categories)) > 40 else 0)
    axes.set(xlim=(-0.5, len(categories) - 0.5) if categories else (0, None))
    return lines


def write_results(
    command: str, folder: Path, name: str, blocks: Sequence[Block], figures: dict[str, Any], plots: dict[str, bytes]
) -> None:
    """Write the document as NAME.md, the figures as NAME.json, and the plots, which the document shows."""
    images = [f"![The plot](<{file}>)" for file in plots]
    markdown = "\n\n".join([as_markdown(blocks), *images, _MARKDOWN_SIGNATURE.format(command)]) + "\n"
    write_outputs(command, folder, {f"{name}.md": markdown, f"{name}.json": figures, **plots})


def write_outputs(command: str, folder: Path, files: Mapping[str, bytes | str | dict[str, Any]]) -> None:
    """Write the files by name, unless one would replace a user's own. A dict is written as JSON, with the signature."""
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
        if os.path.lexists(path) and not (path.is_file() and _has_signature(path, command)):
            raise FileExistsError(
                f"{path} would be replaced, and it is damaged or is not an earlier output of this command. Move it, or "
                "choose another --output-dir."
            )


def _has_signature(path: Path, command: str) -> bool:
    if path.suffix == ".png":
        try:
            with Image.open(path, formats=["PNG"]) as image:
                return image.info.get("Software") == _PNG_SIGNATURE
        except (OSError, ValueError, Image.DecompressionBombError):
            return False
    # Both ends must be ours, because a table with the user's notes above or below it is theirs.
    start, end = {
        ".html": (rf'(?s)<!doctype html>.*<meta name="generator" content="softcot {command}">', "</html>"),
        ".json": (rf'\{{\s+("format_version": \d+,\s+"written_by"|"user"): "softcot {command}"', "}"),
        ".md": (r"\| (task \| )?method \|", _MARKDOWN_SIGNATURE.format(command)),
    }[path.suffix]
    with path.open("rb") as file:
        head = file.read(_BYTES_AT_EACH_END).decode(errors="replace")
        file.seek(max(0, path.stat().st_size - _BYTES_AT_EACH_END))
        tail = file.read().decode(errors="replace")
    return bool(re.match(start, head)) and tail.rstrip().endswith(end)
