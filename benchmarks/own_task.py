"""What a few minutes of training gain on a task of a few hundred rows, against untrained prompts and LoRA.

python benchmarks/own_task.py --data-dir DATA

A cell is one run of training and its test. Each finished cell is a small file in --results, which holds no row, and
the same command goes on with the others. A run that was killed starts afresh, so that its time is true. The table is
printed from those files alone: see own_task_table.py. The cells run in this order, each kind on every task:

  default    Default training, with no assistant. The first seed runs now, and the others last.
  lora       LoRA by the same recipes. The later seeds take the rate that the search chose.
  search     LoRA again on the first seed, at a third of its default rate and at three times it. The runs' own
             validation chooses, and a tie goes to the earlier, so the search ends at a run with every row right.
  assistant  Default training with the assistant on the first seed, tested also with another question's thoughts.
  speed      The CPU time of a batch of answers, against the backbone's with no worked example, for as many tokens.
             The two take turns, and each keeps its best of three, because a single timing varies by a tenth or more.

DATA holds bbh/counting and bbh/swaps, each with train.jsonl and test.jsonl. The task `gym` has answers alone, and is
written by reasoning-gym 0.1.25 (pip install reasoning-gym) if --gym-dir does not hold it yet. It was chosen by this
rule: of chain_sum, basic_arithmetic, lcm, number_sequence, simple_equations and family_relationships, each with its
default settings, take the one whose zero-shot score is between 15% and 60% and nearest to the middle of that range.
Each was scored on its first 24 training rows, by Granite 350M in int8, with no instruction and at most 256 tokens.
They had 11, 10, 7, 5, 12 and 4 right, so the task is basic_arithmetic.
"""

import json
import shutil
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from own_task_table import (
    ASSISTED,
    DEFAULT,
    LORA,
    RATE_FACTORS,
    RESULTS,
    SPEED,
    TASKS,
    cell_name,
    chosen_rate,
    read_cells,
    search_is_over,
    table,
)
from transformers import set_seed
from transformers.utils import SAFE_WEIGHTS_NAME

from softcot_hf import ProjectorTrainingArguments, SoftCoTForCausalLM, evaluate_model, train_projector
from softcot_hf.data.source import DataSource, rows_fingerprint
from softcot_hf.engine import DEFAULT_MAX_NEW_TOKENS
from softcot_hf.engine.solver import Solver
from softcot_hf.evaluation.baselines import ALL_METHODS
from softcot_hf.evaluation.model_loading import Loading
from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.scoring.row_scorers import RowScorers
from softcot_hf.training.run_folder import VALIDATION_FOLDER
from softcot_hf.utils.storage import digest, read_json, refuse_other_settings, sole_run, write_atomically, write_json

GYM_TASK, GYM_ROWS = "basic_arithmetic", {"train": slice(400), "test": slice(400, 520)}
SEARCH, FIRST_SEED, BATCH, TIMINGS = "search", 0, 64, 3
CELLS = (DEFAULT, LORA, SEARCH, ASSISTED, SPEED)


