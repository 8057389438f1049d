"""One HTML page that needs no other file and runs no script."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..evaluation.summary import question_key, score_of
from ..evaluation.verdict import BASELINE
from ..results import Sample
from .runs import Pair, Run, conclusions, details_of, warnings_of
from .tables import PAIRS_LEGEND, PAIRS_TITLE, legend, overview, pairs_table, run_tables


def render_page(runs: Sequence[Run], plots: dict[str, bytes], max_questions: int, pairs: Sequence[Pair] = ()) -> str:
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    return environment.get_template("page.html").render(
        conclusions=conclusions(runs, pairs),
        warnings=warnings_of(runs, pairs),
        between=pairs and {"title": PAIRS_TITLE, "rows": pairs_table(pairs), "legend": PAIRS_LEGEND},
        overview=overview(runs),
        legend=legend(runs),
        plots={name: base64.b64encode(image).decode() for name, image in plots.items()},
        sections=[(run, run_tables(run), details_of(run), _changes(run, max_questions)) for run in runs],
    )


def _changes(run: Run, max_questions: int) -> list[dict[str, Any]]:
    """For each method, the questions that it won and lost against zero-shot, in a seed that shows it."""
    # method -> question -> (seed, id) -> score. A repeated question has several ids.
    scores: dict[str, dict[str, dict[tuple[int, str], float]]] = defaultdict(lambda: defaultdict(dict))
    for sample in run.folder.samples():
        scores[sample["method"]][question_key(sample)][sample["seed"], sample["id"]] = score_of(sample)

    groups = []
    for name in run.summary["methods"]:
        for outcome, sign in (("won", 1), ("lost", -1)) if name != BASELINE else ():
            found = []
            for key, own in scores[name].items():
                base = scores[BASELINE].get(key, {})
                gains = {place: sign * (own[place] - base[place]) for place in sorted(own.keys() & base.keys())}
                if {seed for seed, _ in gains} >= set(run.settings["seeds"]) and round(fmean(gains.values()), 12) > 0:
                    found.append(max(gains, key=gains.__getitem__))
            if found:
                found.sort(key=lambda place: (len(place[1]), place[1]))  # ids are mostly numbers
                groups.append((name, outcome, len(found), found[:max_questions]))

    # A second pass, so that only the chains to be shown are held in memory.
    wanted = {(method, *place) for name, _, _, shown in groups for place in shown for method in (name, BASELINE)}
    samples: dict[tuple[str, int, str], Sample] = {
        place: sample | {"score": score_of(sample)}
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
