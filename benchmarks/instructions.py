"""How the bare backbone does under each candidate instruction, on validation rows. The default comes from this."""

import argparse
from statistics import mean

from softcot_hf import SoftCoTForCausalLM, is_correct, load_task

CANDIDATES = (
    "",
    "Answer this question.",
    "Work out the answer, and end your reply with it.",
    "Explain your reasoning briefly, then state the answer on the last line.",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--data-dir")
parser.add_argument("--rows", type=int, default=48)
args = parser.parse_args()

tasks = {name: load_task(name, "validation", args.data_dir).to_list()[: args.rows] for name in ("gsm8k", "demo")}
questions = [row["question"] for rows in tasks.values() for row in rows]
for instruction in CANDIDATES:
    model = SoftCoTForCausalLM.from_models(args.backbone, args.backbone, instruction=instruction)
    solutions = iter(model.solve(questions, num_thoughts=0, max_new_tokens=384))
    for name, rows in tasks.items():
        chains = [next(solutions).chains[0] for _ in rows]
        right = sum(is_correct(chain.text, row["answer"], row["kind"]) for chain, row in zip(chains, rows, strict=True))
        tokens, cut = mean(len(chain.token_ids) for chain in chains), sum(chain.truncated for chain in chains)
        print(f"{instruction!r} {name}: {right}/{len(rows)} right, {tokens:.0f} tokens, {cut} truncated", flush=True)
