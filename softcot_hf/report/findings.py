"""What a report leads with: its conclusions, and each warning once."""

from collections import defaultdict
from collections.abc import Sequence

from ..evaluation.verdict import WARNING, difference_text, listed
from .pairs import Pair
from .runs import Run, folder_names


def conclusions(runs: Sequence[Run], pairs: Sequence[Pair] = ()) -> list[str]:
    """Of the leading pair between folders, and of each run."""
    lines = [difference_text(pair.first, pair.second, pair.comparison) for pair in pairs[:1]]
    titles = [run.title for run in runs]
    for run, folder in zip(runs, folder_names(runs), strict=True):
        if pairs and not any(figures["against"] for figures in run.summary["methods"].values()):
            continue  # it has no comparison but those with other folders
        title = run.title if titles.count(run.title) == 1 else f"{run.title} ({folder})"
        lines.append(f"On {title}: " * (len(runs) > 1) + run.summary["conclusion"])
    return lines


def warnings_of(runs: Sequence[Run], pairs: Sequence[Pair] = ()) -> list[str]:
    """One that does not hold for every run names the folders that it holds for."""
    folders = defaultdict(list)
    for run, folder in zip(runs, folder_names(runs), strict=True):
        for line in run.summary["verdict"]:
            if line.startswith(WARNING):
                folders[line].append(folder)
    lines = [line + f" (In {listed(names)}.)" * (len(names) < len(runs)) for line, names in folders.items()]
    if unlike := [pair for pair in pairs if pair.differences]:
        settings = listed(dict.fromkeys(name for pair in unlike for name in pair.differences))
        between = "; ".join(f"{pair.first} and {pair.second}" for pair in unlike)
        lines.append(f"{WARNING}these had different {settings}, which could explain a gap between them: {between}.")
    return lines


def details_of(run: Run) -> list[str]:
    return [line for line in run.summary["verdict"] if not line.startswith(WARNING)]
