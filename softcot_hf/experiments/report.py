"""`softcot report`: result folders as text, as Markdown, and as a page with plots."""

import base64
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes

from ..checkpoints.card import markdown_text, write_results
from ..checkpoints.model_folder import read_weights, weights_fingerprint
from ..data.splits import row_key
from ..evaluation.baselines import ALL_METHODS
from ..evaluation.results import Sample
from ..evaluation.scale import Scale
from ..evaluation.verdict import BASELINE, p_text
from . import outputs
from .outputs import Table, markdown_table, text_table, wrapped
from .runs import Pair, Run, conclusions, details_of, pair_folders, warnings_of

PAGE_NAME = "report.html"
_PAIRS_TITLE = "Between folders"
_PAIRS_LEGEND = (
    "Methods of different folders, paired on the questions that both answered, and corrected for all such pairs. Where "
    "those are many, only the best method's are shown."
)
_MAX_CONFUSIONS = 5  # for each method
_EXTRA_FIGURES = {"macro_f1": "macro-F1", "field_f1": "field F1", "exact_match": "exact match"}
_VERDICT_COLOURS = {"better": outputs.BLUE, "worse": outputs.ORANGE}


class Report:
    """What several runs show, each by itself and against the others."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs, self.pairs = runs, pair_folders(runs)
        self.conclusions, self.warnings = conclusions(runs, self.pairs), warnings_of(runs, self.pairs)
        self.measure = outputs.capitalised(outputs.measure_name(run.measure for run in runs))
        self.legend = (
            f"{self.measure} in per cent, as mean ± sd where there are several seeds. ↑ and ↓ mark a difference from "
            "zero-shot that the paired test detects, corrected for the comparisons in its own run. ? marks an "
            "unfinished run."
        )

    def as_text(self) -> str:
        parts = [wrapped([*self.conclusions, *self.warnings]), text_table(_overview(self.runs))]
        parts.append(textwrap.fill(self.legend, outputs.LINE_WIDTH))
        if self.pairs:
            parts += [text_table(_pairs_table(self.pairs)), textwrap.fill(_PAIRS_LEGEND, outputs.LINE_WIDTH)]
        return "\n\n".join([*parts, *map(_details_text, self.runs)])

    def as_markdown(self) -> str:
        parts = [markdown_table(_overview(self.runs)), self.legend, _bullets([*self.conclusions, *self.warnings])]
        if self.pairs:
            parts += [f"### {_PAIRS_TITLE}", markdown_table(_pairs_table(self.pairs)), _PAIRS_LEGEND]
        for run in self.runs:
            parts += [f"### {markdown_text(run.title)}", f"{markdown_text(run.description())}."]
            parts += [*map(markdown_table, _run_tables(run)), _bullets(details_of(run))]
        return "\n\n".join(parts)

    def write(self, folder: Path, max_questions: int, card: Path | None = None) -> list[str]:
        """Write the plots, and one HTML page that needs no other file and runs no script.

        Args:
            folder: Where they go.
            max_questions: How many won and lost questions the page shows for each method.
            card: A model folder, to whose card the tables are added.

        Returns:
            The names of the plots' files.
        """
        plots = {"accuracy": _plot(self.runs, _draw_scores, f"{self.measure}, % (± sd over seeds)")}
        if paired := [
            run for run in self.runs if any(BASELINE in m["against"] for m in run.summary["methods"].values())
        ]:
            plots["difference"] = _plot(paired, _draw_differences, "Points above zero-shot (95% interval)")
        images = {f"{name}.png": image for name, image in plots.items()}
        if card:
            outputs.check_outputs("report", folder, [PAGE_NAME, *images])  # before the card is changed
            self._add_to_card(card)
        outputs.write_outputs("report", folder, {**images, PAGE_NAME: self._page(plots, max_questions)})
        return list(images)

    def _page(self, plots: dict[str, bytes], max_questions: int) -> str:
        environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
        return environment.get_template("page.html").render(
            conclusions=self.conclusions,
            warnings=self.warnings,
            between=self.pairs and {"title": _PAIRS_TITLE, "rows": _pairs_table(self.pairs), "legend": _PAIRS_LEGEND},
            overview=_overview(self.runs),
            legend=self.legend,
            plots={name: base64.b64encode(image).decode() for name, image in plots.items()},
            sections=[(run, _run_tables(run), details_of(run), _changes(run, max_questions)) for run in self.runs],
        )

    def _add_to_card(self, model: Path) -> None:
        if not model.is_dir():
            raise NotADirectoryError(f"--card takes a model folder on this machine, and {model} is not one.")
        fingerprint = weights_fingerprint(read_weights(model, {}))
        for run in self.runs:
            measured = [run.settings.get("projector"), *(own["weights"] for own in run.settings["rivals"].values())]
            if any(measured) and fingerprint not in measured:
                raise ValueError(f"{run.folder.path} was measured on another projector than the one in {model}.")
        write_results(model, fingerprint, self.as_markdown())


def run_text(run: Run) -> str:
    """One run's conclusion, figures and verdict, as `softcot eval` prints them."""
    return f"{wrapped([*conclusions([run]), *warnings_of([run])])}\n\n{_details_text(run)}"


def _details_text(run: Run) -> str:
    parts = [f"{run.title}: {run.description()}", *map(text_table, _run_tables(run)), wrapped(details_of(run))]
    return "\n\n".join(filter(None, parts))


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {markdown_text(line)}" for line in lines)


