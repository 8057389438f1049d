"""Training a run's stages in order, each with a `Trainer` of its own and from the best weights so far."""

import copy
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate.utils.memory import clear_device_cache
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from ..checkpoints.config import read_config
from ..checkpoints.model_folder import holds_our_model
from ..methods.tokenized_rows import Rows
from ..utils.terminal import say
from .plan import THEN
from .policy_trainer import NothingToLearnError
from .recipes import Recipe
from .run_folder import checkpoint_state, is_whole
from .spikes import GoBackOnSpike
from .time_limit import TimeLimit
from .trainer import CachePrompts, ProjectorTrainer, held_out_losses
from .validation import Validation

EARLIER_STAGES = "before_the_last_stage"  # the fact of a model card that says how they were trained
_CLEAR_LEAD = 1  # in standard errors. With less, imitation has not shown that it is a better start than none
_HALF_WAY = 0.45
_STEPS_FOR_NOISE = 150  # in a stage. Noise lowers accuracy at first, and a shorter stage may not recover from that
_LOSS_ROWS_IN_TIME = 8  # where answers choose the weights. On a CPU, a row's loss takes almost as long as its answer


@dataclass
class Stages:
    """The stages of all the recipes, under one time limit. `facts` go in the card of each checkpoint."""

    recipes: list[Recipe]
    folders: list[Path]  # one for each stage
    held_out: Rows
    validation: Validation | None
    limit: TimeLimit | None
    facts: dict[str, Any]
    # Takes the worked examples out of the prompt and starts the weights afresh, if the run chose them.
    drop_examples: Callable[[], tuple[list[Recipe], Rows]] | None

    def train(self, checkpoint: Path | None) -> tuple[ProjectorTrainer, Recipe, int]:
        """Train each stage that is left. Gives the last Trainer, its recipe, and its step whose weights are kept."""
        places = [folder.name for folder in self.folders]
        place = checkpoint.resolve().parent.name if checkpoint else places[0]
        first = places.index(place) if place in places else len(places) - 1
        if checkpoint and self.validation:
            self.validation.resume(first, checkpoint_state(checkpoint).global_step)
        if checkpoint and first and (earlier := (read_config(checkpoint, {}, {}).training or {}).get(EARLIER_STAGES)):
            self.facts[EARLIER_STAGES] = earlier
        for number in range(first, len(places)):
            start, recipe = checkpoint if number == first else None, self._recipe(number)
            trainer = self._trainer(recipe, number, resuming=bool(start))
            if number > first:
                clear_device_cache(garbage_collection=True)  # of the last stage's optimiser
            kept_step = self._train_stage(trainer, recipe, number, start)
            args, has_checkpoint = trainer.args, recipe.folder.last_checkpoint([self.folders[number]])
            if number and args.save_total_limit and args.should_save and has_checkpoint:
                shutil.rmtree(self.folders[number - 1], ignore_errors=True)  # its checkpoints are older than the limit
            if number + 1 < len(places) and not self._goes_on(trainer, recipe, self._recipe(number + 1)):
                break
            self._record_stage(recipe.name, trainer.record())
        if self.validation and self.validation.restore_dropped():
            recipe = self._recipe(0)  # so that nothing is fitted to the later stage's chains
        if self.limit:
            trainer.facts["seconds"] = round(max(self.limit.by_step.values()), 1)
        return trainer, recipe, kept_step

    def _recipe(self, stage: int) -> Recipe:
        return [recipe for recipe in self.recipes for _ in range(recipe.stages)][stage]

    def _record_stage(self, name: str, own: dict[str, Any]) -> None:
        """Keep a stage's settings for the later stages' cards, whose own settings take their place."""
        steps, rows, rate = own["steps"], own["batch_size"], own["learning_rate"]
        done = f"{name} for {steps} steps of {rows} rows at a learning rate of {rate:g}"
        self.facts[EARLIER_STAGES] = THEN.join(filter(None, [self.facts.get(EARLIER_STAGES), done]))

    def _goes_on(self, trainer: ProjectorTrainer, recipe: Recipe, following: Recipe) -> bool:
        """Whether there is time for the next stage. If so, it starts afresh where imitation has shown no gain."""
        limit, validation = self.limit, self.validation
        is_late = limit and ((recipe.is_warm_up and limit.is_up) or limit.left < following.least_seconds())
        if is_late and following.learns_by_reward:
            trainer.facts["left_out"] = f"{following.name}, for lack of time"
            return False
        if not (recipe.before_rewards and self.drop_examples and validation):
            return True
        if validation.lead_over_zero_shot() < _CLEAR_LEAD:
            say(f"{recipe.name} has no clear lead over zero-shot, so grpo starts afresh, with no example.")
            self.recipes, self.held_out = self.drop_examples()
            validation.best, validation.dropped = None, validation.best
        return True

    def _trainer(self, recipe: Recipe, number: int, resuming: bool) -> ProjectorTrainer:
        limit, own_number, args = self.limit, number - recipe.first_stage, copy.copy(recipe.args)
        spent = limit.spent if limit else 0
        dataset = recipe.dataset(own_number, resuming)
        if limit and not number:  # runs can share the bare backbone's samples, so those take none of the time
            limit.start += limit.spent - spent
        args.max_steps = recipe.steps(len(dataset))
        if stages_left := len(self.folders) - 1 - number:
            args.output_dir, args.push_to_hub = str(self.folders[number]), False
            args.ddp_find_unused_parameters = True  # an early stage may not use every weight
            # Or short stages would all draw the same rows.
            args.seed += stages_left
            args.data_seed = None if args.data_seed is None else args.data_seed + stages_left
        held = [examples[min(own_number, len(examples) - 1)] for examples in recipe.held_out(self.held_out)]
        held = held[:_LOSS_ROWS_IN_TIME] if limit and self.validation and not args.load_best_model_at_end else held
        callbacks = [_FollowArguments(), *filter(None, [limit])]  # ahead of those that ask whether a step is the last
        trainer = recipe.trainer(args, limit, train_dataset=dataset, eval_dataset=held or None, callbacks=callbacks)
        trainer.facts = self.facts | recipe.facts | {"seed": recipe.args.seed}
        stage = f", stage {number + 1} of {len(self.folders)}" if self.folders[1:] else ""
        trainer.bar.label = f"Training by {recipe.name}{stage}"
        trainer.bar.clock = limit.bar if limit else None
        trainer.may_be_refused = bool(self.validation) or holds_our_model(recipe.folder.path)
        if limit:
            trainer.remove_callback(CachePrompts)  # it would go by epochs that the time may not allow
        return trainer

    def _train_stage(self, trainer: ProjectorTrainer, recipe: Recipe, number: int, checkpoint: Path | None) -> int:
        step, steps = checkpoint_state(checkpoint).global_step if checkpoint else 0, trainer.args.max_steps
        if step > steps:
            raise ValueError(
                f"The run in {checkpoint} is past the {steps} steps that were asked for. Give --max-steps {step} or "
                "more, or choose another --output-dir."
            )
        if self.limit:
            sharing = 1 if recipe.is_warm_up else len(self.folders) - number
            self.limit.begin_stage(self.folders[number], step, sharing, len(self.folders))
        # A curriculum's earlier stages are trained on other prompts than the model is tested on.
        validation = self.validation if number >= len(recipe.examples[0]) - 1 else None
        if validation:
            validation.stage, validation.log = number, trainer.log
            trainer.add_callback(validation)
        is_finished = bool(checkpoint) and (step == steps or bool(self.limit and self.limit.is_up))
        if validation and recipe.is_warm_up:
            trainer.add_callback(watcher := _StopWithoutGain(validation, self.limit))
            is_finished |= bool(checkpoint and watcher.has_stopped(checkpoint_state(checkpoint)))
        if not recipe.learns_by_reward and (recipe.model.method.frame or recipe.model.config.lora_rank):
            trainer.add_callback(guard := GoBackOnSpike(recipe.folder, checkpoint))
            trainer.on_loss.append(guard.add_loss)
            if validation and recipe.imitates_gold and recipe.before_rewards:
                trainer.add_callback(_NoiseWhilePerfect(validation, self.limit))
        earlier_checkpoints = set(self.folders[number].glob("checkpoint-*"))
        try:
            if checkpoint and is_finished:
                trainer.load_finished(checkpoint)
            else:
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        except NothingToLearnError as error:
            # Any gain is that of the prompt or of an earlier stage.
            has_gain = validation.beats_zero_shot() if validation else number > 0
            if not has_gain and not recipe.options.keep_worse:
                if trainer.args.should_save and not checkpoint:  # so that the command starts afresh once it is mended
                    written = set(self.folders[number].glob("checkpoint-*")) - earlier_checkpoints
                    for path in (*written, *self.folders[:number]):
                        shutil.rmtree(path, ignore_errors=True)
                raise
            say(f"{error} The run keeps its best weights so far.")
        finally:
            recipe.model.method.question_noise = None
        if validation:
            trainer.remove_callback(validation)
        if trainer.args.load_best_model_at_end:
            return trainer.state.best_global_step or trainer.state.global_step
        return validation.load_best() if validation and validation.best else trainer.state.global_step


