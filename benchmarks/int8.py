"""int8 against this library's other dtypes, llama.cpp and vLLM: speed, and what it costs in accuracy."""

import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from decoding import solve, tokens
from harness import load, make_parser, measure

from softcot_hf import SoftCoTForCausalLM, is_correct
from softcot_hf.engine import continuous
from softcot_hf.evaluation.statistics import compare

Models = dict[str, SoftCoTForCausalLM]
Rows = list[dict[str, Any]]


def one(models: Models, rows: Rows, args: Namespace) -> None:
    """One question at a time, from its text to its last token."""
    questions = [row["question"] for row in rows[: args.singles]]

    def alone(model: SoftCoTForCausalLM) -> list[list[int]]:
        return [solve(model, [question], max_new_tokens=args.tokens)[0] for question in questions]

    runs = {name: measure(partial(alone, model), args.device) for name, model in models.items()}
    if "float32" in models:
        with patch.object(continuous, "look_up_draft", lambda _: []):
            plain = runs["float32, no drafts"] = measure(partial(alone, models["float32"]), args.device)
        changed = sum(a != b for a, b in zip(plain.result, runs["float32"].result, strict=True))
        print(f"  float32: drafts changed {changed} replies")
    speeds = {name: tokens(run.result) / run.seconds for name, run in runs.items()}
    show(speeds | llama_cpp_speeds(models["int8"], questions, runs["int8"].result, 1, args))


def many(models: Models, rows: Rows, args: Namespace) -> None:
    questions = [row["question"] for row in rows[: args.questions]]
    works = {name: partial(solve, model, questions, max_new_tokens=args.tokens) for name, model in models.items()}
    if args.base_url:
        works["vLLM"] = partial(works[args.dtype], engine="vllm", base_url=args.base_url)
    runs = {name: measure(work, args.device) for name, work in works.items()}
    speeds = {name: tokens(run.result) / run.seconds for name, run in runs.items()}
    show(speeds | llama_cpp_speeds(models["int8"], questions, runs["int8"].result, len(questions), args))


def llama_cpp_speeds(
    model: SoftCoTForCausalLM, questions: list[str], replies: list[list[int]], together: int, args: Namespace
) -> dict[str, float]:
    """On prompts and replies of the mean lengths. It has no assistant to run, and its batch never thins out."""
    if not args.llama_cpp:
        return {}
    import llama_peer  # which needs the `gguf` package

    read, written = (round(tokens(own) / len(own)) for own in ([model.prompt_for(q).ids for q in questions], replies))
    with tempfile.TemporaryDirectory() as folder:
        llama_peer.write_q8_0(model.backbone, path := Path(folder, "model.gguf"))
        return {
            program: together * written / llama_peer.seconds(program, path, together, read, written)
            for program in args.llama_cpp
        }


def show(speeds: dict[str, float]) -> None:
    for name, speed in speeds.items():
        print(f"  {name}: {speed:.1f} tokens/s; int8 is {speeds['int8'] / speed:.2f} times as fast", flush=True)


@torch.no_grad()
def agreement(models: Models, rows: Rows, args: Namespace) -> None:
    """The share of greedy tokens that fp32 would choose after the same prefix."""
    exact, questions = models["float32"], [row["question"] for row in rows[: args.questions // 4]]
    for name in models.keys() - {"float32"}:
        same, replies = 0, solve(models[name], questions, max_new_tokens=args.tokens)
        for question, reply in zip(questions, replies, strict=True):
            logits = exact(torch.tensor([exact.prompt_for(question).ids + reply[:-1]])).logits[0, -len(reply) :]
            same += int((logits.argmax(-1) == torch.tensor(reply)).sum())
        print(f"  {name}: {same / tokens(replies):.1%} of {tokens(replies)} tokens", flush=True)


def accuracy(models: Models, rows: Rows, args: Namespace) -> None:
    scores, rows = {}, rows[: args.scored]
    for name in ("float32", "int8"):
        solutions = models[name].solve([row["question"] for row in rows], max_new_tokens=args.tokens)
        pairs = zip(rows, solutions, strict=True)
        scores[name] = {row["id"]: is_correct(own.chains[0].text, row["answer"], row["kind"]) for row, own in pairs}
        print(f"  {name}: {sum(scores[name].values())} of {len(rows)} right", flush=True)
    print(f"  int8 against float32: {compare(scores['int8'], scores['float32'])}")


WORKS = {"one": one, "many": many, "agreement": agreement, "accuracy": accuracy}

if __name__ == "__main__":
    parser = make_parser(__doc__, list(WORKS))
    parser.add_argument("--questions", type=int, default=64, help="Answered together. Agreement takes a quarter.")
    parser.add_argument("--singles", type=int, default=4, help="Questions answered one at a time.")
    parser.add_argument("--scored", type=int, default=300, help="Questions for the accuracy.")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--llama-cpp", nargs="*", default=[], help="Builds of llama-batched-bench to time too.")
    parser.add_argument("--base-url", help="A vLLM server to time too.")
    arguments = parser.parse_args()
    unquantized, test_rows = load(arguments, "test")
    loaded = {arguments.dtype: unquantized, "int8": load(arguments, "test", quantization="int8")[0]}
    if arguments.work != ["many"] and "float32" not in loaded:
        loaded["float32"] = load(arguments, "test", dtype="float32")[0]
    for warm in loaded.values():
        solve(warm, [row["question"] for row in test_rows[-2:]], max_new_tokens=4)
    for work_name in arguments.work:
        print(work_name, flush=True)
        WORKS[work_name](loaded, test_rows, arguments)