def _accuracy(figures: dict[str, Any]) -> str:
    sd = figures["accuracy_sd"]
    return f"{100 * figures['accuracy']:.1f}" + ("" if sd is None else f" ± {100 * sd:.1f}")


def _overview(runs: Sequence[Run]) -> Table:
    """The paper's table: methods by tasks."""
    columns = list(dict.fromkeys(run.column for run in runs))
    cells: dict[str, dict[str, tuple[float, str]]] = {}
    for chains in sorted({run.settings["num_chains"] for run in runs}):
        for name in ALL_METHODS:
            for run in runs:
                if run.settings["num_chains"] == chains and (figures := run.summary["methods"].get(name)):
                    mark = outputs.arrow(figures["against"].get(BASELINE))
                    mark += " ?" * (figures["questions"] < run.settings["questions"])
                    cells.setdefault(name + run.suffix, {})[run.column] = figures["accuracy"], _accuracy(figures) + mark
    measures = {run.column: run.measure for run in runs}
    titles = [f"{column}, {measures[column]}" for column in columns] if len(set(measures.values())) > 1 else columns
    table = [["method", *titles, "mean"]]
    for label, row in cells.items():
        mean = f"{100 * fmean(value for value, _ in row.values()):.1f}" if len(row) == len(columns) else ""
        table.append([label, *(row[column][1] if column in row else "" for column in columns), mean])
    has_mean = len(columns) > 1 and len({run.measure for run in runs}) == 1
    return table if has_mean else [row[:-1] for row in table]


def _figures_table(run: Run) -> Table:
    methods = run.summary["methods"]
    extra = {key: title for key, title in _EXTRA_FIGURES.items() if all(key in figures for figures in methods.values())}
    table = [["method", run.measure, *extra.values(), "difference", "95% interval", "p"]]
    table[0] += ["truncated", "unparsed", "tokens", "seconds"]
    for name, figures in methods.items():
        paired = ["", "", ""]
        if comparison := figures["against"].get(BASELINE):
            paired = [
                Scale().gap(comparison["difference"]),
                Scale().gap_interval(comparison),
                p_text(comparison["p_value"]),
            ]
        shares = [f"{figures[key]:.1%}" for key in ("truncated", "unparsed")]
        costs = [f"{figures['tokens_per_answer']:.0f}", f"{figures['seconds']:.1f}"]
        table.append(
            [name, _accuracy(figures), *(f"{100 * figures[key]:.1f}" for key in extra), *paired, *shares, *costs]
        )
    return table


def _run_tables(run: Run) -> list[Table]:
    """The methods' figures, and for labels their commonest confusions."""
    confusions = [
        [name, gold, "(no label)" if answer is None else answer, str(count)]
        for name, figures in run.summary["methods"].items()
        for gold, answer, count in figures.get("confusions", ())[:_MAX_CONFUSIONS]
    ]
    return [
        _figures_table(run),
        *([[["method", "gold label", "mistaken for", "times"], *confusions]] if confusions else []),
    ]


def _pairs_table(pairs: Sequence[Pair]) -> Table:
    table = [["method", "against", "difference", "95% interval", "p", "won", "lost", "questions"]]
    for pair in pairs:
        found = pair.comparison
        difference = Scale().gap(found["difference"]) + outputs.arrow(found)
        counts = (str(found[name]) for name in ("won", "lost", "questions"))
        table.append(
            [pair.first, pair.second, difference, Scale().gap_interval(found), p_text(found["p_value"]), *counts]
        )
    return table


def _plot(runs: Sequence[Run], draw: Callable[[Axes, Run], None], label: str) -> bytes:
    """A plot with one panel for each run."""
    height = 1.2 + 0.25 * max(len(run.summary["methods"]) for run in runs)
    figure, panels = outputs.make_panels(len(runs), 4.2, height, share_x=True)
    for run, axes in zip(runs, panels, strict=True):
        draw(axes, run)
        axes.invert_yaxis()
        axes.set_title(textwrap.fill(run.title, 34), parse_math=False)
        axes.set_xlabel(label)
    return outputs.as_png(figure)


def _draw_scores(axes: Axes, run: Run) -> None:
    methods = run.summary["methods"]
    bars = axes.barh(
        list(methods),
        [100 * figures["accuracy"] for figures in methods.values()],
        xerr=[100 * (figures["accuracy_sd"] or 0) for figures in methods.values()],
        color=[outputs.BLUE if name == run.settings["method"] else outputs.GREY for name in methods],
    )
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set(xlim=(0, 115), xticks=range(0, 101, 25))


def _draw_differences(axes: Axes, run: Run) -> None:
    axes.axvline(0, color="black", linewidth=0.8)
    for name, figures in run.summary["methods"].items():
        if comparison := figures["against"].get(BASELINE):
            colour = _VERDICT_COLOURS.get(comparison["verdict"], outputs.GREY)
            axes.plot([100 * end for end in comparison["interval"]], [name, name], color=colour, linewidth=2)
            axes.plot([100 * comparison["difference"]], [name], "o", color=colour)
    axes.margins(y=0.12)


def _changes(run: Run, max_questions: int) -> list[dict[str, Any]]:
    """For each method, the questions that it won and lost against zero-shot, in a seed that shows it."""
    # method -> question -> (seed, id) -> score. A repeated question has several ids.
    scores: dict[str, dict[str, dict[tuple[int, str], float]]] = defaultdict(lambda: defaultdict(dict))
    for sample in run.folder.samples():
        scores[sample["method"]][row_key(sample)][sample["seed"], sample["id"]] = sample["score"]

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