@dataclass
class Task:
    """One task's rows and folders, and the work on it."""

    name: str
    flags: Namespace

    def __post_init__(self) -> None:
        flags = self.flags
        self.results, self.work = flags.results / self.name, flags.work_dir / self.name
        self.loading = Loading(flags.backbone, quantization=flags.quantization)
        self.source = DataSource(source_of(self.name, flags))
        self.test_rows = self.source.rows("test")[: flags.limit]
        settings = {name: getattr(flags, name) for name in ("backbone", "assistant", "minutes", "quantization")}
        settings |= {"data": rows_fingerprint([*self.source.rows("train"), *self.test_rows])}
        settings |= {"questions": len(self.test_rows), "max_new_tokens": flags.max_new_tokens}
        for folder in (self.results, self.work):
            if (path := folder / "benchmark.json").exists():
                refuse_other_settings(folder, read_json(path)["settings"], settings, "Choose other folders.")
            folder.mkdir(parents=True, exist_ok=True)
            write_json(path, {"settings": settings})

    def run_cell(self, kind: str, seed: int, rate: str | None = None) -> None:
        """Train and test, unless that has been done. With no `rate`, LoRA takes the one that the search chose."""
        rate = rate or (chosen_rate(read_cells(self.results)) if kind == LORA else DEFAULT)
        name = cell_name(kind, seed, rate)
        if (path := self.results / f"{name}.json").exists():
            return
        print(f"\n== {self.name}: {name}", flush=True)
        with sole_run(folder := self.work / name):
            model, facts = self.trained(folder, kind, seed, RATE_FACTORS[rate])
            cell = {"kind": kind, "seed": seed, "rate": rate, **facts}
            if "failure" not in facts:
                method = model.config.method
                cell["megabytes"] = round((folder / "model" / SAFE_WEIGHTS_NAME).stat().st_size / 1e6, 3)
                cell |= self.answers(model, method, folder / "test")
                if kind == ASSISTED:
                    cell["shuffled"] = self.answers(model, "shuffled", folder / "shuffled")
                else:
                    cell["validation"] = held_out_scores(model, folder / "model")
            if (kind, rate) == (DEFAULT, DEFAULT):
                cell["baselines"] = self.baselines(model, seed)
            write_json(path, cell)

    def trained(self, folder: Path, kind: str, seed: int, factor: float) -> tuple[SoftCoTForCausalLM, dict[str, Any]]:
        """The cell's model and the facts of its run. A run with nothing to keep is a result too, with a `failure`."""
        saved, record = folder / "model", folder / "training.json"
        if record.exists():
            return self.loading.saved(str(saved)), read_json(record)["facts"]
        for unfinished in filter(Path.is_dir, folder.iterdir()):
            shutil.rmtree(unfinished)
        set_seed(seed)
        loading = replace(self.loading, assistant=self.flags.assistant if kind == ASSISTED else None)
        model = loading.new(method=LORA if kind == LORA else None)
        rate = factor * model.method.learning_rate
        given: dict[str, Any] = {} if factor == 1 else {"learning_rate": rate}
        args = ProjectorTrainingArguments(str(saved), seed=seed, **given)
        facts, start, cpu_start = machine() | {"learning_rate": rate}, time.perf_counter(), time.process_time()
        try:
            train_projector(
                model, self.source, args, train_minutes=self.flags.minutes, max_new_tokens=self.flags.max_new_tokens
            )
        except ValueError as error:
            print(f"No model: {error}\nTo try again, delete the cell's file in {self.results}.", file=sys.stderr)
            facts["failure"] = str(error).replace(str(folder), "...")
        facts |= {"seconds": round(time.perf_counter() - start), "cpu_seconds": round(time.process_time() - cpu_start)}
        facts |= {name: (model.config.training or {}).get(name) for name in ("recipe", "steps")}
        facts |= {"instruction": model.config.instruction, "examples": len(model.config.examples or ())}
        if "failure" not in facts:
            write_json(record, {"facts": facts})
        return model, facts

    def answers(self, model: SoftCoTForCausalLM, method: str, folder: Path, **options: Any) -> dict[str, Any]:
        """One method's figures. `scores` has a digit for each row, in order, which is 1 where it was right."""
        options = {"limit": self.flags.limit, "max_new_tokens": self.flags.max_new_tokens} | options
        figures = evaluate_model(model, self.source, folder, methods=[method], **options)["methods"][method]
        right = {sample["id"]: sample["correct"] for sample in ResultFolder(folder).samples()}
        scores = "".join("1" if right[row["id"]] else "0" for row in self.test_rows)
        return {"scores": scores, "tokens": figures["tokens_per_answer"], "prompt_tokens": figures["prompt_tokens"]}

    def baselines(self, model: SoftCoTForCausalLM, seed: int) -> dict[str, str]:
        """The name of each baseline's file. It stands for the prompt, so that none is answered twice."""
        config = model.config
        limit = self.flags.max_new_tokens or model.generation_config.max_new_tokens or DEFAULT_MAX_NEW_TOKENS
        own = {"instruction": config.instruction or "", "max_new_tokens": limit}
        prompts = {
            "zero-shot": ("zero-shot", own),
            "few-shot": ("few-shot", own | {"seed": seed}),
            "few-shot, no instruction": ("few-shot", own | {"seed": seed, "instruction": ""}),
            "untuned": ("untuned", own | {"examples": config.examples}) if config.examples else ("zero-shot", own),
        }
        names = {}
        for label, (method, prompt) in prompts.items():
            name = names[label] = f"{method}-{digest(prompt)}"
            if (path := self.results / f"{name}.json").exists():
                continue
            prompted = model
            if prompt["instruction"] != own["instruction"]:
                prompted = SoftCoTForCausalLM.from_models(model.backbone, quantization=model.quantization)
            options = {"max_new_tokens": limit, "seeds": [prompt.get("seed", FIRST_SEED)]}
            figures = self.answers(prompted, method, self.work / name, **options)
            write_json(path, {"kind": method, **machine(), "instruction": prompt["instruction"], **figures})
        return names

    def time_answers(self) -> None:
        """Time a default model and zero-shot on one batch. Each writes as many tokens as the model usually does."""
        if (path := self.results / f"{SPEED}.json").exists():
            return
        cells = read_cells(self.results)
        tested = [name for name, cell in cells.items() if cell.get("kind") == DEFAULT and "tokens" in cell]
        if not (name := next((name for name in tested if (self.work / name / "model").exists()), None)):
            print(f"{self.name} is not timed, because {self.work} has no tested default model.", file=sys.stderr)
            return
        model, rows = self.loading.saved(str(self.work / name / "model")), self.test_rows[:BATCH]
        scorers, tokens = RowScorers(rows), round(cells[name]["tokens"])
        cell = {"kind": SPEED, **machine(), "model": name, "batch": len(rows), "tokens": tokens}

        def seconds(method: str) -> float:
            prompts = ALL_METHODS[method](model, rows, scorers, model.config.num_thoughts)
            # A slot is never written, so no reply ends early.
            never_ends: dict[str, Any] = {"max_new_tokens": tokens, "eos_token_id": model.slot_id}
            solver = Solver(model, batch_size=BATCH, bare=not prompts.needs_projector, use_verifier=False, **never_ends)
            start = time.process_time()
            list(solver.run([solver.job(prompts.prompt(row, 0), 0) for row in rows], list(map(scorers, rows))))
            return round((time.process_time() - start) / len(rows), 4)

        timings = [(seconds(model.config.method), seconds("zero-shot")) for _ in range(TIMINGS)]
        trained, bare = map(min, zip(*timings, strict=True))
        write_json(path, cell | {"seconds": trained, "zero_shot_seconds": bare})


