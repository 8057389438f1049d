"""`softcot convert`"""

import shlex
from argparse import Namespace
from pathlib import Path

from ..checkpoints.convert import convert_projection
from ..checkpoints.model_folder import holds_our_model, refuse_foreign_files
from ..scoring import KINDS
from .parser import Parser

_REQUIRED = {
    "backbone": "The Hub id or folder that it was trained for.",
    "assistant": "The Hub id or folder that it was trained from.",
    "instruction": "The backbone's prompt in training. {question} and {thoughts} show where those go.",
    "assistant_instruction": "The assistant's prompt in training. {question} shows where that goes.",
    "placeholder": "The token that the assistant read once for each thought.",
}


def add_arguments(parser: Parser) -> None:
    parser.add_positional("file", help="The projection.bin.")
    for name, description in (_REQUIRED | {"output_dir": "The model folder to write."}).items():
        parser.add_argument(f"--{name.replace('_', '-')}", required=True, help=description)
    parser.add_argument(
        "--assistant-reply",
        help="If the assistant read a chat: the text of its own turn before the placeholders.",
    )
    parser.add_argument("--num-thoughts", type=int, default=4, help="The number of thoughts, for answering.")
    parser.add_argument("--kind", choices=KINDS, default="number", help="The kind of answer.")


def run(arguments: Namespace) -> None:
    folder = Path(arguments.output_dir).expanduser()
    refuse_foreign_files(folder)
    if holds_our_model(folder):
        raise FileExistsError(f"{folder} already holds a model. Choose another --output-dir.")
    options = {name: getattr(arguments, name) for name in (*_REQUIRED, "assistant_reply", "num_thoughts", "kind")}
    convert_projection(arguments.file, **options, embeddings_only=True).save_pretrained(folder)
    print(f"Saved in {shlex.quote(str(folder))}. softcot eval tells whether it helps with these prompts.")
