"""Decoding speed against stock `generate` and a vLLM server. Every time includes the assistant's work."""

from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
from harness import Measured, load, make_parser, measure

from softcot_hf import SoftCoTForCausalLM
from softcot_hf.engine.spans import without_cudnn_attention

Chains = list[list[int]]


def encode(model: SoftCoTForCausalLM, questions: Sequence[str], **options: Any) -> Any:
    chats = [[{"role": "user", "content": question}] for question in questions]
    return model.tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", **options
    ).to(model.backbone.device)


@torch.no_grad()
@without_cudnn_attention()  # which would make the peer several times slower
def stock(model: SoftCoTForCausalLM, questions: Sequence[str], size: int, **options: Any) -> Chains:
    """The backbone's own `generate`, on `size` questions at a time."""
    end, chains = model.tokenizer.eos_token_id, []
    for first in range(0, len(questions), size):
        inputs = encode(model, questions[first : first + size])
        output = model.backbone.generate(
            inputs_embeds=model.prompt_embeds(**inputs), attention_mask=inputs.attention_mask, **options
        )
        chains += [row[: row.index(end) + 1] if end in row else row for row in output.tolist()]
    return chains


def solve(model: SoftCoTForCausalLM, questions: Sequence[str], **options: Any) -> Chains:
    return [chain.token_ids for solution in model.solve(questions, **options) for chain in solution.chains]


def tokens(chains: Chains) -> int:
    return sum(map(len, chains))


def show(name: str, peer: Measured, ours: Measured, greedy: bool) -> None:
    line = f"  {name}: {peer}, {tokens(peer.result)} tokens, {peer.seconds / ours.seconds:.2f} times solve's time"
    same = sum(a == b for a, b in zip(peer.result, ours.result, strict=True))
    print(line + f", {same} of {len(ours.result)} chains identical" * greedy, flush=True)


def greedy(model: SoftCoTForCausalLM, questions: list[str], args: Namespace) -> None:
    asked, options = questions[: args.questions], {"max_new_tokens": args.tokens, "do_sample": False}
    ours = measure(lambda: solve(model, asked, **options), args.device)
    show("solve", ours, ours, False)
    if args.base_url:
        served = measure(lambda: solve(model, asked, engine="vllm", base_url=args.base_url, **options), args.device)
        show("vLLM", served, ours, True)
    for size in args.batch_sizes:
        show(f"generate, batch {size}", measure(partial(stock, model, asked, size, **options), args.device), ours, True)
    if args.every:
        alone = measure(lambda: stock(model, asked[:: args.every], 1, **options), args.device)
        same = sum(a == b for a, b in zip(alone.result, ours.result[:: args.every], strict=True))
        whole = alone.seconds * tokens(ours.result) / tokens(alone.result)
        print(
            f"  one at a time: {alone} for {len(alone.result)} questions ({same} identical), so {whole:.0f} s for all "
            f"the tokens, {whole / ours.seconds:.2f} times solve's time"
        )


