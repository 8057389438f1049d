"""Training a projector, or a rival, from questions and answers, on the stock `Trainer`."""

import copy
import os
import shutil
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from tqdm.auto import tqdm
from transformers import DataCollatorForSeq2Seq, Trainer, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import CONFIG_NAME

from .checkpoint.weights import read_weights
from .configuration_softcot import SoftCoTConfig
from .modeling_softcot import SoftCoTForCausalLM
from .processing.examples import Example
from .processing.reader import PromptTooLongError, check_length
from .results import read_json, refuse_other_settings, sole_run, write_json
from .tasks.rows import Row
from .tasks.source import DataSource, rows_fingerprint
from .tasks.splits import fingerprint, hold_out

RECIPES = ("gold",)
_RUN_NAME = "training_run.json"
# A run is the same run if these agree. The others, such as logging, may change when it is resumed.
_CONFIG_SETTINGS = (
    *("backbone_name_or_path", "assistant_name_or_path", "num_thoughts", "projector_init"),
    *("instruction", "assistant_instruction", "placeholder"),
    *("method", "num_sets", "contrastive_weight", "lora_rank", "thoughts_per_step"),
)
_TRAINER_SETTINGS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "world_size", "num_train_epochs", "max_steps"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "optim", "label_smoothing_factor", "seed", "data_seed"),
)


@dataclass
class ProjectorTrainingArguments(TrainingArguments):
    """`TrainingArguments` that, unless told otherwise, validate, log and save as the run goes."""

    eval_strategy: str = "steps"
    eval_steps: float = 0.25
    eval_on_start: bool | None = None
    prediction_loss_only: bool = True
    logging_steps: float = 0.05
    save_steps: float | None = None
    save_total_limit: int = 2
    auto_find_batch_size: bool = True

    def __post_init__(self) -> None:
        if self.eval_on_start is None:
            self.eval_on_start = self.eval_strategy != "no"
        if self.save_steps is None:
            self.save_steps = self.eval_steps if self.load_best_model_at_end else 0.1
        if not torch.accelerator.is_available():
            self.use_cpu = True  # or several processes would each train alone
        super().__post_init__()


