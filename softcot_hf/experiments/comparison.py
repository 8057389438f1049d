"""`softcot compare`: training and testing each method within one budget of time, and saying which to deploy."""

import json
import shlex
import textwrap
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from importlib.util import find_spec
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from accelerate.utils.memory import clear_device_cache
from transformers.trainer import TRAINING_ARGS_NAME

from ..checkpoints.card import markdown_text
from ..checkpoints.config import read_config
from ..checkpoints.migrations import upgrade_comparison_plan
from ..checkpoints.model_folder import VERIFIER_NAME, holds_our_model
from ..configuration_softcot import SoftCoTConfig
from ..data.source import DataSource, rows_fingerprint
from ..data.splits import row_key, sample_rows
from ..engine import DEFAULT_MAX_NEW_TOKENS
from ..evaluation.baselines import ANY_QUESTION
from ..evaluation.results import ResultFolder
from ..evaluation.summary import summarise
from ..evaluation.verdict import BASELINE, FEW_SHOT, WARNING, listed
from ..methods import METHODS, method_of, special_projector_for
from ..methods.tokenized_rows import commonest_kind
from ..modeling_softcot import SoftCoTForCausalLM
from ..scoring.row_scorers import RowScorers, function_scorer
from ..training.arguments import TrainingOptions
from ..training.divergence import DivergedError
from ..training.instructions import best_instruction
from ..training.plan import pick_recipe
from ..training.recipes import GRPO, RECIPES, recipe_class, recipe_settings
from ..training.run_folder import refuse_foreign_work
from ..training.sampling import Sampler
from ..utils.flags import option, require_positive
from ..utils.processes import process_state
from ..utils.storage import read_json, refuse_other_settings, sole_run
from . import budget, outputs, recommendation
from .grid import Arguments, Cell, Commands, Plan, make_plan

_LORA = "lora"
# From the simplest to deploy. LoRA changes the backbone's layers, and SoftCoT needs a second model.
_UNTRAINED, _TRAINED = (BASELINE, FEW_SHOT), ("prompt-tuning", _LORA, "softcot")
# The others take the rate of `softcot train`. LoRA's, 1e-4, suits long runs and holds it back in short ones.
LEARNING_RATES = {_LORA: 5e-4}
_PLAN = "plan.json"
REPORT_NAMES = _TABLE, _FIGURES, _PLOT, _REQUEST = "compare.md", "compare.json", "compare.png", "request.json"
_URL = "http://127.0.0.1:8000/v1/chat/completions"
_DECODING = ("max_new_tokens", "batch_size", "constrain_labels")
# These may change when a run is resumed. The data is known by its rows, wherever they are kept.
_MAY_CHANGE = ("output_dir", "data_dir", "device_map")


@dataclass
class CompareOptions:
    """The flags that `softcot compare` does not share with other commands."""

    output_dir: str = field(metadata={"help": "After a kill, the same command goes on from this folder."})
    test_data: str | None = option(None, "The questions that decide. Default: the test split of --data.")
    minutes: float = option(30, "For the whole command, from when the models have first loaded.")
    methods: list[str] | None = option(None, "Those to train. Default: all that can be.", choices=_TRAINED)
    recipe: str | None = option(None, "What they learn from. Default: chosen from the data.", choices=list(RECIPES))
    num_train_epochs: float = option(10, "A method stops early after so many passes over its rows.")
    lora_learning_rate: float = option(LEARNING_RATES[_LORA], "LoRA's learning rate. A short run may gain from more.")
    num_thoughts: int | None = option(None, "For SoftCoT and prompt tuning. Default: as for `softcot train`.")
    num_examples: int = option(4, "Worked examples for few-shot.")
    seed: int = option(0, "The seed for training, and for drawing the worked examples.")
    limit: int | None = option(None, "Test on this many rows, from the start.")
    sample: int | None = option(
        None, "Test on a random sample of this many rows. Default: as many as there is time for."
    )
    max_new_tokens: int = option(DEFAULT_MAX_NEW_TOKENS, "The most tokens in a reply.")
    num_chains: int = option(1, "Chains for each question. Their answers vote.")
    min_confidence: float | None = option(
        None, "A model that has a verifier or probes stops drawing chains when this sure."
    )
    constrain_labels: bool = option(False, "Allow no reply but one of the labels.")
    batch_size: int | None = option(None, "Replies written at once. Default: 64, or what a GPU's free memory holds.")
    per_device_train_batch_size: int = option(8, "Rows in a training step.")

    def __post_init__(self) -> None:
        for name in ("minutes", "num_train_epochs", "lora_learning_rate"):
            if not 0 < getattr(self, name) < inf:
                raise ValueError(f"{name} must be a number above 0, not {getattr(self, name)}.")
        require_positive(self, "num_thoughts", "num_examples", "limit", "sample")
        require_positive(self, "per_device_train_batch_size", "max_new_tokens", "batch_size", "num_chains")
        if not 0 <= (self.min_confidence or 0) <= 1:
            raise ValueError(f"min_confidence must be from 0 to 1, not {self.min_confidence}.")