def vote(model: SoftCoTForCausalLM, questions: list[str], args: Namespace) -> None:
    asked, options = questions[: args.questions // 4], {"max_new_tokens": args.tokens, "do_sample": True}
    ours = measure(lambda: solve(model, asked, num_chains=10, seed=0, **options), args.device)
    show("solve", ours, ours, False)
    for size in args.vote_batch_sizes:
        torch.manual_seed(0)
        peer = measure(partial(stock, model, asked, size, num_return_sequences=10, **options), args.device)
        show(f"generate, {size} questions at a time", peer, ours, False)
    if args.base_url:
        remote = {"engine": "vllm", "base_url": args.base_url, "num_chains": 10, "seed": 0, **options}
        show("vLLM", measure(lambda: solve(model, asked, **remote), args.device), ours, False)


def constrained(model: SoftCoTForCausalLM, questions: list[str], args: Namespace) -> None:
    """The schema is too long to finish, so that both runs write the same number of tokens."""
    step = {
        "type": "object",
        "properties": {"action": {"type": "string", "maxLength": 40}, "result": {"type": "number"}},
    }
    schema = {"type": "array", "items": step | {"required": ["action", "result"]}, "minItems": args.tokens}
    json_only: dict[str, Any] = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    solve(model, ["Why?"], max_new_tokens=1, **json_only)  # which reads the vocabulary, once for a model
    work = partial(solve, model, questions[: args.questions], max_new_tokens=args.tokens)
    free, ours = (measure(partial(work, **options), args.device) for options in ({"eos_token_id": None}, json_only))
    share = tokens(ours.result) / ours.seconds / (tokens(free.result) / free.seconds)
    print(f"  free: {free}. Constrained to a schema: {ours}, at {share:.0%} of the speed")


def overhead(model: SoftCoTForCausalLM, questions: list[str], args: Namespace) -> None:
    options = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens, "do_sample": False}
    ours = partial(model.generate, **encode(model, questions[:1]), **options)
    bare = partial(
        without_cudnn_attention()(model.backbone.generate), **encode(model, questions[:1], num_thoughts=0), **options
    )
    ratios = []
    for turn in range(args.pairs):
        order = (bare, ours) if turn % 2 else (ours, bare)  # taking turns cancels drift
        seconds = {work: measure(work, args.device).seconds for work in order}
        ratios.append(seconds[ours] / seconds[bare])
        print(f"  model.generate: {seconds[ours]:.1f} s. The bare backbone: {seconds[bare]:.1f} s", flush=True)
    print(f"  {median(ratios):.3f} times its time (the median; from {min(ratios):.3f} to {max(ratios):.3f})")


def scaling(model: SoftCoTForCausalLM, questions: list[str], args: Namespace) -> None:
    """The larger run repeats the smaller one's questions, so that they are equally long. No work is kept between."""
    few = questions[:8]
    small, large = (
        measure(partial(solve, model, few * times, batch_size=8, max_new_tokens=16), args.device) for times in (1, 10)
    )
    print(f"  8 questions: {small}. 80 questions: {large}, {large.seconds / small.seconds:.1f} times the time")


@torch.no_grad()
def assistant(model: SoftCoTForCausalLM, questions: list[str], args: Namespace) -> None:
    asked, count = questions[: args.questions], model.config.num_thoughts

    def one_at_a_time() -> torch.Tensor:
        rows = (torch.tensor([model.reader.assistant_ids(text, count)], device=model.device) for text in asked)
        return torch.cat(
            [model.assistant.base_model(row, use_cache=False).last_hidden_state[:, -count:] for row in rows]
        )

    def in_batches() -> list[torch.Tensor]:
        return [prompt.thoughts() for prompt in list(map(model.prompt_for, asked)) if prompt.thoughts]

    peer, ours = measure(one_at_a_time, args.device), measure(in_batches, args.device)
    print(f"  one at a time: {peer}. In batches: {ours}, {peer.seconds / ours.seconds:.2f} times as fast")


WORKS = {
    "greedy": greedy,
    "assistant": assistant,
    "vote": vote,
    "overhead": overhead,
    "scaling": scaling,
    "json": constrained,
}

if __name__ == "__main__":
    parser = make_parser(__doc__, list(WORKS))
    parser.add_argument("--questions", type=int, default=64, help="The vote takes a quarter of them.")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[16, 32, 64], help="For stock generate.")
    parser.add_argument("--vote-batch-sizes", type=int, nargs="*", default=[1, 4, 16], help="In questions.")
    parser.add_argument("--every", type=int, default=1, help="One at a time, time every nth question. 0 for none.")
    parser.add_argument("--pairs", type=int, default=5, help="How often to time generate and the bare backbone.")
    parser.add_argument("--base-url", help="A vLLM server to time too.")
    arguments = parser.parse_args()
    loaded, rows = load(arguments, "test")
    all_questions = [row["question"] for row in rows]
    for warm_up in (partial(stock, size=2), solve):
        warm_up(loaded, ["Why?", "How many?"], max_new_tokens=2)  # on lengths that are not timed
    for work_name in arguments.work:
        print(work_name, flush=True)
        WORKS[work_name](loaded, all_questions, arguments)
