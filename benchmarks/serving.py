"""`softcot serve`, in its own process, against `solve` and `generate`. Every time includes the assistant's work."""

import asyncio
import re
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import openai
import psutil
from harness import load, make_parser, measure

from softcot_hf import SoftCoTForCausalLM

NAME, KEY = "measured", "benchmark"


@dataclass
class Served:
    url: str
    process: psutil.Process


@dataclass
class Reply:
    text: str = ""
    tokens: int = 0
    first_token_seconds: float | None = None


@contextmanager
def serve(model: SoftCoTForCausalLM, args: Namespace) -> Iterator[Served]:
    with TemporaryDirectory() as root, Path(root, "log").open("w+") as log:
        model.save_pretrained(folder := f"{root}/{NAME}")
        flags = ["--port=0", f"--api-key={KEY}", f"--dtype={args.dtype}", f"--device-map={args.device}"]
        command = [sys.executable, "-m", "softcot_hf", "serve", folder, *flags, f"--batch-size={args.clients}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            try:
                assert process.stdout
                if not (url := re.search(r"http\S+", process.stdout.readline())):
                    sys.exit(Path(log.name).read_text())
                yield Served(url[0], psutil.Process(process.pid))
            finally:
                process.terminate()


def ask(served: Served, requests: Sequence[dict[str, Any]], clients: int) -> list[Reply]:
    """Each client streams one reply at a time, and then takes the next request."""
    replies = [Reply() for _ in requests]
    waiting = zip(requests, replies, strict=True)

    async def one_client(client: openai.AsyncOpenAI) -> None:
        for request, reply in waiting:
            start = time.perf_counter()
            async for chunk in await client.chat.completions.create(
                model=NAME, stream=True, stream_options={"include_usage": True}, **request
            ):
                if chunk.usage:
                    reply.tokens = chunk.usage.completion_tokens
                elif chunk.choices[0].delta.content or chunk.choices[0].finish_reason:
                    reply.text += chunk.choices[0].delta.content or ""
                    reply.first_token_seconds = reply.first_token_seconds or time.perf_counter() - start

    async def all_clients() -> None:
        async with openai.AsyncOpenAI(base_url=served.url, api_key=KEY, max_retries=0) as client:
            await asyncio.gather(*(one_client(client) for _ in range(clients)))

    asyncio.run(all_clients())
    return replies


def chat(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def generate(model: SoftCoTForCausalLM, question: str, tokens: int) -> list[int]:
    inputs = model.tokenizer.apply_chat_template(chat(question), add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs.to(model.backbone.device), max_new_tokens=tokens, do_sample=False)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


def speed(model: SoftCoTForCausalLM, served: Served, questions: list[str], args: Namespace) -> None:
    asked = questions[: args.questions]
    ask(served, [{"messages": chat(question), "max_tokens": 2} for question in asked[:2]], 2)  # each way warms up
    model.solve(asked[:2], max_new_tokens=2)
    generate(model, asked[0], 2)

    batch_size = args.solve_batch_size or args.clients
    solved = measure(lambda: model.solve(asked, max_new_tokens=args.tokens, batch_size=batch_size), args.device)
    chains = [solution.chains[0] for solution in solved.result]
    solve_rate = sum(len(chain.token_ids) for chain in chains) / solved.seconds
    print(f"  solve, batch {batch_size}: {solved.seconds:.1f} s, {solve_rate:.1f} tokens/s", flush=True)

    requests = [{"messages": chat(question), "max_tokens": args.tokens} for question in asked]
    ours = measure(lambda: ask(served, requests, args.clients), args.device)
    rate = sum(reply.tokens for reply in ours.result) / ours.seconds
    same = sum(reply.text == chain.text for reply, chain in zip(ours.result, chains, strict=True))
    print(
        f"  {args.clients} clients: {ours.seconds:.1f} s, {rate:.1f} tokens/s, {rate / solve_rate:.0%} of solve's, "
        f"{same} of {len(asked)} replies identical"
    )
    median, slow = np.percentile([reply.first_token_seconds for reply in ours.result], [50, 95])
    print(f"  time to first token: {median:.2f} s at the median, {slow:.2f} s at the 95th percentile", flush=True)

    if args.every:
        alone = measure(lambda: [generate(model, text, args.tokens) for text in asked[:: args.every]], args.device)
        alone_rate = sum(map(len, alone.result)) / alone.seconds
        same = sum(ids == chain.token_ids for ids, chain in zip(alone.result, chains[:: args.every], strict=True))
        print(
            f"  generate, one after another: {alone.seconds:.1f} s, {alone_rate:.1f} tokens/s, {same} of "
            f"{len(alone.result)} identical. The clients get {rate / alone_rate:.1f} times that"
        )


def memory(model: SoftCoTForCausalLM, served: Served, questions: list[str], args: Namespace) -> None:
    """Every request has its own system prompt, seed and temperature, so that a cache on any of them would grow."""
    requests = [
        {
            "messages": [{"role": "system", "content": f"Request {i}."}, *chat(questions[i % len(questions)])],
            **{"seed": i, "temperature": 0.5 + i / args.requests, "n": 1 + i % 2, "max_tokens": 8},
            **({"stop": ["the"]} if i % 3 else {}),
        }
        for i in range(args.requests)
    ]
    step = max(1, args.requests // 8)
    for first in range(0, args.requests, step):
        done = first + len(ask(served, requests[first : first + step], args.clients))
        print(f"  after {done} requests: {served.process.memory_info().rss / 2**20:.1f} MiB", flush=True)


WORKS = {"speed": speed, "memory": memory}

if __name__ == "__main__":
    parser = make_parser(__doc__, list(WORKS))
    parser.set_defaults(work=["speed"])  # memory is meant for a tiny --model
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--questions", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--solve-batch-size", type=int, help="Default: the number of clients.")
    parser.add_argument("--every", type=int, default=8, help="One after another, time every nth question. 0 for none.")
    parser.add_argument("--requests", type=int, default=2000, help="For memory.")
    arguments = parser.parse_args()
    loaded, rows = load(arguments, "test")
    with serve(loaded, arguments) as server:
        for work_name in arguments.work:
            print(work_name, flush=True)
            WORKS[work_name](loaded, server, [row["question"] for row in rows], arguments)
