"""`softcot ask`"""

from argparse import Namespace

from ..data.rows import check_text
from ..evaluation.options import DecodingOptions
from ..scoring import KINDS
from .loading import PROMPTING, Loading, add_prompting, prompting
from .parser import Parser, build


def add_arguments(parser: Parser) -> None:
    parser.add_positional("model", help="A model folder or Hub id.")
    parser.add_positional("question", help="The text to answer.")
    parser.add_argument("--kind", choices=KINDS, help="The kind of answer to look for. Default: the model's.")
    parser.add_argument("--seed", type=int, help="The seed for sampling. Default: a random one.")
    parser.add_options(DecodingOptions, Loading)
    add_prompting(parser, saved=True)
    parser.groups = {
        "Decoding": ["num_chains", "max_new_tokens", "temperature", "seed", "kind", "constrain_labels"],
        "Prompt": ["num_thoughts", *PROMPTING[:-1]],
        "Running": ["dtype", "device_map", "quantization", "engine", "base_url", "repetition_penalty", "config"],
    }


def run(arguments: Namespace) -> None:
    options = build(DecodingOptions, arguments)
    check_text(arguments.question, "the question")
    loading = build(Loading, arguments)
    model = loading.saved(arguments.model, embeddings_only=options.engine == "vllm", **prompting(arguments))
    (solution,) = model.solve(
        [arguments.question],
        kind=arguments.kind,
        num_thoughts=options.num_thoughts,
        seed=arguments.seed,
        constrain_labels=options.constrain_labels,
        **options.for_solver(),
    )
    for number, chain in enumerate(solution.chains, 1):
        if len(solution.chains) > 1:
            print(f"--- Chain {number}: {chain.answer or 'no answer'}")
        print(chain.text.strip())
        if chain.truncated:
            print("[truncated: raise --max-new-tokens]")
    print(f"\nAnswer: {'none found' if solution.answer is None else solution.answer}")
