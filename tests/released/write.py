"""Write a folder of each form with the installed release, and record what that release does with it.

python tests/released/write.py tests/released/VERSION

The frozen models are in `frozen/`. They go by Hub ids, so that no folder holds a path.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import torch
from huggingface_hub import constants
from transformers import TrainerCallback

from softcot_hf import ProjectorTrainingArguments, SoftCoTForCausalLM, convert_projection, train_projector
from softcot_hf.cli import main
from softcot_hf.data.generated import ticket_rows
from softcot_hf.engine.voting import Verifier

FROZEN = Path(__file__).resolve().parent / "frozen"
QUESTIONS = ["Ava has 3 cards and buys 4 more. How many cards does Ava have now?", "What is 9 - 2?"]
TICKETS = ["Order K55: the rug is broken.", "Hello, please cancel the fan. Ref B9021", "Hi, where is my desk?"]
TRAIN = "train --backbone tiny/llama --assistant tiny/qwen2 --max-new-tokens 4 --validation-rows 4 --dtype float32"
MODELS = {
    "fitted": "--recipe equations",
    "plain": "--projector-init plain --instruction Think.",
    "softcot++": "--method softcot++ --num-sets 2",
    "prompt-tuning": "--method prompt-tuning",
    "lora": "--method lora --lora-rank 2 --learning-rate 0.01",
    "coconut": "--method coconut --num-thoughts 2 --lora-rank 2 --learning-rate 0.01",
}
STOPPED = {
    "stopped": f"{TRAIN} --data sums.jsonl --max-steps 4 --save-steps 2 --eval-steps 2",
    "stopped-text": f"{TRAIN} --data colours.jsonl --max-steps 4 --save-steps 2 --eval-steps 2",
}
# Runs that fit probes, or that have replies with no rationale.
STOPPED_PLAIN = {
    f"stopped-{name}": f"{TRAIN} --data {name}.jsonl --max-steps 4 --save-steps 2 --eval-steps 2"
    for name in ("labels", "orders", "queries")
}
STOPPED_GRPO = f"{STOPPED['stopped']} --questions-per-round 4 --scorer rules.py:odd --keep-worse"
ORDERS = ["Table 4 wants a small tea and a large soup, bill p2@inn.example", "Table 9 wants a large pie", "Hello"]
SCORED_RESULTS = (
    "eval plain --data colours.jsonl --limit 4 --max-new-tokens 4 --methods zero-shot --scorer rules.py:odd"
)
STOPPED_RESULTS = "eval plain --data colours.jsonl --limit 12 --max-new-tokens 4 --methods zero-shot softcot"


@contextmanager
def frozen_models_by_name(cache):
    """Make `tiny/llama` and `tiny/qwen2` load from a Hub cache, offline."""
    for folder in FROZEN.iterdir():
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


def write_probes(folder):
    """A probes projector with each sort of probe, whose learned weights are not their first ones."""
    model = SoftCoTForCausalLM.from_models("tiny/llama", "tiny/qwen2", dtype=torch.float32)
    rows = [row | {"answer": json.loads(row["answer"])} for row in ticket_rows("train")[:60]]
    for row in rows:
        row["answer"]["tags"] = [word.upper()[::-1] for word in ("hello", "order") if word in row["question"].lower()]
    args = ProjectorTrainingArguments(folder, max_steps=3, eval_strategy="no", save_strategy="no")
    train_projector(model, rows, args)
    return behaviour(folder) | {"sketches": model.method.sketches(TICKETS)}


def order(number):
    """A row whose reply has a list of objects, a multi-hot vector, and a value that identifies someone."""
    dishes = [("tea", "soup", "pie")[(number + place) % 3] for place in range(1 + number % 2)]
    items = [{"dish": dish, "size": ("small", "large")[(number // 3 + n) % 2]} for n, dish in enumerate(dishes)]
    email, wants = f"p{number % 5}@inn.example", " and ".join(f"a {item['size']} {item['dish']}" for item in items)
    answer = {"items": items, "flags": [number % 2, 1], "email": email}
    return {"question": f"Table {number} wants {wants}" + f", bill {email}" * bool(number % 4), "answer": answer}


def stop_at_third_step(self, args, state, control, **_):
    if state.global_step == 2:
        raise KeyboardInterrupt


def write():
    sums = [(f"Ava has {a} cards and buys {b} more. How many now?", a, b) for a in range(2, 8) for b in range(11, 15)]
    tables = {
        "sums": [{"question": q, "answer": a + b, "rationale": f"{a} + {b} = {a + b}."} for q, a, b in sums],
        "colours": [
            {"question": f"What colour is box {i}?", "answer": ("red", "dark_blue")[i % 2], "rationale": "Look."}
            for i in range(24)
        ],
        "labels": [{"text": f"Box {i} is {word}", "label": word} for i, word in enumerate(["red", "wet", "red"] * 10)],
        "orders": [order(number) for number in range(40)],
        "queries": [{"question": f"Ids above {i}?", "answer": f"SELECT id FROM t WHERE id > {i};"} for i in range(24)],
    }
    for name, rows in tables.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("rules.py").write_text("def odd(completions):\n    return [len(text) % 2 for text in completions]\n")
    for name, flags in MODELS.items():
        short = "--data sums.jsonl --max-steps 3 --save-strategy no --recipe gold"
        main(f"{TRAIN} {short} {flags} --output-dir {name}".split())
        for working_folder in Path(name).glob("_[sv]*"):
            shutil.rmtree(working_folder)
    torch.manual_seed(0)
    torch.save(torch.nn.Linear(48, 32).state_dict(), "projection.bin")
    prompts = {"instruction": "Solve: {question}\nHints: {thoughts}.", "assistant_instruction": "Plan: {question}"}
    converted = convert_projection(
        "projection.bin", "tiny/llama", "tiny/qwen2", **prompts, placeholder="<|endoftext|>", assistant_reply="So "
    )
    converted.save_pretrained("converted")
    Path("projection.bin").unlink()
    recorded = {name: behaviour(name) for name in (*MODELS, "converted")} | {"probes": write_probes("probes")}

    for name, command in (STOPPED | STOPPED_PLAIN).items():
        with patch.object(TrainerCallback, "on_step_begin", stop_at_third_step), suppress(SystemExit):
            main([*command.split(), "--recipe=gold", "--output-dir", name])
        main([*command.split(), "--output-dir", str(shutil.copytree(name, "finished"))])
        recorded[name] = behaviour("finished")
        if name in ("stopped-labels", "stopped-orders"):
            model = SoftCoTForCausalLM.from_pretrained("finished", dtype=torch.float32)
            model.save_pretrained(finished := name.removeprefix("stopped-"))
            recorded[finished] = recorded[name] | {"sketches": model.method.sketches(ORDERS)}
        shutil.rmtree("finished")
    with patch.object(TrainerCallback, "on_step_begin", stop_at_third_step), suppress(SystemExit):
        main([*STOPPED_GRPO.split(), "--output-dir", "stopped-grpo"])
    main([*STOPPED_GRPO.split(), "--output-dir", str(shutil.copytree("stopped-grpo", "finished"))])
    verified = SoftCoTForCausalLM.from_pretrained("finished", dtype=torch.float32)
    weight, agreement = torch.randn(6 * verified.config.hidden_size) / 8, torch.tensor([1.0, -1.0, 0.2, 0.1])
    verified.verifier = Verifier(weight, torch.tensor(0.3), torch.tensor(0.1), agreement)
    verified.save_pretrained("verified")
    shutil.rmtree("finished")
    recorded["verified"] = behaviour("verified") | {"confidences": confidences("verified", QUESTIONS, kind="text")}
    recorded["labels"]["confidences"] = confidences("labels", ["Box 3 is red", "Hello"], constrain_labels=True)
    penalised = SoftCoTForCausalLM.from_pretrained("plain", dtype=torch.float32)
    penalised.generation_config.repetition_penalty = 1.5
    penalised.save_pretrained("penalised")
    recorded["penalised"] = behaviour("penalised")
    main([*SCORED_RESULTS.split(), "--dtype=float32", "--output-dir", "scored-results"])
    shutil.rmtree("__pycache__", ignore_errors=True)
    main([*STOPPED_RESULTS.split(), "--dtype=float32", "--output-dir", "stopped-results"])
    lines = (samples := Path("stopped-results/samples.jsonl")).read_text().splitlines(keepends=True)
    recorded["stopped-results"] = {f"{s['method']} {s['id']}": s["chains"][0]["text"] for s in map(json.loads, lines)}
    samples.write_text("".join(lines[:15]))
    Path("stopped-results/summary.json").unlink()
    Path("recorded.json").write_text(json.dumps(recorded) + "\n")
    for lock in Path().glob("**/*.lock"):
        lock.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as hub_cache, frozen_models_by_name(hub_cache), chdir(sys.argv[1]):
        write()
