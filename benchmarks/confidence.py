"""The calibration of the probes' confidence, and the verifier's share of the time that a vote takes."""

import cProfile
import pstats
from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import fmean
from typing import cast

from sketch_data import TASKS, splits

from softcot_hf import SoftCoTForCausalLM, fit_probes, load_task
from softcot_hf.evaluation.statistics import calibration_error
from softcot_hf.methods.probes.method import Probes
from softcot_hf.scoring import make_scorer

UNRELATED = ("What is the capital of France?", "Write a poem about rain.", "Who won the match?", "My cat is ill.")
VERIFIER_WORK = {("states.py", "at"), ("states.py", "add"), ("states.py", "vectors"), ("voting.py", "judge")}


def probes(args: Namespace) -> None:
    """The sketch stands for the reply, which the backbone only copies."""
    for task in args.tasks:
        data = splits(Path(args.data_dir), task)
        model = SoftCoTForCausalLM.from_models(args.backbone, args.assistant, embeddings_only=True)
        fit_probes(model, data["train"], progress=False)
        rows, scorer = data[args.split], make_scorer(model.config.kind, model.config.labels)
        questions = [*(row["question"] for row in rows), *UNRELATED]
        asked, sketches = map(model.method.question, questions), cast(Probes, model.method).sketches(questions)
        chances = [chance or 0.0 for chance in map(model.method.confidence, asked, sketches)]
        right = [float(scorer.mark([sketch], row)[0].correct) for sketch, row in zip(sketches, rows, strict=False)]
        own, unrelated = chances[: len(rows)], chances[len(rows) :]
        print(
            f"{task}, {len(rows)} {args.split} rows: {fmean(right):.1%} exactly right, mean confidence "
            f"{fmean(own):.3f}, calibration error {calibration_error(own, right):.3f}. "
            f"Unrelated questions: {', '.join(f'{chance:.2f}' for chance in unrelated)}",
            flush=True,
        )


def verifier(args: Namespace) -> None:
    """From a profile of one run, because two timed runs differ by more than the share."""
    model = SoftCoTForCausalLM.from_pretrained(args.model, quantization=args.quantization)
    questions = load_task(args.data, "validation", args.data_dir)["question"][: args.questions]
    model.solve(questions[:1], max_new_tokens=2)
    with cProfile.Profile() as profile:
        model.solve(questions, num_chains=8, seed=0)
    stats = vars(pstats.Stats(profile))["stats"]
    whole = max(seconds for *_, seconds, _ in stats.values())
    own = [stats[key][3] for key in stats if (Path(key[0]).name, key[2]) in VERIFIER_WORK]
    assert len(own) == len(VERIFIER_WORK), "This model has no verifier."
    print(f"{len(questions)} votes of 8 took {whole:.1f} s, and the verifier {sum(own) / whole:.2%} of that.")


parser = ArgumentParser(description=__doc__)
parser.add_argument("--data-dir")
parser.add_argument("--model", help="A model with a verifier, to time. Without it, the probes are measured.")
parser.add_argument("--data", default="gsm8k")
parser.add_argument("--questions", type=int, default=8)
parser.add_argument("--quantization")
parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
parser.add_argument("--split", choices=["validation", "test"], default="test")
parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--assistant", default="sentence-transformers/all-MiniLM-L6-v2")
arguments = parser.parse_args()
(verifier if arguments.model else probes)(arguments)
