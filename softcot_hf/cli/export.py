"""`softcot export`"""

import shlex
from argparse import Namespace
from pathlib import Path

from ..checkpoints.config import read_config
from ..data.source import SPLITS, DataSource
from ..evaluation.options import EvalOptions
from ..evaluation.thoughts import check_export, export_mean_thoughts
from .loading import Loading, add_prompting, prompting
from .parser import Parser, build


def add_arguments(parser: Parser) -> None:
    parser.add_positional("model", help="The folder or Hub id of a SoftCoT or SoftCoT++ model.")
    parser.add_argument("--output-dir", required=True, metavar="DIR", help="The folder for the prompt-tuning model.")
    parser.add_options(DataSource, Loading)
    parser.add_argument("--split", choices=SPLITS, default="test", help="The split whose questions are averaged.")
    parser.add_argument("--limit", type=int, help="Take only this many rows, from the start. Default: all.")
    parser.add_argument("--sample", type=int, help="Take only a fixed random sample of this many rows. Default: all.")
    parser.add_argument("--num-thoughts", type=int, help="The number of thoughts. Default: the model's.")
    add_prompting(parser, saved=True)
    parser.groups = {
        "Required": ["data", "output_dir"],
        "Questions": ["split", "limit", "sample", "question_column", "question_template"],
        "Running": ["num_thoughts", "dtype", "device_map", "config"],
    }


def run(arguments: Namespace) -> None:
    source, folder = build(DataSource, arguments), Path(arguments.output_dir).expanduser()
    chosen = {name: getattr(arguments, name) for name in ("split", "limit", "sample")}
    # A mistake shows before the models are fetched.
    EvalOptions(**chosen)
    check_export(read_config(Path(arguments.model).expanduser().as_posix(), {}, {}), folder)
    source.rows(arguments.split, keep_columns=True)

    count = {} if arguments.num_thoughts is None else {"num_thoughts": arguments.num_thoughts}
    model = build(Loading, arguments).saved(arguments.model, **count, **prompting(arguments))
    facts = export_mean_thoughts(model, source, folder, **chosen).config.training or {}
    print(f"The thoughts are the mean over {facts['mean_over']}.")
    print(f"Saved in {folder}, as a prompt-tuning model that needs no assistant. To serve it:")
    print(f"  softcot serve {shlex.quote(str(folder))}")
