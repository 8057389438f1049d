"""One training run, from the rows to the saved model and its verdict."""

import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainingArguments, set_seed

from ..checkpoints.config import read_config
from ..checkpoints.hub import prepare_repo, repo_name
from ..checkpoints.model_folder import holds_our_model, read_generation_config, stored_questions
from ..data.source import Data, DataSource, as_source, rows_fingerprint
from ..data.splits import example_hashes, sample_rows, training_hashes, without_examples
from ..data.tokenizing import example_settings
from ..engine import DEFAULT_MAX_NEW_TOKENS
from ..engine.solver import Solver
from ..evaluation.preview import show_first_row
from ..evaluation.settings import run_identity
from ..methods.tokenized_rows import Rows, tokenize_rows
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.examples import IGNORED
from ..prompting.template import decode
from ..scoring import UserScorer
from ..scoring.row_scorers import RowScorers, as_labels
from ..utils.terminal import say
from .arguments import ProjectorTrainingArguments, TrainingOptions, arguments_for, asked_length, rows_per_step
from .delivery import Delivery, has_mean_thoughts
from .divergence import DivergedError
from .first_prompt import TRIAL_SHARE, Trial, limit_for_solutions
from .held_out import LEAST_HELD_OUT, read_validation_rows, split_rows, stop_evaluating
from .plan import THEN, TrainingPlan, make_plan
from .recipes import Recipe, learn_by_reward, recipe_class
from .recipes.equations import OWN_CHAINS
from .run_folder import RunFolder
from .sampling import Sampler
from .stages import Stages
from .time_limit import TimeLimit
from .trainer import ProjectorTrainer
from .validation import Validation

# These count in a run's identity. The Trainer's others, such as logging, may change when it is resumed.
_TRAINER_SETTINGS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "world_size"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "optim", "label_smoothing_factor", "seed", "data_seed"),
)
_CHOSEN_SETTINGS = {"instruction", "examples"}
_VALIDATION_SHARE, _FEWEST_VALIDATED = 0.1, 8  # of a run's time, for one validation


def train_projector(
    model: SoftCoTForCausalLM,
    data: Data | DataSource,
    args: TrainingArguments,
    *,
    recipe: str | Sequence[str] | None = None,
    validation_data: Data | DataSource | None = None,
    validation_rows: int | None = None,
    scorer: UserScorer | None = None,
    **options: Any,
) -> ProjectorTrainer:
    """Train a model of any method as `softcot train` does, and save it in `args.output_dir`.

    Wherever `args` evaluates, the held-out questions are answered. The most accurate weights are kept, and the verdict
    against the best untrained prompt is printed, and goes in `model.config.training["validation"]`. If they are
    detectably worse than zero-shot, or score less than the model that the folder holds, a `ValueError` is raised, and
    they are neither saved as the model nor pushed. After a kill, or with a greater length, the same call goes on from
    the last checkpoint. After rows were added or corrected, it trains again.

    Args:
        model: The model to train. An untrained one takes the recipe's settings, apart from those it was given.
        data: A task's name, a file, a folder, a Hub data set, rows in memory, or a `DataSource`.
        args: The Trainer's arguments. Each stage or round has a Trainer of its own, with all of them.
        recipe: `gold`, `grpo`, `self-distill` or `equations`, or a list of them, which run in order, each from the
            best weights so far. Default: `["gold", "grpo"]` for rows with worked solutions, `grpo` for answers alone,
            and `gold` for labels, JSON and text.
        validation_data: Rows to validate on, in any of the forms of `data`. Default: some of `data` are held out.
        validation_rows: How many questions to validate on. Default: a tenth of `data`, from 30 to 200 where it
            allows, or all of `validation_data`.
        scorer: Your own reward function, `file.py:name`, or a list of them. Rows then need no answer. Default:
            the scorer of the answers' kind.
        **options: For any recipe, `select_by`, `max_new_tokens`, `batch_size`, `constrain_labels`, `engine`,
            `base_url`, `train_minutes`, `num_examples`, `max_rows`, `repetition_penalty` and `keep_worse`. For
            `equations`, `general_share`, `own_chains` and `samples_dir`. For `self-distill`, `num_samples`,
            `temperature`, `keep`, `rounds` and `samples_dir`. For `grpo`, `num_samples`, `temperature`,
            `length_penalty`, `questions_per_round`, `updates_per_round`, `max_kl`, `verifier` and `samples_dir`.

    Returns:
        The last stage's Trainer, which has its logs.
    """
    args, source, chosen = arguments_for(model, args), as_source(data), TrainingOptions(**options)
    set_seed(args.seed)

    # Read the rows, and see whether the folder holds a run that this one goes on with.
    all_rows, known_labels = source.rows("train", scorer is not None), model.config.labels or ()
    all_rows = all_rows if source.kind else as_labels(all_rows, known_labels)
    rows, given = sample_rows(all_rows, chosen.max_rows), []
    if validation_data is not None:
        given = read_validation_rows(validation_data, source, all_rows, scorer is not None, validation_rows)
    scorers, folder = RowScorers([*all_rows, *given], known_labels, scorer), RunFolder(args, rows, model.config)

    # Decide what is trained, and fill in what was not given.
    _set_learning_rate(model, args, folder.saved_choices)
    trained_limit = None if model.is_untrained else model.generation_config.max_new_tokens
    trained_limit = folder.saved_choices.get("max_new_tokens") or trained_limit  # as it was before the run raised it
    has_default_limit = not chosen.max_new_tokens
    chosen.max_new_tokens = chosen.max_new_tokens or trained_limit or DEFAULT_MAX_NEW_TOKENS
    if chosen.own_chains is None:
        chosen.own_chains = folder.saved_choices.get("own_chains", OWN_CHAINS)
    asked = [recipe] if isinstance(recipe, str) else list(recipe or ())
    plan = make_plan(model, rows, scorers.labels, asked, chosen.num_examples, folder.saved_choices)
    is_open = "system_prompt" in model.open_settings
    plan.method.apply(model)
    model.config.system_prompt_from_rows |= is_open and bool(model.config.system_prompt)

    # Tokenize, and hold some rows out.
    sampler = Sampler(model, scorers, chosen, progress=not args.disable_tqdm and args.should_log)
    fitting = tokenize_rows(model, rows, sampler.progress)
    held = tokenize_rows(model, given, sampler.progress) if given else None
    in_step = sum(recipe_class(name).rows_in_step(args, chosen) for name in plan.recipes)
    least = folder.saved_choices.get("least_held_out", LEAST_HELD_OUT)
    parts = split_rows(fitting, held, validation_rows, args, in_step, least)
    run = TrainingRun(plan, sampler, folder, *parts, has_default_limit)
    own_options = run.settings() | {
        "validation_data": rows_fingerprint(given) if given else None,
        "least_held_out": least,
    }
    return run.train(source.name, run_identity(model, rows, scorers, own_options))


