"""Telling the files that `report`, `sweep` and `compare` wrote from a user's own files of the same name.

Each output carries a mark. The first release wrote none, so its outputs are known by their form.
"""

import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

MARKDOWN_MARK = "<!-- Written by softcot sweep. -->"
COMPARISON_MARK = "<!-- Written by softcot compare. -->"

_SOFTWARE = "softcot"
_ENDS = 4096  # bytes that are read from each end of a text file
# By suffix, how a file starts and how it ends. A table with the user's notes below it is theirs.
_TEXT_FORMS = {
    ".html": (
        r'(?s)<!doctype html>.*(<meta name="generator" content="softcot report">|'
        r"<title>SoftCoT report</title>.*<h1>Did it help\?</h1>)",
        r"</html>",
    ),
    ".json": (r'\{\s+"format_version": \d+,\s+("written_by": "softcot sweep"|"backbone": ".*",\s+"points": \[)', r"\}"),
    ".md": (
        r"\| task \| method \|",
        rf"{re.escape(MARKDOWN_MARK)}|mark one that the test detects\.( \d+ of \d+ cells .* left out\.)?",
    ),
}
# By name, for the files of `compare`.
COMPARISON_FORMS = {
    **dict.fromkeys(
        ["plan.json", "compare.json"], (r'\{\s+"format_version": \d+,\s+"written_by": "softcot compare"', r"\}")
    ),
    "request.json": (r'\{\s+"user": "softcot compare"', r"\}"),
    "compare.md": (r"\| method \|", re.escape(COMPARISON_MARK)),
}
_UNMARKED_PLOT_WIDTHS = {130: (572, 1014, 1456), 110: (704, 1408, 2112)}  # by dots per inch, for 1 to 3 panels across


def png(figure: Figure) -> bytes:
    """The figure as a PNG that carries the mark."""
    figure.savefig(image := io.BytesIO(), format="png", metadata={"Software": _SOFTWARE})
    return image.getvalue()


def check_outputs(folder: Path, names: Iterable[str], forms: Mapping[str, tuple[str, str]] = _TEXT_FORMS) -> None:
    """Raise an `OSError` if writing these files would replace one that softcot did not write."""
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file. The output needs a folder.")
    for path in (folder / name for name in names):
        form = forms.get(path.name) or forms.get(path.suffix)
        if os.path.lexists(path) and not (path.is_file() and (_has_form(path, *form) if form else _is_our_plot(path))):
            raise FileExistsError(
                f"{path} would be replaced, and it is not an earlier output of this command. Move it, or choose "
                "another --output-dir."
            )


def _has_form(path: Path, start: str, end: str) -> bool:
    with path.open("rb") as file:
        head = file.read(_ENDS).decode(errors="replace")
        file.seek(max(0, path.stat().st_size - _ENDS))
        tail = file.read().decode(errors="replace")
    return bool(re.match(start, head) and re.search(rf"({end})\s*\Z", tail))


def _is_our_plot(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            software, (dpi, _), width = image.info.get("Software", ""), image.info.get("dpi", (0, 0)), image.width
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    unmarked = software.startswith("Matplotlib") and width in _UNMARKED_PLOT_WIDTHS.get(round(dpi), ())
    return software == _SOFTWARE or unmarked
