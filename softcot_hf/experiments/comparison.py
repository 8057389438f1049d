"""`softcot compare`: a sweep with one cell for each method, whose sizes follow from the time allowed."""

import time
import warnings
from dataclasses import asdict, dataclass, field, replace
from importlib.util import find_spec
from math import inf
from operator import index
from pathlib import Path
from typing import Any

from accelerate.utils.memory import clear_device_cache

from ..checkpoints.migrations import upgrade_comparison_plan
from ..checkpoints.model_folder import holds_our_model
from ..data.source import DataSource, rows_fingerprint
from ..data.splits import find_leaks, shared_system_prompt, training_hashes
from ..engine import DEFAULT_MAX_NEW_TOKENS
from ..evaluation.model_loading import PROMPTING, Loading, prompting
from ..evaluation.named_models import load_model
from ..evaluation.summary import summarise
from ..evaluation.verdict import BASELINE, FEW_SHOT, UNTUNED, listed
from ..methods import METHODS
from ..modeling_softcot import SoftCoTForCausalLM
from ..scoring.row_scorers import RowScorers
from ..training.arguments import TrainingOptions
from ..training.first_prompt import choose_prompt
from ..training.plan import THEN, make_plan
from ..training.recipes import RECIPES, choose_recipes, learn_by_reward, recipe_class
from ..utils.flags import build, option
from ..utils.processes import process_state
from ..utils.storage import check_types, read_json, reading, refuse_other_settings, sole_run
from . import outputs
from .budget import Timings, fits_without_steps, time_answers, time_training
from .cells import REMEDY, check_cells, run_cells
from .comparison_report import REPORT_NAMES, duration_text, write_comparison
from .grid import Arguments, Cell, Grid

_LORA, _PLAN = "lora", "plan.json"
# From the simplest to deploy. LoRA changes the backbone's layers, and SoftCoT needs a second model.
_UNTRAINED, _TRAINED = (BASELINE, FEW_SHOT), ("prompt-tuning", _LORA, "softcot")
_EPOCHS = 10  # for recipes that only imitate, whose own default would often leave time unused
_LARGEST_OPTION = 1_000_000
_STEP_OPTIONS = ("num_train_epochs", "lora_learning_rate", "per_device_train_batch_size")
_GRID_KEYS = ("backbone", "assistant", "num_thoughts", "num_chains")


@dataclass
class CompareOptions:
    """The flags that `softcot compare` does not share with other commands."""

    output_dir: str = field(metadata={"help": "After a kill, the same command goes on from this folder."})
    test_data: str | None = option(None, "The questions that decide. Default: the test split of --data.")
    minutes: float = option(30, "For the whole command, from when the models have first loaded.")
    methods: list[str] | None = option(None, "Those to train. Default: all that can be.", choices=_TRAINED)
    recipe: list[str] | None = option(
        None, "What they learn from. Several run in order. Default: as for `softcot train`.", choices=list(RECIPES)
    )
    num_train_epochs: float | None = option(
        None, f"A method stops early after so many passes over its rows. Default: {_EPOCHS}, or with grpo its own."
    )
    lora_learning_rate: float | None = option(None, f"LoRA's learning rate. Default: {METHODS[_LORA].learning_rate:g}.")
    seed: int = option(0, "The seed for training, and for drawing few-shot's worked examples.")
    per_device_train_batch_size: int | None = option(None, "Rows in a training step. Default: as for `softcot train`.")

    def __post_init__(self) -> None:
        for name in ("minutes", *_STEP_OPTIONS):
            if (value := getattr(self, name)) is not None and not 0 < value <= _LARGEST_OPTION:
                raise ValueError(f"{name} must be a number above 0 and at most {_LARGEST_OPTION:,}, not {value}.")


