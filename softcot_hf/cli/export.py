"""`softcot export`, which writes an ordinary model, or the mean thoughts as a tuned prompt."""

import logging
import os
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from transformers.hf_argparser import string_to_bool

from ..checkpoints.config import read_config
from ..configuration_softcot import SoftCoTConfig
from ..conversion.mean_thoughts import check_export, export_mean_thoughts
from ..conversion.standalone import export_standalone, refuse_occupied
from ..conversion.static_model import refuse_dynamic
from ..data.source import SPLITS, DataSource
from ..evaluation.model_loading import Loading, prompting
from ..modeling_softcot import SoftCoTForCausalLM
from ..utils.flags import build, require_positive
from .parser import Parser
from .shared_flags import add_prompting, add_scorer


def add_arguments(parser: Parser) -> None:
    parser.add_positional("model", help="A model folder or Hub id.")
    parser.add_argument("--output-dir", required=True, metavar="DIR", help="The folder for the new model.")
    parser.add_argument(
        "--standalone",
        nargs="?",
        type=string_to_bool,
        const=True,
        default=False,
        help="Write an ordinary model, which runs without this library. Otherwise, write a prompt-tuning model.",
    )
    parser.add_options(DataSource, Loading)
    needed = "Questions to take the mean thoughts over. --standalone asks for them if training stored none."
    parser.describe("data", needed).required = False
    split = "The split of --data. Default: test, and with --standalone validation or all of a file."
    parser.add_argument("--split", choices=SPLITS, help=split)
    parser.add_argument("--limit", type=int, help="Take only this many rows, from the start.")
    sample = "Take only a fixed random sample of this many rows. Default: all, and 200 with --standalone."
    parser.add_argument("--sample", type=int, help=sample)
    parser.add_argument("--num-thoughts", type=int, help="The number of thoughts. Default: the model's.")
    add_prompting(parser, saved=True)
    add_scorer(parser)
    parser.groups = {
        "Output": ["output_dir", "standalone"],
        "The mean thoughts": ["data", "split", "limit", "sample", "question_column", "question_template", "scorer"],
        "Running": ["backbone", "dtype", "device_map", "config"],
    }


def run(arguments: Namespace) -> None:
    # A mistake shows before the models are fetched.
    require_positive(arguments, "limit", "sample")
    config, folder = read_config(os.path.expanduser(arguments.model), {}, {}), Path(arguments.output_dir).expanduser()
    (_export_standalone if arguments.standalone else _export_mean_thoughts)(arguments, config, folder)


def _export_standalone(arguments: Namespace, config: SoftCoTConfig, folder: Path) -> None:
    refuse_dynamic(config)
    refuse_occupied(folder)
    if changed := list(_prompt_changes(arguments)):
        raise ValueError(
            f"--standalone keeps the prompt that was validated. Leave out --{changed[0].replace('_', '-')}."
        )
    source = build(DataSource, vars(arguments)) if arguments.data else None
    model = _load(arguments) if source and config.assistant_hidden_size else arguments.model
    # The check loads the new folder from disk, with a temperature of 0, and these would remark on both.
    for name in ("accelerate.big_modeling", "transformers.generation.configuration_utils"):
        logging.getLogger(name).setLevel(logging.ERROR)
    names = ("scorer", "split", "limit", "sample", "backbone", "allow_other_weights")
    facts = export_standalone(model, folder, data=source, **{name: getattr(arguments, name) for name in names})

    if facts["new_tokens"]:
        chance = f"In its check, they got at most {facts['new_token_probability']:.0e} of the probability."
        print(f"The model has {facts['new_tokens']} new tokens. {chance}")
    print(*facts["notes"], f"Saved in {folder}, as an ordinary model that needs no softcot_hf. To run it:", sep="\n")
    for runtime, lines in facts["commands"].items():
        print(f"  # {runtime}", *(f"  {line}" for line in lines), sep="\n")


def _export_mean_thoughts(arguments: Namespace, config: SoftCoTConfig, folder: Path) -> None:
    if not arguments.data:
        raise ValueError("Give --standalone for an ordinary model, or --data to store the mean thoughts as a prompt.")
    if arguments.scorer:
        raise ValueError("--scorer goes with --standalone. Taking the mean alone scores no replies.")
    check_export(config, folder)
    source, split = build(DataSource, vars(arguments)), arguments.split or "test"
    source.rows(split, keep_columns=True)
    chosen = {"split": split, "limit": arguments.limit, "sample": arguments.sample}
    facts = export_mean_thoughts(_load(arguments), source, folder, **chosen).config.training or {}
    print(f"The thoughts are the mean over {facts['mean_over']}.")
    print(f"Saved in {folder}, as a prompt-tuning model that needs no assistant. To serve it:")
    print(f"  softcot serve {shlex.quote(str(folder))}")


def _prompt_changes(arguments: Namespace) -> dict[str, Any]:
    count = {} if arguments.num_thoughts is None else {"num_thoughts": arguments.num_thoughts}
    return count | prompting(vars(arguments))


def _load(arguments: Namespace) -> SoftCoTForCausalLM:
    return build(Loading, vars(arguments)).saved(arguments.model, **_prompt_changes(arguments))
