"""The `softcot` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`.

This module imports nothing that is slow, so that `softcot --help` answers at once.
"""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module

COMMANDS = {
    "demo": "Train a small projector and test it, in minutes on a CPU.",
    "compare": "Try prompting, prompt tuning, SoftCoT and LoRA on your data, and say which to deploy.",
    "train": "Train a projector, or another method, on questions and answers.",
    "ask": "Answer one question.",
    "eval": "Compare a trained model with baselines and controls.",
    "export": "Store a projector's mean thoughts as a tuned prompt, which needs no assistant.",
    "serve": "Serve models behind an OpenAI-compatible endpoint.",
    "sweep": "Train and evaluate a grid of settings, and give its table and plots.",
    "report": "Turn result folders into tables, plots and a page.",
    "inspect": "Show the tokens nearest to each thought, and how much the thoughts vary.",
    "convert": "Turn a projection.bin from the authors' code into a model folder.",
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    top = ArgumentParser(
        prog="softcot",
        description="Soft thoughts from a small assistant for a frozen LLM.",
        epilog="softcot COMMAND --help shows a command's options.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=sys.modules["softcot_hf"].__version__)
    commands = top.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, description in COMMANDS.items():
        commands.add_parser(name, help=description)
    name = top.parse_args(argv[:1]).command
    import_module(".running", __name__).run_command(import_module(f".{name}", __name__), name, COMMANDS[name], argv[1:])
