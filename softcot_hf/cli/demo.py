"""`softcot demo`: train, save, load with `AutoModel`, and test against the bare backbone and the controls."""

import textwrap
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoModel

from ..data.generated import SYSTEM_PROMPT, ticket_rows
from ..evaluation.evaluate import evaluate_model
from ..evaluation.results import ResultFolder
from ..experiments.report import Report
from ..modeling_softcot import SoftCoTForCausalLM
from ..training import ProjectorTrainingArguments, train_projector
from ..training.run_folder import saved_settings
from .parser import Parser


@dataclass(frozen=True)
class Demo:
    """One task of the demo, and what is compared on it."""

    train: Any
    test: Any
    defaults: dict[str, Any]  # of the flags
    batch_size: int
    caveat: str
    baselines: tuple[str, ...] = ("zero-shot",)
    other_method: str | None = None  # that is trained alike, for comparison
    system_prompt: str | None = None  # for every method, so that none wins on the reply's form alone


TICKETS, WORD_PROBLEMS = "tickets", "word-problems"
_DEMOS = {
    TICKETS: Demo(
        ticket_rows("train"),
        ticket_rows("test"),
        {"assistant": "sentence-transformers/all-MiniLM-L6-v2", "max_steps": 14, "limit": 36, "max_new_tokens": 32},
        batch_size=4,
        caveat=(
            "What this is: generated messages to a shop, tested on other wordings and things. Probes on the assistant "
            "find the queue and the order number, and the backbone writes the reply. The row `mean` uses the same "
            "thoughts for every message, and prompt tuning had the same steps and no assistant. What it is not: "
            "evidence of better reasoning, or of what other methods reach with longer training."
        ),
        baselines=("zero-shot", "few-shot"),
        other_method="prompt-tuning",
        system_prompt=SYSTEM_PROMPT,
    ),
    WORD_PROBLEMS: Demo(
        "demo",
        "demo",
        {"assistant": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_steps": 40, "limit": 60, "max_new_tokens": 384},
        batch_size=8,
        caveat=(
            "What this is: generated one-step word problems, tested on other wordings, names and things. Any gain "
            "comes from teaching a small model one short way to answer such problems. What it is not: evidence of "
            "better reasoning. Worked examples or a trained static prompt can do as well here; the row `mean` uses "
            "the same thoughts for every question."
        ),
    ),
}


def add_arguments(parser: Parser) -> None:
    def add(name: str, kind: type, text: str) -> None:
        first, second = (demo.defaults[name] for demo in _DEMOS.values())
        default = f"Default: {first}, and {second} for {WORD_PROBLEMS}."
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help=f"{text} {default}")

    parser.add_argument("--task", choices=list(_DEMOS), help=f"Default: {TICKETS}, or the one in --output-dir.")
    parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="A Hub id or folder.")
    add("assistant", str, "A Hub id or folder.")
    parser.add_argument("--output-dir", default="softcot-demo", help="The folder for the model and its results.")
    add("max_steps", int, "Training steps.")
    add("limit", int, "Test problems, at most 120.")
    add("max_new_tokens", int, "The most tokens in a reply.")


def run(arguments: Namespace) -> None:
    folder = Path(arguments.output_dir)
    saved, results = folder / "model", ResultFolder(folder / "results")
    stored = saved_settings(saved, with_length=True)
    is_tickets = stored.get("system_prompt", SYSTEM_PROMPT) == SYSTEM_PROMPT
    demo = _DEMOS[arguments.task or (TICKETS if is_tickets else WORD_PROBLEMS)]
    vars(arguments).update({name: value for name, value in demo.defaults.items() if getattr(arguments, name) is None})
    if stored.get("max_steps", arguments.max_steps) != arguments.max_steps:  # its results would be another model's
        raise ValueError(f"{folder} holds a demo of {stored['max_steps']} steps. Choose another --output-dir.")

    print(f"1/3 Training a projector from {arguments.assistant} to {arguments.backbone}", flush=True)
    model = SoftCoTForCausalLM.from_models(arguments.backbone, arguments.assistant, system_prompt=demo.system_prompt)
    device, others = _train(model, demo, saved, arguments.max_steps), []
    if name := demo.other_method:
        print(f"\nTraining {name} alike, for comparison", flush=True)
        settings: dict[str, Any] = {"num_thoughts": model.config.num_thoughts, "system_prompt": demo.system_prompt}
        others.append(SoftCoTForCausalLM.from_models(model.backbone, method=name, **settings))
        _train(others[0], demo, folder / name, arguments.max_steps)

    print(f"\n2/3 Loading {saved} with AutoModel", flush=True)
    model = AutoModel.from_pretrained(saved, backbone=model.backbone).to(device)

    print("\n3/3 Answering held-out problems, with the thoughts and without", flush=True)
    options = {"limit": arguments.limit, "max_new_tokens": arguments.max_new_tokens, "rivals": others}
    options |= {"train_data": demo.train, "num_examples": 12} if others else {}
    evaluate_model(model, demo.test, results.path, methods=[*demo.baselines, "softcot", "mean"], **options)
    first = {sample["method"]: sample for sample in results.samples() if sample["id"] == "1"}
    print(f"\nThe first test problem: {first['softcot']['question']} (answer: {first['softcot']['gold']})")
    for name in (demo.baselines[-1], "softcot"):
        text = "".join(chain["text"] for chain in first[name]["chains"]).strip()
        print(f"  {name} ({'right' if first[name]['correct'] else 'wrong'}):\n{textwrap.indent(text, '    ')}")
    caveat = textwrap.fill(f"{demo.caveat} To test your own case: softcot train, then softcot eval.", 100)
    print(f"\n{Report([results.path]).as_text(brief=True)}\n\n{caveat}")


def _train(model: SoftCoTForCausalLM, demo: Demo, folder: Path, steps: int) -> Any:
    """Train the model and save it in `folder`. Return the device that it was trained on."""
    options: dict[str, Any] = {"eval_strategy": "no", "logging_steps": 0.25, "save_steps": 0.25}
    args = ProjectorTrainingArguments(
        str(folder), max_steps=steps, per_device_train_batch_size=demo.batch_size, **options
    )
    train_projector(model, demo.train, args, recipe="gold")
    return args.device
