"""One training run: the rows, the stages, and the weights that are kept."""

import copy
import hashlib
import os
import shutil
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from tqdm.auto import tqdm
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from ..checkpoint.pretrained import model_class
from ..modeling_softcot import SoftCoTForCausalLM
from ..processing.examples import Example
from ..processing.reader import PromptTooLongError, check_length
from ..results import sole_run
from ..tasks.rows import Row
from ..tasks.source import DataSource, rows_fingerprint
from ..tasks.splits import fingerprint, hold_out
from .answering import GivenRows
from .arguments import RecipeOptions
from .clock import Clock
from .preparation import prepare
from .recipes import RECIPE_CLASSES, Recipe, default_recipe
from .resuming import begun_recipe, claim, last_checkpoint, train_from
from .validation import Validation

RECIPES = tuple(RECIPE_CLASSES)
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
    data: str | os.PathLike[str] | DataSource,
    args: TrainingArguments,
    *,
    recipe: str | None = None,
    validation_rows: int | None = None,
    **options: Any,
) -> Trainer:
    """Train on the `train` split of `data`, and save the model in `args.output_dir`.

    Unless told, the recipe is `gold` if the rows have rationales, or else `equations` if it can solve most of them, or
    else `self-distill`. Build the model with its `recipe_settings`. `options` are the fields of `RecipeOptions`.

    A tenth of the questions, at most 200, are held out unless `validation_rows` says otherwise. Wherever `args`
    evaluates they are answered, the most accurate weights are kept, and the verdict against zero-shot goes in
    `model.config.training["validation"]`.

    The same call after a kill goes on from the last checkpoint. Each stage or round has its own `Trainer`, with all of
    `args`. The last one is returned, and has its logs.
    """
    chosen, folder = RecipeOptions(**options), Path(args.output_dir)
    if recipe:
        recipe_settings(recipe)  # which refuses an unknown one
    source = data if isinstance(data, DataSource) else DataSource(os.fspath(data))
    rows = source.rows("train")
    examples = _examples(model, rows, progress=not args.disable_tqdm and args.should_log)
    rows, tokenized = [rows[i] for i in examples], list(examples.values())
    trained, held = _split(rows, validation_rows, args)
    recipe = recipe or begun_recipe(folder) or default_recipe(rows, model.config.method)
    clock = Clock(not args.disable_tqdm and args.should_log)
    plan = RECIPE_CLASSES[recipe](
        model, source.name, [rows[i] for i in trained], [tokenized[i] for i in trained], args, chosen, clock
    )

    model.config.kind = Counter(row["kind"] for row in rows).most_common(1)[0][0]
    own = {name: getattr(chosen, name) for name in plan.settings}
    model.training_questions |= {fingerprint(row["question"]) for row in plan.rows}
    settings = {"data": rows_fingerprint(rows), "recipe": recipe, "rows": len(trained), **own}
    settings |= {name: getattr(model.config, name) for name in _CONFIG_SETTINGS}
    settings |= {name: getattr(args, name) for name in _TRAINER_SETTINGS}

    validation = None
    if chosen.select_by == "accuracy" and args.eval_strategy != "no":
        own_folder = partial(_validation_folder, folder, settings, chosen.max_new_tokens)
        given = GivenRows(source.name, split="validation", given=[rows[i] for i in held])
        decoding = chosen.decoding() | {"progress": not args.disable_tqdm}
        validation = Validation(model, given, own_folder, decoding, clock)

    with sole_run(folder) if args.should_save else nullcontext():
        # The Trainer pushes nothing that starts with an underscore.
        stages = [*(folder / f"_stage-{number}" for number in range(plan.stages - 1)), folder]
        with args.main_process_first():
            checkpoint = claim(folder, stages, settings, args)
        prepare(plan, validation, folder, untrained=not (model.config.training or checkpoint))
        facts = {"data": source.name, "recipe": recipe, "rows": len(trained), "held_out_rows": len(held)}
        model.config.training = facts | own | ({"stages": plan.stages} if plan.stages > 1 else {})
        held_examples = plan.held_out([rows[i] for i in held], [tokenized[i] for i in held])
        trainer, kept = _run_stages(plan, stages, checkpoint, held_examples, validation)
        facts = model.config.training
        if recipe in ("gold", "equations") and (losses := held_out_losses(trainer)):
            facts["held_out_loss"] = round(losses[kept] if kept in losses else trainer.evaluate()["eval_loss"], 4)
        if validation:
            facts["validation"] = validation.verdict()
        trainer.save_model()  # with push_to_hub, this pushes too
    model.eval()
    return trainer


train_gold = partial(train_projector, recipe="gold")
train_equations = partial(train_projector, recipe="equations")
train_self_distill = partial(train_projector, recipe="self-distill")
train_grpo = partial(train_projector, recipe="grpo")


