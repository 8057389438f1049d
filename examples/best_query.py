"""Pick the best of several SQL queries. Two right ones may differ in every word, so a plain vote has little to count.

python examples/best_query.py
"""

from argparse import ArgumentParser
from statistics import fmean
from typing import Any

from own_scorer import TABLE, same_rows

from softcot_hf import SoftCoTForCausalLM, fit_verifier

QUERIES = {
    "Name the parts that cost over {0} but under {1}.": "SELECT name FROM parts WHERE price > {0} AND price < {1}",
    "Add up the prices that are from {0} to {1}.": "SELECT SUM(price) FROM parts WHERE price BETWEEN {0} AND {1}",
    "How many parts cost neither {0} nor {1}?": "SELECT COUNT(*) FROM parts WHERE price NOT IN ({0}, {1})",
    "Name the cheapest part that costs over {0}.": "SELECT name FROM parts WHERE price > {0} ORDER BY price LIMIT 1",
    "What is the highest price under {1}?": "SELECT MAX(price) FROM parts WHERE price < {1}",
}


def questions(prices: range) -> list[dict[str, str]]:
    return [
        {
            "prompt": f"{TABLE}\nReply with one SQL query and nothing else. {question.format(price, price + 9)}",
            "completion": query.format(price, price + 9),
        }
        for price in prices
        for question, query in QUERIES.items()
    ]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--prices", type=int, default=16, help="Each gives five training questions.")
    flags = parser.parse_args()

    # Any model can have a verifier. This one has learned nothing else.
    model = SoftCoTForCausalLM.from_models(flags.backbone, method="prompt-tuning", kind="text")
    options: dict[str, Any] = {"max_new_tokens": 48, "temperature": 1.0}
    if not fit_verifier(model, questions(range(5, 5 + flags.prices)), 8, scorer=same_rows, **options):
        return

    test = questions(range(40, 48))
    solutions = model.solve([row["prompt"] for row in test], num_chains=8, seed=0, **options)
    scores = [
        same_rows([chain.text for chain in solution.chains], [row["completion"]] * 8)
        for row, solution in zip(test, solutions, strict=True)
    ]
    picked = fmean(own[solution.winner] for own, solution in zip(scores, solutions, strict=True))
    print(f"On {len(test)} new questions, a sampled query is right {fmean(map(fmean, scores)):.0%} of the time.")
    print(f"The one that the verifier picks of 8 is right {picked:.0%} of the time.")


if __name__ == "__main__":
    main()
