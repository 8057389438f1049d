"""Run the device's tests and time the library on one GPU, with random weights and questions. Nothing is downloaded."""

import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers
from decoding import solve, stock, tokens
from harness import measure
from tokenizers import Tokenizer, models, pre_tokenizers
from training import plain_loop, run, stock_trainer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback, TrainingArguments

import softcot_hf
from softcot_hf import SoftCoTForCausalLM, train_projector

LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_8B = LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_1B = LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
SMOL_135M = {"model_type": "llama", "vocab_size": 49152, "num_attention_heads": 9, "num_key_value_heads": 3}
SMOL_135M |= {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
GRANITE = {"model_type": "granitemoehybrid", "vocab_size": 100352, "num_attention_heads": 16, "num_key_value_heads": 4}
GRANITE |= {"hidden_size": 1024, "shared_intermediate_size": 2048, "num_hidden_layers": 28, "num_local_experts": 0}
GRANITE |= {"position_embedding_type": "rope", "attention_multiplier": 1 / 64, "logits_scaling": 4}
TINY = {"hidden_size": 32, "intermediate_size": 32, "shared_intermediate_size": 32, "num_hidden_layers": 2}
TINY |= {"vocab_size": 2048, "num_attention_heads": 4, "num_key_value_heads": 2, "mamba_n_heads": 4}
SPECIAL = ["<end>", "<user>", "<assistant>", "<unknown>"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
WORDS, MEAN_CHAIN = 1024, 190  # that questions are made of; the tokens in Granite's replies to GSM8K


def random_model(shape: dict[str, Any], args: Namespace) -> tuple[Any, dict[str, Any]]:
    """A model, and the options that give it a tokenizer with one word for each token."""
    shape = (
        shape | (TINY if args.tiny else {}) | {"max_position_embeddings": 8192, "eos_token_id": 0, "pad_token_id": 0}
    )
    if shape["model_type"] == "granitemoehybrid":
        shape["layer_types"] = ["attention"] * shape["num_hidden_layers"]
    torch.manual_seed(0)
    with torch.device(args.device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=args.dtype)
    words = [*SPECIAL, *(f"w{number}" for number in range(shape["vocab_size"] - len(SPECIAL)))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(SPECIAL)
    named = {"eos_token": "<end>", "unk_token": "<unknown>", "chat_template": TEMPLATE}
    return model, {"tokenizer": PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named)}


def random_pair(backbone: dict[str, Any], assistant: dict[str, Any], args: Namespace) -> SoftCoTForCausalLM:
    (first, own), (second, other) = random_model(backbone, args), random_model(assistant, args)
    instruction = " ".join(f"w{number}" for number in range(40))  # as long as a system prompt and an instruction
    model = SoftCoTForCausalLM.from_models(
        first, second, instruction=instruction, backbone_kwargs=own, assistant_kwargs=other
    )
    for warm_up in (partial(stock, size=2), solve):  # on lengths that are not timed
        warm_up(model, ["w1", "w2 w3"], max_new_tokens=5)
    return model


def random_rows(count: int, seed: int) -> list[dict[str, Any]]:
    """About as long as GSM8K's: questions of 60 tokens and rationales of 100, on average."""
    draw = Random(seed)

    def text(mean: int) -> str:
        return " ".join(f"w{draw.randrange(WORDS)}" for _ in range(8 + int(draw.gammavariate(5, (mean - 8) / 5))))

    return [{"question": text(60), "rationale": text(100), "answer": str(number)} for number in range(count)]


def greedy(model: SoftCoTForCausalLM, count: int, args: Namespace) -> str:
    questions = [row["question"] for row in random_rows(args.scaled(count), seed=count)]
    options = {"max_new_tokens": args.scaled(128), "do_sample": False, "eos_token_id": None}
    runs = partial(solve, model, questions, **options), partial(stock, model, questions, len(questions), **options)
    ours, peer = (tokens((own := measure(work, args.device)).result) / own.seconds for work in runs)
    return f"{ours:,.0f} tokens/s, {ours / peer:.1f}× stock `generate`"


def sampled(model: SoftCoTForCausalLM, args: Namespace) -> str:
    """A random model never ends a chain by choice, so one token in `MEAN_CHAIN` is made an end token."""
    questions = [row["question"] for row in random_rows(args.scaled(250), seed=2)]
    ends = list(range(WORDS, model.backbone.config.vocab_size, MEAN_CHAIN))
    options = {
        "num_chains": 8,
        "temperature": 0.7,
        "max_new_tokens": args.scaled(512),
        "eos_token_id": ends,
        "top_k": 0,
    }
    ours = measure(partial(solve, model, questions, **options), args.device)
    return f"{ours.seconds:.1f} s for {tokens(ours.result):,} tokens"


def training(model: SoftCoTForCausalLM, args: Namespace) -> str:
    for loop in (stock_trainer, plain_loop):
        run(loop, model, [{"question": "w1", "rationale": "w2", "answer": "3"}], 1, args)
    ours, plain = (run(loop, model, random_rows(args.scaled(320), 3), 1, args) for loop in (stock_trainer, plain_loop))
    memory = f"{ours.mebibytes / max(plain.mebibytes, 1):.2f} of its memory"
    return f"{ours.seconds:.1f} s, {plain.seconds / ours.seconds:.1f}× a plain loop, in {memory}"


def start(model: SoftCoTForCausalLM, args: Namespace) -> str:
    """Tokenizing and the assistant's reading, as for the default recipe. Its first step is where sampling starts."""

    class Started(Exception):
        pass

    def stop(*_: Any, **__: Any) -> None:
        raise Started

    rows, kept, began = random_rows(args.scaled(7473), seed=4), TrainerCallback.on_train_begin, time.perf_counter()
    TrainerCallback.on_train_begin = stop
    try:
        with tempfile.TemporaryDirectory() as folder:
            train_projector(model, rows, TrainingArguments(folder, disable_tqdm=True), recipe="grpo")
    except Started:
        return f"{time.perf_counter() - began:.1f} s, without imports, loading or choosing an instruction"
    finally:
        TrainerCallback.on_train_begin = kept
    raise RuntimeError("Training did not start.")


def tests() -> str:
    command = [sys.executable, "-m", "pytest", "-q", "-o", "addopts=", "tests/engine/test_gpu.py"]
    root, environment = Path(__file__).parent.parent, os.environ | {"SOFTCOT_TEST_GPU": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        command, cwd=root, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    print(done.stdout, flush=True)
    return "Failed: " * bool(done.returncode) + done.stdout.strip().splitlines()[-1]


def main(args: Namespace) -> None:
    lines = []

    def add(name: str, target: str, work: Callable[[], str]) -> None:
        try:
            result = work()
        except Exception as error:  # the other rows are still wanted
            traceback.print_exc()
            result = f"Failed: {type(error).__name__}: {' '.join(str(error).split()):.120}"
        lines.append(f"| {name} | {result} | {target} |")
        print(lines[-1].replace("|", " "), flush=True)

    if args.tests:
        add("Tests", "All pass", tests)
    with warnings.catch_warnings(record=True) as caught:
        model = random_pair(LLAMA_8B, LLAMA_1B, args)
        add("One question", "125, 3×", partial(greedy, model, 1, args))
        add("64 questions", "5,500, 3×", partial(greedy, model, 64, args))
        add("512 questions", "12,000, 4×", partial(greedy, model, 512, args))
        add("Training, batch 8", "1.5×, 0.33", partial(training, model, args))
        parts: dict[str, Any] = {f"{role}_kwargs": {"tokenizer": own.tokenizer()} for role, own in model.frozen.items()}
        model = SoftCoTForCausalLM.from_models(model.backbone, model.assistant, instruction="w1", **parts)
        add("To the first step, 7,473 rows", "25 s, with those", partial(start, model, args))
        model = random_pair(GRANITE, SMOL_135M, args)
        add("Granite 350M, 2,000 sampled chains", "6 s", partial(sampled, model, args))
    where = (
        f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}" if args.device == "cuda" else "Tiny models, CPU"
    )
    versions = (f"{package.__name__} {package.__version__}" for package in (softcot_hf, torch, transformers))
    print(f"\n{where}, Python {platform.python_version()}, {', '.join(versions)}\n")
    print("| Work | Measured | Target on an H100 |\n|---|---|---|", *lines, sep="\n")
    print(*(f"\nWarning: {text}" for text in dict.fromkeys(str(warning.message) for warning in caught)))
    sys.exit(any("| Failed" in line for line in lines))


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="Try this script on a CPU, with tiny models and few rows.")
    parser.add_argument("--no-tests", dest="tests", action="store_false", help="Only time the library.")
    arguments = parser.parse_args()
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device. Run this in an environment that has a CUDA build of torch.")
    arguments.device, arguments.dtype = ("cpu", "float32") if arguments.tiny else ("cuda", "bfloat16")
    arguments.scaled = lambda count: -(-count // 32) if arguments.tiny else count
    main(arguments)
