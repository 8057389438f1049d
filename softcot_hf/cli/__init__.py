"""The `softcot` command. A subcommand's module is imported only when it is run."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

# For each subcommand: what has its `add_arguments(parser)` and `run(arguments)`, and its line in the help.
COMMANDS = {
    "demo": ("demo", "Train a small model on a generated task and test it, in minutes on a CPU."),
    "compare": ("experiment_commands:COMPARE", "Try the main methods on your data, and say which to deploy."),
    "train": ("train", "Train a projector, or another method, on questions and answers."),
    "ask": ("model_commands:ASK", "Answer one question."),
    "eval": ("result_commands:EVAL", "Compare a trained model with baselines and controls."),
    "export": ("export", "Write a model for vLLM, llama.cpp and Ollama, or one that needs no assistant."),
    "serve": ("serve", "Serve models behind an OpenAI-compatible endpoint."),
    "sweep": ("experiment_commands:SWEEP", "Train and evaluate a grid of settings, and give its table and plots."),
    "report": ("result_commands:REPORT", "Turn result folders into tables, plots and a page."),
    "inspect": ("model_commands:INSPECT", "Show the tokens nearest to each thought, and how much the thoughts vary."),
    "convert": ("model_commands:CONVERT", "Turn a projection.bin from the authors' code into a model folder."),
}


def find_command(name: str) -> Any:
    """The module or the `Command` that is the subcommand `name`."""
    return resolve_name(f"{__name__}.{COMMANDS[name][0]}")


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line. `argv` defaults to the program's own arguments."""
    argv = list(sys.argv[1:] if argv is None else argv)
    top = ArgumentParser(
        prog="softcot",
        description="Soft thoughts from a small assistant for a frozen LLM.",
        epilog="softcot COMMAND --help shows a command's options.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=sys.modules["softcot_hf"].__version__)
    commands = top.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, (_, description) in COMMANDS.items():
        commands.add_parser(name, help=description)
    name = top.parse_args(argv[:1]).command

    from .parser import Parser

    Parser(prog=f"softcot {name}", description=COMMANDS[name][1]).run(find_command(name), argv[1:])
