"""The paired difference between two methods in two result folders, on the questions that both answered."""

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
            marks[sample["question"]].append(sample["correct"])
    return {key: fmean(right) for key, right in marks.items()}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("baseline_folder", type=Path)
parser.add_argument("--method", default="softcot")
parser.add_argument("--baseline", default="zero-shot")
args = parser.parse_args()

ours = scores(ResultFolder(args.folder), args.method)
theirs = scores(ResultFolder(args.baseline_folder), args.baseline)
if not (found := compare(ours, theirs)):
    parser.error(f"No question has an answer from both {args.method} and {args.baseline}.")
low, high = found["interval"]
print(
    f"{args.method} less {args.baseline}: {100 * found['difference']:+.1f} points ({100 * low:+.1f} to "
    f"{100 * high:+.1f}), p = {found['p_value']:.2g}, won {found['won']}, lost {found['lost']} "
    f"of {len(ours.keys() & theirs.keys())}"
)
