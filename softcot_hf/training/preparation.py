"""Before a run's first step: set the clock, read the questions, and choose the first weights."""

from pathlib import Path

from ..evaluation.verdict import BASELINE
from .clock import Job
from .recipes import Recipe
from .states import read_ahead, worth_reading
from .validation import Validation, evaluations


def prepare(plan: Recipe, validation: Validation | None, folder: Path, untrained: bool) -> None:
    model, args, tokens, processes = plan.model, plan.args, plan.tokens(), plan.args.world_size
    if not hasattr(model, "hf_device_map"):
        model.to(args.device)  # as the Trainer will, too late for the assistant's pass and the sampling
    held = [row["question"] for row in validation.rows.given] if validation else []
    batch = args.train_batch_size * args.gradient_accumulation_steps
    taught = plan.questions()
    # A short run would read more questions than it trains on.
    whole = plan.steps() * batch * processes >= len(taught) or model.config.projector_init == "fitted"
    ahead = worth_reading(model, held + taught * whole)
    size, share = model.backbone.num_parameters(), len(held) / processes
    validations = plan.stages * evaluations(args, plan.steps()) if validation else 0
    burst = min(len(plan.rows) // processes, 2 * plan.options.batch_size)
    plan.clock.jobs = {
        "assistant": Job(len(ahead) / processes, model.assistant.num_parameters() * tokens["prompt"] if ahead else 0),
        BASELINE: Job(share, size * (tokens["prompt"] + tokens["bare"]), share // 2),
        "sampling": Job(plan.stages * len(plan.rows) / processes, size * tokens.get("sampling", 0), burst),
        "steps": Job(plan.stages * plan.steps(), size * batch * tokens["step"]),
        "validation": Job(validations * share, size * 2 * (tokens["prompt"] + tokens["reply"]), share),  # and the loss
    }
    with plan.clock.part("assistant", len(ahead) / processes) as one_done:
        read_ahead(model, ahead, folder / "_states", plan.clock.show, one_done)
    if untrained:
        plan.start()