class _StopWithoutGain(TrainerCallback):
    """Ends a warm-up from half way on, if it has neither a clear lead over zero-shot nor halved its held-out loss."""

    def __init__(self, validation: Validation, limit: TimeLimit | None) -> None:
        self.validation, self.limit = validation, limit

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        progress = self.limit.progress(state) if self.limit else state.global_step / state.max_steps
        if state.global_step and progress >= _HALF_WAY and self._has_no_gain(state):
            state.max_steps, control.should_training_stop = state.global_step, True
            control.should_save |= args.save_strategy != "no"
            if self.limit:
                self.limit.on_epoch_end(args, state, control)

    def has_stopped(self, state: TrainerState) -> bool:
        """Whether it stopped at this checkpoint. Another run's checkpoint has no best weights to judge."""
        return bool(self.validation.best) and state.global_step >= state.max_steps and self._has_no_gain(state)

    def _has_no_gain(self, state: TrainerState) -> bool:
        losses = held_out_losses(state)
        has_halved = 0 in losses and min(losses.values()) <= losses[0] / 2
        return not has_halved and self.validation.lead_over_zero_shot() < _CLEAR_LEAD


class _NoiseWhilePerfect(TrainerCallback):
    """Adds noise to the questions for as long as the last validation had every answer right.

    The rows as they stand then have little left to teach. The noise is as large as a typical entry of an embedding.
    """

    def __init__(self, validation: Validation, limit: TimeLimit | None) -> None:
        self.validation, self.limit = validation, limit
        self.deviation = validation.model.method.frozen.embedding_size().detach()

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        history, method = self.validation.history, self.validation.model.method
        progress = self.limit.progress(state) if self.limit else state.global_step / state.max_steps
        is_due = state.global_step > _STEPS_FOR_NOISE * progress and bool(history) and history[-1].score == 1
        if is_due and method.question_noise is None:
            say("Every held-out answer is right, so the next steps add noise to the questions.", sys.stderr)
        method.question_noise = self.deviation if is_due else None


class _FollowArguments(TrainerCallback):
    """Gives a resumed stage the schedule of its own arguments, and not the one that its checkpoint was saved under.

    Otherwise a finished run that is extended would take its first step at a rate of 0.
    """

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **own: Any) -> None:
        state.compute_steps(args, state.max_steps)
        if isinstance(schedule := own["lr_scheduler"], LambdaLR) and schedule.last_epoch:
            schedule.base_lrs = [args.learning_rate] * len(schedule.base_lrs)
            schedule.last_epoch -= 1
            schedule.step()


def keep_as_checkpoint(trainer: ProjectorTrainer) -> Path:
    """The checkpoint of a finished run, which is written now if the Trainer saved none."""
    path = Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
    if trainer.args.should_save and not is_whole(path):
        trainer.save_model(str(path))
        trainer.state.save_to_json(str(path / TRAINER_STATE_NAME))
    return path
