"""The commands that work on one model: `softcot ask`, `inspect` and `convert`."""

import shlex
from argparse import Namespace
from pathlib import Path

from ..checkpoints.model_folder import holds_our_model, refuse_foreign_files
from ..conversion.convert import convert_projection
from ..data.source import DataSource
from ..evaluation.model_loading import PROMPTING, Loading
from ..evaluation.named_models import load_model
from ..evaluation.preview import show_first_row
from ..evaluation.settings import DecodingOptions
from ..evaluation.thoughts import inspect_thoughts
from ..prompting.texts import CALIBRATION_QUESTIONS
from ..scoring import KINDS
from ..utils.flags import build, require_positive
from ..utils.limits import check_text
from .parser import Command, Parser
from .shared_flags import add_prompting

_MAX_TOP = 1000
_CONVERT_FLAGS = {
    "backbone": "The Hub id or folder that it was trained for.",
    "assistant": "The Hub id or folder that it was trained from.",
    "instruction": "The backbone's prompt in training. {question} and {thoughts} show where those go.",
    "assistant_instruction": "The assistant's prompt in training. {question} shows where that goes.",
    "placeholder": "The token that the assistant read once for each thought.",
}


def _add_ask_arguments(parser: Parser) -> None:
    parser.add_positional("model", help="A model folder or Hub id.")
    parser.add_positional("question", help="The text to answer.")
    parser.add_argument("--kind", choices=KINDS, help="The kind of answer to look for. Default: the model's.")
    parser.add_argument("--seed", type=int, help="The seed for sampling. Default: a random one.")
    parser.add_options(DecodingOptions, Loading)
    add_prompting(parser, saved=True)
    parser.groups = {
        "Decoding": ["num_chains", "min_confidence", "max_new_tokens", "temperature", "seed"],
        "The answer": ["kind", "constrain_labels", "response_format"],
        "Prompt": ["num_thoughts", *PROMPTING[:-1]],
        "Running": ["dtype", "device_map", "quantization", "engine", "base_url", "repetition_penalty", "config"],
    }


def _run_ask(arguments: Namespace) -> None:
    options = build(DecodingOptions, vars(arguments))
    check_text(arguments.question, "the question")
    given = {name: getattr(arguments, name) for name in ("kind", "seed", "num_thoughts", "constrain_labels")}
    (solution,) = load_model(vars(arguments)).solve([arguments.question], **given, **options.for_solver())
    for number, chain in enumerate(solution.chains, 1):
        if len(solution.chains) > 1:
            sure = "" if chain.confidence is None else f" ({chain.confidence:.0%} sure)"
            print(f"--- Chain {number}: {chain.answer or 'no answer'}{sure}")
        print(chain.text.strip())
        if chain.truncated:
            print(f"[{chain.error or 'truncated: raise --max-new-tokens'}]")
    print(f"\nAnswer: {'none found' if solution.answer is None else solution.answer}")
    if solution.confidence is not None:
        print(f"Confidence: {solution.confidence:.0%}")


def _add_inspect_arguments(parser: Parser) -> None:
    parser.add_positional("model", help="A model folder or Hub id.")
    parser.add_positional("question", help="The question whose thoughts to show.")
    parser.add_argument("--top", type=int, default=5, help="Tokens shown for each thought.")
    parser.add_argument("--num-thoughts", type=int, help="The number of thoughts. Default: the model's.")
    parser.add_argument("--limit", type=int, default=64, help="Rows of --data to use.")
    parser.add_options(DataSource, Loading)
    parser.describe("data", "Questions to compare with. Default: a dozen built-in ones.").required = False


def _run_inspect(arguments: Namespace) -> None:
    require_positive(arguments, "limit", "top")
    if arguments.top > _MAX_TOP:
        raise ValueError(f"--top is {arguments.top:,}, and the limit is {_MAX_TOP:,}.")
    check_text(arguments.question, "the question")
    others, rows = list(CALIBRATION_QUESTIONS), []
    if arguments.data:
        rows = build(DataSource, vars(arguments)).rows("test")
        others = [row["question"] for row in rows[: arguments.limit]]
    model = build(Loading, vars(arguments)).saved(arguments.model, embeddings_only=True)
    if rows:
        show_first_row(model, rows[0], arguments.num_thoughts)
    thoughts = inspect_thoughts(model, arguments.question, others, arguments.num_thoughts, arguments.top)
    print("Nearest tokens, by cosine:")
    for number, thought in enumerate(thoughts, 1):
        nearest = "  ".join(f"{token!r} {cosine:.2f}" for token, cosine in thought.nearest)
        print(f"  thought {number} ({thought.norm:.1f} times a token's norm): {nearest}")
    print(f"\nVariation between {len({arguments.question, *others})} questions:")
    for number, thought in enumerate(thoughts, 1):
        print(f"  thought {number}: mean cosine {thought.cosine:.3f}; {thought.varying:.1%} of its squared norm varies")
    print("\nA cosine near 1 means nearly the same thought for every question. softcot eval tells if the rest helps.")


def _add_convert_arguments(parser: Parser) -> None:
    parser.add_positional("file", help="The projection.bin.")
    for name, description in (_CONVERT_FLAGS | {"output_dir": "The model folder to write."}).items():
        parser.add_argument(f"--{name.replace('_', '-')}", required=True, help=description)
    parser.add_argument("--assistant-reply", help="If the assistant read a chat: its own turn before the placeholders.")
    parser.add_argument("--num-thoughts", type=int, default=4, help="The number of thoughts, for answering.")
    parser.add_argument("--kind", choices=KINDS, default="number", help="The kind of answer.")


def _run_convert(arguments: Namespace) -> None:
    folder = Path(arguments.output_dir).expanduser()
    refuse_foreign_files(folder)
    if holds_our_model(folder):
        raise FileExistsError(f"{folder} already holds a model. Choose another --output-dir.")
    options = {name: getattr(arguments, name) for name in (*_CONVERT_FLAGS, "assistant_reply", "num_thoughts", "kind")}
    convert_projection(arguments.file, **options, embeddings_only=True).save_pretrained(folder)
    print(f"Saved in {shlex.quote(str(folder))}. softcot eval tells whether it helps with these prompts.")


ASK = Command(_add_ask_arguments, _run_ask)
INSPECT = Command(_add_inspect_arguments, _run_inspect)
CONVERT = Command(_add_convert_arguments, _run_convert)