def held_out_scores(model: SoftCoTForCausalLM, folder: Path) -> dict[str, int]:
    """By row number, the scores of the run's own validation of the weights that it kept."""
    validations = map(ResultFolder, (folder / VALIDATION_FOLDER).glob(f"{model.config.method}-*"))
    kept = next(own for own in validations if own.stored_settings()["projector"] == model.weights_fingerprint())
    return {sample["id"]: int(sample["correct"]) for sample in kept.samples()}


def machine() -> dict[str, Any]:
    describe = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    commit = subprocess.run(describe, cwd=Path(__file__).parent, capture_output=True, text=True, check=False).stdout
    return {"commit": commit.strip() or None, "threads": torch.get_num_threads()}


def source_of(task: str, flags: Namespace) -> str:
    if task == "wages":
        return task
    if task != "gym":
        return str(flags.data_dir.absolute() / "bbh" / task)
    folder = (flags.gym_dir or flags.work_dir / "gym-rows").absolute()
    if missing := [split for split in GYM_ROWS if not (folder / f"{split}.jsonl").exists()]:
        from reasoning_gym import create_dataset

        answers = {row["question"]: row["answer"] for row in create_dataset(GYM_TASK, size=2000, seed=0)}
        lines = [json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in answers.items()]
        folder.mkdir(parents=True, exist_ok=True)
        for split in missing:
            write_atomically(folder / f"{split}.jsonl", "".join(lines[GYM_ROWS[split]]))
    return str(folder)


def run(tasks: list[Task], cells: list[str], seeds: list[int]) -> None:
    """Run the cells that are wanted, in the order in which a partial table is of most use."""
    methods = [kind for kind in (DEFAULT, LORA) if kind in cells]
    if FIRST_SEED in seeds:
        for task in tasks:
            for kind in methods:
                task.run_cell(kind, FIRST_SEED, DEFAULT)
        for task in tasks if SEARCH in cells else ():
            for rate in RATE_FACTORS:
                if not search_is_over(read_cells(task.results)):
                    task.run_cell(LORA, FIRST_SEED, rate)
        for task in tasks if ASSISTED in cells else ():
            task.run_cell(ASSISTED, FIRST_SEED)
        for task in tasks if SPEED in cells else ():
            task.time_answers()
    for seed in sorted(set(seeds) - {FIRST_SEED}):
        for task in tasks:
            for kind in methods:
                task.run_cell(kind, seed)


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=CELLS)
    parser.add_argument("--data-dir", type=Path, help="The folder that holds bbh/.")
    parser.add_argument("--gym-dir", type=Path, help="The rows of the task gym. Default: a folder in --work-dir.")
    parser.add_argument("--results", type=Path, default=RESULTS, help="The folder for the cells' files.")
    parser.add_argument("--work-dir", type=Path, default=Path("runs/own-task"), help="For the models and replies.")
    parser.add_argument("--minutes", type=float, default=10, help="For each run of training.")
    parser.add_argument("--backbone", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--assistant", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", choices=["int8", "none"], default="int8")
    parser.add_argument("--limit", type=int, help="Test on only this many rows, as a trial.")
    parser.add_argument("--max-new-tokens", type=int, help="Stop every reply at this many tokens, as a trial.")
    flags = parser.parse_args()
    if not flags.data_dir and {"counting", "swaps"} & set(flags.tasks):
        parser.error("The tasks counting and swaps need --data-dir.")
    run([Task(name, flags) for name in dict.fromkeys(flags.tasks)], flags.cells, flags.seeds)
    print(f"\n{table(flags.results)}")


if __name__ == "__main__":
    main()
