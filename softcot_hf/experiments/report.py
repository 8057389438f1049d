"""`softcot report`: result folders as text, as Markdown, and as a page with plots."""

import base64
import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..checkpoints.card import write_results
from ..checkpoints.model_folder import read_weights, weights_fingerprint
from ..data.splits import row_key
from ..evaluation.baselines import ALL_METHODS
from ..evaluation.scale import Scale, arrow
from ..evaluation.summary import counted_score
from ..evaluation.verdict import BASELINE, WARNING, difference_text, p_text
from . import outputs
from .measurements import folder_warnings, prompt_warnings
from .outputs import Block, Heading, Point, Table, table_of
from .report_folders import Evaluation, load_evaluations, pair_folders

PAGE_NAME = "report.html"
_PAIRS_LEGEND = (
    "Methods of different folders, paired on the questions that both answered, and corrected for all such pairs. Where "
    "those are many, only the best method's are shown."
)
_MAX_CONFUSIONS = 5  # for each method
_EXTRA_FIGURES = {"macro_f1": "macro-F1", "field_f1": "field F1", "exact_match": "exact match"}


class Report:
    """What result folders show, each by itself and against the others. A path may also be a folder of them."""

    def __init__(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        self.evaluations = evaluations = load_evaluations(paths)
        pairs, self.scale = pair_folders(evaluations), Scale.of(*(own.summary for own in evaluations))
        self.warnings = folder_warnings((own.name, own.summary) for own in evaluations) + prompt_warnings(pairs)
        found = [(own.first.name, own.second.name, own.comparison or {}) for own in pairs]
        self.conclusions, titles = [difference_text(*own) for own in found[:1]], [own.title for own in evaluations]
        for own in evaluations:
            title = own.title if titles.count(own.title) == 1 else f"{own.title} ({own.name})"
            if not pairs or any(figures["against"] for figures in own.methods.values()):
                self.conclusions.append(f"On {title}: " * (len(evaluations) > 1) + own.summary["conclusion"])
        legend = (
            f"{self.scale.title}, as mean ± sd where there are several seeds. ↑ and ↓ show a difference from zero-shot "
            "that the paired test detects, corrected for the comparisons in its own run. ? shows an unfinished run."
        )
        self.overview: list[Block] = [_overview(evaluations, self.scale), legend]
        self.between: list[Block] = []
        if pairs:
            self.between = [Heading("Between folders"), table_of([_pair_row(*own) for own in found]), _PAIRS_LEGEND]

    def as_text(self, brief: bool = False) -> str:
        """`brief` leaves out the table of methods by tasks, which says nothing more of one folder."""
        overview = [] if brief else self.overview
        return outputs.as_text([*self.conclusions, *self.warnings, *overview, *self._details()])

    def as_markdown(self) -> str:
        return outputs.as_markdown([*self.overview, *self.conclusions, *self.warnings, *self._details()])

    def _details(self) -> list[Block]:
        return [*self.between, *(block for own in self.evaluations for block in _section(own))]

    def write(self, folder: Path, max_questions: int, card: Path | None = None) -> list[str]:
        """Write the plots, and one HTML page that needs no other file and runs no script.

        The page shows `max_questions` won and lost ones for each method. The tables are also added to the card in the
        model folder `card`. Returns the names of the plots' files.
        """
        scores, differences = [], []
        for own in self.evaluations:
            for name, figures in own.methods.items():
                mean, sd = figures["accuracy"], figures["accuracy_sd"]
                scores.append(Point(name, name, mean, sd and (mean - sd, mean + sd), own.title))
                if found := figures["against"].get(BASELINE):
                    level = Point(BASELINE, None, 0, None, own.title)
                    differences += [level, Point(name, name, found["difference"], found["interval"], own.title)]
        plots = {"accuracy.png": outputs.plot(scores, "", self.scale, "{} (± sd over seeds)")}
        if differences:
            plots["difference.png"] = outputs.plot(differences, "", self.scale, "Lead over zero-shot (95% interval)")
        environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
        environment.tests["heading"] = lambda block: isinstance(block, Heading)
        page = environment.get_template("page.html").render(
            report=self,
            plots={name: base64.b64encode(image).decode() for name, image in plots.items()},
            sections=[(own, _section(own), _changes(own, max_questions)) for own in self.evaluations],
        )
        if card:
            outputs.check_outputs("report", folder, [PAGE_NAME, *plots])  # before the card is changed
            self._add_to_card(card)
        outputs.write_outputs("report", folder, {**plots, PAGE_NAME: page})
        return list(plots)

    def _add_to_card(self, model: Path) -> None:
        if not model.is_dir():
            raise NotADirectoryError(f"--card takes a model folder on this machine, and {model} is not one.")
        fingerprint = weights_fingerprint(read_weights(model, {}))
        for own in self.evaluations:
            measured = [own.settings.get("projector"), *(other["weights"] for other in own.settings["rivals"].values())]
            if any(measured) and fingerprint not in measured:
                raise ValueError(f"{own.folder.path} was measured on another projector than the one in {model}.")
        write_results(model, fingerprint, self.as_markdown())


def _mean_text(figures: dict[str, Any], scale: Scale) -> str:
    sd = figures["accuracy_sd"]
    return scale.number(figures["accuracy"]) + ("" if sd is None else f" ± {scale.number(sd)}")


def _overview(evaluations: Sequence[Evaluation], scale: Scale) -> Table:
    """The paper's table: methods by tasks."""
    measures = {own.column: own.summary["measure"] for own in evaluations}
    is_mixed = len(set(measures.values())) > 1
    cells: dict[str, dict[str, tuple[float | None, str]]] = {}
    for own in sorted(evaluations, key=lambda own: own.settings["num_chains"]):
        for name in ALL_METHODS:
            row = cells.setdefault(name + own.suffix, {})
            if figures := own.methods.get(name):
                text = _mean_text(figures, scale) + arrow(figures["against"].get(BASELINE))
                row[own.column] = figures["accuracy"], text + " ?" * (figures["questions"] < own.settings["questions"])
    table = [["method", *(f"{column}, {measures[column]}" if is_mixed else column for column in measures), "mean"]]
    for label, row in ((label, row) for label, row in cells.items() if row):
        means = [mean for mean, _ in row.values() if mean is not None]
        overall = scale.number(fmean(means)) if len(means) == len(measures) else ""
        table.append([label, *(row[column][1] if column in row else "" for column in measures), overall])
    return [row[:-1] for row in table] if is_mixed or len(measures) == 1 else table


def _section(evaluation: Evaluation) -> list[Block]:
    """One folder's figures, for labels its commonest confusions, and its verdict without the warnings."""
    scale, rows, confusions = Scale.of(evaluation.summary), [], []
    for name, figures in evaluation.methods.items():
        row = {"method": name, scale.measure: _mean_text(figures, scale)}
        row |= {title: Scale().number(figures[key]) if key in figures else "" for key, title in _EXTRA_FIGURES.items()}
        row |= _test_cells(figures["against"].get(BASELINE))
        row |= {key: f"{figures[key]:.1%}" for key in ("truncated", "unparsed")}
        rows.append(row | {"tokens": f"{figures['tokens_per_answer']:.0f}", "seconds": f"{figures['seconds']:.1f}"})
        for gold, answer, count in figures.get("confusions", ())[:_MAX_CONFUSIONS]:
            confusions.append([name, gold, "(no label)" if answer is None else answer, str(count)])
    tables = [table_of(rows)]
    if confusions:
        tables.append([["method", "gold label", "mistaken for", "times"], *confusions])
    verdict = [line for line in evaluation.summary["verdict"] if not line.startswith(WARNING)]
    return [Heading(f"{evaluation.title}: {evaluation.description()}"), *tables, *verdict]


def _test_cells(found: dict[str, Any] | None, sign: str = "") -> dict[str, str]:
    if not found:
        return dict.fromkeys(("difference", "95% interval", "p"), "")
    scale = Scale(*found["score_range"])
    cells = {"difference": scale.gap(found["difference"]) + sign, "95% interval": scale.gap_interval(found)}
    return cells | {"p": p_text(found["p_value"])}


def _pair_row(first: str, second: str, found: dict[str, Any]) -> dict[str, str]:
    counts = {name: str(found[name]) for name in ("won", "lost", "questions")}
    return {"method": first, "against": second} | _test_cells(found, arrow(found)) | counts


def _changes(evaluation: Evaluation, max_questions: int) -> list[dict[str, Any]]:
    """For each method, the questions that it won and lost against zero-shot, in a seed that shows it."""
    # method -> question -> (seed, id) -> score. A repeated question has several ids.
    scores: dict[str, dict[str, dict[tuple[int, str], float]]] = defaultdict(lambda: defaultdict(dict))
    for sample in evaluation.folder.samples():
        if (score := counted_score(sample, evaluation.summary["score_range"][0])) is not None:
            scores[sample["method"]][row_key(sample)][sample["seed"], sample["id"]] = score

    changed, seeds = defaultdict(list), set(evaluation.settings["seeds"])
    for name in evaluation.methods:
        for key, own in scores[name].items():
            base = scores[BASELINE].get(key, {})
            gains = {place: own[place] - base[place] for place in sorted(own.keys() & base.keys())}
            if {seed for seed, _ in gains} >= seeds and (gain := round(fmean(gains.values()), 12)):
                outcome, clearest = ("won", max) if gain > 0 else ("lost", min)
                changed[name, outcome].append(clearest(gains, key=gains.__getitem__))
    groups: list[dict[str, Any]] = []
    for (name, outcome), places in changed.items():
        places.sort(key=lambda place: (len(place[1]), place[1]))  # the ids are mostly numbers
        pairs = [((BASELINE, *place), (name, *place)) for place in places[:max_questions]]
        groups.append({"method": name, "outcome": outcome, "count": len(places), "pairs": pairs})

    # A second pass, so that only the chains to be shown are held in memory.
    key_of, wanted = itemgetter("method", "seed", "id"), {key for own in groups for key in chain(*own["pairs"])}
    samples = {key_of(sample): sample for sample in evaluation.folder.samples() if key_of(sample) in wanted}
    return [own | {"pairs": [itemgetter(*pair)(samples) for pair in own["pairs"]]} for own in groups]
