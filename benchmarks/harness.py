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

from softcot_hf import SoftCoTForCausalLM, load_task

BACKBONE, ASSISTANT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_parser(description: str | None, works: list[str]) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    parser.add_argument("--work", nargs="+", choices=works, default=works)
    parser.add_argument("--model", help="A trained projector. Default: an untrained one between these two.")
    parser.add_argument("--backbone", default=BACKBONE)
    parser.add_argument("--assistant", default=ASSISTANT)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", help="For the library and its peers alike.")
    parser.add_argument("--data", default="gsm8k")
    parser.add_argument("--data-dir")
    return parser


def load(args: Namespace, split: str, **changes: Any) -> tuple[SoftCoTForCausalLM, list[dict[str, Any]]]:
    transformers.logging.disable_progress_bar()
    options = {"dtype": args.dtype, "device_map": args.device} | changes
    if args.model:
        model = SoftCoTForCausalLM.from_pretrained(args.model, **options)
    else:
        model = SoftCoTForCausalLM.from_models(args.backbone, args.assistant, **options)
    where = (
        torch.cuda.get_device_name(args.device) if "cuda" in args.device else torch.backends.cpu.get_cpu_capability()
    )
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{where}, {torch.get_num_threads()} threads, {options}, {versions}", flush=True)
    return model, load_task(args.data, split, args.data_dir).to_list()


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