@dataclass
class ComparisonRun:
    """A sweep with one cell for each method, whose sizes follow from the time allowed.

    Making one reads the data and checks the arguments. It writes nothing.

    Args:
        options: The command's own flags.
        source: The training data.
        loading: The flags that load the models, among them `backbone` and `assistant`.
        prompting: The flags that shape the prompt. Those that were not given are None.
        scorer: The user's scorer, as `file.py:name`.
        commands: Runs the cells.
        new_model: Builds an untrained model as `loading` says, from the options of `from_models`.
    """

    options: CompareOptions
    source: DataSource
    loading: Arguments
    prompting: Arguments
    scorer: str | None
    commands: Commands
    new_model: Callable[..., SoftCoTForCausalLM]

    def __post_init__(self) -> None:
        if process_state().num_processes > 1:
            raise ValueError("softcot compare times one process, so run it without a launcher.")
        self.folder = Path(self.options.output_dir).expanduser()
        self.trained = _methods_to_train(self.options.methods, self.loading)
        self.methods = [*_UNTRAINED, *self.trained]
        if self.scorer:
            function_scorer(self.scorer)
        self.rows = self.source.rows("train", bool(self.scorer))
        if not self.options.test_data and self.source.is_single_split:
            raise ValueError(
                f"{self.source.name} has no test split. Give --test-data, with questions that are not trained on."
            )
        self.test_source = replace(self.source, data=self.options.test_data or self.source.data)
        self.test_rows = self.test_source.rows("test", bool(self.scorer))
        if set(map(row_key, self.test_rows)) <= set(map(row_key, self.rows)):
            raise ValueError("Every test question is also a training question. Give other --test-data.")
        self.recipe, _ = pick_recipe(self.rows, self.trained[-1], self.options.recipe, {})
        self.stored: dict[str, Any] = {}  # the content of plan.json

    def run(self, serve_flags: Sequence[str]) -> str:
        """Train and test each method, or go on with that, and write the report's files.

        Args:
            serve_flags: The flags with which `softcot serve` loads a model as it was tested here.

        Returns:
            The report as text.
        """
        self._open_folder()  # before the lock is written
        with sole_run(self.folder):
            self._open_folder()
            self._run_cells()
            return self._report(serve_flags)

    def _open_folder(self) -> None:
        """Read the plan of the run in the folder, if there is one. Raise if this run would destroy anything."""
        outputs.check_outputs("compare", self.folder, [_PLAN, *REPORT_NAMES])
        stored = upgrade_comparison_plan(read_json(self.folder / _PLAN)) if (self.folder / _PLAN).exists() else {}
        self.recipe = stored["settings"]["used_recipe"] if stored else self.recipe  # it goes on as it began
        flags = asdict(self.options) | asdict(self.source) | self.loading | self.prompting
        settings = {name: value for name, value in flags.items() if name not in _MAY_CHANGE}
        settings |= {"methods": self.trained, "used_recipe": self.recipe, "scorer": self.scorer}
        settings |= {"data": rows_fingerprint(self.rows), "test_data": rows_fingerprint(self.test_rows)}
        self.stored = stored or {"settings": settings, "instruction": self.prompting["instruction"]}
        if stored:
            refuse_other_settings(self.folder, stored["settings"], settings, "Choose another --output-dir.")
        for cell in self._plan().cells:
            if model := cell.train and Path(cell.train["output_dir"]):
                refuse_foreign_work(model)
            if "pace" not in self.stored and (
                ResultFolder(cell.results).stored_settings() or (model and holds_our_model(model))
            ):
                raise FileExistsError(
                    f"{self.folder} holds {cell.method} from another command. Choose another --output-dir."
                )

    def _plan(self) -> Plan:
        """The sweep, with as much of the budget as has been decided."""
        options, allowance = asdict(self.options), self.stored.get("training", {"rows": {}})

        def own(*names: str) -> Arguments:
            return {name: options[name] for name in names}

        shared = _given(asdict(self.source) | self.loading | own(*_DECODING))
        models = {name: shared.pop(name, None) for name in ("backbone", "assistant")}
        data = {"train": shared.pop("data"), "test": self.test_source.data}
        training = shared | self.prompting | own("seed", "num_train_epochs", "per_device_train_batch_size")
        training |= {"scorer": self.scorer, "eval_strategy": "no", "validation_rows": 0}
        training |= {"recipe": self.recipe, "instruction": self.stored["instruction"]}
        if len(set(allowance["rows"].values())) == 1:  # with the same rows, the methods can share their sampled chains
            training["samples_dir"] = str(self.folder / "samples")
        testing = shared | own("limit", "num_examples") | {"sample": self.stored.get("questions")}
        if self.recipe == GRPO.name and self.options.num_chains > 1:  # the baselines sample as its models do
            testing["temperature"] = TrainingOptions.temperature
        testing |= {"train_data": data["train"], "seeds": [self.options.seed]}

        methods: Arguments = dict.fromkeys(self.methods)
        for name, rows in allowance["rows"].items():
            rate = self.options.lora_learning_rate if name == _LORA else None
            methods[name] = {
                "train": {"train_minutes": allowance["seconds"] / 60, "max_rows": rows, "learning_rate": rate}
            }
        values = models | own("num_thoughts", "num_chains") | {"data": data, "methods": methods}
        values |= {"train": _given(training), "eval": _given(testing)}
        return make_plan(_given(values), self.folder / _PLAN, self.folder, named_by_method=True)

    def _run_cells(self) -> None:
        """Each part of the budget is stored once it is decided, so that a resumed run keeps it."""
        options, seconds = self.options, 60 * self.options.minutes
        if "pace" not in self.stored:
            print("Timing the models on a few training rows.", flush=True)
            pace, available = self._find_pace(), len(self.test_rows[: options.limit])
            count = options.sample or options.limit or budget.questions_in_time(seconds, pace, self.methods, available)
            self._store(pace=asdict(pace), questions=min(count, available), available=available)
        untrained = [cell for cell in self._plan().cells if not cell.train]
        for cell in untrained:
            self._run_cell(cell)

        if "training" not in self.stored:
            pace = budget.Pace(**self.stored["pace"] | {"answering": {}})
            for cell in untrained:  # a whole run shows the pace better than the trial did
                pace.answering |= budget.seconds_per_answer(summarise(ResultFolder(cell.results)))
            sizes = self.stored["questions"], len(self.rows), recipe_class(self.recipe).shared_chains(self.rows)
            fits_first = any(special_projector_for(name, self.rows, self.recipe) for name in self.methods)
            allowance = budget.share_training(seconds, pace, self.methods, *sizes, fits_first)
            if allowance.overrun >= 1:
                late = recommendation.duration_text(allowance.overrun)
                warnings.warn(
                    f"--minutes is too short for these models, and will be passed by about {late}.", stacklevel=2
                )
            self._store(training=asdict(allowance))
        for cell in self._plan().cells:
            if cell.train:
                self._run_cell(cell)

    def _store(self, **decided: Any) -> None:
        self.stored |= decided
        outputs.write_outputs("compare", self.folder, {_PLAN: self.stored})

    def _find_pace(self) -> budget.Pace:
        method, prompting = self.trained[-1], _given(self.prompting)  # the one that has an assistant, if any has
        model = self.new_model(method=method, **recipe_settings(self.recipe, method) | prompting)
        start = time.perf_counter()  # after any download
        with warnings.catch_warnings(action="ignore"):  # the real runs warn, of the real rows
            model.config.kind = commonest_kind(self.rows)
            reading, learning = budget.time_training(model, self.rows)
            del model
            clear_device_cache(garbage_collection=True)
            unloaded = time.perf_counter()
            model = self.new_model(method=_TRAINED[0], **prompting)
            loading = time.perf_counter() - unloaded
            options = {name: getattr(self.options, name) for name in (*_DECODING, "num_examples")}
            answering = budget.time_answers(model, self.source, scorer=self.scorer, **options)
            if self.recipe == GRPO.name and self.prompting["instruction"] is None:
                self.stored["instruction"] = self._best_instruction(model, answering[BASELINE])
        answering = {name: self.options.num_chains * seconds for name, seconds in answering.items()}
        return budget.Pace(time.perf_counter() - start, loading, reading, learning, answering)

    def _best_instruction(self, model: SoftCoTForCausalLM, seconds_per_answer: float) -> str:
        """It is chosen here, once, so that the baselines and every trained method have the same one."""
        count = budget.trial_rows(60 * self.options.minutes, seconds_per_answer)
        options = TrainingOptions(max_new_tokens=self.options.max_new_tokens, batch_size=self.options.batch_size)
        sampler = Sampler(model, RowScorers(self.rows, (), self.scorer), options, progress=True)
        with TemporaryDirectory() as folder:
            return best_instruction(sampler, sample_rows(self.rows, count), Path(folder), announce=True)

    def _run_cell(self, cell: Cell) -> None:
        if cell.is_finished():
            self.commands.rescore(cell.eval)  # the scorer may have been edited
            return
        print(f"\n[{self.methods.index(cell.method) + 1}/{len(self.methods)}] {cell.method}", flush=True)
        is_answering = ResultFolder(cell.results).stored_settings()
        if cell.train and not is_answering and not Path(cell.train["output_dir"], TRAINING_ARGS_NAME).exists():
            clear_device_cache(garbage_collection=True)
            with suppress(DivergedError):  # its last good weights are tested, and the report says so
                self.commands.run("train", cell.train)
        clear_device_cache(garbage_collection=True)
        self.commands.run("eval", self._testing(cell))

    def _testing(self, cell: Cell) -> Arguments:
        """The cell's arguments, with `min_confidence` if its model can tell how sure it is."""
        model = cell.train and cell.train["output_dir"]
        can_tell = model and (Path(model, VERIFIER_NAME).exists() or _judges_replies(read_config(model, {}, {})))
        return cell.eval | _given({"min_confidence": self.options.min_confidence if can_tell else None})

    def _report(self, serve_flags: Sequence[str]) -> str:
        plan, stored = self._plan(), self.stored
        comparison = recommendation.measure_cells(plan)
        table, legend = recommendation.table(comparison), recommendation.legend(comparison)
        if stored["questions"] < stored["available"]:
            legend += f" The questions are a random sample of {stored['available']} rows."
            legend += "" if self.options.sample else " More --minutes would test more."
        chosen = next(cell for cell in plan.cells if cell.method == comparison.choice.chosen)
        request, how_to_ask = self._request(chosen)
        paragraphs = [
            legend,
            recommendation.effort(comparison, stored["training"]["seconds"], self.options.num_train_epochs),
            *(WARNING + line for line in comparison.warnings),
            *recommendation.recommend(comparison),
            how_to_ask,
        ]
        # A server offers the bare backbone beside any model.
        served = next(cell.train["output_dir"] for cell in (chosen, *plan.cells) if cell.train)
        serve = shlex.join(["softcot", "serve", served, *serve_flags])
        ask = shlex.join(["curl", _URL, "-H", "Content-Type: application/json", "-d", f"@{self.folder / _REQUEST}"])

        markdown = [
            *map(markdown_text, paragraphs),
            textwrap.indent(f"{serve}\n{ask}", "    "),
            f"![The plot]({_PLOT})",
        ]
        files: dict[str, Any] = {
            _TABLE: outputs.markdown_file("compare", table, markdown),
            _FIGURES: asdict(comparison),
            _PLOT: recommendation.draw_tradeoff(comparison),
            _REQUEST: json.dumps(request, indent=2, ensure_ascii=False) + "\n",
        }
        outputs.write_outputs("compare", self.folder, files)
        text = "\n\n".join([outputs.text_table(table), *(outputs.wrapped([paragraph]) for paragraph in paragraphs)])
        return f"{text}\n" + textwrap.indent(f"{serve}\n{ask}", "  ")

    def _request(self, chosen: Cell) -> tuple[dict[str, Any], str]:
        """The body of a request to the chosen method as it was tested, and a paragraph on how to use it."""
        name, messages = chosen.method, [{"role": "user", "content": ANY_QUESTION}]
        how = f'To serve it, and to ask it once you have put a question in place of "{ANY_QUESTION}" in {_REQUEST}:'
        if not chosen.train:
            header = ResultFolder(chosen.results).header()
            backbone, messages = header["settings"]["backbone_name_or_path"], header["about"]["chats"][chosen.method]
            name = Path(backbone).name if Path(backbone).is_absolute() else backbone
            examples = ", with its worked examples" * any(message["role"] == "assistant" for message in messages)
            given = self.prompting | asdict(self.options)
            lost = [flag for flag in ("chat_template_kwargs", "prompt_date", "constrain_labels") if given[flag]]
            flags = listed(f"--{flag.replace('_', '-')}" for flag in lost)
            caveat = f"The bare backbone is served without {flags}, so its replies may differ. " if lost else ""
            how = (
                f"It needs only the backbone, which is served beside any model as {name}. {_REQUEST} holds the chat "
                f"that was tested{examples}. Send all of it with each question. {caveat}{how}"
            )
        request: dict[str, Any] = {"user": "softcot compare", "model": name, "messages": messages}  # `user` is the mark
        request |= {"temperature": 0, "max_tokens": self.options.max_new_tokens}
        if self.options.num_chains > 1:
            voting = {key: self._testing(chosen).get(key) for key in ("num_chains", "min_confidence", "temperature")}
            request = _given(request | voting)
        if self.options.constrain_labels and chosen.train:
            request["constrain_labels"] = True
        return request, how


def _methods_to_train(asked: list[str] | None, loading: Arguments) -> list[str]:
    """Those that were asked for or, by default, all that the given models allow."""
    if not loading["backbone"]:
        raise ValueError("Give --backbone.")
    wanted = [name for name in _TRAINED if name in (asked or _TRAINED)]
    possible = [name for name in wanted if all(loading[role] for role in METHODS[name].roles)]
    if impossible := listed(name for name in wanted if name not in possible):
        if asked:
            raise ValueError(f"{impossible} needs --assistant.")
        warnings.warn(f"With no --assistant, {impossible} is left out.", stacklevel=2)
    if _LORA in possible and not find_spec("peft"):
        raise ImportError("LoRA needs peft: pip install 'softcot_hf[lora]'. Or leave lora out of --methods.")
    return possible


def _given(arguments: Arguments) -> Arguments:
    return {name: value for name, value in arguments.items() if value is not None}


def _judges_replies(config: SoftCoTConfig) -> bool:
    return method_of(config).judges_replies(config)
