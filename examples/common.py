"""What the task examples share: their flags, and training and testing a model."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from transformers import AutoModel

from softcot_hf import ProjectorTrainingArguments, SoftCoTForCausalLM, evaluate_model, train_projector

Rows = list[dict[str, Any]]


def train_and_test(description: str | None, train_rows: Rows, test_rows: Rows, **options: Any) -> SoftCoTForCausalLM:
    """`options`, such as `scorer`, go to both `train_projector` and `evaluate_model`."""
    parser = ArgumentParser(description=description)
    parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--assistant", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-steps", type=int, default=40)
    parser.add_argument("--output-dir", type=Path, required=True)
    flags = parser.parse_args()
    folder = flags.output_dir

    model = SoftCoTForCausalLM.from_models(flags.backbone, flags.assistant)
    args = ProjectorTrainingArguments(str(folder / "model"), max_steps=flags.max_steps)
    train_projector(model, train_rows, args, **options)

    model = AutoModel.from_pretrained(folder / "model")
    summary = evaluate_model(model, test_rows, folder / "results", methods=["zero-shot", "softcot", "mean"], **options)
    for name, figures in summary["methods"].items():
        print(name, {key: round(figures[key], 3) for key in ("accuracy", "macro_f1", "field_f1") if key in figures})
    print(*summary["verdict"], sep="\n")
    return model
