"""One training run, from the rows to the saved model and its verdict."""

import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainingArguments, set_seed

from ..checkpoints.config import read_config
from ..checkpoints.hub import prepare_repo, repo_name
from ..checkpoints.model_folder import VERIFIER_NAME, holds_our_model, read_generation_config, stored_questions
from ..checkpoints.saving import keep_earlier_model
from ..data.source import Data, DataSource, as_source, rows_fingerprint
from ..data.splits import sample_rows, training_hashes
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
from .arguments import ProjectorTrainingArguments, TrainingOptions, arguments_for, asked_length, rows_per_step
from .divergence import DivergedError
from .instructions import instruction_for
from .plan import THEN, TrainingPlan, make_plan
from .recipes import Recipe, recipe_class
from .recipes.equations import OWN_CHAINS
from .run_folder import RunFolder
from .sampling import Sampler
from .stages import Stages, keep_as_checkpoint
from .time_limit import TimeLimit, estimate_seconds
from .trainer import ProjectorTrainer, held_out_losses
from .validation import Validation, read_validation_rows, split_rows

# These count in a run's identity. The Trainer's others, such as logging, may change when it is resumed.
_TRAINER_SETTINGS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "world_size"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "optim", "label_smoothing_factor", "seed", "data_seed"),
)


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
    against zero-shot is printed, and goes in `model.config.training["validation"]`. If they are detectably worse than
    zero-shot, or score less than the model that the folder holds, a `ValueError` is raised, and they are neither saved
    as the model nor pushed. After a kill, or with a greater length, the same call goes on from the last checkpoint.
    After rows were added or corrected, it trains again.

    Args:
        model: The model to train. An untrained one takes the recipe's settings, apart from those it was given.
        data: A task's name, a file, a folder, a Hub data set, rows in memory, or a `DataSource`.
        args: The Trainer's arguments. Each stage or round has a Trainer of its own, with all of them.
        recipe: `gold`, `grpo`, `self-distill` or `equations`, or a list of them, which run in order, each from the
            best weights so far. Default: one that is chosen from the rows.
        validation_data: Rows to validate on, in any of the forms of `data`. Default: some of `data` are held out.
        validation_rows: How many questions to validate on. Default: a tenth of `data`, at most 200, or all of
            `validation_data`.
        scorer: Your own reward function, `file.py:name`, or a list of them. Rows then need no answer. Default:
            the scorer of the answers' kind.
        **options: For any recipe, `select_by`, `max_new_tokens`, `batch_size`, `constrain_labels`, `engine`,
            `base_url`, `train_minutes`, `max_rows`, `repetition_penalty` and `keep_worse`. For `equations`,
            `general_share`, `own_chains` and `samples_dir`. For `self-distill`, `num_samples`, `temperature`, `keep`,
            `rounds` and `samples_dir`. For `grpo`, `num_samples`, `temperature`, `length_penalty`,
            `questions_per_round`, `updates_per_round`, `max_kl`, `verifier` and `samples_dir`.

    Returns:
        The last stage's Trainer, which has its logs.
    """
    args, source, chosen = arguments_for(model, args), as_source(data), TrainingOptions(**options)
    _set_learning_rate(model, args)
    set_seed(args.seed)

    # Read the rows, and see whether the folder holds a run that this one goes on with.
    all_rows, known_labels = source.rows("train", scorer is not None), model.config.labels or ()
    all_rows = all_rows if source.kind else as_labels(all_rows, known_labels)
    rows, given = sample_rows(all_rows, chosen.max_rows), []
    if validation_data is not None:
        given = read_validation_rows(validation_data, source, all_rows, scorer is not None, validation_rows)
    scorers, folder = RowScorers([*all_rows, *given], known_labels, scorer), RunFolder(args, rows, model.config)

    # Decide what is trained, and fill in what was not given.
    trained_limit = None if model.is_untrained else model.generation_config.max_new_tokens
    chosen.max_new_tokens = chosen.max_new_tokens or trained_limit or DEFAULT_MAX_NEW_TOKENS
    if chosen.own_chains is None:
        chosen.own_chains = folder.saved_choices.get("own_chains", OWN_CHAINS)
    asked = [recipe] if isinstance(recipe, str) else list(recipe or ())
    plan = make_plan(model, rows, scorers.labels, asked, folder.saved_choices)
    plan.method.apply(model)

    # Tokenize, and hold some rows out.
    sampler = Sampler(model, scorers, chosen, progress=not args.disable_tqdm and args.should_log)
    fitting = tokenize_rows(model, rows, sampler.progress)
    held = tokenize_rows(model, given, sampler.progress) if given else None
    in_step = sum(recipe_class(name).rows_in_step(args, chosen) for name in plan.recipes)
    run = TrainingRun(plan, sampler, folder, *split_rows(fitting, held, validation_rows, args, in_step))
    own_options = run.settings() | {"validation_data": rows_fingerprint(given) if given else None}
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

    def __post_init__(self) -> None:
        self.model, self.args, self.options = self.sampler.model, self.folder.args, self.sampler.options
        if self.options.train_minutes and self.args.world_size > 1:
            raise ValueError("train_minutes needs one process. Use max_steps in its place.")
        self._make_recipes()

    def settings(self) -> dict[str, Any]:
        """The run's own part of its identity. An instruction that it chooses is not in that, but in its checkpoints."""
        chooses = any(own.tries_instructions for own in self.recipes) and "instruction" not in self.model.given_settings
        return {
            **self._recipe_settings(),
            **{name: getattr(self.args, name) for name in _TRAINER_SETTINGS},
            **{"quantization": self.model.quantization, "repetition_penalty": self.options.repetition_penalty},
            **({"instruction": ""} if chooses else {}),
        }

    def train(self, data_name: str, identity: dict[str, Any]) -> ProjectorTrainer:
        folders = self.folder.stage_folders(sum(recipe.stages for recipe in self.recipes))
        checkpoint = self.folder.find_checkpoint(folders, identity)
        self._check_before_writing(checkpoint)
        with self.folder.running(identity, asked_length(self.args, self.options), checkpoint):
            facts = {"data": data_name, **self._recipe_settings(), "held_out_rows": len(self.held_out.rows)}
            optional = {"stages": len(folders) if folders[1:] else None, "scorer": identity["scorer"]}
            facts |= {name: fact for name, fact in optional.items() if fact} | {"run": self.folder.identity}
            limit = TimeLimit(60 * minutes, len(folders)) if (minutes := self.options.train_minutes) else None
            if not hasattr(self.model, "hf_device_map"):
                self.model.to(self.args.device)  # the Trainer would do so too late for reading and sampling
            if self.folder.trains_again:
                self._say(f"The rows have changed, so this trains again. {self.folder.path} keeps its model meanwhile.")
            self._say(self.plan.describe(self.model))
            self._choose_prompt(checkpoint)
            validation = self._validation()
            self._show_start(validation)
            self._prepare_weights(validation, resuming=bool(checkpoint))
            try:
                stages = Stages(self.recipes, folders, self.held_out, validation, limit, facts)
                trainer, kept_step = stages.train(checkpoint)
            except DivergedError as error:
                folder = self.folder.path / "_diverged" if holds_our_model(self.folder.path) else self.folder.path
                self.model.eval().record_training(facts | {"stopped": str(error)})
                self.model.save_pretrained(folder, is_main_process=self.args.should_save)
                raise DivergedError(f"{error} They are in {folder}.") from None
            self._deliver(trainer, kept_step, validation)
        self._summarise(trainer)
        return trainer

    def _make_recipes(self) -> None:
        has_default_length = getattr(self.args, "has_default_length", False) and not self.options.train_minutes
        most_steps = self.plan.method.enough_steps(self.model, self.trained.rows) if has_default_length else None
        self.recipes: list[Recipe] = []
        for name in self.plan.recipes:
            earlier = sum(recipe.stages for recipe in self.recipes)
            self.recipes.append(recipe_class(name)(self.sampler, self.trained, self.folder, earlier, most_steps))

    def _recipe_settings(self) -> dict[str, Any]:
        settings = {name: value for recipe in self.recipes for name, value in recipe.settings().items()}
        return {"recipe": THEN.join(self.plan.recipes), "rows": len(self.trained.rows), **settings}

    def _say(self, text: str) -> None:
        if self.args.should_log:
            print(text, flush=True)

    def _check_before_writing(self, checkpoint: Path | None) -> None:
        """What the engine or the Hub would refuse shows now, and not after hours of training."""
        model, args, options = self.model, self.args, self.options
        if checkpoint:
            model.training_questions |= stored_questions(checkpoint)
            model.generation_config = read_generation_config(str(checkpoint), {})
        if options.repetition_penalty:
            model.generation_config.repetition_penalty = options.repetition_penalty
        if options.token_limit > (model.generation_config.max_new_tokens or DEFAULT_MAX_NEW_TOKENS):
            model.generation_config.max_new_tokens = options.token_limit  # or its replies would be cut off in use
        if options.base_url:
            Solver(model, **options.decoding())
        if args.push_to_hub and args.process_index == 0:
            prepare_repo(model.config, repo_name(args), args.hub_private_repo, args.hub_token)

    def _choose_prompt(self, checkpoint: Path | None) -> None:
        """Choose what the user left open in the prompt. A resumed run takes what its checkpoint has."""
        model, recipe = self.model, next((own for own in self.recipes if own.tries_instructions), None)
        if not recipe or "instruction" not in model.open_settings:
            return
        instruction = read_config(checkpoint, {}, {}).instruction if checkpoint else instruction_for(recipe)
        if instruction != model.config.instruction:
            model.fill_in(instruction=instruction)
            self.trained = tokenize_rows(model, self.trained.rows, self.sampler.progress)
            self.held_out = tokenize_rows(model, self.held_out.rows, False) if self.held_out.rows else self.held_out
            self._make_recipes()

    def _validation(self) -> Validation | None:
        if self.options.select_by != "accuracy" or self.args.eval_strategy == "no":
            return None
        token_cost = self.options.token_cost if any(recipe.learns_by_reward for recipe in self.recipes) else 0
        return Validation(self.sampler, self.held_out.rows, self.folder, token_cost)

    def _show_start(self, validation: Validation | None) -> None:
        """Show the first row, and an estimate of the time."""
        if not self.sampler.progress:
            return
        first, validated = self.recipes[0], len(validation.rows) if validation else 0
        reply = [token for token in first.examples[0][0]["labels"][:-1] if token != IGNORED]
        shown = decode(self.model.tokenizer, reply) if first.imitates_gold else None
        show_first_row(self.model, first.rows[0], None, shown)
        works = [] if self.options.train_minutes else [recipe.workload() for recipe in self.recipes]
        seconds = sum(estimate_seconds(self.model, self.args, work, validated, self.options) for work in works)
        if minutes := round(seconds / 60):
            self._say(f"Training should take roughly {minutes} min. To set a time, give --train-minutes.")

    def _prepare_weights(self, validation: Validation | None, resuming: bool) -> None:
        """Have the assistant read the questions, fit what takes no steps, and choose the first weights."""
        model, first, questions = self.model, self.recipes[0], self.recipes[0].questions()
        starts_afresh = model.is_untrained and not resuming
        # A short run would read more questions than it trains on.
        rows_read = first.steps(len(questions)) * rows_per_step(self.args)
        is_long = not self.options.train_minutes and rows_read >= len(questions)
        ahead = [row["question"] for row in validation.rows] if validation else []
        if not first.learns_by_reward and (is_long or model.config.projector_init == "fitted"):
            ahead += questions
        model.method.read_ahead(ahead, model.config.num_thoughts, self.sampler.progress)
        if found := self.plan.method.fit(model, first.rows, self.sampler.progress):
            self._say(found)
        if starts_afresh:
            first.start()
        model.training_questions |= training_hashes(first.rows)

    def _deliver(self, trainer: ProjectorTrainer, kept_step: int, validation: Validation | None) -> None:
        """Save the model, and push it if the run pushes, unless it is worse than zero-shot or than the folder's."""
        model, recipe, facts = self.model, self.recipes[-1], trainer.facts
        if recipe.imitates_gold and trainer.eval_dataset and (losses := held_out_losses(trainer)):
            loss = losses[kept_step] if kept_step in losses else trainer.evaluate()["eval_loss"]
            facts["held_out_loss"] = round(loss, 4)
        model.eval()
        recipe.finish(kept_step, self.held_out.rows)
        facts |= recipe.facts
        if validation:
            facts["validation"], is_worse = validation.verdict(facts.get("stages", 1))
            if is_worse:
                self._refuse_worse(trainer, " ".join(facts["validation"][:2]))
            has_mean = model.assistant is not None and not model.method.predicts_replies(model.config)
            if recipe.learns_by_reward and has_mean:
                lines, facts["needs_assistant"] = validation.against_mean()
                facts["validation"] += lines
        if saved_weights := self.folder.saved_weights():
            self._protect_saved_model(trainer, validation, is_same=saved_weights == model.weights_fingerprint())
        trainer.save_model()

    def _protect_saved_model(self, trainer: ProjectorTrainer, validation: Validation | None, is_same: bool) -> None:
        """Let the folder's model go only for one that validates better. Otherwise raise, or keep a copy."""
        if is_same:
            if self.model.verifier or not (self.folder.path / VERIFIER_NAME).exists():
                return
            reason = "The folder's model has a verifier, and this run's has none."
        elif found := validation and validation.against_saved_model():
            new, old, is_fair = found
            reason = f"The folder's model has a mean held-out score of {old:.3f}, and this run's {new:.3f}."
            if new < old:
                self._refuse_worse(trainer, reason)
            elif not is_fair:
                reason = "The folder's model was trained by another scorer, or more of its replies have a score."
            elif new > old:
                return
        else:
            reason = "The folder's model could not be compared with this run's on held-out questions."
        if self.args.should_save:
            print(f"{reason} So the earlier model is kept in {keep_earlier_model(self.folder.path)}.", flush=True)

    def _refuse_worse(self, trainer: ProjectorTrainer, reason: str) -> None:
        if not self.options.keep_worse:
            raise ValueError(
                f"{reason} So no model was saved or pushed. The run is in {keep_as_checkpoint(trainer)}. Try a lower "
                "--learning-rate, more rows or another --recipe, in another --output-dir. To save it all the same, run "
                "the same command with --keep-worse."
            )

    def _summarise(self, trainer: ProjectorTrainer) -> None:
        facts, steps = trainer.facts, trainer.state.global_step
        each = f" in the last of {facts['stages']} stages" if "stages" in facts else ""
        lines = [f"Trained for {steps} steps{each} by {facts['recipe']}, drawing on {facts['rows']} rows."]
        lines += self.recipes[-1].describe()
        if "held_out_loss" in facts:
            losses = ", ".join(f"{loss:.3f} at step {step}" for step, loss in held_out_losses(trainer).items())
            lines.append(f"Loss on {facts['held_out_rows']} held-out rows: {losses}.")
        findings = facts.get("validation", ["No held-out question was answered, so it may be worse than zero-shot."])
        findings = filter(None, [*findings, facts.get("verifier")])
        self._say("\n".join(["", *lines, *(textwrap.fill(line, 100, subsequent_indent="  ") for line in findings)]))


def _set_learning_rate(model: SoftCoTForCausalLM, args: TrainingArguments) -> None:
    """Give the method's own rate to arguments that have none. The stock ones cannot tell that, and get a warning."""
    rate = model.method.learning_rate
    if isinstance(args, ProjectorTrainingArguments):
        args.learning_rate = rate if args.has_default_rate else args.learning_rate
    elif args.learning_rate == TrainingArguments.learning_rate != rate:
        said = f"The learning rate is the Trainer's default, {args.learning_rate:g}."
        warnings.warn(f"{said} For {model.config.method}, `softcot train` uses {rate:g}.", stacklevel=3)