def recipe_settings(recipe: str, method: str = "softcot") -> dict[str, Any]:
    """The arguments of `from_models` that suit a recipe. `softcot train` uses them unless told otherwise."""
    if recipe not in RECIPES:
        raise ValueError(f"Unknown recipe {recipe!r}. Choose from {', '.join(RECIPES)}.")
    own = model_class(method).methods[method]
    return {name: value for name, value in RECIPE_CLASSES[recipe].model_settings.items() if name in own}


def _split(rows: Sequence[Row], size: int | None, args: TrainingArguments) -> tuple[list[int], list[int]]:
    trained, held = hold_out([row["question"] for row in rows], size)
    if size is None and args.max_steps > 0:  # a short run must not spend its time validating
        held = held[: max(16, args.max_steps * args.train_batch_size * args.gradient_accumulation_steps // 8)]
    if not held:
        if args.load_best_model_at_end:
            raise ValueError("load_best_model_at_end needs held-out rows. Give more rows, or --validation-rows.")
        args.set_evaluate("no", batch_size=args.per_device_eval_batch_size).eval_on_start = False
    return trained, held


def _validation_folder(folder: Path, settings: dict[str, Any], max_new_tokens: int, dtype: torch.dtype) -> Path:
    key = repr((settings, max_new_tokens, str(dtype)))
    return folder / "_validation" / hashlib.sha256(key.encode()).hexdigest()[:12]


def _run_stages(
    plan: Recipe, stages: list[Path], checkpoint: str | None, held: list[list[Example]], validation: Validation | None
) -> tuple[Trainer, int]:
    """The last stage's Trainer, and the step of the weights that the model is left with."""
    args, last = plan.args, len(stages) - 1
    parent = Path(checkpoint).resolve().parent if checkpoint else stages[0].resolve()
    first = next((number for number, stage in enumerate(stages) if stage.resolve() == parent), last)
    for number in range(first, last + 1):
        start = checkpoint if number == first else None
        trainer = plan.trainer(
            _stage_arguments(args, stages[number], last - number),
            train_dataset=plan.dataset(number, resuming=bool(start)),
            eval_dataset=[examples[min(number, len(examples) - 1)] for examples in held] or None,
            data_collator=_Collator(plan.model.tokenizer),
        )
        plan.clock.later_stages = last - number
        trainer.add_callback(plan.clock)
        if number > first:
            clear_device_cache(garbage_collection=True)  # of the last stage's optimiser
        # A curriculum's earlier stages are trained on other prompts than the model is tested on.
        selecting = validation and not args.load_best_model_at_end and number >= len(plan.examples[0]) - 1
        if validation and selecting:
            validation.stage = number
            trainer.add_callback(validation)
        train_from(trainer, start, number == last)
        kept = (args.load_best_model_at_end and trainer.state.best_global_step) or trainer.state.global_step
        if validation and selecting:
            trainer.remove_callback(validation)
            kept = validation.load_best() or kept
        if number and args.save_total_limit and args.should_save and last_checkpoint(stages[number : number + 1]):
            shutil.rmtree(stages[number - 1], ignore_errors=True)  # its checkpoints are now older than the limit
    return trainer, kept


def _stage_arguments(args: TrainingArguments, folder: Path, stages_left: int) -> TrainingArguments:
    if not stages_left:
        return args
    own = copy.copy(args)
    own.output_dir, own.push_to_hub = str(folder), False
    own.ddp_find_unused_parameters = True  # an early stage may not use every weight
    # Or short stages would all draw the same rows.
    own.seed, own.data_seed = (None if seed is None else seed + stages_left for seed in (args.seed, args.data_seed))
    return own


def held_out_losses(trainer: Trainer) -> dict[int, float]:
    """By step."""
    return {entry["step"]: entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry}


class _Collator(DataCollatorForSeq2Seq):
    def __call__(self, features: list[Example], return_tensors: str | None = None) -> dict[str, Any]:
        return {**super().__call__(features, return_tensors), "skip_logits": True}  # validation needs none either


def _examples(model: SoftCoTForCausalLM, rows: Sequence[Row], progress: bool) -> dict[int, list[Example]]:
    """The rows that fit both models, by index, with an example for each stage. None is cut."""
    examples, too_long = {}, []
    for index, row in enumerate(tqdm(rows, "Tokenizing", unit="row", disable=not progress, delay=2)):
        stages = model.training_examples(row["question"], row["answer"], row["rationale"])
        try:
            check_length(max(len(example["input_ids"]) for example in stages), model.backbone.config, "backbone")
            model.deferred_thoughts(stages[-1]["input_ids"])
            examples[index] = stages
        except PromptTooLongError as error:
            too_long.append((index + 1, error))
    if not examples:
        raise PromptTooLongError(f"Every row is too long. Row 1: {too_long[0][1]}")
    if too_long:
        numbers = ", ".join(str(number) for number, _ in too_long[:20]) + ", ..." * (len(too_long) > 20)
        message = f"{len(too_long)} of {len(rows)} rows are too long, and are left out: row {numbers}."
        warnings.warn(f"{message} Row {too_long[0][0]}: {too_long[0][1]}", stacklevel=3)
    return examples
