"""`softcot inspect`"""

from argparse import Namespace

from ..inspection import inspect_thoughts
from ..prompts import CALIBRATION_QUESTIONS
from ..tasks.source import DataSource
from .loading import Loading
from .parser import Parser, build


def add_arguments(parser: Parser) -> None:
    parser.add_positional("model", help="A model folder or Hub id.")
    parser.add_positional("question")
    parser.add_argument("--top", type=int, default=5, help="Tokens shown for each thought.")
    parser.add_argument("--num-thoughts", "--num_thoughts", type=int, help="N, if not the model's own.")
    parser.add_argument("--data", help="Questions to compare with, as for eval. Unless told, a dozen mixed ones.")
    parser.add_argument("--data-dir", "--data_dir", help="Copies of the tasks, to use in place of the Hub.")
    parser.add_argument("--question-column", "--question_column", default="question", help="The questions' column.")
    parser.add_argument("--answer-column", "--answer_column", default="answer", help="The answers' column.")
    parser.add_argument("--limit", type=int, default=64, help="Rows of --data to use.")
    parser.add_options(Loading)


def run(arguments: Namespace) -> None:
    others = list(CALIBRATION_QUESTIONS)
    if arguments.data:
        source = DataSource(arguments.data, arguments.data_dir, arguments.question_column, arguments.answer_column)
        others = [row["question"] for row in source.rows("test")[: arguments.limit]]
    model = build(Loading, arguments).saved(arguments.model, embeddings_only=True)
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
