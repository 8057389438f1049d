"""`softcot demo`: train, save, load with `AutoModel`, and test against the untrained prompts."""

import textwrap
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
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
    caveat: str
    gold_batch_size: int | None = None  # for imitation alone. Without one, the training is that of `softcot train`
    baselines: tuple[str, ...] = ("zero-shot", "few-shot")
    num_examples: int = 4  # for few-shot
    other_method: str | None = None  # that is trained alike, for comparison
    system_prompt: str | None = None  # for every method, so that none wins on the reply's form alone


WAGES, TICKETS, WORD_PROBLEMS = "wages", "tickets", "word-problems"
_TRAIN_MINUTES = 6  # which leaves time to load and to test within 10 minutes on two cores
_SMOLLM = "HuggingFaceTB/SmolLM2-{}M-Instruct"
_DEMOS = {
    WAGES: Demo(
        WAGES,
        WAGES,
        {"backbone": "ibm-granite/granite-4.0-350m", "limit": 48},
        caveat=(
            "What this is: a week's pay under a written policy, learned from 400 generated rows with worked solutions, "
            "and tested on other wordings and figures. The backbone is frozen, and only its prompt is tuned. What it "
            "is not: evidence of better reasoning on other tasks, or a comparison with LoRA."
        ),
    ),
    TICKETS: Demo(
        ticket_rows("train"),
        ticket_rows("test"),
        {"backbone": _SMOLLM.format(360), "assistant": "sentence-transformers/all-MiniLM-L6-v2"}
        | {"max_steps": 14, "limit": 36, "max_new_tokens": 32},
        caveat=(
            "What this is: generated messages to a shop, tested on other wordings and things. Probes on the assistant "
            "find the queue and the order number, and the backbone writes the reply. The row `mean` uses the same "
            "thoughts for every message, and prompt tuning had the same steps and no assistant. What it is not: "
            "evidence of better reasoning, or of what other methods reach with longer training."
        ),
        gold_batch_size=4,
        num_examples=12,
        other_method="prompt-tuning",
        system_prompt=SYSTEM_PROMPT,
    ),
    WORD_PROBLEMS: Demo(
        "demo",
        "demo",
        {"backbone": _SMOLLM.format(360), "assistant": _SMOLLM.format(135)}
        | {"max_steps": 40, "limit": 60, "max_new_tokens": 384},
        caveat=(
            "What this is: generated one-step word problems, tested on other wordings, names and things. Any gain "
            "comes from teaching a small model one short way to answer such problems. What it is not: evidence of "
            "better reasoning. Worked examples or a trained static prompt can do as well here; the row `mean` uses "
            "the same thoughts for every question."
        ),
        gold_batch_size=8,
        baselines=("zero-shot",),
    ),
}


def add_arguments(parser: Parser) -> None:
    def add(name: str, kind: type, text: str, otherwise: str = "none") -> None:
        defaults = ", ".join(f"{demo.defaults.get(name, otherwise)} for {task}" for task, demo in _DEMOS.items())
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help=f"{text} Default: {defaults}.")

    parser.add_argument("--task", choices=list(_DEMOS), help=f"Default: {WAGES}, or the one in --output-dir.")
    add("backbone", str, "A Hub id or folder.")
    add("assistant", str, "A Hub id or folder.")
    parser.add_argument("--output-dir", default="softcot-demo", help="The folder for the model and its results.")
    add("max_steps", int, "Training steps.", f"as many as fit in {_TRAIN_MINUTES} minutes")
    add("limit", int, "Test problems, at most 120.")
    add("max_new_tokens", int, "The most tokens in a reply.", "the model's own limit")


