"""The `probes` projector against its baselines, on labels and JSON replies. After a kill, it goes on where it stopped.

Every trained baseline gets the time that SoftCoT's short training took, with the fit of its probes. Choose their
learning rates with `--split validation`: each rate has a folder of its own.
"""

import json
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from sketch_data import TASKS, Rows, splits
from transformers import AutoModelForCausalLM
from transformers.utils import SAFE_WEIGHTS_NAME

from softcot_hf import ProjectorTrainingArguments, SoftCoTForCausalLM, evaluate_model, fit_probes, train_projector
from softcot_hf.checkpoints.frozen import fast_dtype
from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.methods.probes.fields import BEFORE_SKETCH
from softcot_hf.methods.probes.fitting import COPYING_STEPS
from softcot_hf.methods.probes.method import Probes
from softcot_hf.scoring.json import json_fields
from softcot_hf.utils.storage import read_json, write_json

METHODS = (
    "softcot",
    "probes",
    "setfit",
    "pasted",
    "lora",
    "prompt-tuning",
    "few-shot",
    "zero-shot",
    "mean",
    "lora-long",
)
BASELINES = ("lora", "lora-long", "prompt-tuning")
SORTING = "You sort the messages of a bank's customers. Reply with the one label that fits the message best."
PROMPT_VECTORS, DRAWS = 16, 2000
SETFIT_PAIRS = 20  # of each sort for each row, as in its paper. Its default of every pair would be 30 times as many


