"""`softcot compare`"""

import json
import shlex
import sys
import textwrap
import time
import warnings
from argparse import Namespace
from contextlib import redirect_stdout, suppress
from dataclasses import asdict, fields, replace
from importlib.util import find_spec
from math import inf
from pathlib import Path
from typing import Any

from accelerate.utils.memory import clear_device_cache
from transformers.trainer import TRAINING_ARGS_NAME

from ..checkpoints.card import markdown_text
from ..checkpoints.model_folder import holds_our_model
from ..data.rows import Row
from ..data.source import DataSource, rows_fingerprint
from ..data.splits import row_key
from ..engine import DEFAULT_BATCH_SIZE, DEFAULT_MAX_NEW_TOKENS
from ..engine.samples import process_state
from ..evaluation.baselines import ANY_QUESTION
from ..evaluation.summary import summarise
from ..evaluation.verdict import WARNING, listed
from ..experiments import budget
from ..experiments import comparison as recommendation
from ..experiments.comparison import LEARNING_RATES, TRAINED, UNTRAINED, Comparison, measure_cells
from ..experiments.grid import Arguments, Cell, Plan, make_plan
from ..experiments.outputs import COMPARISON_FORMS, COMPARISON_MARK, check_outputs
from ..experiments.points import is_finished
from ..experiments.tables import aligned, markdown_table, wrapped
from ..flags import require_positive
from ..registry import METHODS
from ..results import ResultFolder, read_json, refuse_other_settings, sole_run, write_atomically, write_json
from ..training.data import commonest_kind
from ..training.probes import suits_probes
from ..training.recipes import RECIPES, recipe_class, recipe_settings
from ..training.run import pick_recipe
from ..training.run_folder import refuse_foreign_work
from ..training.trainer import DivergedError
from . import eval as evaluate
from . import train
from .loading import DATA_FLAGS, PROMPTING, Loading, add_prompting, add_scorer, prompting
from .parser import Parser, build
from .sweep import parse_job

_WRITER = "softcot compare"
_OUTPUTS = "plan.json", "compare.md", "compare.json", "compare.png", "request.json"
_PLAN, _TABLE, _FIGURES, _PLOT, _REQUEST = _OUTPUTS
_URL = "http://127.0.0.1:8000/v1/chat/completions"
_DECODING = ("max_new_tokens", "batch_size", "constrain_labels")
# These may change when a run is resumed. The data is known by its rows.
_FREE = ("output_dir", "config", "data", "test_data", "data_dir", "device_map", "help", "help_all")
_IMPLIED = {"lora_learning_rate": 5e-4}  # by a stored plan that does not name it


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--test-data", metavar="DATA", help="The questions that decide. Default: the test split of --data.")
    add("--output-dir", required=True, metavar="DIR", help="After a kill, the same command goes on from this folder.")
    add("--minutes", type=float, default=30, help="For the whole command, from when the models have first loaded.")
    add("--methods", nargs="+", choices=TRAINED, metavar="NAME", help="Those to train. Default: all that can be.")
    add("--recipe", choices=RECIPES, help="What they learn from. Default: chosen from the data.")
    add("--num-train-epochs", type=float, default=10, help="A method stops early after so many passes over its rows.")
    add("--lora-learning-rate", type=float, default=LEARNING_RATES["lora"], help="A short run may gain from more.")
    add("--num-thoughts", type=int, help="For SoftCoT and prompt tuning. Default: as for `softcot train`.")
    add("--num-examples", type=int, default=4, help="Worked examples for few-shot.")
    add("--seed", type=int, default=0, help="The seed for training, and for drawing the worked examples.")
    add("--limit", type=int, help="Test on this many rows, from the start.")
    add("--sample", type=int, help="Test on a random sample of this many rows. Default: as many as there is time for.")
    add("--max-new-tokens", type=int, default=DEFAULT_MAX_NEW_TOKENS, help="The most tokens in a reply.")
    add("--constrain-labels", action="store_true", help="Allow no reply but one of the labels.")
    add("--batch-size", type=int, default=DEFAULT_BATCH_SIZE, help="Replies written at once.")
    add("--per-device-train-batch-size", type=int, default=8, help="Rows in a training step.")
    parser.add_options(DataSource, Loading)
    add_prompting(parser, saved=False)
    add_scorer(parser)
    parser.describe("backbone", "The frozen model that writes the replies: a Hub id or a folder.", "MODEL")
    parser.describe("assistant", "The frozen model that reads the question. Without one, SoftCoT is left out.", "MODEL")
    parser.describe("data", "The training rows: a task's name, a file, a folder or a Hub data set.", "DATA")
    parser.groups = {
        "Main": ["backbone", "assistant", "data", "test_data", "output_dir", "minutes"],
        "Data": [*DATA_FLAGS[1:], "rationale_column", "sample"],
        "What is compared": ["methods", "recipe", "num_examples", "num_thoughts", *PROMPTING[:-1]],
        "Training": ["num_train_epochs", "lora_learning_rate"],
        "Decoding": ["max_new_tokens", "constrain_labels", "batch_size"],
        "Running": ["dtype", "device_map", "quantization", "config"],
    }