def run(arguments: Namespace) -> None:
    folder = Path(arguments.output_dir)
    saved, results = folder / "model", ResultFolder(folder / "results")
    demo = _choose_demo(arguments, saved_settings(saved, with_length=True))
    # The demos that only imitate take a few steps, which int8 would not repay.
    has_int8 = torch.cpu.get_capabilities().get("avx2") and not torch.accelerator.is_available()
    quantization = "int8" if has_int8 and not demo.gold_batch_size else None

    trained = f"a projector from {arguments.assistant} to" if arguments.assistant else "a prompt for"
    print(f"1/3 Training {trained} {arguments.backbone}", flush=True)
    settings: dict[str, Any] = {"system_prompt": demo.system_prompt, "quantization": quantization}
    model = SoftCoTForCausalLM.from_models(arguments.backbone, arguments.assistant, **settings)
    device, others = _train(model, demo, saved, arguments), []
    if name := demo.other_method:
        print(f"\nTraining {name} alike, for comparison", flush=True)
        settings["num_thoughts"] = model.config.num_thoughts
        others.append(SoftCoTForCausalLM.from_models(model.backbone, method=name, **settings))
        _train(others[0], demo, folder / name, arguments)

    print(f"\n2/3 Loading {saved} with AutoModel", flush=True)
    model = AutoModel.from_pretrained(saved, backbone=model.backbone, quantization=quantization).to(device)

    print("\n3/3 Answering held-out problems, with the trained model and without", flush=True)
    shown, controls = [*demo.baselines, model.config.method], ["mean"] if arguments.assistant else []
    options = {"limit": arguments.limit, "max_new_tokens": arguments.max_new_tokens, "rivals": others}
    options |= {"train_data": demo.train, "num_examples": demo.num_examples}
    evaluate_model(model, demo.test, results.path, methods=[*shown, *controls], **options)
    first = {sample["method"]: sample for sample in results.samples() if sample["id"] == "1"}
    print(f"\nThe first test problem: {first[shown[-1]]['question']} (answer: {first[shown[-1]]['gold']})")
    for name in shown:
        text = "".join(chain["text"] for chain in first[name]["chains"]).strip()
        print(f"  {name} ({'right' if first[name]['correct'] else 'wrong'}):\n{textwrap.indent(text, '    ')}")
    caveat = textwrap.fill(f"{demo.caveat} To test your own case: softcot train, then softcot eval.", 100)
    print(f"\n{Report([results.path]).as_text(brief=True)}\n\n{caveat}")


def _choose_demo(arguments: Namespace, stored: dict[str, Any]) -> Demo:
    """The demo to run, whose defaults are filled in. `stored` are the settings of any run in the folder."""
    own = WAGES
    if stored.get("recipe") == "gold":
        own = TICKETS if stored.get("system_prompt", SYSTEM_PROMPT) == SYSTEM_PROMPT else WORD_PROBLEMS
    demo = _DEMOS[arguments.task or own]
    vars(arguments).update({name: value for name, value in demo.defaults.items() if getattr(arguments, name) is None})
    steps = arguments.max_steps = arguments.max_steps or -1  # which is the Trainer's value for no limit
    # The folder's results would be another model's.
    if stored and demo is not _DEMOS[own]:
        raise ValueError(f"{arguments.output_dir} holds the demo {own}. Choose another --output-dir.")
    if stored.get("max_steps", steps) != steps:
        length = f"{stored['max_steps']} steps" if stored["max_steps"] > 0 else f"{_TRAIN_MINUTES} minutes"
        raise ValueError(f"{arguments.output_dir} holds a demo of {length}. Choose another --output-dir.")
    return demo


def _train(model: SoftCoTForCausalLM, demo: Demo, folder: Path, arguments: Namespace) -> Any:
    """Train the model and save it in `folder`. Return the device that it was trained on."""
    settings: dict[str, Any] = {"max_steps": arguments.max_steps}
    options: dict[str, Any] = {"max_new_tokens": arguments.max_new_tokens, "keep_worse": True}  # the test will show it
    options["train_minutes"] = None if arguments.max_steps > 0 else _TRAIN_MINUTES
    if demo.gold_batch_size:
        settings |= {"per_device_train_batch_size": demo.gold_batch_size, "eval_strategy": "no"}
        settings |= {"logging_steps": 0.25, "save_steps": 0.25}
        options = {"recipe": "gold"}
    args = ProjectorTrainingArguments(str(folder), **settings)
    train_projector(model, demo.train, args, **options)
    return args.device
