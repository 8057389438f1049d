"""The paired difference between two methods whose answers to the same questions are in two result folders."""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from softcot_hf.evaluation.paired import compare
from softcot_hf.results import ResultFolder


def scores(folder: ResultFolder, method: str) -> dict[str, float]:
    marks = defaultdict(list)
    for sample in folder.samples():
        if sample["method"] == method:
            marks[sample["id"]].append(sample["correct"])
    return {key: fmean(right) for key, right in marks.items()}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("baseline_folder", type=Path)
parser.add_argument("--method", default="softcot")
parser.add_argument("--baseline", default="zero-shot")
args = parser.parse_args()

ours, theirs = ResultFolder(args.folder), ResultFolder(args.baseline_folder)
if ours.header()["settings"]["data"] != theirs.header()["settings"]["data"]:
    parser.error("The folders hold different questions.")
if not (found := compare(scores(ours, args.method), scores(theirs, args.baseline))):
    parser.error(f"No question has an answer from both {args.method} and {args.baseline}.")
low, high = found["interval"]
print(
    f"{args.method} less {args.baseline}: {100 * found['difference']:+.1f} points ({100 * low:+.1f} to "
    f"{100 * high:+.1f}), p = {found['p_value']:.2g}, won {found['won']}, lost {found['lost']}"
)