def run(arguments: Namespace) -> None:
    _check_arguments(arguments)
    folder = Path(arguments.output_dir).expanduser()
    rows, tests = _read_data(arguments)
    arguments.used_recipe, _ = pick_recipe(rows, arguments.methods[-1], arguments.recipe, {})
    settings = {name: value for name, value in vars(arguments).items() if name not in _FREE}
    settings |= {"data": rows_fingerprint(rows), "test_data": rows_fingerprint(tests)}
    _stored_plan(arguments, folder, settings)  # before anything is written
    with sole_run(folder):
        stored = _stored_plan(arguments, folder, settings)
        with redirect_stdout(sys.stderr):
            plan = _run_cells(arguments, folder, stored, rows, len(tests[: arguments.limit]))
        _report(arguments, folder, plan, stored)


def _check_arguments(arguments: Namespace) -> None:
    if not arguments.backbone:
        raise ValueError("Give --backbone.")
    for name in ("minutes", "num_train_epochs", "lora_learning_rate"):
        if not 0 < getattr(arguments, name) < inf:
            raise ValueError(f"{name} must be a number above 0, not {getattr(arguments, name)}.")
    counts = ("num_thoughts", "num_examples", "limit", "sample", "per_device_train_batch_size", *_DECODING[:2])
    require_positive(arguments, *counts)
    if process_state().num_processes > 1:
        raise ValueError("softcot compare times one process, so run it without a launcher.")
    possible = [name for name in TRAINED if all(getattr(arguments, role) for role in METHODS[name].roles)]
    if impossible := [name for name in arguments.methods or TRAINED if name not in possible]:
        if arguments.methods:
            raise ValueError(f"{listed(impossible)} needs --assistant.")
        warnings.warn(f"With no --assistant, {listed(impossible)} is left out.", stacklevel=2)
    arguments.methods = [name for name in possible if name in (arguments.methods or TRAINED)]
    if any(METHODS[name].tunes_backbone for name in arguments.methods) and not find_spec("peft"):
        raise ImportError("LoRA needs peft: pip install 'softcot_hf[lora]'. Or leave lora out of --methods.")


def _read_data(arguments: Namespace) -> tuple[list[Row], list[Row]]:
    source = build(DataSource, arguments)
    rows = train.check(Namespace(**vars(arguments), validation_data=None))
    if not arguments.test_data and source.is_single_split:
        raise ValueError(f"{source.name} has no test split. Give --test-data, with questions that are not trained on.")
    arguments.test_data = arguments.test_data or arguments.data
    tests = replace(source, data=arguments.test_data).rows("test", bool(arguments.scorer))
    if set(map(row_key, tests)) <= set(map(row_key, rows)):
        raise ValueError("Every test question is also a training question. Give other --test-data.")
    return rows, tests


