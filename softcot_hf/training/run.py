"""One training run, from the rows to the saved model and its verdict."""

import copy
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, TrainingArguments

from ..checkpoints.hub import prepare_repo, repo_name
from ..checkpoints.model_folder import holds_our_model, stored_questions
from ..data.rows import Row
from ..data.source import Data, DataSource, as_source, rows_fingerprint
from ..data.splits import row_key, sample_rows
from ..engine.samples import wait_for_everyone
from ..engine.solver import Solver
from ..evaluation.evaluate import prompt_settings
from ..evaluation.preview import show_first_row
from ..migrations_rows import rows_of_stored_run
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.examples import IGNORED
from ..prompting.template import decode
from ..results import sole_run
from ..scoring.marking import Marking, UserScorer, as_labels
from ..upstream import use_one_gpu
from .arguments import SKETCH_STEPS, RunOptions, refuse_sharding
from .clock import Clock, count_steps
from .data import Rows, commonest_kind, hold_some_out, read_validation_rows, tokenize_rows, without_validation_questions
from .probes import choose_projector, sketches_whole_reply, start_probes
from .recipes import Recipe, choose_recipe, recipe_class, recipe_settings, split_options
from .recipes.gold import Gold
from .run_folder import (
    begun_settings,
    find_checkpoint,
    has_other_rows,
    keep_as_checkpoint,
    refuse_foreign_work,
    running_in,
    trains_again,
)
from .sampling import Sampler
from .stages import run_stages, stage_folders
from .states import read_ahead, worth_reading
from .time_limit import TimeLimit, training_seconds
from .trainer import DivergedError, ProjectorTrainer, held_out_losses
from .validation import Validation, WorseThanZeroShotError