def _with_recipe(recipe: str) -> Callable[..., ProjectorTrainer]:
    function = partial(train_projector, recipe=recipe)
    function.__doc__ = f"`train_projector` with `recipe={recipe!r}`. It takes the same arguments."
    return function


train_gold = _with_recipe("gold")
train_equations = _with_recipe("equations")
train_self_distill = _with_recipe("self-distill")
train_grpo = _with_recipe("grpo")


@dataclass
class TrainingRun:
    """The steps of a run: choose the prompt, prepare the weights, train the stages, and deliver the best weights."""

    plan: TrainingPlan
    sampler: Sampler
    folder: RunFolder
    trained: Rows
    held_out: Rows
    has_default_limit: bool  # of the tokens in a reply

    def __post_init__(self) -> None:
        self.model, self.args, self.options = self.sampler.model, self.folder.args, self.sampler.options
        if self.options.train_minutes and self.args.world_size > 1:
            raise ValueError("train_minutes needs one process. Use max_steps in its place.")
        self.pool = self.trained.rows  # with any that become worked examples
        self._make_recipes()

    def settings(self) -> dict[str, Any]:
        """The run's own part of its identity. A prompt that it chooses is not in that, but in its checkpoints."""
        chosen: dict[str, Any] = {"instruction": ""} if learn_by_reward(self.plan.recipes) else {}
        if self.plan.num_examples != 0:
            chosen["examples"] = None
        return {
            **self._recipe_settings(),
            **{name: getattr(self.args, name) for name in _TRAINER_SETTINGS},
            **{"quantization": self.model.quantization, "repetition_penalty": self.options.repetition_penalty},
            **{name: value for name, value in chosen.items() if name not in self.model.given_settings},
            "num_examples": self.plan.num_examples,
        }

    def train(self, data_name: str, identity: dict[str, Any]) -> ProjectorTrainer:
        model, sampler = self.model, self.sampler
        folders = self.folder.stage_folders(sum(recipe.stages for recipe in self.recipes))
        checkpoint = self.folder.find_checkpoint(folders, identity)
        if checkpoint and self.folder.has_other_rows and any(recipe.stages > 1 for recipe in self.recipes):
            raise ValueError("A run of several stages or rounds cannot go on with other rows. Give a new --output-dir.")
        self._check_before_writing(checkpoint)
        with ExitStack() as stack:
            stack.enter_context(self.folder.running(identity, asked_length(self.args, self.options), checkpoint))
            if self.folder.trains_again:
                say(f"The rows have changed, so this trains again. {self.folder.path} keeps its model meanwhile.")
            say(self.plan.describe(model))
            if minutes := self.options.train_minutes:
                sampler.limit = TimeLimit(60 * minutes, 1 + has_mean_thoughts(model))
                stack.enter_context(sampler.limit.bar.shown() if sampler.progress else nullcontext())
            if not hasattr(model, "hf_device_map"):
                model.to(self.args.device)  # the Trainer would do so too late for reading and sampling
            self._choose_prompt(checkpoint)
            self._show_first_row()
            validation = self._validation(checkpoint)
            self._prepare_weights(resuming=bool(checkpoint))
            facts = {"data": data_name, **self._recipe_settings(), "held_out_rows": len(self.held_out.rows)}
            optional = {"stages": len(folders) if folders[1:] else None, "scorer": identity["scorer"]}
            facts |= {name: fact for name, fact in optional.items() if fact} | {"run": self.folder.identity}
            drop = self._drop_examples if self.plan.num_examples is None and model.config.examples else None
            try:
                stages = Stages(self.recipes, folders, self.held_out, validation, sampler.limit, facts, drop)
                trainer, recipe, kept_step = stages.train(checkpoint)
            except DivergedError as error:
                folder = self.folder.path / "_diverged" if holds_our_model(self.folder.path) else self.folder.path
                model.eval().record_training(facts | {"stopped": str(error)})
                model.save_pretrained(folder, is_main_process=self.args.should_save)
                raise DivergedError(f"{error} They are in {folder}.") from None
            names = [own.name for own in self.recipes for _ in range(own.stages)]
            summary = Delivery(trainer, recipe, kept_step, validation, self.held_out.rows).deliver(names)
        say(summary)
        return trainer

    def _make_recipes(self) -> None:
        has_default_length = getattr(self.args, "has_default_length", False) and not self.options.train_minutes
        most_steps = self.plan.method.enough_steps(self.model, self.trained.rows) if has_default_length else None
        self.recipes: list[Recipe] = []
        names = self.plan.recipes
        for number, name in enumerate(names, 1):
            place = sum(recipe.stages for recipe in self.recipes), most_steps, learn_by_reward(names[number:][:1])
            self.recipes.append(recipe_class(name)(self.sampler, self.trained, self.folder, *place))

    def _recipe_settings(self) -> dict[str, Any]:
        settings = {name: value for recipe in self.recipes for name, value in recipe.settings().items()}
        return {"recipe": THEN.join(self.plan.recipes), "rows": len(self.trained.rows), **settings}

    def _check_before_writing(self, checkpoint: Path | None) -> None:
        """What the engine or the Hub would refuse shows now, and not after hours of training."""
        model, args, options = self.model, self.args, self.options
        if checkpoint:
            model.training_questions |= stored_questions(checkpoint)
            model.generation_config = read_generation_config(str(checkpoint), {})
        if options.repetition_penalty:
            model.generation_config.repetition_penalty = options.repetition_penalty
        if options.base_url:
            Solver(model, **options.decoding())
        if args.push_to_hub and args.process_index == 0:
            is_settled = checkpoint and not self.recipes[1:] and not read_config(checkpoint, {}, {}).examples
            adds_examples = self.plan.num_examples != 0 and not is_settled
            prepare_repo(model.config, repo_name(args), args.hub_private_repo, args.hub_token, False, adds_examples)

    def _choose_prompt(self, checkpoint: Path | None) -> None:
        """Choose what the user left open in the prompt, and the token limit. A resumed run takes its checkpoint's."""
        model, options, chosen = self.model, self.options, dict[str, Any]()
        if self.has_default_limit and checkpoint:
            options.max_new_tokens = max(options.token_limit, model.generation_config.max_new_tokens or 0)
        elif self.has_default_limit and self.recipes[0].imitates_gold:
            lengths = [len(own[-1]["labels"]) - own[-1]["labels"].count(IGNORED) for own in self.trained.examples]
            options.max_new_tokens = limit_for_solutions(lengths, options.token_limit)
        if checkpoint:
            config = read_config(checkpoint, {}, {})
            chosen = {name: getattr(config, name) for name in model.open_settings & _CHOSEN_SETTINGS}
        else:
            chains = sum(own.steps(len(own.rows)) * own.rows_in_step(own.args, options) for own in self.recipes)
            trial = Trial(
                self.sampler, self.pool, self.recipes[0].shared_samples / "instructions", TRIAL_SHARE * chains
            )
            may_raise_limit = self.has_default_limit and (self._validates or learn_by_reward(self.plan.recipes))
            instruction, examples = trial.best(self.plan.recipes, self.plan.num_examples, may_raise_limit)
            chosen = {"instruction": instruction}
            if examples:
                chosen["examples"] = example_settings(examples, None)["examples"]
                for row in examples:
                    say(f"The prompt has row {row['id']} as a worked example. The model stores it, and may repeat it.")
        if options.token_limit > (model.generation_config.max_new_tokens or DEFAULT_MAX_NEW_TOKENS):
            model.generation_config.max_new_tokens = options.token_limit  # or its replies would be cut off in use
        before = model.method
        model.fill_in(**chosen)
        if model.method is not before or model.config.examples:
            self._tokenize_again()

    def _tokenize_again(self) -> None:
        """Follow a change of the prompt. Its worked examples are neither trained nor validated on."""
        model, hashes = self.model, example_hashes(self.model.config.examples or ())
        model.training_questions |= hashes
        trained, held = (without_examples(rows, hashes) for rows in (self.pool, self.held_out.rows))
        if not trained:
            raise ValueError("Every training row is one of the worked examples. Give more rows.")
        self.trained = tokenize_rows(model, trained, self.sampler.progress)
        self.held_out = tokenize_rows(model, held, False) if held else Rows([], [])
        if not held:
            stop_evaluating(self.args)
        self._make_recipes()

    def _drop_examples(self) -> tuple[list[Recipe], Rows]:
        self.model.config.examples = None
        self.model.start_afresh()
        self._tokenize_again()
        self._read_ahead()
        self.recipes[-1].start()
        return self.recipes, self.held_out

    def _validation(self, checkpoint: Path | None) -> Validation | None:
        """Under a time limit, it has only as many rows as leave most of the time for training."""
        if (limit := self.sampler.limit) and (seconds := self.sampler.seconds_per_answer):
            fitting = int(_VALIDATION_SHARE * limit.seconds / seconds)
            count = min(max(LEAST_HELD_OUT, fitting // 2), max(_FEWEST_VALIDATED, fitting))
        else:
            facts = (read_config(checkpoint, {}, {}).training or {}) if limit and checkpoint else {}
            count = facts.get("held_out_rows", len(self.held_out.rows))
        order = Random(0).sample(range(len(self.held_out.rows)), len(self.held_out.rows))  # a file may be sorted
        self.held_out = self.held_out.take(sorted(order[:count]))
        if not self._validates:
            return None
        by_reward = [recipe.first_stage for recipe in self.recipes if recipe.learns_by_reward]
        validation = Validation(self.sampler, self.held_out.rows, self.pool, self.folder, by_reward)
        if limit:
            validation.untrained()  # answered now, so that the limit knows what is left to do
        return validation

    def _show_first_row(self) -> None:
        if self.sampler.progress:
            first = self.recipes[0]
            reply = [token for token in first.examples[0][0]["labels"][:-1] if token != IGNORED]
            with tqdm.external_write_mode(sys.stderr):
                shown = decode(self.model.tokenizer, reply) if first.imitates_gold else None
                show_first_row(self.model, first.rows[0], None, shown)

    def _prepare_weights(self, resuming: bool) -> None:
        """Have the assistant read the questions, fit what takes no steps, and choose the first weights."""
        model, first = self.model, self.recipes[0]
        starts_afresh = model.is_untrained and not resuming
        self._read_ahead()
        if found := self.plan.method.fit(model, first.rows, self.sampler.progress):
            say(found)
        if starts_afresh:
            first.start()
        model.training_questions |= training_hashes(self.pool)

    def _read_ahead(self) -> None:
        model, first, questions = self.model, self.recipes[0], self.recipes[0].questions()
        # A short run would read more questions than it trains on.
        rows_read = first.steps(len(questions)) * rows_per_step(first.args)
        is_long = not self.options.train_minutes and rows_read >= len(questions)
        ahead = [row["question"] for row in self.held_out.rows] if self._validates else []
        fits_to_all = model.config.projector_init == "fitted" and not model.method.frame
        if not first.learns_by_reward and (is_long or fits_to_all):
            ahead += questions
        model.method.read_ahead(ahead, model.config.num_thoughts, self.sampler.progress)

    @property
    def _validates(self) -> bool:
        return self.options.select_by == "accuracy" and self.args.eval_strategy != "no"


def _set_learning_rate(model: SoftCoTForCausalLM, args: TrainingArguments, saved: dict[str, Any]) -> None:
    """Give arguments that have no rate the resumed run's, or the method's. The stock ones cannot tell that."""
    rate = model.method.learning_rate
    if isinstance(args, ProjectorTrainingArguments):
        args.learning_rate = saved.get("learning_rate", rate) if args.has_default_rate else args.learning_rate
    elif args.learning_rate == TrainingArguments.learning_rate != rate:
        said = f"The learning rate is the Trainer's default, {args.learning_rate:g}."
        warnings.warn(f"{said} For {model.config.method}, `softcot train` uses {rate:g}.", stacklevel=3)
