"""One HTML page that needs no other file and runs no script."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..evaluation.verdict import BASELINE
from ..results import Sample
from .runs import Run
from .tables import LEGEND, details, overview


def render_page(runs: Sequence[Run], plots: dict[str, bytes], max_questions: int) -> str:
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    return environment.get_template("page.html").render(
        overview=overview(runs),
        legend=LEGEND,
        plots={name: base64.b64encode(image).decode() for name, image in plots.items()},
        sections=[(run, details(run), _changes(run, max_questions)) for run in runs],
    )


def _changes(run: Run, max_questions: int) -> list[dict[str, Any]]:
    """For each method, the questions that it won and lost against zero-shot, in a seed that shows it."""
    right: dict[str, dict[str, dict[int, bool]]] = defaultdict(lambda: defaultdict(dict))  # method, question, seed
    for sample in run.folder.samples():
        right[sample["method"]][sample["id"]][sample["seed"]] = sample["correct"]

    groups = []
    for name in run.summary["methods"]:
        for outcome, sign in (("won", 1), ("lost", -1)) if name != BASELINE else ():
            found = []
            for key, own in sorted(right[name].items(), key=lambda item: (len(item[0]), item[0])):
                base = right[BASELINE].get(key, {})
                if len(own) == len(base) == len(run.settings["seeds"]):
                    gains = {seed: sign * (own[seed] - base[seed]) for seed in sorted(own)}
                    if sum(gains.values()) > 0:
                        found.append((max(gains, key=gains.__getitem__), key))
            if found:
                groups.append((name, outcome, len(found), found[:max_questions]))

    # A second pass, so that only the chains to be shown are held in memory.
    wanted = {(method, *place) for name, _, _, shown in groups for place in shown for method in (name, BASELINE)}
    samples: dict[tuple[str, int, str], Sample] = {
        place: sample
        for sample in run.folder.samples()
        if (place := (sample["method"], sample["seed"], sample["id"])) in wanted
    }
    return [
        {
            "method": name,
            "outcome": outcome,
            "count": count,
            "pairs": [(samples[BASELINE, *place], samples[name, *place]) for place in shown],
        }
        for name, outcome, count, shown in groups
    ]