_FIRST_KINDS = ("number", "choice", "yes_no", "text")  # all that a run which records no fingerprint can have begun with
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
        recipe: `gold`, `equations`, `self-distill` or `grpo`. Default: chosen from the rows.
        validation_data: Rows to validate on, in any of the forms of `data`. Default: some of `data` are held out.
        validation_rows: How many questions to validate on. Default: a tenth of `data`, at most 200, or all of
            `validation_data`.
        scorer: Your own function with trl's reward signature, or `file.py:name`. Rows then need no answer. Default:
            the scorer of the answers' kind.
        **options: For any recipe, `select_by`, `max_new_tokens`, `batch_size`, `constrain_labels`, `engine`,
            `base_url`, `train_minutes`, `max_rows`, `repetition_penalty` and `keep_worse`. For `equations`,
            `general_share`, `own_chains` and `samples_dir`. For `self-distill`, `num_samples`, `temperature`, `keep`,
            `rounds` and `samples_dir`. For `grpo`, `num_samples` and `length_penalty`.

    Returns:
        The last stage's Trainer, which has its logs.
    """
    args, folder, source = copy.copy(args), Path(args.output_dir), as_source(data)
    use_one_gpu(args)
    refuse_sharding(args)
    with args.main_process_first():
        refuse_foreign_work(folder)
        begun = begun_settings(folder)
    chosen, progress = split_options(options), not args.disable_tqdm and args.should_log
    rows, most_rows = _read_rows(source, model, begun, scorer is not None), chosen[RunOptions].max_rows
    if is_again := trains_again(folder, sample_rows(rows, most_rows), model.config, args):
        begun, rows = {}, _read_rows(source, model, {}, scorer is not None)
    has_encoder = model.assistant is not None and not model.assistant.can_generate()
    name, reason = pick_recipe(rows, model.config.method, recipe, begun, has_encoder)
    _fit_model_to_recipe(model, name, begun, args)

    kind, given = commonest_kind(rows), []
    if validation_data is not None:
        given = read_validation_rows(validation_data, source, kind, scorer is not None)[:validation_rows]
    marking = Marking([*rows, *given], model.config.labels or (), scorer)
    model.config.kind, model.config.labels = kind, marking.labels
    rows = sample_rows(rows, most_rows)
    projector = choose_projector(model, rows, name, begun)
    minutes = chosen[RunOptions].train_minutes
    fitting = tokenize_rows(model, rows, progress)
    if given:
        held = tokenize_rows(model, given, progress)
        trained = without_validation_questions(fitting, held)
    else:
        trained, held = hold_some_out(fitting, validation_rows, args)
    if not held.rows:
        if args.load_best_model_at_end:
            raise ValueError("load_best_model_at_end needs held-out rows. Give more rows, or --validation-rows.")
        args.set_evaluate("no", batch_size=args.per_device_eval_batch_size).eval_on_start = False

    if not minutes and getattr(args, "has_default_length", False) and sketches_whole_reply(model, trained.rows):
        args.max_steps = min(count_steps(args, len(trained.rows)), SKETCH_STEPS)

    sampler, cls = Sampler(model, source.name, marking, chosen[RunOptions], progress), recipe_class(name)
    earlier = {key: value for key, value in cls.earlier_options.items() if begun and key not in begun}
    clock = Clock(progress and not minutes)
    plan = cls(sampler, trained.rows, trained.examples, args, replace(chosen[cls.Options], **earlier), clock)
    own = {key: (asdict(sampler.options) | asdict(plan.options))[key] for key in plan.settings if key not in earlier}
    settings = {"data": rows_fingerprint(fitting.rows), "recipe": name, "rows": len(trained.rows), **own}
    settings |= _run_settings(model, args, marking, given, begun)
    if (penalty := sampler.options.repetition_penalty) is not None:
        settings["repetition_penalty"] = penalty
    if minutes:
        settings["train_minutes"] = minutes
        if args.world_size > 1 or plan.workload().stages > 1:
            raise ValueError("train_minutes needs one process and one stage or round. Use max_steps in its place.")
    validation = None
    if sampler.options.select_by == "accuracy" and args.eval_strategy != "no":
        validation = Validation(sampler, held.rows, folder, settings, plan.clock)

    stages = stage_folders(folder, plan.workload().stages)
    checkpoint = None if is_again else find_checkpoint(folder, stages, settings, args)
    if checkpoint and stages[1:] and has_other_rows(folder, rows):
        raise ValueError("A run of several stages or rounds cannot go on with other rows. Choose another --output-dir.")
    if checkpoint:
        model.training_questions |= stored_questions(checkpoint)
        model.generation_config = GenerationConfig.from_pretrained(checkpoint)
    if penalty:
        model.generation_config.repetition_penalty = penalty
    # What the engine or the Hub would refuse shows now, and not after hours of training.
    if sampler.options.base_url:
        Solver(model, **sampler.options.decoding())
    if args.push_to_hub and args.process_index == 0:
        prepare_repo(model.config, repo_name(args), args.hub_private_repo, args.hub_token)

    wait_for_everyone()  # each process has read the folder as it was
    with ExitStack() as stack:
        if args.should_save:
            stack.enter_context(sole_run(folder))
            stack.enter_context(running_in(folder, settings, rows, checkpoint))
        wait_for_everyone()
        limit = TimeLimit(60 * minutes, folder) if minutes else None
        if is_again and args.should_log:
            print(f"The rows have changed, so this trains again. {folder} keeps its model until the new one is whole.")
        if args.should_log:
            print(f"Training by the recipe {name}, because {reason}.", *filter(None, [projector]), sep="\n", flush=True)
        if progress:
            _show_first_row(plan)
        _prepare(plan, validation, limit, resuming=bool(checkpoint))
        model.training_questions |= set(map(row_key, trained.rows))
        facts = {"data": source.name, "recipe": name, "rows": len(trained.rows), "held_out_rows": len(held.rows), **own}
        extra = {"stages": len(stages) > 1 and len(stages), "scorer": marking.settings()["scorer"]}
        model.config.training = facts | {key: value for key, value in extra.items() if value}
        return _train_and_save(plan, stages, checkpoint, held, validation, limit)


def _with_recipe(recipe: str) -> Callable[..., ProjectorTrainer]:
    function = partial(train_projector, recipe=recipe)
    function.__doc__ = f"`train_projector` with `recipe={recipe!r}`. It takes the same arguments."
    return function


train_gold = _with_recipe("gold")
train_equations = _with_recipe("equations")
train_self_distill = _with_recipe("self-distill")
train_grpo = _with_recipe("grpo")


def pick_recipe(
    rows: Sequence[Row], method: str, asked: str | None, begun: dict[str, Any], has_encoder: bool = False
) -> tuple[str, str]:
    """The recipe's name, and the reason for it."""
    if asked:
        return recipe_class(asked).name, "it was asked for"
    if begun:
        return begun["recipe"], "the run in this folder began with it"
    if has_encoder and all(row["answer"] for row in rows) and commonest_kind(rows) in ("yes_no", "choice"):
        return Gold.name, "the assistant is an encoder, whose probes choose among the answers"
    return choose_recipe(rows, method)


def _read_rows(source: DataSource, model: SoftCoTForCausalLM, begun: dict[str, Any], keep_columns: bool) -> list[Row]:
    rows = rows_of_stored_run(source, "train", begun.get("data"), keep_columns=keep_columns)
    if source.kind is not None:
        return rows
    if begun and "backbone_fingerprint" not in begun:
        return [row if row["kind"] in _FIRST_KINDS else row | {"kind": "text"} for row in rows]
    return as_labels(rows, model.config.labels or ())


def _fit_model_to_recipe(
    model: SoftCoTForCausalLM, recipe: str, begun: dict[str, Any], args: TrainingArguments
) -> None:
    """So that Python trains the model that the command would."""
    suited = recipe_settings(recipe, model.config.method)
    if fixed := model.change_defaults(**{key: begun.get(key, value) for key, value in suited.items()}):
        warnings.warn(
            f"The recipe {recipe} trains best with {', '.join(f'{key}={suited[key]!r}' for key in fixed)}, and this "
            f"model is past taking them. Build a new one, or pass **recipe_settings({recipe!r}) to from_models.",
            stacklevel=3,
        )
    if args.learning_rate == TrainingArguments.learning_rate != (rate := model.method.learning_rate):
        warnings.warn(
            f"The learning rate is the Trainer's default, {args.learning_rate:g}. For {model.config.method}, "
            f"`softcot train` uses {rate:g}.",
            stacklevel=3,
        )