def _stored_plan(arguments: Namespace, folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """That of the run which was begun here, or a new one. Raises if the run would destroy anything."""
    check_outputs(folder, _OUTPUTS, COMPARISON_FORMS)
    begun = read_json(folder / _PLAN) if (folder / _PLAN).exists() else {}
    before = _IMPLIED | begun["settings"] if "settings" in begun else {}
    refuse_other_settings(folder, before, settings, "Choose another --output-dir.")
    for cell in _plan(arguments, folder, {}).cells:
        if model := cell.train and Path(cell.train["output_dir"]):
            refuse_foreign_work(model)
        if "pace" not in begun and (ResultFolder(cell.results).stored_settings() or (model and holds_our_model(model))):
            raise FileExistsError(f"{folder} holds {cell.method} from another command. Choose another --output-dir.")
    return begun or {"written_by": _WRITER, "settings": settings}


def _plan(arguments: Namespace, folder: Path, stored: dict[str, Any]) -> Plan:
    """The sweep that the comparison is, with as much of the budget as is `stored` yet."""

    def given(*names: str) -> Arguments:
        return {name: value for name in names if (value := getattr(arguments, name)) is not None}

    flags = [field.name for options in (DataSource, Loading) for field in fields(options)]
    shared = given(*(name for name in flags if name not in ("data", "backbone", "assistant")), *_DECODING)
    training = shared | given(*PROMPTING, "scorer", "recipe", "seed", "num_train_epochs", "per_device_train_batch_size")
    training |= {"eval_strategy": "no", "validation_rows": 0}
    counts = stored.get("training", {}).get("rows", {})
    training |= {"samples_dir": str(folder / "samples")} if len(set(counts.values())) == 1 else {}
    testing = shared | given("limit", "num_examples") | {"train_data": arguments.data, "seeds": [arguments.seed]}

    methods: Arguments = dict.fromkeys([*UNTRAINED, *arguments.methods])
    rates = LEARNING_RATES | {"lora": arguments.lora_learning_rate}
    for name, rows in counts.items():
        own = {"train_minutes": stored["training"]["seconds"] / 60, "max_rows": rows}
        methods[name] = {"train": own | {"learning_rate": rates.get(name)}}
    values = given("backbone", "assistant", "num_thoughts") | {"methods": methods, "train": training}
    values |= {"data": {"train": arguments.data, "test": arguments.test_data}}
    values |= {"eval": testing | {"sample": stored.get("questions")}}
    return make_plan(values, folder / _PLAN, folder, {"train": {}, "eval": {}}, named_by_method=True)


def _run_cells(arguments: Namespace, folder: Path, stored: dict[str, Any], rows: list[Row], available: int) -> Plan:
    """Each part of the budget is stored once it is decided, so that a resumed run keeps it."""
    methods, seconds = [*UNTRAINED, *arguments.methods], 60 * arguments.minutes
    if "pace" not in stored:
        print("Timing the models on a few training rows.", flush=True)
        pace = _find_pace(arguments, rows)
        count = arguments.sample or arguments.limit or budget.questions_in_time(seconds, pace, methods, available)
        stored |= {"pace": asdict(pace), "questions": min(count, available), "available": available}
        write_json(folder / _PLAN, stored)
    untrained = [cell for cell in _plan(arguments, folder, stored).cells if not cell.train]
    for cell in untrained:
        _run_cell(cell, folder, methods)

    if "training" not in stored:
        pace = budget.Pace(**stored["pace"] | {"answering": {}})
        for cell in untrained:  # a whole run shows the pace better than the trial did
            pace.answering |= budget.seconds_per_answer(summarise(ResultFolder(cell.results)))
        sizes = stored["questions"], len(rows), recipe_class(arguments.used_recipe).shared_chains(rows)
        allowance = budget.share_training(seconds, pace, methods, *sizes, suits_probes(rows, arguments.used_recipe))
        if allowance.overrun >= 1:
            late = recommendation.duration_text(allowance.overrun)
            warnings.warn(f"--minutes is too short for these models, and will be passed by about {late}.", stacklevel=2)
        stored["training"] = asdict(allowance)
        write_json(folder / _PLAN, stored)
    plan = _plan(arguments, folder, stored)
    for cell in plan.cells:
        if cell.train:
            _run_cell(cell, folder, methods)
    return plan


def _find_pace(arguments: Namespace, rows: list[Row]) -> budget.Pace:
    loading, method = build(Loading, arguments), arguments.methods[-1]  # the one that has an assistant, if any has
    model = loading.new(method=method, **prompting(arguments))
    model.change_defaults(**recipe_settings(arguments.used_recipe, method))
    start = time.perf_counter()  # after any download
    with warnings.catch_warnings(action="ignore"):  # the real runs warn, of the real rows
        model.config.kind = commonest_kind(rows)
        reading, learning = budget.time_training(model, rows)
        del model
        clear_device_cache(garbage_collection=True)
        unloaded = time.perf_counter()
        model = loading.new(method=TRAINED[0], **prompting(arguments))
        load = time.perf_counter() - unloaded
        options = {name: getattr(arguments, name) for name in (*_DECODING, "scorer", "num_examples")}
        answering = budget.time_answers(model, build(DataSource, arguments), **options)
    return budget.Pace(time.perf_counter() - start, load, reading, learning, answering)


def _run_cell(cell: Cell, folder: Path, methods: list[str]) -> None:
    if is_finished(cell):
        evaluate.mark_again(parse_job(evaluate, cell.eval, folder / _PLAN))  # the scorer may have been edited
        return
    print(f"\n[{methods.index(cell.method) + 1}/{len(methods)}] {cell.method}", flush=True)
    answering = ResultFolder(cell.results).stored_settings()
    if cell.train and not answering and not Path(cell.train["output_dir"], TRAINING_ARGS_NAME).exists():
        clear_device_cache(garbage_collection=True)
        with suppress(DivergedError):  # its last good weights are tested, and the report says so
            train.train(parse_job(train, cell.train, folder / _PLAN))
    clear_device_cache(garbage_collection=True)
    evaluate.evaluate(parse_job(evaluate, cell.eval, folder / _PLAN))


def _report(arguments: Namespace, folder: Path, plan: Plan, stored: dict[str, Any]) -> None:
    comparison = measure_cells(plan)
    notes = [recommendation.legend(comparison)]
    if stored["questions"] < stored["available"]:
        notes[0] += f" The questions are a random sample of {stored['available']} rows."
        notes[0] += " More --minutes would test more." * (not arguments.sample)
    notes.append(recommendation.effort(comparison, stored["training"]["seconds"], arguments.num_train_epochs))
    ending = [*(WARNING + line for line in comparison.warnings), *recommendation.recommendation(comparison)]
    request, how, commands = _serving(arguments, folder, plan, comparison)
    table = recommendation.table(comparison)

    check_outputs(folder, _OUTPUTS, COMPARISON_FORMS)  # again, because the run may have taken hours
    page = [markdown_table(table), *map(markdown_text, [*notes, *ending, how]), textwrap.indent(commands, "    ")]
    write_atomically(folder / _TABLE, "\n\n".join([*page, f"![The plot]({_PLOT})", COMPARISON_MARK]) + "\n")
    write_json(folder / _FIGURES, {"written_by": _WRITER, **asdict(comparison)})
    write_atomically(folder / _PLOT, recommendation.draw_tradeoff(comparison))
    write_atomically(folder / _REQUEST, json.dumps(request, indent=2, ensure_ascii=False) + "\n")
    print(f"\nWrote {_TABLE}, {_FIGURES}, {_PLOT} and {_REQUEST} in {folder}.\n", file=sys.stderr)
    print(aligned(table), *(wrapped([text]) for text in (*notes, *ending, how)), sep="\n\n")
    print(textwrap.indent(commands, "  "))


def _serving(arguments: Namespace, folder: Path, plan: Plan, comparison: Comparison) -> tuple[dict[str, Any], str, str]:
    """The body of a request to the chosen method as it was tested, how to use it, and the commands."""
    chosen = comparison[comparison.choice.chosen]
    served = chosen.model or next(own.model for own in comparison.methods if own.model)
    header = ResultFolder(next(cell.results for cell in plan.cells if cell.method == chosen.method)).header()
    name, messages = chosen.method, [{"role": "user", "content": ANY_QUESTION}]
    how = f'To serve it, and to ask it once you have put a question in place of "{ANY_QUESTION}" in {_REQUEST}:'
    if not chosen.model:
        backbone, messages = header["settings"]["backbone_name_or_path"], header["about"]["chats"][chosen.method]
        name = Path(backbone).name if Path(backbone).is_absolute() else backbone
        examples = ", with its worked examples" * any(message["role"] == "assistant" for message in messages)
        lost = [flag for flag in ("chat_template_kwargs", "prompt_date", "constrain_labels") if vars(arguments)[flag]]
        flags = listed(f"--{flag.replace('_', '-')}" for flag in lost)
        how = (
            f"It needs only the backbone, which is served beside any model as {name}. {_REQUEST} holds the chat that "
            f"was tested{examples}. Send all of it with each question. "
            + f"The bare backbone is served without {flags}, so its replies may differ. " * bool(lost)
            + how
        )
    request: dict[str, Any] = {"user": _WRITER, "model": name, "messages": messages}  # `user` only marks the file
    request |= {"temperature": 0, "max_tokens": arguments.max_new_tokens}
    request |= {"constrain_labels": True} if arguments.constrain_labels and chosen.model else {}
    loading = {
        field.name: value
        for field in fields(Loading)
        if field.name not in ("backbone", "assistant") and (value := getattr(arguments, field.name)) != field.default
    }
    serve = shlex.join(["softcot", "serve", str(served), *evaluate.as_flags(loading)])
    ask = shlex.join(["curl", _URL, "-H", "Content-Type: application/json", "-d", f"@{folder / _REQUEST}"])
    return request, how, f"{serve}\n{ask}"
