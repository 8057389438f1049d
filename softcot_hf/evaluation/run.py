"""Running an evaluation, or going on with one."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from itertools import chain
from typing import Any

import torch
from accelerate import PartialState
from tqdm.auto import tqdm

from ..answers import same_answer
from ..baselines import ALL_METHODS, Method
from ..checkpoint.pretrained import MODEL_CLASSES
from ..checkpoint.weights import weights_fingerprint
from ..modeling_softcot import SoftCoTForCausalLM
from ..processing.reader import PromptTooLongError
from ..results import SUMMARY_NAME, ResultFolder, Sample, sole_run, write_json
from ..solving import Solution, Solver
from ..tasks import is_file
from ..tasks.public import TASKS, MissingSplitError
from ..tasks.rows import Row
from ..tasks.source import DataSource, rows_fingerprint
from ..tasks.splits import fingerprint, hold_out
from .options import DEFAULT_METHODS, EvalOptions
from .summary import summarise

_CONFIG_SETTINGS = ("backbone_name_or_path", "backbone_revision", "instruction", "layout")
_ASSISTANT_SETTINGS = ("assistant_name_or_path", "assistant_revision", "assistant_instruction", "placeholder")


def evaluate_model(
    model: SoftCoTForCausalLM,
    data: str | os.PathLike[str] | DataSource,
    output_dir: str | os.PathLike[str],
    *,
    data_dir: str | os.PathLike[str] | None = None,
    progress: bool = True,
    rivals: Sequence[SoftCoTForCausalLM] = (),
    on_answer: Callable[[int], None] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Evaluate as `softcot eval` does, and return what it writes to `summary.json`.

    `options` are the fields of `EvalOptions`. `rivals` are models of other methods on the same backbone, to score
    beside this one. `on_answer` is told, after each answer, how many its method has left. The same call after a kill
    goes on where it stopped. Under a launcher the processes share out the questions.
    """
    chosen = EvalOptions(**options)
    source = data if isinstance(data, DataSource) else DataSource(os.fspath(data))
    if data_dir is not None:
        source = replace(source, data_dir=os.fspath(data_dir))
    models = _models(model, rivals, chosen.methods)
    names = list(models)
    rows = source.rows(chosen.split)[: chosen.limit]
    own_training_rows = _training_rows(source, chosen)
    examples = (own_training_rows or _borrowed_examples(source, chosen)) if "few-shot" in names else []
    count = chosen.num_thoughts or model.config.num_thoughts
    questions = [row["question"] for row in rows]
    methods = {}
    for name, own in models.items():
        thoughts = count if own is model else own.config.num_thoughts
        sizes = thoughts, chosen.num_examples, chosen.hint_tokens or count
        methods[name] = ALL_METHODS[name](own.eval(), questions, examples, *sizes)
        methods[name].check()
    solvers = {own: Solver(own, **chosen.for_solver()) for own in (model, *rivals)}

    trained_on = {fingerprint(row["question"]) for row in own_training_rows}
    trained_on.update(*(own.training_questions for own in solvers))
    leaked = sum(fingerprint(question) in trained_on for question in questions)
    if leaked:
        warnings.warn(f"{leaked} of the {len(rows)} test questions occur in the training data.", stacklevel=2)
    settings = {"task": source.name, "split": chosen.split, "questions": len(rows), "data": rows_fingerprint(rows)}
    settings |= {"methods": names, "seeds": chosen.seeds, **_settings(solvers[model], methods, count)}
    settings["rivals"] = {rival.config.method: _rival_settings(rival) for rival in rivals}

    state, folder = process_state(), ResultFolder(output_dir)
    with sole_run(folder.path) if state.is_main_process else nullcontext(), model._reading_once():
        if state.is_main_process:
            folder.claim(settings, {"model": model.name_or_path or None, "leaked": leaked})
        state.wait_for_everyone()
        done = {(sample["method"], sample["seed"], sample["id"]) for sample in folder.samples()}
        shard = rows[state.process_index :: state.num_processes]
        for name, method in methods.items():
            missing = {seed: [row for row in shard if (name, seed, row["id"]) not in done] for seed in chosen.seeds}
            total, left = len(shard) * len(missing), sum(map(len, missing.values()))
            quiet = not (progress and left and state.is_main_process)
            with (
                nullcontext() if method.needs_projector else method.model.disable_thoughts(),
                tqdm(desc=name, total=total, initial=total - left, unit="answer", disable=quiet) as bar,
            ):
                for sample in _samples(name, method, solvers[method.model], missing, folder):
                    folder.append(sample)
                    bar.update()
                    if on_answer:
                        on_answer(left := left - 1)
        state.wait_for_everyone()
        summary = summarise(folder)
        if state.is_main_process:
            write_json(folder.path / SUMMARY_NAME, summary)
    return summary


def process_state() -> PartialState:
    # One process may finish its share hours before another.
    return PartialState(cpu=not torch.accelerator.is_available(), timeout=timedelta(days=7))


def _models(
    model: SoftCoTForCausalLM, rivals: Sequence[SoftCoTForCausalLM], chosen: list[str] | None
) -> dict[str, SoftCoTForCausalLM]:
    """The methods to run, in order, and the model that runs each."""
    own = model.config.method
    trained = {own: model}
    for rival in rivals:
        if trained.setdefault(rival.config.method, rival) is not rival or rival is model:
            raise ValueError(f"Two of the models are {rival.config.method}. Evaluate them in separate folders.")
        if (other := rival.config.backbone_name_or_path) != model.config.backbone_name_or_path:
            raise ValueError(f"A rival needs the model's own backbone, and {rival.config.method} has {other}.")
    usable = [name for name, method in ALL_METHODS.items() if model.assistant is not None or not method.needs_assistant]
    names = chosen or [own if name == "softcot" else name for name in DEFAULT_METHODS if name in usable]
    for name in names:
        if name in MODEL_CLASSES and name not in trained:
            raise ValueError(f"This model was trained as {own}. For {name}, give its folder as MODEL or in --rivals.")
        if name not in usable:
            raise ValueError(f"{name} goes with a SoftCoT model, and this one was trained as {own}.")
    return {name: trained.get(name, model) for name in ALL_METHODS if name in names or name in trained.keys() - {own}}