def _run_settings(
    model: SoftCoTForCausalLM, args: TrainingArguments, marking: Marking, given: list[Row], begun: dict[str, Any]
) -> dict[str, Any]:
    own = [name for name, setting in model.method.settings.items() if setting.help]
    settings = {name: getattr(model.config, name) for name in (*_CONFIG_SETTINGS, *own)}
    settings |= {name: getattr(args, name) for name in _TRAINER_SETTINGS}
    optional = prompt_settings(model) | {"scorer": marking.settings()["scorer"], "quantization": model.quantization}
    optional["validation_data"] = given and rows_fingerprint(given)
    optional |= {f"{role}_fingerprint": part.fingerprint for role, part in model.frozen.items()}
    # The settings also name the run's validation folder, so a run that began without these goes on without them.
    unrecorded = {"prompt_date", "backbone_fingerprint", "assistant_fingerprint"} - begun.keys() if begun else set()
    return settings | {name: value for name, value in optional.items() if value and name not in unrecorded}


def _show_first_row(plan: Recipe) -> None:
    reply = None
    if plan.imitates_gold:
        labels = plan.examples[0][0]["labels"]
        reply = decode(plan.model.tokenizer, [token for token in labels[:-1] if token != IGNORED])
    show_first_row(plan.model, plan.rows[0], None, reply)


def _prepare(plan: Recipe, validation: Validation | None, limit: TimeLimit | None, resuming: bool) -> None:
    """Before the first step: set the clock, have the assistant read the questions, and choose the first weights."""
    model, args, options = plan.model, plan.args, plan.sampler.options
    is_untrained = model.is_as_built or not model.config.training
    if not hasattr(model, "hf_device_map"):
        model.to(args.device)  # as the Trainer will, too late for the assistant's pass and the sampling
    held, taught = [row["question"] for row in validation.rows] if validation else [], plan.questions()
    batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    # A short run would read more questions than it trains on.
    is_long = not limit and count_steps(args, len(taught)) * batch >= len(taught)
    whole = is_long or model.config.projector_init == "fitted"
    ahead = worth_reading(model, held + taught * whole)
    sizes = {"max_new_tokens": options.max_new_tokens, "batch_size": options.batch_size}
    plan.clock.plan(model, args, plan.workload(), read_ahead=len(ahead), validation_rows=len(held), **sizes)
    with plan.clock.part("assistant", len(ahead)) as one_done:
        each = limit.recording(one_done) if limit else one_done
        read_ahead(model, ahead, Path(args.output_dir, "_states"), plan.sampler.progress, each)
    if (right := start_probes(model, plan.rows)) is not None and args.should_log:
        print(f"On rows that they were not fitted to, the probes sketch {right:.1%} of the replies exactly.")
    if is_untrained and not resuming:
        plan.start()


def _train_and_save(
    plan: Recipe,
    stages: list[Path],
    checkpoint: str | None,
    held: Rows,
    validation: Validation | None,
    limit: TimeLimit | None,
) -> ProjectorTrainer:
    model, facts = plan.model, plan.model.config.training or {}
    try:
        trainer, kept = run_stages(plan, stages, checkpoint, plan.held_out(held.rows, held.examples), validation, limit)
    except DivergedError as error:
        model.config.training = facts | {"stopped": str(error)}
        folder = Path(plan.args.output_dir)
        folder = folder / "_diverged" if holds_our_model(folder) else folder  # an earlier run's model stays
        model.eval().save_pretrained(folder, is_main_process=plan.args.should_save)
        raise DivergedError(f"{error} They are in {folder}.") from None
    assert model.config.training is not None
    if plan.imitates_gold and (losses := held_out_losses(trainer)):
        loss = losses[kept] if kept in losses else trainer.evaluate()["eval_loss"]
        model.config.training["held_out_loss"] = round(loss, 4)
    if limit:
        model.config.training["seconds"] = round(training_seconds(Path(plan.args.output_dir)), 1)
    if validation:
        lines, is_worse = validation.verdict()
        model.config.training["validation"] = lines
        if is_worse and not plan.sampler.options.keep_worse:
            model.eval()
            raise WorseThanZeroShotError(
                f"{' '.join(lines[:2])} So no model was saved or pushed. The run is in {keep_as_checkpoint(trainer)}. "
                "Try a lower --learning-rate, more rows or another --recipe, in another --output-dir. To save it all "
                "the same, run the same command with --keep-worse."
            )
    trainer.save_model()  # with push_to_hub, this pushes too
    model.eval()
    return trainer
