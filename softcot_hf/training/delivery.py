"""The end of a run: measuring the kept weights, and saving them unless they are worse than what the user has."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..checkpoints.model_folder import VERIFIER_NAME
from ..checkpoints.saving import keep_earlier_model
from ..data.rows import Row
from ..evaluation.baselines import Mean
from ..evaluation.statistics import CANNOT_TELL, compare
from ..evaluation.summary import question_scores
from ..evaluation.verdict import difference_text
from ..modeling_softcot import SoftCoTForCausalLM
from ..utils.terminal import wrapped
from .outcome import Outcome
from .recipes import Recipe
from .stages import EARLIER_STAGES, keep_as_checkpoint
from .trainer import ProjectorTrainer, held_out_losses
from .validation import Validation

_AVERAGED_ROWS = 256


def has_mean_thoughts(model: SoftCoTForCausalLM) -> bool:
    """Whether it has an assistant that it might do without."""
    return model.assistant is not None and not model.method.predicts_replies(model.config)


@dataclass
class Delivery:
    """The model has the weights of `kept_step` of the last stage that ran, which `trainer` trained by `recipe`."""

    trainer: ProjectorTrainer
    recipe: Recipe
    kept_step: int
    validation: Validation | None
    held_out: Sequence[Row]

    def __post_init__(self) -> None:
        self.model, self.folder, self.facts = self.recipe.model, self.recipe.folder, self.trainer.facts

    def deliver(self, stage_names: Sequence[str]) -> str:
        """Save the model, and push it if the run pushes. Gives what the run has to say of it."""
        trainer, validation, facts, args = self.trainer, self.validation, self.facts, self.folder.args
        if self.recipe.imitates_gold and trainer.eval_dataset and (losses := held_out_losses(trainer.state)):
            loss = losses[self.kept_step] if self.kept_step in losses else trainer.evaluate()["eval_loss"]
            facts["held_out_loss"] = round(loss, 4)
        of_mean = self._measure_mean_thoughts() if has_mean_thoughts(self.model.eval()) else []
        self.recipe.finish(self.kept_step, self.held_out)
        facts |= self.recipe.facts
        lines = ["No held-out question was answered, so it may be worse than zero-shot."]
        table = []
        if validation:
            outcome = Outcome(validation, validation.answers(), validation.untrained())
            scores, *lines = facts["validation"] = [*outcome.verdict(), *of_mean, *self._choice(outcome)]
            if outcome.is_worse_than_zero_shot:
                self._refuse_worse(f"{scores} {outcome.against_zero_shot['verdict'][0]}")
            table = ["", outcome.table(), ""] if outcome.comparison else [scores]
            lines += [f"{outcome.write_plot(stage_names)} has a plot of the run."] if args.should_save else []
        if saved_weights := self.folder.saved_weights():
            self._protect_saved_model(is_same=saved_weights == self.model.weights_fingerprint())
        trainer.args.output_dir, trainer.args.push_to_hub = args.output_dir, args.push_to_hub  # if a stage was left out
        trainer.save_model()
        findings = map(wrapped, filter(None, [*lines, facts.get("verifier")]))
        return "\n".join(["", *self._work(), *table, *findings])

    @torch.no_grad()
    def _measure_mean_thoughts(self) -> list[str]:
        """Store them and what they lose, for an export. Beside a frame, they replace an assistant that does harm."""
        model, validation = self.model, self.validation
        rows = validation.rows if validation else self.recipe.rows[:_AVERAGED_ROWS]
        model.mean_thoughts = mean = Mean(model, rows, self.recipe.sampler.scorers, model.config.num_thoughts).mean[0]
        scores = (question_scores(validation.answers(name).samples()) for name in (None, "mean")) if validation else ()
        if not validation or not (found := compare(*scores)):
            return []
        lines = [difference_text(model.config.method, "its mean thoughts", found)]
        if found["difference"] < 0 and model.method.frame and model.method.ignore_assistant(mean):
            model.mean_thoughts, found = mean, found | {"difference": 0.0, "interval": [0.0, 0.0]}
            lines = [f"Before this, {lines[0]} So its projector now gives those thoughts for every question."]
        self.facts["against_mean"] = {
            name: found[name] for name in ("difference", "interval", "questions", "score_range")
        }
        self.facts["needs_assistant"] = found["verdict"] in ("better", CANNOT_TELL)
        return lines

    def _choice(self, outcome: Outcome) -> list[str]:
        best = outcome.validation.best
        if not best or not outcome.comparison or self.folder.args.load_best_model_at_end:
            return []
        kept = f"step {best.step}" + f" of stage {best.stage + 1}" * ("stages" in self.facts)
        kept += "" if best.step else ", from before any training,"
        return [f"The weights of {kept} were chosen by this score, so new questions may score lower."]

    def _protect_saved_model(self, is_same: bool) -> None:
        """Let the folder's model go only for one that validates better. Otherwise raise, or keep a copy."""
        if is_same:
            if self.model.verifier or not (self.folder.path / VERIFIER_NAME).exists():
                return
            reason = "The folder's model has a verifier, and this run's has none."
        elif found := self.validation and self.validation.against_saved_model():
            new, old, is_fair = found
            reason = f"The folder's model has a mean held-out score of {old:.3f}, and this run's {new:.3f}."
            if new < old:
                self._refuse_worse(reason)
            elif not is_fair:
                reason = "The folder's model was trained by another scorer, or more of its replies have a score."
            elif new > old:
                return
        else:
            reason = "The folder's model could not be compared with this run's on held-out questions."
        if self.folder.args.should_save:
            print(f"{reason} So the earlier model is kept in {keep_earlier_model(self.folder.path)}.", flush=True)

    def _refuse_worse(self, reason: str) -> None:
        if not self.recipe.options.keep_worse:
            raise ValueError(
                f"{reason} So no model was saved or pushed. The run is in {keep_as_checkpoint(self.trainer)}. Try a "
                "longer run, a lower --learning-rate, more rows or another --recipe, in another --output-dir. To "
                "save it all the same, run the same command with --keep-worse."
            )

    def _work(self) -> list[str]:
        facts, steps = self.facts, self.trainer.state.global_step
        by = (
            f"in the last of {facts['stages']} stages by {facts['recipe']}"
            if "stages" in facts
            else f"by {facts['recipe']}"
        )
        by = f"by {self.recipe.name}" if "left_out" in facts else by
        lines = [f"Trained for {steps} steps {by}, drawing on {len(self.recipe.rows)} rows.", *self.recipe.describe()]
        if earlier := facts.get(EARLIER_STAGES):
            lines.insert(1, wrapped(f"Before that stage, it was trained by {earlier}."))
        if "left_out" in facts:
            best = self.validation.best if self.validation else None
            advice = "A greater --train-minutes goes on from here."
            if best and all(sample["correct"] for sample in best.answers.samples()):
                advice = "Every held-out answer is already right, so only other questions can show if more time helps."
            lines.append(f"The run left out {facts['left_out']}. {advice}")
        if "held_out_loss" in facts:
            losses = (f"{loss:.3f} at step {step}" for step, loss in held_out_losses(self.trainer.state).items())
            lines.append(f"Loss on {len(self.trainer.eval_dataset)} held-out rows: {', '.join(losses)}.")
        return lines
