"""Run a model's standalone export in real runtimes: compare the prompts' token ids, then score it beside zero-shot.

`make runtime-check` installs the runtimes, and runs this. After a kill, the same command goes on where it stopped. The
scores are stored by row number, with no question or reply. The exit status is 1 if a fixed chat's ids differ.
"""

import json
import signal
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch
from runtime_servers import Chat, LlamaCpp, Ollama, Server, Vllm
from tqdm.auto import tqdm
from transformers import AutoTokenizer

from softcot_hf import DataSource, SoftCoTConfig, SoftCoTForCausalLM, export_standalone
from softcot_hf.checkpoints.model_folder import read_weights, weights_fingerprint
from softcot_hf.data.source import rows_fingerprint
from softcot_hf.engine.solver import Solver
from softcot_hf.evaluation.baselines import Trained, ZeroShot
from softcot_hf.evaluation.statistics import compare
from softcot_hf.evaluation.verdict import comparison_text
from softcot_hf.prompting.template import chat_text, encode
from softcot_hf.prompting.texts import with_instruction
from softcot_hf.scoring.row_scorers import RowScorers, as_labels
from softcot_hf.utils.storage import read_json, refuse_other_settings, write_json

SERVERS = {"llama.cpp": LlamaCpp, "ollama": Ollama, "vllm": Vllm}
RUNTIMES = ["llama.cpp:Q8_0", "ollama:Q8_0", "vllm:float32", "softcot:int8"]
METHODS: dict[str, dict[str, Any]] = {"tuned": {}, "zero-shot": {"tuned": False}}
ASKED = [{"role": "user", "content": "A crate holds 6 jars. How many are in 7 crates?"}]
SYSTEM = [{"role": "system", "content": 'Be "brief", señor.'}]
EARLIER = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "How can I help?"}]
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "double", "description": "Double a.", "parameters": PARAMETERS}}]
FIXED_CHATS: dict[str, tuple[Chat, dict[str, Any]]] = {
    "one turn": (ASKED, {}),
    "a system prompt": (SYSTEM + ASKED, {}),
    "earlier turns": (EARLIER + EARLIER + ASKED, {}),
    "both": (SYSTEM + EARLIER + ASKED, {}),
    "a new token's spelling": ([{"role": "user", "content": "Is <|tuned_3|> a café?"}], {}),
    "tools": (ASKED, {"tools": TOOLS}),
    "thinking": (ASKED, {"enable_thinking": True}),
    "no thinking": (ASKED, {"enable_thinking": False}),
    "the original model": (SYSTEM + EARLIER + ASKED, {"tuned": False}),
}
Answers = Iterator[tuple[int, str, int]]  # a row's number, the reply, and its number of tokens


