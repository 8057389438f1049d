"""One training run, from the rows to the saved model and its verdict."""

import copy
import shutil
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils.memory import clear_device_cache
from transformers import GenerationConfig, TrainingArguments

from ..checkpoints.hub import prepare_repo, repo_name
from ..checkpoints.model_folder import holds_our_model, stored_questions
from ..data.source import Data, DataSource, as_source, rows_fingerprint
from ..data.splits import row_key, sample_rows
from ..engine.solver import Solver
from ..evaluation.preview import show_first_row
from ..evaluation.settings import prompt_settings
from ..methods.tokenized_rows import Rows, commonest_kind, tokenize_rows
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.examples import IGNORED
from ..prompting.template import decode
from ..scoring.row_scorers import RowScorers, UserScorer
from ..upstream import use_one_gpu
from .arguments import TrainingOptions, arguments_for, count_steps, refuse_sharding, rows_per_step
from .divergence import DivergedError
from .plan import Plan, make_plan
from .recipes import Recipe, recipe_class
from .recipes.equations import OWN_CHAINS
from .run_folder import RunFolder, keep_as_checkpoint, last_checkpoint, train_from
from .sampling import Sampler
from .time_limit import TimeLimit, estimate_seconds, training_seconds
from .trainer import CachePrompts, ProjectorTrainer, held_out_losses
from .training_rows import read_validation_rows, split_rows
from .validation import Validation

# A run is the same run if these agree. The others, such as logging, may change when it is resumed.
_CONFIG_SETTINGS = (
    *("backbone_name_or_path", "assistant_name_or_path", "num_thoughts", "projector_init"),
    *("instruction", "assistant_instruction", "placeholder", "thought_position"),
    *("method", "num_sets", "contrastive_weight", "lora_rank", "thoughts_per_step"),
)
_TRAINER_SETTINGS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "world_size", "num_train_epochs", "max_steps"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "optim", "label_smoothing_factor", "seed", "data_seed"),
)


def train_projector(
    model: SoftCoTForCausalLM,
    data: Data | DataSource,
    args: TrainingArguments,
    *,
    recipe: str | None = None,
    validation_data: Data | DataSource | None = None,
    validation_rows: int | None = None,
    scorer: UserScorer | None = None,
    **options: Any,
) -> ProjectorTrainer:
    """Train a model of any method as `softcot train` does, and save it in `args.output_dir`.

    Wherever `args` evaluates, the held-out questions are answered. The most accurate weights are kept, and the verdict
    against zero-shot goes in `model.config.training["validation"]`. If they are detectably worse than zero-shot, a
    `ValueError` is raised, and they are neither saved as the model nor pushed. After a kill, the same call goes on from
    the last checkpoint. After rows were added or corrected, it trains again, and then replaces the folder's model.

    Args:
        model: The model to train. An untrained one takes the recipe's settings, apart from those it was given.
        data: A task's name, a file, a folder, a Hub data set, rows in memory, or a `DataSource`.
        args: The Trainer's arguments. Each stage or round has a Trainer of its own, with all of them.
        recipe: `gold`, `grpo`, `self-distill` or `equations`. Default: chosen from the rows.
        validation_data: Rows to validate on, in any of the forms of `data`. Default: some of `data` are held out.
        validation_rows: How many questions to validate on. Default: a tenth of `data`, at most 200, or all of
            `validation_data`.
        scorer: Your own function with trl's reward signature, or `file.py:name`. Rows then need no answer. Default:
            the scorer of the answers' kind.
        **options: For any recipe, `select_by`, `max_new_tokens`, `batch_size`, `constrain_labels`, `engine`,
            `base_url`, `train_minutes`, `max_rows`, `repetition_penalty` and `keep_worse`. For `equations`,
            `general_share`, `own_chains` and `samples_dir`. For `self-distill`, `num_samples`, `temperature`, `keep`,
            `rounds` and `samples_dir`. For `grpo`, `num_samples`, `temperature`, `length_penalty`,
            `questions_per_round`, `updates_per_round`, `max_kl`, `verifier` and `samples_dir`.

    Returns:
        The last stage's Trainer, which has its logs.
    """
    args, source, chosen = arguments_for(model, args), as_source(data), TrainingOptions.from_keywords(options)
    _check_arguments(model, args)

    # Read the rows, and see whether the folder holds a run that this one goes on with.
    folder = RunFolder(args)
    all_rows = folder.read_rows(source, model.config, scorer is not None, chosen.max_rows)
    rows, given = sample_rows(all_rows, chosen.max_rows), []
    if validation_data is not None:
        given = read_validation_rows(validation_data, source, commonest_kind(all_rows), scorer is not None)
        given = given[:validation_rows]
    scorers = RowScorers([*all_rows, *given], model.config.labels or (), scorer)

    # Decide what is trained, and fill in what the model was not given.
    plan = make_plan(model, rows, scorers.labels, recipe, folder.saved_choices)
    plan.method.apply(model)
    if chosen.own_chains is None:
        chosen = replace(chosen, own_chains=folder.saved_choices.get("own_chains", OWN_CHAINS))

    # Tokenize, and hold some rows out.
    sampler = Sampler(model, scorers, chosen, progress=not args.disable_tqdm and args.should_log)
    fitting = tokenize_rows(model, rows, sampler.progress)
    held = tokenize_rows(model, given, sampler.progress) if given else None
    chosen_recipe = recipe_class(plan.recipe)
    trained, held = split_rows(fitting, held, validation_rows, args, chosen_recipe.rows_in_step(args, chosen))
    has_default_length = getattr(args, "has_default_length", False) and not chosen.train_minutes
    if has_default_length and (enough := plan.method.enough_steps(model, trained.rows, folder.saved_choices)):
        args.max_steps = min(count_steps(args, len(trained.rows)), enough)

    run = Run(plan, chosen_recipe(sampler, trained, args), held, folder)
    hashes = {"data": rows_fingerprint(fitting.rows), "validation_data": rows_fingerprint(given) if given else None}
    return run.train(source.name, hashes | run.settings())


