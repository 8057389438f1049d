"""The time and the peak memory of `fit_probes` as the rows and the values grow, on generated rows."""

import json
import resource
import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from random import Random

from softcot_hf import SoftCoTForCausalLM, fit_probes

SIZES = ("labels:2000:50", "labels:8000:50", "labels:2000:200", "orders:1000:8", "orders:16000:8")
SYLLABLES = "ba de ki lo mu na pe ri so tu".split()


def rows_of(task: str, count: int, values: int) -> list[dict[str, str]]:
    """Messages about one of `values` made-up things, or orders for up to three of them."""
    random, rows = Random(0), []
    things = ["".join(SYLLABLES[int(digit)] for digit in f"{number:03}") for number in range(values)]
    for number in range(count):
        if task == "labels":
            rows.append(
                {"question": f"Ticket {number} is about {things[number % values]}", "answer": things[number % values]}
            )
            continue
        order = [{"item": random.choice(things), "count": random.randint(1, 9)} for _ in range(random.randint(1, 3))]
        wanted = " and ".join(f"{item['count']} {item['item']}" for item in order)
        rows.append({"question": f"Table {number} wants {wanted}", "answer": json.dumps({"order": order})})
    return rows


def measure(size: str, backbone: str, assistant: str) -> str:
    task, count, values = size.split(":")
    model = SoftCoTForCausalLM.from_models(backbone, assistant, embeddings_only=True)
    rows, before, start = rows_of(task, int(count), int(values)), _peak_megabytes(), time.process_time()
    fit_probes(model, rows, progress=False)
    return (
        f"| {task} | {count} | {values} | {time.process_time() - start:.0f} | {before:.0f} | {_peak_megabytes():.0f} |"
    )


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6  # Linux counts in KiB


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, help="Each is labels:ROWS:VALUES or orders:ROWS:VALUES.")
    parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--assistant", default="sentence-transformers/all-MiniLM-L6-v2")
    args = parser.parse_args()
    print("| Task | Rows | Values | Processor seconds | Peak MB before the fit | Peak MB |\n|---|---|---|---|---|---|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:  # a peak is its process's
        for size in args.sizes:
            print(pool.submit(measure, size, args.backbone, args.assistant).result(), flush=True)


if __name__ == "__main__":
    main()
