"""`softcot ask`"""

from argparse import Namespace

from ..answers import KINDS
from ..evaluation.options import DecodingOptions
from .loading import Loading
from .parser import Parser, build


def add_arguments(parser: Parser) -> None:
    parser.add_positional("model", help="A model folder or Hub id.")
    parser.add_positional("question")
    parser.add_argument(
        "--kind", choices=KINDS, help="The kind of answer, if not the one that the model was trained on."
    )
    parser.add_argument("--seed", type=int, help="For sampling.")
    parser.add_options(DecodingOptions, Loading)


def run(arguments: Namespace) -> None:
    options = build(DecodingOptions, arguments)
    model = build(Loading, arguments).saved(arguments.model, embeddings_only=options.engine == "vllm")
    (solution,) = model.solve(
        [arguments.question],
        kind=arguments.kind,
        num_thoughts=options.num_thoughts,
        seed=arguments.seed,
        **options.for_solver(),
    )
    for number, chain in enumerate(solution.chains, 1):
        if len(solution.chains) > 1:
            print(f"--- Chain {number}: {chain.answer or 'no answer'}")
        print(chain.text.strip())
        if chain.truncated:
            print("[truncated: raise --max-new-tokens]")
    print(f"\nAnswer: {'none found' if solution.answer is None else solution.answer}")
