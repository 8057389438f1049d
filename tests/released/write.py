"""Write the folders of a new format with the installed release, and record what that release does with them.

cd tests && python -m released.write VERSION

Change `MODELS` first, so that they hold what is new in the format. The frozen models are in `frozen/`. They go by Hub
ids, so that no folder holds a path.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from huggingface_hub import constants
from released import stored

from softcot_hf import SoftCoTForCausalLM
from softcot_hf.cli import main

QUESTIONS = ["Ava has 3 cards and buys 4 more. How many cards does Ava have now?", "What is 9 - 2?"]
TICKETS = ["Order K55: the rug is broken.", "Hello, please cancel the fan. Ref B9021", "Hi, where is my desk?"]
ORDERS = ["Table 4 wants a small tea and a large soup, bill p2@inn.example", "Table 9 wants a large pie", "Hello"]

# The commands that earlier releases ran, which the tests run again.
TRAIN = "train --backbone tiny/llama --assistant tiny/qwen2 --max-new-tokens 4 --validation-rows 4 --dtype float32"
STOPPED = {
    name: f"{TRAIN} --data {data}.jsonl --max-steps 4 --save-steps 2 --eval-steps 2"
    for name, data in {"stopped": "sums", "stopped-text": "colours", "stopped-labels": "labels"}.items()
}
STOPPED_GRPO = f"{STOPPED['stopped']} --questions-per-round 4 --scorer rules.py:odd --keep-worse"
SCORED_RESULTS = (
    "eval plain --data colours.jsonl --limit 4 --max-new-tokens 4 --methods zero-shot --scorer rules.py:odd"
)
STOPPED_RESULTS = "eval plain --data colours.jsonl --limit 12 --max-new-tokens 4 --methods zero-shot softcot"

MODELS = {
    "mean": "--assistant tiny/qwen2 --num-examples 1 --max-new-tokens 520 --validation-rows 2",
    "examples": "--num-examples 2 --system-prompt Add. --instruction Think. --validation-rows 0",
}


@contextmanager
def frozen_models_by_name(cache):
    """Make `tiny/llama` and `tiny/qwen2` load from a Hub cache, offline."""
    for folder in (stored.HERE / "frozen").iterdir():
        repo = Path(cache, f"models--tiny--{folder.name}")
        shutil.copytree(folder, repo / "snapshots" / ("0" * 40))
        (repo / "refs").mkdir()
        (repo / "refs/main").write_text("0" * 40)
    with patch.object(constants, "HF_HUB_CACHE", str(cache)), patch.object(constants, "HF_HUB_OFFLINE", True):
        yield


def behaviour(folder):
    """Greedy tokens, sampled tokens and a loss."""
    model = SoftCoTForCausalLM.from_pretrained(folder, dtype=torch.float32)
    example = model.training_examples(QUESTIONS[0], "7", "3 + 4 = 7.")[-1]
    tokens = {
        name: [[chain.token_ids for chain in s.chains] for s in model.solve(QUESTIONS, max_new_tokens=6, **options)]
        for name, options in {"greedy": {}, "sampled": {"num_chains": 2, "seed": 1}}.items()
    }
    return tokens | {"loss": model(**{name: torch.tensor([ids]) for name, ids in example.items()}).loss.item()}


def confidences(folder, questions, **options):
    model = SoftCoTForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return [
        solution.confidence for solution in model.solve(questions, num_chains=3, seed=1, max_new_tokens=6, **options)
    ]


def write():
    shutil.copy(stored.HERE / "1/sums.jsonl", ".")
    short = "--data sums.jsonl --recipe gold --max-steps 3 --save-strategy no --dtype float32 --keep-worse"
    for name, flags in MODELS.items():
        main(f"train --backbone tiny/llama {short} {flags} --output-dir {name}".split())
        for working_folder in Path(name).glob("_[sv]*"):
            shutil.rmtree(working_folder)
    Path("recorded.json").write_text(json.dumps({name: behaviour(name) for name in MODELS}) + "\n")
    for lock in Path().glob("**/*.lock"):
        lock.unlink()


if __name__ == "__main__":
    (new_folder := stored.HERE / sys.argv[1]).mkdir()
    with tempfile.TemporaryDirectory() as hub_cache, frozen_models_by_name(hub_cache), chdir(new_folder):
        write()
    stored.add(sys.argv[1])