class Benchmark:
    def __init__(self, args: Namespace) -> None:
        self.args, self.config = args, SoftCoTConfig.from_pretrained(args.model)
        source, labels = DataSource(args.data, args.data_dir), self.config.labels or []
        rows = as_labels(source.rows("test"), labels)
        self.scorers, self.rows = RowScorers(rows, labels), rows[: args.limit]
        weights = weights_fingerprint(read_weights(args.model, {}))
        self.export = args.work_dir / weights / "model"
        if not (self.export / "config.json").exists():
            is_measured = not self.config.assistant_hidden_size or "against_mean" in (self.config.training or {})
            print(*export_standalone(args.model, self.export, data=None if is_measured else source)["notes"], sep="\n")
        self.tokenizer = AutoTokenizer.from_pretrained(self.export)
        # Merged LoRA cannot be switched off.
        self.methods = list(METHODS) if self.config.num_thoughts else ["tuned"]

        args.output_dir.mkdir(parents=True, exist_ok=True)
        settings = {
            "weights": weights,
            "data": rows_fingerprint(rows),
            "parallel": args.parallel,
            "threads": args.threads,
        }
        if (path := args.output_dir / "settings.json").exists():
            refuse_other_settings(
                args.output_dir, read_json(path)["settings"], settings, "Choose another --output-dir."
            )
        write_json(path, {"settings": settings})

    def chat(self, number: int, method: str) -> Chat:
        """Zero-shot is told the model's instruction and the form of the answer, as in `softcot eval`."""
        row = self.rows[number]
        turns, question = list(row.get("earlier_turns") or ()), row["question"]
        if method != "tuned":
            told = with_instruction(self.scorers.instruction(row), question)
            question = with_instruction(self.config.instruction or "", told)
            if self.config.system_prompt and not any(turn["role"] == "system" for turn in turns):
                turns.insert(0, {"role": "system", "content": self.config.system_prompt})
        return [*turns, {"role": "user", "content": question}]

    def compare_ids(self, server: Server) -> bool:
        """Print which prompts have the ids that transformers gives them, and say whether all the fixed chats do."""
        cases = {name: case for name, case in FIXED_CHATS.items() if server.takes_variables or not case[1]}
        cases |= {f"row {number}": (self.chat(number, "tuned"), {}) for number in range(min(8, len(self.rows)))}
        same = {}
        for name, (chat, variables) in cases.items():
            with suppress(ValueError):  # the template refuses this chat
                expected = encode(self.tokenizer, chat_text(self.tokenizer, chat, **variables))
                same[name] = server.prompt_ids(chat, variables) == expected
        differing = [name for name in same if not same[name]]
        print(f"{sum(same.values())} of {len(same)} prompts have transformers' ids. Others: {differing or 'none'}.")
        return not FIXED_CHATS.keys() & differing

    def stored(self, runtime: str, method: str) -> dict[int, dict[str, Any]]:
        path = self._path(runtime, method)
        lines = path.read_text().splitlines() if path.exists() else []
        return {own["row"]: own for own in map(json.loads, lines) if own["row"] < len(self.rows)}

    def missing(self, runtime: str, method: str) -> list[int]:
        return sorted(set(range(len(self.rows))) - self.stored(runtime, method).keys())

    def store(self, runtime: str, method: str, answers: Any) -> None:
        """Replies are written together, so each one's time is the time since the one before it."""
        clock, total = time.perf_counter(), len(self.missing(runtime, method))
        with self._path(runtime, method).open("a", buffering=1) as file, closing(answers):
            for number, text, tokens in tqdm(answers, f"{runtime}, {method}", total, disable=not total, mininterval=10):
                row, before, clock = self.rows[number], clock, time.perf_counter()
                score = self.scorers(row).mark([text], row)[0].score
                found = {"row": number, "score": score, "tokens": tokens, "seconds": round(clock - before, 3)}
                file.write(json.dumps(found) + "\n")

    def run(self, runtime: str) -> bool:
        name, _, quantization = runtime.partition(":")
        if name not in SERVERS:
            options: dict[str, Any] = {"quantization": "int8"} if quantization == "int8" else {"dtype": quantization}
            model = SoftCoTForCausalLM.from_pretrained(self.args.model, **options)
            for method in self.methods:
                self.store(runtime, method, self._own_answers(model, method, self.missing(runtime, method)))
            return True
        server = SERVERS[name](self.args.programs, self.export, quantization, self.args.parallel, self.args.threads)
        with server.running(self.export.with_name(f"{name}.log")):
            is_same = self.compare_ids(server)
            for method in self.methods:
                self.store(runtime, method, self._served_answers(server, method, self.missing(runtime, method)))
        return is_same

    def table_row(self, runtime: str) -> str:
        found = [self.stored(runtime, method) for method in self.methods]
        scores = [{str(number): own["score"] for number, own in answers.items()} for answers in found]
        tokens, seconds = (sum(own[key] for own in found[0].values()) for key in ("tokens", "seconds"))
        means = " and ".join(f"{100 * sum(own.values()) / len(own):.1f}" for own in scores)
        gain = comparison_text(compare(*scores) or {}) if scores[1:] else ""
        return f"| {runtime} | {len(scores[0])} | {means} | {gain} | {tokens / seconds:.0f} |"

    def _served_answers(self, server: Server, method: str, numbers: list[int]) -> Answers:
        pool = ThreadPoolExecutor(self.args.parallel)
        try:
            asked = {pool.submit(server.answer, self.chat(n, method), METHODS[method]): n for n in numbers}
            yield from ((asked[done], *done.result()) for done in as_completed(asked))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _own_answers(self, model: SoftCoTForCausalLM, method: str, numbers: list[int]) -> Answers:
        """The source model, with its assistant if it has one, through the engine that `solve` uses."""
        own = (Trained if method == "tuned" else ZeroShot)(model, self.rows, self.scorers, model.config.num_thoughts)
        solver, rows = Solver(model, batch_size=self.args.parallel), [self.rows[number] for number in numbers]
        jobs = [solver.job(own.prompt(row, 0), 0) for row in rows]
        for index, solution in solver.run(jobs, list(map(self.scorers, rows))):
            yield numbers[index], solution.chains[0].text, len(solution.chains[0].token_ids)

    def _path(self, runtime: str, method: str) -> Path:
        return self.args.output_dir / f"{runtime.replace(':', '-')}-{method}.jsonl"


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A trained model's folder.")
    parser.add_argument("--data", required=True, help="Its test split is answered.")
    parser.add_argument("--data-dir")
    parser.add_argument("--limit", type=int, help="Answer only this many rows. Default: all.")
    parser.add_argument("--runtimes", nargs="+", default=RUNTIMES, help="Each is NAME:FORMAT, as in llama.cpp:Q4_K_M.")
    parser.add_argument("--parallel", type=int, default=8, help="Requests at once.")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--programs", type=Path, default=Path(".venv-runtimes"))
    parser.add_argument(
        "--work-dir", type=Path, default=Path("runs/exports"), help="For the export and its GGUF files."
    )
    parser.add_argument("--output-dir", type=Path, default=Path("runs/runtimes"), help="For the scores.")
    args = parser.parse_args()
    if unknown := [own for own in args.runtimes if ":" not in own or own.split(":")[0] not in (*SERVERS, "softcot")]:
        parser.error(f"{unknown[0]} is no runtime. They are written as {' '.join(RUNTIMES)}.")
    torch.set_num_threads(args.threads)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too

    benchmark, are_same = Benchmark(args), True
    for runtime in args.runtimes:
        print(f"{runtime}:", flush=True)
        are_same &= benchmark.run(runtime)
    print("\n| Runtime | Questions | Tuned and zero-shot, % | Gain | Tuned tokens a second |\n|---|---|---|---|---|")
    print(*map(benchmark.table_row, args.runtimes), sep="\n")
    sys.exit(not are_same)


if __name__ == "__main__":
    main()