class Bench:
    def __init__(self, args: Namespace, task: str, backbone: Any) -> None:
        data = splits(Path(args.data_dir), task)
        self.args, self.folder, self.backbone = args, Path(args.output_dir, task), backbone
        self.train, self.test = data["train"], data[args.split][: args.questions]
        self.is_json = self.train[0]["answer"].startswith("{")

    def result(self, name: str) -> dict[str, Any]:
        """The method's answers, in the order of the questions, and its costs."""
        path = self.folder / f"{self.args.split}-{len(self.test)}" / f"{self._with_rate(name)}.json"
        if not path.exists():
            result = self._answer(name, path.with_suffix(""))
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, result)
        return read_json(path)

    def _rate(self, name: str) -> float | None:
        return vars(self.args).get(f"{name.replace('-', '_')}_rate")

    def _with_rate(self, name: str) -> str:
        rate = self._rate(name)
        return name if rate is None else f"{name}-{rate:g}".replace(".", "_")

    def _answer(self, name: str, folder: Path) -> dict[str, Any]:
        if name in ("zero-shot", "few-shot"):
            return self._evaluate(self._bare(self._form(name)), name, self.test, self.train, folder)
        if name == "setfit":
            return self._setfit(folder)
        if name not in ("probes", "pasted"):
            model, costs = self._trained(name if name in BASELINES else "softcot")
            method = "lora" if name == "lora-long" else name
            return costs | self._evaluate(model, method, self.test, self.train, folder)
        model = self._probes()
        start = time.perf_counter()
        sketches = cast(Probes, model.method).sketches([row["question"] for row in self.test])
        seconds = (time.perf_counter() - start) / len(self.test)
        costs = {"bytes": sum(weight.nbytes for weight in model.projector.sketcher.buffers())}
        if name == "probes":
            return costs | {"answers": sketches, "seconds": seconds}
        examples = _pasted(self.train, [row["answer"] for row in self.train])
        result = self._evaluate(self._bare(None), "few-shot", _pasted(self.test, sketches), examples, folder)
        return costs | result | {"seconds": result["seconds"] + seconds}

    def _setfit(self, folder: Path) -> dict[str, Any]:
        """The whole encoder is tuned on pairs of rows, and a linear head is fitted. It needs the package setfit."""
        from datasets import Dataset
        from setfit import SetFitModel, Trainer, TrainingArguments

        rows = Dataset.from_list([{"text": row["question"], "label": row["answer"]} for row in self.train])
        args = TrainingArguments(str(folder), num_iterations=SETFIT_PAIRS, save_strategy="no", report_to="none")
        model, start = SetFitModel.from_pretrained(self.args.assistant), time.perf_counter()
        (trainer := Trainer(model, args, rows)).train()
        costs = {"training": time.perf_counter() - start, "steps": trainer.st_trainer.state.global_step}
        costs["bytes"] = sum(weight.nbytes for weight in model.model_body.parameters()) + model.model_head.coef_.nbytes
        start = time.perf_counter()
        answers = list(map(str, model.predict([row["question"] for row in self.test])))
        return costs | {"answers": answers, "seconds": (time.perf_counter() - start) / len(answers)}

    def _probes(self) -> SoftCoTForCausalLM:
        """With the probes that training would fit, and vectors that are not trained."""
        if not (folder := self.folder / "models" / "probes").exists():
            fit_probes(model := SoftCoTForCausalLM.from_models(self.backbone, self.args.assistant), self.train)
            model.save_pretrained(folder)
        return SoftCoTForCausalLM.from_pretrained(folder, backbone=self.backbone)

    def _trained(self, name: str) -> tuple[SoftCoTForCausalLM, dict[str, Any]]:
        folder, method = self.folder / "models" / self._with_rate(name), name.removesuffix("-long")
        if not (record := folder.with_suffix(".json")).exists():
            settings: dict[str, Any] = {}
            options: dict[str, Any] = {}
            if name != "softcot":
                _, costs = self._trained("softcot")
                settings = {"num_thoughts": PROMPT_VECTORS} if method == "prompt-tuning" else {}
                options = {"train_minutes": self.args.long_minutes if name != method else costs["training"] / 60}
            model = SoftCoTForCausalLM.from_models(self.backbone, self.args.assistant, method=method, **settings)
            rate = self._rate(name) or (5e-4 if method == "lora" else model.method.learning_rate)
            epochs: Any = 100 if options else None
            steps = -1 if options else COPYING_STEPS
            args = ProjectorTrainingArguments(
                str(folder), eval_strategy="no", learning_rate=rate, num_train_epochs=epochs, max_steps=steps
            )
            start = time.perf_counter()
            trainer = train_projector(model, self.train, args, recipe="gold", validation_rows=0, **options)
            seconds, state = time.perf_counter() - start, trainer.state
            losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
            write_json(
                record, {"training": seconds, "steps": state.global_step, "epochs": state.epoch, "losses": losses}
            )
        model = SoftCoTForCausalLM.from_pretrained(folder, backbone=self.backbone)
        return model, read_json(record) | {"bytes": (folder / SAFE_WEIGHTS_NAME).stat().st_size}

    def _bare(self, system_prompt: str | None) -> SoftCoTForCausalLM:
        labels = None if self.is_json else sorted({row["answer"] for row in self.train})
        options: dict[str, Any] = {"method": "prompt-tuning", "system_prompt": system_prompt, "labels": labels}
        return SoftCoTForCausalLM.from_models(self.backbone, **options)

    def _form(self, method: str) -> str | None:
        """What an untrained model must be told. The library lists labels itself."""
        if not self.is_json:
            return SORTING if method == "zero-shot" else None
        answers = [json.loads(row["answer"]) for row in self.train]
        intents, slots = (", ".join(sorted({n for own in answers for n in own[key]})) for key in ("intents", "slots"))
        return (
            'Reply to each message with one JSON object: {"intents": [every intent that it has], "slots": {each slot '
            f"that it fills: the message's own words}}}}.\nIntents: {intents}\nSlots: {slots}"
        )

    def _evaluate(
        self, model: SoftCoTForCausalLM, method: str, test: Rows, train: Rows, folder: Path
    ) -> dict[str, Any]:
        options: dict[str, Any] = {"max_new_tokens": self.args.tokens, "num_examples": self.args.examples}
        if method == "few-shot" and not self.is_json:  # held to the labels, zero-shot gives one for every question
            options["constrain_labels"] = True
        evaluate_model(model, test, folder, methods=[method], train_data=train, **options)
        samples = sorted(ResultFolder(folder).samples(), key=lambda sample: int(sample["id"]))
        seconds = sum(sample["seconds"] for sample in samples) / len(samples)
        return {"answers": [sample["answer"] for sample in samples], "seconds": seconds}

    def counts(self, answers: list[str | None], part: str | None = None) -> np.ndarray:
        """For each question, twice the fields that are right, and the fields found and expected. Their ratio is F1."""
        pairs = [
            (self._fields(a, part), self._fields(row["answer"], part))
            for a, row in zip(answers, self.test, strict=True)
        ]
        if not self.is_json:
            return np.array([[found == gold, 1] for found, gold in pairs], float)
        return np.array([[2 * (found & gold).total(), found.total() + gold.total()] for found, gold in pairs], float)

    def _fields(self, answer: str | None, part: str | None) -> Counter[Any]:
        if not self.is_json:
            return Counter([answer])
        fields = json_fields(json.loads(answer)) if answer else ()
        return Counter(field for field in fields if part is None or field[0][:1] == (part,))


