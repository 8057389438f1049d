"""`softcot inspect`"""

from argparse import Namespace

from ..data.source import DataSource
from ..evaluation.preview import show_first_row
from ..evaluation.thoughts import inspect_thoughts
from ..prompting.texts import CALIBRATION_QUESTIONS
from .loading import Loading
from .parser import Parser, build


def add_arguments(parser: Parser) -> None:
    parser.add_positional("model", help="A model folder or Hub id.")
    parser.add_positional("question", help="The question whose thoughts to show.")
    parser.add_argument("--top", type=int, default=5, help="Tokens shown for each thought.")
    parser.add_argument("--num-thoughts", type=int, help="The number of thoughts. Default: the model's.")
    parser.add_argument("--limit", type=int, default=64, help="Rows of --data to use.")
    parser.add_options(DataSource, Loading)
    parser.describe("data", "Questions to compare with, as for eval. Default: a dozen built-in ones.")
    parser.make_optional("data")


def run(arguments: Namespace) -> None:
    others, rows = list(CALIBRATION_QUESTIONS), []
    if arguments.data:
        rows = build(DataSource, arguments).rows("test")
        others = [row["question"] for row in rows[: arguments.limit]]
    model = build(Loading, arguments).saved(arguments.model, embeddings_only=True)
    if rows:
        show_first_row(model, rows[0], arguments.num_thoughts)
    thoughts = inspect_thoughts(model, arguments.question, others, arguments.num_thoughts, arguments.top)
    print("Nearest tokens, by cosine:")
    for number, thought in enumerate(thoughts, 1):
        nearest = "  ".join(f"{token!r} {cosine:.2f}" for token, cosine in thought.nearest)
        print(f"  thought {number} ({thought.norm:.1f} times a token's norm): {nearest}")
    print(f"\nVariation between {len({arguments.question, *others})} questions:")
    for number, thought in enumerate(thoughts, 1):
        print(
            f"  thought {number}: mean cosine {thought.cosine:.3f}; {thought.varying:.1%} of its squared length varies"
        )
    print("\nA cosine near 1 means nearly the same thought for every question. softcot eval tells if the rest helps.")
