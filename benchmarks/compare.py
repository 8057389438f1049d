"""The paired difference between two methods in two result folders, on the questions that both answered."""

import argparse
from pathlib import Path

from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.evaluation.statistics import compare
from softcot_hf.evaluation.summary import expects_shared_noise, question_scores
from softcot_hf.evaluation.verdict import comparison_text


def scores(folder: Path, method: str) -> dict[str, list[float]]:
    return question_scores(sample for sample in ResultFolder(folder).samples() if sample["method"] == method)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("baseline_folder", type=Path)
parser.add_argument("--method", default="softcot")
parser.add_argument("--baseline", default="zero-shot")
args = parser.parse_args()

ours, theirs = scores(args.folder, args.method), scores(args.baseline_folder, args.baseline)
if not (found := compare(ours, theirs, shared_noise=expects_shared_noise(args.method, args.baseline))):
    parser.error(f"No question has an answer from both {args.method} and {args.baseline}.")
print(
    f"{args.method} minus {args.baseline}: {comparison_text(found)}, won {found['won']}, lost {found['lost']} "
    f"of {found['questions']} different questions"
)
