"""`softcot train`"""

import shlex
import textwrap
from argparse import Namespace
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from transformers import set_seed

from ..checkpoint.pretrained import MODEL_CLASSES
from ..evaluation.options import option
from ..tasks.source import DataSource
from ..training import (
    RECIPES,
    ProjectorTrainingArguments,
    RecipeOptions,
    held_out_losses,
    recipe_settings,
    train_projector,
)
from ..training.recipes import RECIPE_CLASSES, default_recipe
from ..training.resuming import begun_recipe
from .loading import Loading
from .parser import Parser, build


@dataclass
class NewModel:
    num_thoughts: int | None = option(None, "N, the number of thoughts. Unless told, 4, and 6 for coconut.")
    instruction: str | None = option(None, "What the backbone reads before the question.")
    assistant_instruction: str | None = option(None, "What the assistant reads before the question.")
    placeholder: str | None = option(None, "The text whose tokens the assistant reads in the N places.")
    projector_init: Literal["scaled", "fitted", "plain"] = option(
        "scaled", "Unless told, the recipe's. plain is the paper's."
    )
    thought_position: Literal["question", "reply"] = option("question", "The thoughts end the one, or open the other.")
    num_sets: int | None = option(None, "softcot++: K, the sets of thoughts for one question. Unless told, 4.")
    contrastive_weight: float | None = option(None, "softcot++: of the term that keeps them apart. Unless told, 0.1.")
    lora_rank: int | None = option(None, "lora and coconut. Unless told, 16. For coconut, 0 tunes every weight.")
    thoughts_per_step: int | None = option(None, "coconut: thoughts for each line of the rationale. Unless told, 2.")


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--method", choices=list(MODEL_CLASSES), default="softcot", help="What is trained.")
    parser.add_argument(
        "--recipe",
        choices=RECIPES,
        help="Unless told, gold. With no rationales, equations for short word problems and self-distill for the rest.",
    )
    parser.add_argument("--validation-rows", type=int, help="Rows to hold out. Unless told, a tenth, at most 200.")
    parser.add_options(Loading, DataSource, NewModel, RecipeOptions, ProjectorTrainingArguments)
    parser.set_defaults(learning_rate=None, projector_init=None, thought_position=None)  # by method and recipe


def run(arguments: Namespace) -> None:
    cls = MODEL_CLASSES[arguments.method]
    if arguments.learning_rate is None:
        arguments.learning_rate = cls.default_learning_rate
    if missing := [name for name in (*cls.roles, "output_dir") if not getattr(arguments, name)]:
        raise ValueError(f"Give {' and '.join('--' + name.replace('_', '-') for name in missing)}.")
    args, source = build(ProjectorTrainingArguments, arguments), build(DataSource, arguments)
    options = asdict(build(RecipeOptions, arguments))
    rows = source.rows("train")  # a mistake in the data shows before the models are fetched
    recipe = arguments.recipe or begun_recipe(Path(args.output_dir)) or default_recipe(rows, arguments.method)
    told = {name: value for name, value in asdict(build(NewModel, arguments)).items() if value is not None}
    set_seed(args.seed)
    model = build(Loading, arguments).new(method=arguments.method, **recipe_settings(recipe, arguments.method) | told)
    trainer = train_projector(model, source, args, recipe=recipe, validation_rows=arguments.validation_rows, **options)
    if trainer.is_world_process_zero():
        facts = model.config.training or {}
        each = f" in the last of {facts['stages']} stages" if "stages" in facts else ""
        print(f"\nTrained for {trainer.state.global_step} steps{each} by {recipe}, drawing on {facts['rows']} rows.")
        if "usable_rows" in facts:
            print(f"{facts['usable_rows']} of them {RECIPE_CLASSES[recipe].usable}.")
        if "held_out_loss" in facts:
            steps = ", ".join(f"{loss:.3f} at step {step}" for step, loss in held_out_losses(trainer).items())
            print(f"Loss on {facts['held_out_rows']} held-out rows: {steps}.")
        for line in facts.get("validation", ["No held-out question was answered, so it may be worse than zero-shot."]):
            print(textwrap.fill(line, 100, subsequent_indent="  "))
        folder = shlex.quote(args.output_dir)
        print(f"Saved in {folder}. To test it on other questions:")
        print(f"  softcot eval {folder} --data TEST_DATA --output-dir RESULTS")
