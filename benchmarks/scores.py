"""Write a result folder's scores as CSV, one line for each chain, with no text of a question, a reply or an answer."""

import csv
import sys
from argparse import ArgumentParser

from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.scoring import make_scorer

parser = ArgumentParser(description=__doc__)
parser.add_argument("folder")
samples = sorted(ResultFolder(parser.parse_args().folder).samples(), key=lambda own: (own["method"], int(own["id"])))
lines = csv.writer(sys.stdout, lineterminator="\n")
lines.writerow(["method", "row", "chain", "answer_number", "score", "tokens", "confidence"])
for sample in samples:
    chains = sample["chains"]
    tally = make_scorer(sample["kind"]).tally([chain["answer"] for chain in chains], [1] * len(chains))
    numbers = {index: number for number, same in enumerate(tally, 1) for index in same}  # equal answers share one
    for index, chain in enumerate(chains):
        confidence = f"{chain['confidence']:.4f}" if "confidence" in chain else ""
        score = "" if chain["score"] is None else f"{chain['score']:g}"
        figures = numbers.get(index, ""), score, chain["tokens"], confidence
        lines.writerow([sample["method"], sample["id"], index + 1, *figures])