def train_projector(
    model: SoftCoTForCausalLM,
    data: str | os.PathLike[str] | DataSource,
    args: TrainingArguments,
    *,
    recipe: str | None = None,
    validation_rows: int | None = None,
) -> Trainer:
    """Train on the `train` split of `data`, and save the model in `args.output_dir`.

    A tenth of the questions, at most 200, are held out unless `validation_rows` says otherwise. The same call after a
    kill goes on from the last checkpoint. The `Trainer` that is returned has the logs. A method with a curriculum runs
    one `Trainer` for each stage, each with all of `args`, and the last is returned.
    """
    recipe = recipe or "gold"
    if recipe not in RECIPES:
        raise ValueError(f"Unknown recipe {recipe!r}. Choose from {', '.join(RECIPES)}.")
    source = data if isinstance(data, DataSource) else DataSource(os.fspath(data))
    rows = source.rows("train")
    examples = _examples(model, rows, progress=not args.disable_tqdm and args.should_log)
    rows = [rows[i] for i in examples]
    tokenized = list(examples.values())
    trained, held = hold_out([row["question"] for row in rows], validation_rows)
    if validation_rows is None and args.max_steps > 0:  # a short run must not spend its time validating
        held = held[: max(16, args.max_steps * args.train_batch_size * args.gradient_accumulation_steps // 8)]
    if not held:
        if args.load_best_model_at_end:
            raise ValueError("load_best_model_at_end needs held-out rows. Give more rows, or --validation-rows.")
        args.set_evaluate("no", batch_size=args.per_device_eval_batch_size).eval_on_start = False
    if not any(row["rationale"] for row in rows):
        warnings.warn(
            "No row has a rationale, so the backbone learns to answer without reasoning, which often lowers accuracy. "
            "If the rationales' column has another name, give --rationale-column.",
            stacklevel=2,
        )

    model.config.kind = Counter(row["kind"] for row in rows).most_common(1)[0][0]
    model.config.training = {"data": source.name, "recipe": recipe, "rows": len(trained), "held_out_rows": len(held)}
    folder = Path(args.output_dir)
    # The Trainer pushes nothing that starts with an underscore.
    stages = [*(folder / f"_stage-{number}" for number in range(len(tokenized[0]) - 1)), folder]
    if len(stages) > 1:
        model.config.training["stages"] = len(stages)
    model.training_questions |= {fingerprint(rows[i]["question"]) for i in trained}
    settings = {"data": rows_fingerprint(rows), "recipe": recipe, "rows": len(trained)}
    settings |= {name: getattr(model.config, name) for name in _CONFIG_SETTINGS}
    settings |= {name: getattr(args, name) for name in _TRAINER_SETTINGS}

    with sole_run(folder) if args.should_save else nullcontext():
        with args.main_process_first():
            checkpoint = _claim(folder, stages, settings, args)
        parent = Path(checkpoint).resolve().parent if checkpoint else stages[0].resolve()
        first = next((number for number, stage in enumerate(stages) if stage.resolve() == parent), len(stages) - 1)
        for number in range(first, len(stages)):
            trainer = Trainer(
                model,
                _stage_arguments(args, stages[number], len(stages) - 1 - number),
                train_dataset=[tokenized[i][number] for i in trained],
                eval_dataset=[tokenized[i][number] for i in held] or None,
                data_collator=_Collator(model.tokenizer),
            )
            if number > first:
                clear_device_cache(garbage_collection=True)  # of the last stage's optimiser
            _train(trainer, checkpoint if number == first else None, stages[number] == folder)
            if number and args.save_total_limit and args.should_save and _last_checkpoint(stages[number : number + 1]):
                shutil.rmtree(stages[number - 1], ignore_errors=True)  # its checkpoints are now older than the limit
        if losses := held_out_losses(trainer):
            if trainer.state.global_step not in losses:
                trainer.evaluate()
                losses = held_out_losses(trainer)
            kept = args.load_best_model_at_end and trainer.state.best_global_step
            model.config.training["held_out_loss"] = round(losses[kept or trainer.state.global_step], 4)
        trainer.save_model()  # with push_to_hub, this pushes too
    model.eval()
    return trainer


def _stage_arguments(args: TrainingArguments, folder: Path, stages_left: int) -> TrainingArguments:
    if not stages_left:
        return args
    own = copy.copy(args)
    own.output_dir, own.push_to_hub = str(folder), False
    own.ddp_find_unused_parameters = True  # an early stage may not use every weight
    # Or short stages would all draw the same rows.
    own.seed, own.data_seed = (None if seed is None else seed + stages_left for seed in (args.seed, args.data_seed))
    return own


def _train(trainer: Trainer, checkpoint: str | None, last_stage: bool) -> None:
    if checkpoint and not (trainer.args.resume_from_checkpoint and last_stage):
        state = TrainerState.load_from_json(Path(checkpoint, TRAINER_STATE_NAME))
        if state.global_step >= state.max_steps:  # the Trainer would take one step more
            best = state.best_global_step if trainer.args.load_best_model_at_end else None
            kept = Path(checkpoint).with_name(f"checkpoint-{best}") if best else checkpoint
            trainer.model.load_state_dict(read_weights(kept, {}))
            trainer.model.config.training = SoftCoTConfig.from_pretrained(kept).training
            state.is_world_process_zero = trainer.state.is_world_process_zero
            state.is_local_process_zero = trainer.state.is_local_process_zero
            trainer.state = state
            return
    trainer.train(resume_from_checkpoint=checkpoint)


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


def _claim(folder: Path, stages: list[Path], settings: dict[str, Any], args: TrainingArguments) -> str | None:
    """The checkpoint to go on from, if any. Another run's work is overwritten only by resuming it by name."""
    checkpoint = args.resume_from_checkpoint
    if str(checkpoint).lower() == "true":
        checkpoint = _last_checkpoint(stages)
        if checkpoint is None:
            raise FileNotFoundError(f"{folder} has no checkpoint to resume from.")
    elif checkpoint is None or str(checkpoint).lower() == "false":
        checkpoint = _last_checkpoint(stages)
        if checkpoint or (folder / CONFIG_NAME).exists() or any(folder.glob("_stage-*/checkpoint-*")):
            remedy = "Choose another --output-dir, or train on from a checkpoint with --resume-from-checkpoint."
            if not (folder / _RUN_NAME).exists():
                raise FileExistsError(f"{folder} already holds a model. {remedy}")
            stored = {"method": "softcot"} | read_json(folder / _RUN_NAME)["settings"]
            refuse_other_settings(folder, stored, settings, remedy)
    elif not Path(checkpoint, TRAINER_STATE_NAME).is_file():
        raise FileNotFoundError(f"{checkpoint} is not a checkpoint: it has no {TRAINER_STATE_NAME}.")
    if args.should_save:
        write_json(folder / _RUN_NAME, {"settings": settings})
    return checkpoint


def _last_checkpoint(stages: list[Path]) -> str | None:
    """The Trainer writes its state last, so a checkpoint whose state reads is whole."""
    whole = {}
    for number, stage in enumerate(stages):
        for path in stage.glob(f"checkpoint-*/{TRAINER_STATE_NAME}"):
            with suppress(ValueError):
                whole[number, TrainerState.load_from_json(path).global_step] = str(path.parent)
    return whole[max(whole)] if whole else None