def _with_recipe(recipe: str) -> Callable[..., ProjectorTrainer]:
    function = partial(train_projector, recipe=recipe)
    function.__doc__ = f"`train_projector` with `recipe={recipe!r}`. It takes the same arguments."
    return function


train_gold = _with_recipe("gold")
train_equations = _with_recipe("equations")
train_self_distill = _with_recipe("self-distill")
train_grpo = _with_recipe("grpo")


@dataclass
class Run:
    """Trains a recipe's stages one after another, each with a new `Trainer`, and delivers the best weights."""

    plan: Plan
    recipe: Recipe
    held_out: Rows
    folder: RunFolder

    def __post_init__(self) -> None:
        self.model, self.args, self.sampler = self.recipe.model, self.recipe.args, self.recipe.sampler
        self.options, self.stages = self.sampler.options, self.folder.stage_folders(self.recipe.stages)
        validates = self.options.select_by == "accuracy" and self.args.eval_strategy != "no"
        validation = Validation(self.sampler, self.held_out.rows, self.folder.path, self.recipe.token_cost)
        self.validation = validation if validates else None
        if self.options.train_minutes and (self.args.world_size > 1 or self.recipe.stages > 1):
            raise ValueError("train_minutes needs one process and one stage or round. Use max_steps in its place.")

    def settings(self) -> dict[str, Any]:
        """All that decides what is learned, apart from the data."""
        model, options = self.model, self.options
        own = [name for name, setting in model.method.settings.items() if setting.help]
        return {
            **{"recipe": self.recipe.name, "rows": len(self.recipe.rows), **self.recipe.settings()},
            **{name: getattr(model.config, name) for name in (*_CONFIG_SETTINGS, *own)},
            **{name: getattr(self.args, name) for name in _TRAINER_SETTINGS},
            **{f"{role}_fingerprint": part.fingerprint for role, part in model.frozen.items()},
            **{"scorer": self.sampler.scorers.settings()["scorer"], "quantization": model.quantization},
            **{"train_minutes": options.train_minutes, "repetition_penalty": options.repetition_penalty},
            **prompt_settings(model),
            **dict.fromkeys(self.recipe.chosen_settings(), ""),
        }

    def train(self, data_name: str, settings: dict[str, Any]) -> ProjectorTrainer:
        checkpoint = self.folder.find_checkpoint(self.stages, settings)
        self._check_before_writing(checkpoint)
        facts = {"data": data_name, "recipe": self.recipe.name, "rows": len(self.recipe.rows)}
        facts |= {"held_out_rows": len(self.held_out.rows), **self.recipe.settings()}
        optional = {"stages": self.recipe.stages if self.stages[1:] else None, "scorer": settings["scorer"]}
        facts |= {name: fact for name, fact in optional.items() if fact}

        with self.folder.running(settings, checkpoint):
            minutes = self.options.train_minutes
            limit = TimeLimit(60 * minutes, self.folder.path) if minutes else None
            if not hasattr(self.model, "hf_device_map"):
                self.model.to(self.args.device)  # the Trainer would do so too late for reading and sampling
            self._announce()
            self.recipe.settle_prompt(checkpoint)
            self._show_first_row()
            self._prepare_weights(resuming=bool(checkpoint))
            try:
                trainer, kept_step = self._train_stages(facts, checkpoint, limit)
            except DivergedError as error:
                folder = self.folder.path / "_diverged" if holds_our_model(self.folder.path) else self.folder.path
                self.model.eval().record_training(facts | {"stopped": str(error)})
                self.model.save_pretrained(folder, is_main_process=self.args.should_save)
                raise DivergedError(f"{error} They are in {folder}.") from None
            self._deliver(trainer, kept_step)
        return trainer

    def _check_before_writing(self, checkpoint: str | None) -> None:
        """What the engine or the Hub would refuse shows now, and not after hours of training."""
        model, args = self.model, self.args
        if checkpoint:
            model.training_questions |= stored_questions(checkpoint)
            model.generation_config = GenerationConfig.from_pretrained(checkpoint)
        if self.options.repetition_penalty:
            model.generation_config.repetition_penalty = self.options.repetition_penalty
        if self.options.base_url:
            Solver(model, **self.options.decoding())
        if args.push_to_hub and args.process_index == 0:
            prepare_repo(model.config, repo_name(args), args.hub_private_repo, args.hub_token)

    def _announce(self) -> None:
        if self.args.should_log:
            if self.folder.trains_again:
                print(f"The rows have changed, so this trains again. {self.folder.path} keeps its model until then.")
            print(self.plan.describe(self.model), flush=True)
        if self.sampler.progress and not self.options.train_minutes:
            validated = len(self.held_out.rows) if self.validation else 0
            seconds = estimate_seconds(self.model, self.args, self.recipe.workload(), validated, self.options)
            if minutes := round(seconds / 60):
                print(
                    f"The whole run should take roughly {minutes} min. To set a time, give --train-minutes.", flush=True
                )

    def _show_first_row(self) -> None:
        if self.sampler.progress:
            reply = [token for token in self.recipe.examples[0][0]["labels"][:-1] if token != IGNORED]
            shown = decode(self.model.tokenizer, reply) if self.recipe.imitates_gold else None
            show_first_row(self.model, self.recipe.rows[0], None, shown)

    def _prepare_weights(self, resuming: bool) -> None:
        """Have the assistant read the questions, fit what takes no steps, and choose the first weights."""
        model, args, questions = self.model, self.args, self.recipe.questions()
        starts_afresh = model.is_untrained and not resuming
        # A short run would read more questions than it trains on.
        rows_read = count_steps(args, len(questions)) * rows_per_step(args)
        is_long = not self.options.train_minutes and rows_read >= len(questions)
        ahead = [row["question"] for row in self.held_out.rows] if self.validation else []
        ahead += questions if self.recipe.reads_ahead and (is_long or model.config.projector_init == "fitted") else []
        count = model.config.num_thoughts
        model.method.read_ahead(ahead, count, self.sampler.progress)
        if (found := self.plan.method.fit(model, self.recipe.rows, self.sampler.progress)) and args.should_log:
            print(found)
        if starts_afresh:
            self.recipe.start()
        model.training_questions |= set(map(row_key, self.recipe.rows))

    def _train_stages(
        self, facts: dict[str, Any], checkpoint: str | None, limit: TimeLimit | None
    ) -> tuple[ProjectorTrainer, int]:
        """Train each stage that is left. Gives the last Trainer, and the step of the weights that were kept."""
        recipe, args, stages, last = self.recipe, self.args, self.stages, len(self.stages) - 1
        held = recipe.held_out(self.held_out)
        parent = Path(checkpoint).resolve().parent if checkpoint else stages[0].resolve()
        first = next((number for number, stage in enumerate(stages) if stage.resolve() == parent), last)
        for number in range(first, last + 1):
            start = checkpoint if number == first else None
            with limit.paused() if limit else nullcontext():
                dataset = recipe.dataset(number, resuming=bool(start))
            trainer = recipe.trainer(
                _stage_arguments(args, stages[number], last - number),
                train_dataset=dataset,
                callbacks=[limit] if limit else None,  # ahead of those that ask whether this step is the last
                eval_dataset=[examples[min(number, len(examples) - 1)] for examples in held] or None,
            )
            trainer.facts, trainer.awaits_verdict = facts | recipe.facts, self.validation is not None
            if limit:
                trainer.remove_callback(CachePrompts)  # it would go by epochs that the time may not allow
            if number > first:
                clear_device_cache(garbage_collection=True)  # of the last stage's optimiser
            kept_step = self._train_stage(trainer, number, start)
            if number and args.save_total_limit and args.should_save and last_checkpoint([stages[number]]):
                shutil.rmtree(stages[number - 1], ignore_errors=True)  # its checkpoints are now older than the limit
        return trainer, kept_step

    def _train_stage(self, trainer: ProjectorTrainer, number: int, checkpoint: str | None) -> int:
        # A curriculum's earlier stages are trained on other prompts than the model is tested on.
        validation = self.validation if number >= len(self.recipe.examples[0]) - 1 else None
        if validation:
            validation.stage, validation.log = number, trainer.log
            trainer.add_callback(validation)
        train_from(trainer, checkpoint, last_stage=number == len(self.stages) - 1)
        if validation:
            trainer.remove_callback(validation)
        if self.args.load_best_model_at_end:
            return trainer.state.best_global_step or trainer.state.global_step
        best = validation.load_best() if validation else None
        return trainer.state.global_step if best is None else best

    def _deliver(self, trainer: ProjectorTrainer, kept_step: int) -> None:
        """Save the model, and push it if the run pushes, unless it is worse than zero-shot."""
        if self.recipe.imitates_gold and (losses := held_out_losses(trainer)):
            loss = losses[kept_step] if kept_step in losses else trainer.evaluate()["eval_loss"]
            trainer.facts["held_out_loss"] = round(loss, 4)
        if self.options.train_minutes:
            trainer.facts["seconds"] = round(training_seconds(self.folder.path), 1)
        self.model.eval()
        trainer.facts |= self.recipe.finish(kept_step)
        if self.validation:
            lines, is_worse = self.validation.verdict()
            trainer.facts["validation"] = lines
            if is_worse and not self.options.keep_worse:
                raise ValueError(
                    f"{' '.join(lines[:2])} So no model was saved or pushed. The run is in "
                    f"{keep_as_checkpoint(trainer)}. Try a lower --learning-rate, more rows or another --recipe, in "
                    "another --output-dir. To save it all the same, run the same command with --keep-worse."
                )
            if (
                self.recipe.checks_assistant
                and self.model.assistant is not None
                and not self.model.method.predicts_replies(self.model.config)
            ):
                line, trainer.facts["needs_assistant"] = self.validation.against_mean()
                lines.append(line)
        trainer.save_model()


def _check_arguments(model: SoftCoTForCausalLM, args: TrainingArguments) -> None:
    use_one_gpu(args)
    refuse_sharding(args)
    if args.learning_rate == TrainingArguments.learning_rate != (rate := model.method.learning_rate):
        warnings.warn(
            f"The learning rate is the Trainer's default, {args.learning_rate:g}. For {model.config.method}, "
            f"`softcot train` uses {rate:g}.",
            stacklevel=3,
        )


def _stage_arguments(args: TrainingArguments, folder: Path, stages_left: int) -> TrainingArguments:
    if not stages_left:
        return args
    own = copy.copy(args)
    own.output_dir, own.push_to_hub = str(folder), False
    own.ddp_find_unused_parameters = True  # an early stage may not use every weight
    # Or short stages would all draw the same rows.
    own.seed, own.data_seed = (None if seed is None else seed + stages_left for seed in (args.seed, args.data_seed))
    return own
