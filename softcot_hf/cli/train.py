"""`softcot train`"""

import shlex
from argparse import Namespace
from dataclasses import asdict, dataclass
from typing import Literal

from transformers import set_seed

from ..evaluation.options import option
from ..tasks.source import DataSource
from ..training import RECIPES, ProjectorTrainingArguments, held_out_losses, train_projector
from .loading import Loading
from .parser import Parser, build


@dataclass
class NewModel:
    num_thoughts: int = option(4, "N, the number of thoughts.")
    instruction: str | None = option(None, "What the backbone reads before the question.")
    assistant_instruction: str | None = option(None, "What the assistant reads before the question.")
    placeholder: str | None = option(None, "The text whose tokens the assistant reads in the N places.")
    projector_init: Literal["scaled", "plain"] = option("scaled", "plain is the paper's Linear.")


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--method", choices=["softcot"], default="softcot", help="What is trained.")
    parser.add_argument("--recipe", choices=RECIPES, help="gold imitates the data's rationales.")
    parser.add_argument("--validation-rows", type=int, help="Rows to hold out. Unless told, a tenth, at most 200.")
    parser.add_options(Loading, DataSource, NewModel, ProjectorTrainingArguments)


def run(arguments: Namespace) -> None:
    if missing := [name for name in ("backbone", "assistant", "output_dir") if not getattr(arguments, name)]:
        raise ValueError(f"Give {' and '.join('--' + name.replace('_', '-') for name in missing)}.")
    args, source = build(ProjectorTrainingArguments, arguments), build(DataSource, arguments)
    source.rows("train")  # a mistake in the data shows before the models are fetched
    set_seed(args.seed)
    model = build(Loading, arguments).new(**asdict(build(NewModel, arguments)))
    trainer = train_projector(model, source, args, recipe=arguments.recipe, validation_rows=arguments.validation_rows)
    if trainer.is_world_process_zero():
        facts = model.config.training or {}
        print(f"\nTrained for {trainer.state.global_step} steps, drawing on {facts['rows']} rows.")
        if losses := held_out_losses(trainer):
            steps = ", ".join(f"{loss:.3f} at step {step}" for step, loss in losses.items())
            print(f"Loss on {facts['held_out_rows']} held-out rows: {steps}.")
        folder = shlex.quote(args.output_dir)
        print(f"Saved in {folder}. A lower loss does not mean better answers. To find out:")
        print(f"  softcot eval {folder} --data TEST_DATA --output-dir RESULTS")
