"""Training a recipe's stages one after another, each with a new `Trainer`."""

import copy
import shutil
from contextlib import nullcontext
from pathlib import Path

from accelerate.utils.memory import clear_device_cache
from transformers import TrainingArguments

from ..prompting.examples import Example
from .recipes import Recipe
from .run_folder import last_checkpoint, train_from
from .time_limit import TimeLimit
from .trainer import CachePrompts, ProjectorTrainer
from .validation import Validation


def stage_folders(folder: Path, count: int) -> list[Path]:
    return [*(folder / f"_stage-{number}" for number in range(count - 1)), folder]


def run_stages(
    recipe: Recipe,
    stages: list[Path],
    checkpoint: str | None,
    held: list[list[Example]],
    validation: Validation | None,
    limit: TimeLimit | None = None,
) -> tuple[ProjectorTrainer, int]:
    """The last stage's Trainer, and the step of the weights that the model is left with."""
    args, config, last = recipe.args, recipe.model.config, len(stages) - 1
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
        trainer.awaits_verdict = validation is not None
        config.training = (config.training or {}) | recipe.facts
        if limit:
            trainer.remove_callback(CachePrompts)  # it would go by epochs that the time may not allow
        recipe.clock.stage = number
        trainer.add_callback(recipe.clock)
        if number > first:
            clear_device_cache(garbage_collection=True)  # of the last stage's optimiser
        # A curriculum's earlier stages are trained on other prompts than the model is tested on.
        selecting = validation if number >= len(recipe.examples[0]) - 1 else None
        if selecting:
            selecting.stage, selecting.log = number, trainer.log
            trainer.add_callback(selecting)
        train_from(trainer, start, number == last)
        kept = (args.load_best_model_at_end and trainer.state.best_global_step) or trainer.state.global_step
        if selecting:
            trainer.remove_callback(selecting)
            if not args.load_best_model_at_end and (best := selecting.load_best()) is not None:
                kept = best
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
