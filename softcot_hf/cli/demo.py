"""`softcot demo`: train, save, load with `AutoModel`, and test against the bare backbone."""

import textwrap
from argparse import Namespace
from pathlib import Path

from transformers import AutoModel

from ..evaluation import evaluate_model
from ..modeling_softcot import SoftCoTForCausalLM
from ..report.runs import Run
from ..report.tables import run_text
from ..results import ResultFolder
from ..training import ProjectorTrainingArguments, train_projector
from .parser import Parser

_CAVEAT = (
    "What this is: the projector was trained on generated one-step word problems, and tested on other wordings, names "
    "and things. Any gain comes from teaching a small model one short way to answer such problems. What it is not: "
    "evidence of better reasoning, or of a gain on your data. Worked examples or a trained static prompt can do as "
    "well here; the row `mean` uses the same thoughts for every question. To test your own case: softcot train, then "
    "softcot eval."
)


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="A Hub id or folder.")
    parser.add_argument("--assistant", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A Hub id or folder.")
    parser.add_argument("--output-dir", default="softcot-demo", help="The folder for the model and its results.")
    parser.add_argument("--max-steps", type=int, default=40, help="Training steps, of 8 problems each.")
    parser.add_argument("--limit", type=int, default=60, help="Test problems, at most 120.")
    parser.add_argument("--max-new-tokens", type=int, default=384, help="The most tokens in a chain.")


def run(arguments: Namespace) -> None:
    folder = Path(arguments.output_dir)
    saved, results = folder / "model", ResultFolder(folder / "results")
    print(f"1/3 Training a projector from {arguments.assistant} to {arguments.backbone}", flush=True)
    args = ProjectorTrainingArguments(
        str(saved), max_steps=arguments.max_steps, eval_strategy="no", logging_steps=0.25, save_steps=0.25
    )
    train_projector(SoftCoTForCausalLM.from_models(arguments.backbone, arguments.assistant), "demo", args)

    print(f"\n2/3 Loading {saved} with AutoModel", flush=True)
    model = AutoModel.from_pretrained(saved).to(args.device)

    print("\n3/3 Answering held-out problems, with the thoughts and without (zero-shot)", flush=True)
    options = {"limit": arguments.limit, "max_new_tokens": arguments.max_new_tokens}
    summary = evaluate_model(model, "demo", results.path, methods=["zero-shot", "softcot", "mean"], **options)
    first = {sample["method"]: sample for sample in results.samples() if sample["id"] == "1"}
    print(f"\nThe first test problem: {first['softcot']['question']} (answer: {first['softcot']['gold']})")
    for name in ("zero-shot", "softcot"):
        text = "".join(chain["text"] for chain in first[name]["chains"]).strip()
        print(f"  {name} ({'right' if first[name]['correct'] else 'wrong'}):\n{textwrap.indent(text, '    ')}")
    print(f"\n{run_text(Run(results, summary, 'demo'))}\n\n{textwrap.fill(_CAVEAT, 100)}")