class Comparison:
    """Trains and tests each method. Making one reads the data and checks the `arguments`, and writes nothing.

    `plan` is the content of plan.json. Each share of the budget is stored once it is decided, for a resumed run.
    """

    def __init__(self, arguments: Arguments) -> None:
        if process_state().num_processes > 1:
            raise ValueError("softcot compare times one process, so run it without a launcher.")
        self.arguments, self.options = arguments, build(CompareOptions, arguments)
        self.folder, self.seconds = Path(self.options.output_dir).expanduser(), 60 * self.options.minutes
        self.trained = _methods_to_train(arguments)
        source, keep_columns = build(DataSource, arguments), bool(arguments["scorer"])
        self.rows = source.rows("train", keep_columns)
        if not self.options.test_data and source.is_single_split:
            raise ValueError(f"{source.name} has no test split. Give --test-data, with other questions.")
        self.data = {"train": source.data, "test": self.options.test_data or source.data}
        self.test_rows = replace(source, data=self.data["test"]).rows("test", keep_columns, needs_rationale=False)
        if all(find_leaks(self.test_rows, training_hashes(self.rows))):
            raise ValueError("Every test question is also a training question. Give other --test-data.")
        self._open_folder()
        check_cells(self._cells())

    @property
    def methods(self) -> list[str]:
        return [*_UNTRAINED, *[UNTUNED] * bool(self.plan["examples"]), *self.trained]

    def run(self, serve_flags: list[str]) -> str:
        """Run or go on, write the report and return its text. `serve_flags` load a model as it was tested here."""
        with sole_run(self.folder):
            self._open_folder()  # another run may have written to it meanwhile
            if "pace" not in self.plan:
                self._time_trial()
            run_cells(self._cells()[: len(_UNTRAINED)])
            if "training" not in self.plan:
                self._share_training()
            run_cells(self._cells()[len(_UNTRAINED) :])
            return write_comparison(self.folder, self._cells(), self.plan, serve_flags)

    def _open_folder(self) -> None:
        """Read the plan of the run in the folder, if there is one. Raise if this run would destroy anything."""
        outputs.check_outputs("compare", self.folder, [_PLAN, *REPORT_NAMES])
        stored = _read_plan(self.folder / _PLAN) if (self.folder / _PLAN).exists() else {}
        asked = self.options.recipe
        recipes = asked or choose_recipes(self.rows, self.trained[0])[0]
        defaults = {"lora_learning_rate": METHODS[_LORA].learning_rate}
        defaults |= {} if learn_by_reward(recipes) else {"num_train_epochs": _EPOCHS}
        if stored:  # it goes on as it began
            recipes, defaults = stored["settings"]["used_recipe"].split(THEN), stored["settings"]
        self.recipes = recipes
        # The data is known by its rows, wherever they are kept and however they are read.
        may_change = ("output_dir", "device_map", *DataSource.__dataclass_fields__)
        settings = {name: value for name, value in self.arguments.items() if name not in may_change}
        settings |= {"methods": self.trained, "recipe": asked and THEN.join(asked), "used_recipe": THEN.join(recipes)}
        settings |= {name: settings[name] or defaults.get(name) for name in _STEP_OPTIONS}
        settings["max_new_tokens"] = settings["max_new_tokens"] or DEFAULT_MAX_NEW_TOKENS  # before it is raised
        settings["scorer"] = settings["scorer"] and " ".join(settings["scorer"])
        settings |= {"data": rows_fingerprint(self.rows), "test_data": rows_fingerprint(self.test_rows)}
        prompt = {"instruction": self.arguments["instruction"], "examples": {}}  # the rows, for each method
        self.plan = stored or {"settings": settings, **prompt, "training_options": {"recipe": asked}}
        begun = {name: value for name, value in self.plan["settings"].items() if stored and name in settings}
        refuse_other_settings(self.folder, begun, settings, REMEDY)
        for cell in () if stored else self._cells():
            if cell.results.stored_settings() or (cell.train and holds_our_model(Path(cell.model))):
                raise FileExistsError(f"{self.folder} holds {cell.method} from another command. {REMEDY}")

    def _cells(self) -> list[Cell]:
        """The sweep, with as much of the budget as has been decided."""
        given = {name: value for name, value in self.arguments.items() if value is not None}
        values = {name: given.pop(name) for name in _GRID_KEYS if name in given}
        shared = {name: value for name, value in given.items() if name not in ("data", "output_dir", "methods")}
        shared["max_new_tokens"] = self.plan.get("max_new_tokens", self.plan["settings"]["max_new_tokens"])
        steps = {name: self.plan["settings"].get(name) for name in _STEP_OPTIONS}
        # The prompt is chosen once for all, so no run chooses one of its own.
        training = shared | steps | {"instruction": self.plan["instruction"] or "", "num_examples": 0}
        training |= self.plan["training_options"]
        testing = {name: value for name, value in shared.items() if name not in PROMPTING}
        testing |= {"train_data": self.data["train"], "seeds": [self.options.seed]}
        testing["sample"] = self.plan.get("questions", self.arguments["sample"])
        if learn_by_reward(self.recipes) and values["num_chains"] > 1:  # the baselines sample as its models do
            testing["temperature"] = TrainingOptions.temperature

        methods: Arguments = dict.fromkeys(self.methods)
        if shares := self.plan.get("training"):
            training["train_minutes"] = shares["seconds"] / 60
            if len(set(shares["rows"].values())) == 1:  # with the same rows, the methods can share their sampled chains
                training["samples_dir"] = str(self.folder / "samples")
            for name in self.trained:
                own = {"max_rows": shares["rows"].get(name), "examples": self.plan["examples"].get(name)}
                if own["examples"] and "system_prompt" not in given:  # or one example's would become every chat's
                    own["system_prompt"] = shared_system_prompt(self.rows) or ""
                rate = steps["lora_learning_rate"] if name == _LORA else None
                methods[name] = {"train": own | {"learning_rate": rate}}
        values |= {"data": self.data, "methods": methods, "train": training, "eval": testing}
        return Grid(values, self.folder, named_by_method=True).cells

    def _store(self, **decided: Any) -> None:
        self.plan |= decided
        outputs.write_outputs("compare", self.folder, {_PLAN: self.plan})

    def _time_trial(self) -> None:
        """Time each kind of work, and choose the prompt and the number of test questions."""
        print("Timing the models on a few training rows.", flush=True)
        arguments, asked = self.arguments, self.options.recipe or []
        few_shot = self._cells()[1].eval | {"instruction": arguments["instruction"]}
        method = self.trained[-1]  # the one that has an assistant, if any has
        model = build(Loading, arguments).new(method=method, **prompting(arguments))
        start = time.perf_counter()  # after any download
        with warnings.catch_warnings(action="ignore"):  # the real runs warn, of the real rows
            # As in `softcot train`, a recipe that was named may take no example, and neither may some projectors.
            with_examples = self.trained if not asked or learn_by_reward(asked) else []
            if make_plan(model, self.rows, RowScorers(self.rows).labels, asked, None, {}).num_examples == 0:
                with_examples = with_examples[:-1]
            per_row = time_training(model, self.rows)
            del model
            clear_device_cache(garbage_collection=True)
            unloaded = time.perf_counter()
            model = load_model(few_shot)
            loading = time.perf_counter() - unloaded
            self._choose_prompt(model, with_examples)
            answering = time_answers(model, few_shot | {"max_new_tokens": self.plan["max_new_tokens"]})
        answering = {name: arguments["num_chains"] * seconds for name, seconds in answering.items()}
        timings = Timings(time.perf_counter() - start, loading, *per_row, answering)
        count = arguments["sample"] or arguments["limit"] or timings.questions_in_time(self.seconds, self.methods)
        available = len(self.test_rows[: arguments["limit"]])
        self._store(pace=asdict(timings), questions=min(count, available), available=available)

    def _choose_prompt(self, model: SoftCoTForCausalLM, with_examples: list[str]) -> None:
        """Choose every method's instruction and token limit, and one worked example for the methods `with_examples`."""
        options = {name: self.arguments[name] for name in ("scorer", "max_new_tokens", "batch_size")}
        options |= {"train_minutes": self.options.minutes, "num_examples": None if with_examples else 0}
        chosen = choose_prompt(model, self.rows, self.recipes, **options)
        rows = [{name: value for name, value in row.items() if name != "columns"} for row in chosen["examples"]]
        self.plan |= chosen | {"examples": dict.fromkeys(with_examples if rows else (), rows)}

    def _share_training(self) -> None:
        timings = build(Timings, self.plan["pace"])
        for cell in self._cells()[: len(_UNTRAINED)]:  # a whole run shows the speed better, if any question fitted
            if seconds := summarise(cell.results)["methods"][cell.method]["seconds_per_answer"]:
                timings.answering = timings.answering | {cell.method: seconds}
        sizes = self.plan["questions"], len(self.rows), recipe_class(self.recipes[0]).shared_chains(self.rows)
        fits_rows = fits_without_steps(self.trained[-1], self.rows, self.recipes[0])
        shares = timings.share_training(self.seconds, self.methods, *sizes, fits_rows)
        if shares["overrun"] >= 1:
            late = duration_text(shares["overrun"])
            warnings.warn(f"--minutes is too short for these models, and will be passed by about {late}.", stacklevel=2)
        self._store(training=shares)