def _pasted(rows: Rows, sketches: list[str]) -> Rows:
    return [row | {"question": row["question"] + BEFORE_SKETCH + own} for row, own in zip(rows, sketches, strict=True)]


def _with_interval(counts: np.ndarray, less: np.ndarray | None = None) -> str:
    """A percentile bootstrap over the questions, paired if it is a difference."""
    draws = np.random.default_rng(0).integers(len(counts), size=(DRAWS, len(counts)))

    def ratio(own: np.ndarray) -> np.ndarray:
        sums = np.concatenate([own.sum(0, keepdims=True), own[draws].sum(1)])
        return 100 * sums[:, 0] / np.maximum(sums[:, 1], 1)

    values, sign = ratio(counts) - (0 if less is None else ratio(less)), "" if less is None else "+"
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return f"{values[0]:{sign}.1f} ({low:{sign}.1f} to {high:{sign}.1f})"


def _training(result: dict[str, Any]) -> str:
    if "steps" not in result:
        return ""
    cost = f"{result['training'] / 60:.1f} min, {result['steps']} steps"
    if not result.get("losses"):
        return cost
    return f"{cost}, {result['epochs']:.1f} epochs, last loss {result['losses'][-1]:.3f}"


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data-dir", required=True, help="It holds banking77/ and nlupp/, as their authors lay them out."
    )
    parser.add_argument("--output-dir", required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=METHODS, help="The first is compared with the rest."
    )
    parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--assistant", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--questions", type=int, help="A fixed random sample of so many. Default: all.")
    parser.add_argument("--tokens", type=int, default=96, help="The most in a reply.")
    parser.add_argument("--examples", type=int, default=16, help="Worked examples, for few-shot and pasted.")
    parser.add_argument("--long-minutes", type=float, default=20, help="Of training, for lora-long.")
    for name in BASELINES:
        parser.add_argument(f"--{name}-rate", type=float, help="Its learning rate. Default: that of softcot compare.")
    args = parser.parse_args()
    backbone = AutoModelForCausalLM.from_pretrained(args.backbone, dtype=fast_dtype(torch.bfloat16))
    for task in args.tasks:
        bench = Bench(args, task, backbone)
        results = {name: bench.result(name) for name in args.methods if name != "setfit" or not bench.is_json}
        first = args.methods[0]
        ours, parts = bench.counts(results[first]["answers"]), ["slots"] * bench.is_json
        head = [
            "Method",
            "F1" if bench.is_json else "Accuracy",
            f"Lead of {first}",
            *parts,
            "s/answer",
            "Training",
            "MB",
        ]
        print(f"\n{task}: {len(bench.train)} training rows, {len(bench.test)} {args.split} questions")
        print(f"| {' | '.join(head)} |\n{'|---' * len(head)}|")
        for name, own in results.items():
            counts = bench.counts(own["answers"])
            cells = [name, _with_interval(counts), "" if name == first else _with_interval(ours, counts)]
            cells += [_with_interval(bench.counts(own["answers"], part)) for part in parts]
            cells += [f"{own['seconds']:.3f}", _training(own)]
            print(f"| {' | '.join(cells)} | {own.get('bytes', 0) / 1e6:.1f} |", flush=True)


if __name__ == "__main__":
    main()
