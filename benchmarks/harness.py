"""What the speed benchmarks share: the flags, the models, and measuring time and memory."""

import ctypes
import gc
import platform
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass
from threading import Event, Thread
from typing import Any

import psutil
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from softcot_hf import SoftCoTForCausalLM, load_task
from softcot_hf.engine.loss import PACKED_LOSS_DEVICES

BACKBONE, ASSISTANT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}


def make_parser(description: str | None, works: list[str]) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    parser.add_argument("--work", nargs="+", choices=works, default=works)
    parser.add_argument("--model", help="A trained projector. Default: an untrained one between these two.")
    parser.add_argument("--backbone", default=BACKBONE)
    parser.add_argument("--assistant", default=ASSISTANT)
    parser.add_argument("--random-llama", action="store_true", help="Random weights, shaped as Llama 8B and 1B.")
    parser.add_argument("--layers", type=int, help="With --random-llama, only so many layers.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", help="For the library and its peers alike.")
    parser.add_argument("--data", default="gsm8k")
    parser.add_argument("--data-dir")
    return parser


def load(args: Namespace, split: str, **changes: Any) -> tuple[SoftCoTForCausalLM, list[dict[str, Any]]]:
    transformers.logging.disable_progress_bar()
    options = {"dtype": args.dtype, "device_map": args.device} | changes
    if args.device != "cpu":
        PACKED_LOSS_DEVICES.add(torch.device(args.device).type)  # or the stock path would be timed against itself
    if args.random_llama:
        tokenizer = {"tokenizer": AutoTokenizer.from_pretrained(BACKBONE)}
        backbone, assistant = (_random_llama(shape, args) for shape in (LLAMA_8B, LLAMA_1B))
        model = SoftCoTForCausalLM.from_models(
            backbone, assistant, backbone_kwargs=tokenizer, assistant_kwargs=tokenizer
        )
    elif args.model:
        model = SoftCoTForCausalLM.from_pretrained(args.model, **options)
    else:
        model = SoftCoTForCausalLM.from_models(args.backbone, args.assistant, **options)
    where = (
        torch.cuda.get_device_name(args.device) if "cuda" in args.device else torch.backends.cpu.get_cpu_capability()
    )
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{where}, {torch.get_num_threads()} threads, {options}, {versions}", flush=True)
    return model, load_task(args.data, split, args.data_dir).to_list()


def _random_llama(shape: dict[str, Any], args: Namespace) -> Any:
    config = LlamaConfig(**LLAMA | shape | ({"num_hidden_layers": args.layers} if args.layers else {}))
    torch.manual_seed(0)
    with torch.device(args.device):
        return AutoModelForCausalLM.from_config(config, dtype=args.dtype)


@dataclass
class Measured:
    result: Any
    seconds: float
    mebibytes: float  # the peak, above what was in use at the start

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.mebibytes:.0f} MiB"


def measure(work: Callable[[], Any], device: str) -> Measured:
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # or this work would reuse, unseen, the memory of the one before
    process, done, cuda = psutil.Process(), Event(), "cuda" in device
    if cuda:
        torch.cuda.reset_peak_memory_stats(device)
    readings = [torch.cuda.memory_allocated(device) if cuda else process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02) and not cuda:
            readings.append(process.memory_info().rss)

    Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    try:
        result = work()
        if cuda:
            torch.cuda.synchronize(device)
            readings.append(torch.cuda.max_memory_allocated(device))
    finally:
        done.set()
    return Measured(result, time.perf_counter() - start, (max(readings) - readings[0]) / 2**20)