def _read_plan(path: Path) -> dict[str, Any]:
    plan = read_json(path)
    with reading(path):
        plan = upgrade_comparison_plan(plan)
        for recipe in plan["settings"]["used_recipe"].split(THEN):
            recipe_class(recipe)
        check_types(plan, {"examples": dict, "training_options": dict})
        timings, shares = build(Timings, plan["pace"]), plan.get("training", {"seconds": 1, "rows": {}})
        counts = plan["questions"], plan["available"], plan.get("max_new_tokens", 1), *shares["rows"].values()
        answering = timings.seconds_to_answer(_TRAINED)
        seconds = timings.trial, timings.loading, timings.learning, answering, shares["seconds"]
        if min(map(index, counts)) < 1 or not all(0 <= own < inf for own in seconds):
            raise ValueError("a count or a time is out of range")
    return plan


def _methods_to_train(arguments: Arguments) -> list[str]:
    """Those that were asked for or, by default, all that the given models allow."""
    if not arguments["backbone"]:
        raise ValueError("Give --backbone.")
    wanted = [name for name in _TRAINED if name in (arguments["methods"] or _TRAINED)]
    possible = [name for name in wanted if all(arguments[role] for role in METHODS[name].roles)]
    if arguments["methods"] and (impossible := listed(name for name in wanted if name not in possible)):
        raise ValueError(f"{impossible} needs --assistant.")
    if _LORA in possible and not find_spec("peft"):
        raise ImportError("LoRA needs peft: pip install 'softcot_hf[lora]'. Or leave lora out of --methods.")
    return possible