def _training_rows(source: DataSource, options: EvalOptions) -> list[Row]:
    """The rows that a projector for this source would be trained on, if they are known."""
    if options.train_data:
        rows = replace(source, data=options.train_data).rows("train")
    elif options.split == "train" or (is_file(source.data) and options.split == "test"):
        return []
    else:
        try:
            rows = source.rows("train")
        except MissingSplitError:
            return []
    if options.split == "validation":
        return [rows[i] for i in hold_out([row["question"] for row in rows])[0]]
    return rows


def _borrowed_examples(source: DataSource, options: EvalOptions) -> list[Row]:
    if source.data in TASKS and (lender := TASKS[source.data].worked_examples):
        return DataSource(lender, source.data_dir).rows("train")
    warnings.warn("With no --train-data, few-shot takes its worked examples from the other test rows.", stacklevel=3)
    return source.rows(options.split)


def _settings(solver: Solver, methods: dict[str, Method], count: int) -> dict[str, Any]:
    """All that decides the results but the data. The batch size and the engine change only the rounding."""
    model, decoding, method = solver.model, solver.settings, next(iter(methods.values()))
    settings = {name: getattr(model.config, name) for name in _CONFIG_SETTINGS}
    quantization: Any = getattr(model.backbone.config, "quantization_config", None)
    settings |= {
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": quantization.to_dict() if hasattr(quantization, "to_dict") else quantization,
        "num_thoughts": count,
        "num_chains": solver.num_chains,
        "max_new_tokens": solver.max_new_tokens,
        "do_sample": decoding.do_sample,
        "repetition_penalty": decoding.repetition_penalty,
    }
    if decoding.do_sample:
        settings |= {"temperature": decoding.temperature, "top_p": decoding.top_p, "top_k": decoding.top_k}
    if any(method.needs_projector and method.model is model for method in methods.values()):
        settings["method"] = model.config.method
        settings["projector"] = weights_fingerprint(model.state_dict())
        settings["thought_position"] = model.config.thought_position
    if "projector" in settings or "assist-cot" in methods:
        settings |= {name: getattr(model.config, name) for name in _ASSISTANT_SETTINGS}
    if "assist-cot" in methods:
        settings["hint_tokens"] = method.hint_tokens
    if "few-shot" in methods:
        settings |= {"num_examples": method.num_examples, "worked_examples": rows_fingerprint(method.worked_examples)}
    return settings


def _rival_settings(rival: SoftCoTForCausalLM) -> dict[str, Any]:
    settings = {name: getattr(rival.config, name) for name in ("num_thoughts", "instruction", *_ASSISTANT_SETTINGS)}
    return settings | {"weights": weights_fingerprint(rival.state_dict())}


def _samples(
    name: str, method: Method, solver: Solver, missing: dict[int, list[Row]], folder: ResultFolder
) -> Iterator[Sample]:
    """The samples that each seed lacks."""
    if method.seeded or solver.settings.do_sample or len(missing) == 1:
        for seed, rows in missing.items():
            for sample in _solve(method, solver, rows, seed):
                yield {"method": name, "seed": seed} | sample
        return
    # Every seed would write the same chains, so one does.
    lacking = {seed: {row["id"] for row in rows} for seed, rows in missing.items()}
    rows_by_id = {row["id"]: row for rows in missing.values() for row in rows}
    stored = {s["id"]: s for s in folder.samples() if s["method"] == name and s["id"] in rows_by_id}
    new = [row for key, row in rows_by_id.items() if key not in stored]
    for sample in chain(stored.values(), _solve(method, solver, new, 0)):
        for seed, ids in lacking.items():
            if sample["id"] in ids:
                yield {"method": name, "seed": seed} | sample | {"seed": seed}


def _solve(method: Method, solver: Solver, rows: Sequence[Row], seed: int) -> Iterator[Sample]:
    clock = time.perf_counter()
    method.prepare([row["question"] for row in rows], solver.batch_size)
    prompts, asked = [], []
    for row in rows:
        try:
            prompts.append(solver.prompt(*method.build(row["question"], seed), (seed, row["id"])))
            asked.append(row)
        except PromptTooLongError:
            yield _sample(row, Solution(None, [])) | {"too_long": True}
    for index, solution in solver.run(prompts, [row["kind"] for row in asked]):
        # Chains are written together, so each answer is charged the time since the one before it.
        started, clock = clock, time.perf_counter()
        yield _sample(asked[index], solution, len(prompts[index].ids), clock - started)


def _sample(row: Row, solution: Solution, prompt_tokens: int = 0, seconds: float = 0) -> Sample:
    chains = [
        {"text": chain.text, "answer": chain.answer, "tokens": len(chain.token_ids), "truncated": chain.truncated}
        for chain in solution.chains
    ]
    return {
        "id": row["id"],
        "question": row["question"],
        "gold": row["answer"],
        "kind": row["kind"],
        "answer": solution.answer,
        "correct": same_answer(solution.answer, row["answer"], row["kind"]),
        "chains": chains,
        "prompt_tokens": prompt_tokens,
        "seconds": round(seconds, 4),
    }
