"""Running an evaluation, or going on with one."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from ..data.rows import Row
from ..data.source import Data, DataSource, as_source
from ..data.splits import find_leaks, hold_out_rows, row_key, training_hashes
from ..data.tasks import TASKS, MissingSplitError
from ..engine import DEFAULT_MAX_NEW_TOKENS
from ..engine.solver import Solver
from ..methods import METHODS
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.texts import with_instruction
from ..scoring import UserScorer
from ..scoring.row_scorers import RowScorers, as_labels
from ..utils.processes import process_state, wait_for_everyone
from ..utils.storage import sole_run, write_json
from .baselines import ALL_METHODS, EvaluatedMethod, ZeroShot
from .preview import show_first_row
from .results import SUMMARY_NAME, ResultFolder
from .samples import rescore, store_samples
from .settings import EvalOptions, result_settings
from .summary import summarise
from .verdict import BASELINE, CONTROLS, FEW_SHOT, UNTUNED

# Two files of one task may be detected as different ones of these kinds.
_WORDED_KINDS = {"text", "label", "labels", "json", "math"}


def evaluate_model(
    model: SoftCoTForCausalLM,
    data: Data | DataSource,
    output_dir: str | os.PathLike[str],
    *,
    methods: Sequence[str] | None = None,
    rivals: Sequence[SoftCoTForCausalLM] = (),
    scorer: UserScorer | None = None,
    split: str = "test",
    limit: int | None = None,
    sample: int | None = None,
    seeds: Sequence[int] = (0,),
    train_data: Data | DataSource | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    num_examples: int = 4,
    hint_tokens: int | None = None,
    progress: bool = True,
    on_answer: Callable[[int], None] | None = None,
    **decoding: Any,
) -> dict[str, Any]:
    """Compare a model with baselines and controls on the same questions, as `softcot eval` does.

    After a kill, the same call goes on where it stopped. Stored replies are scored again, so an edit to the scorer
    reaches all of them. Under a launcher, the processes share out the questions.

    Args:
        model: The trained model.
        data: A task's name, a file, a folder, a Hub data set, rows in memory, or a `DataSource`.
        output_dir: The result folder.
        methods: What to run. Default: `zero-shot`, the model's own method, and for SoftCoT `shuffled` and `mean`. A
            model that has worked examples also gets `untuned` and, if training rows with answers are known, `few-shot`.
        rivals: Models of other methods on the same backbone, to score beside `model`.
        scorer: Your own reward function, `file.py:name`, or a list of them. Default: the scorer of the answers' kind.
        split: `test`, `validation` or `train`.
        limit: Answer only this many rows, from the start.
        sample: Answer only a fixed random sample of this many rows.
        seeds: Seeds for sampling, worked examples and shuffling. Every method runs once for each.
        train_data: Rows for `few-shot` and the leak check. Default: the task's train split.
        data_dir: Copies of the tasks, to use in place of the Hub.
        num_examples: Worked examples for `few-shot`.
        hint_tokens: The most tokens in an `assist-cot` hint. Default: the number of thoughts.
        progress: Show the first row, and a progress bar for each method.
        on_answer: Called after each answer, with the number that its method has left.
        **decoding: As for `solve`: `num_chains`, `num_thoughts`, `max_new_tokens`, `do_sample`, `temperature`,
            `top_p`, `top_k`, `repetition_penalty`, `penalize_prompt`, `constrain_labels`, `response_format`,
            `min_confidence`, `use_verifier`, `batch_size`, `engine` and `base_url`. Also `constrain_json`, which limits
            replies to the form that the JSON answers share. A constraint applies to every method.

    Returns:
        What is written to `summary.json`.
    """
    sizes: dict[str, Any] = {"limit": limit, "sample": sample, "num_examples": num_examples, "hint_tokens": hint_tokens}
    options = EvalOptions(methods=methods, seeds=list(seeds), split=split, **sizes, **decoding)  # type: ignore[arg-type]
    source, folder = as_source(data, data_dir=data_dir and os.fspath(data_dir)), ResultFolder(output_dir)
    limits = (own.generation_config.max_new_tokens or DEFAULT_MAX_NEW_TOKENS for own in (model, *rivals))
    options.max_new_tokens = options.max_new_tokens or max(limits)
    stored, training_rows = folder.stored_settings(), _training_rows(source, split, train_data, scorer is not None)
    all_rows = source.rows(split, scorer is not None, needs_rationale=not training_rows)
    answered = {row_key(row) for row in training_rows if row["answer"]}
    models = _choose_models(model, rivals, options.methods, len(answered) > num_examples)
    known_labels = model.config.labels or RowScorers(training_rows).labels or []
    all_rows = all_rows if source.kind else as_labels(all_rows, known_labels)
    rows, scorers = options.choose(all_rows), RowScorers(all_rows, known_labels, scorer)
    if options.constrain_json:
        if not scorers.json_schema:
            raise ValueError("constrain_json needs answers of the kind json or labels, and there are none.")
        options.response_format = {"type": "json_schema", "json_schema": {"schema": scorers.json_schema}}
    if stored:  # so that all of a baseline's answers come from one prompt
        scorers.json_schema = stored["json_schema"]
    examples = _of_one_kind(training_rows or _borrowed_examples(source, all_rows), rows) if "few-shot" in models else []
    _check_solutions(model, examples, is_asked_for=bool(options.methods))

    num_thoughts = options.num_thoughts or model.config.num_thoughts
    # The assistant reads each question once, however many controls and seeds need its thoughts.
    reads_again = len(options.seeds) > 1 or any(ALL_METHODS[name].needs_assistant for name in models)
    kept_thoughts: dict[SoftCoTForCausalLM, Any] = {own: {} if reads_again else None for own in models.values()}
    evaluated: dict[str, EvaluatedMethod] = {}
    for name, own in models.items():
        count = num_thoughts if own is model else own.config.num_thoughts
        evaluated[name] = ALL_METHODS[name](
            own.eval(), rows, scorers, count, examples, num_examples, hint_tokens or num_thoughts, kept_thoughts[own]
        )
        evaluated[name].check()
    labels = (scorers.labels or []) if options.constrain_labels else None
    # The trained methods come last. In reverse, one that the engine cannot run fails before any connects to a server.
    solvers = {name: _solver(method, model, labels, options) for name, method in reversed(evaluated.items())}
    own_options = {"task": source.name, "split": split, "seeds": options.seeds, "num_thoughts": num_thoughts}
    settings = result_settings(model, evaluated, solvers, **own_options)

    trained_on = training_hashes(training_rows).union(*(own.training_questions for own in (model, *rivals)))
    if leaked := sum(find_leaks(rows, trained_on)):
        warnings.warn(f"{leaked} of the {len(rows)} test questions occur in the training data.", stacklevel=2)
    is_main = process_state().is_main_process
    with sole_run(folder.path) if is_main else nullcontext():
        if is_main:
            chats = {name: own.chat(options.seeds[0]) for name, own in evaluated.items() if isinstance(own, ZeroShot)}
            folder.claim(settings, {"model": model.name_or_path or None, "leaked": leaked, "chats": chats})
            rescore(folder, scorers, rows)
            folder.update_about(
                scorer_fingerprint=scorers.function and scorers.function.fingerprint,
                holds_sketch=model.method.predicts_replies(model.config),
            )
            if progress and settings["method"]:
                show_first_row(model, rows[0], num_thoughts)
            elif progress:
                question = with_instruction(scorers.instruction(rows[0]), rows[0]["question"])
                show_first_row(model, rows[0] | {"question": question}, 0, reader="zero-shot")
        wait_for_everyone()
        for name, method in evaluated.items():
            store_samples(folder, name, method, solvers[name], options.seeds, name if progress else None, on_answer)
        wait_for_everyone()
        summary = summarise(folder)
        if is_main:
            write_json(folder.path / SUMMARY_NAME, summary)
    return summary


def _solver(
    method: EvaluatedMethod, model: SoftCoTForCausalLM, labels: list[str] | None, options: EvalOptions
) -> Solver:
    """A baseline or another model that has no confidence draws all its chains."""
    own, decoding = method.model, options.for_solver()
    if not method.needs_projector or not (own is model or own.verifier or own.judges_replies):
        decoding.pop("min_confidence", None)
    if own is not model and (options.num_chains > 1 if options.do_sample is None else options.do_sample):
        usual = model.config.sampling_temperature or model.generation_config.temperature or 1.0
        decoding.setdefault("temperature", usual)  # another model samples as the others do
    return Solver(own, bare=not method.needs_projector, labels=labels, **decoding)


def _choose_models(
    model: SoftCoTForCausalLM, rivals: Sequence[SoftCoTForCausalLM], chosen: list[str] | None, has_few_shot: bool
) -> dict[str, SoftCoTForCausalLM]:
    """The methods to run, in order, and the model that runs each."""
    own = model.config.method
    trained = {own: model}
    for other in rivals:
        name, backbone = other.config.method, other.config.backbone_name_or_path
        if name in trained:
            raise ValueError(f"Two of the models are {name}. Evaluate them in separate folders.")
        if backbone != model.config.backbone_name_or_path:
            raise ValueError(f"A model in --rivals needs the model's own backbone, and {name} has {backbone}.")
        trained[name] = other
    usable = [
        name
        for name, method in ALL_METHODS.items()
        if (model.assistant is not None or not method.needs_assistant)
        and (model.method.needs_slots or not method.needs_slots)
    ]
    with_examples = [UNTUNED, *[FEW_SHOT] * has_few_shot] if model.config.examples else []
    names = chosen or [name for name in (BASELINE, *with_examples, own, *CONTROLS) if name in usable]
    for name in names:
        if name in METHODS and name not in trained:
            raise ValueError(f"This model was trained as {own}. For {name}, give its folder as MODEL or in --rivals.")
        if name not in usable:
            raise ValueError(f"{name} goes with a SoftCoT model, and this one was trained as {own}.")
    return {name: trained.get(name, model) for name in ALL_METHODS if name in names or name in trained.keys() - {own}}


def _training_rows(
    source: DataSource, split: str, train_data: Data | DataSource | None, keep_columns: bool
) -> list[Row]:
    """The rows that a model for this source would be trained on, if they are known."""
    if train_data is not None:
        given = train_data if isinstance(train_data, DataSource) else replace(source, data=train_data)
        rows = given.rows("train", keep_columns)
    elif split == "train" or (source.is_single_split and split == "test"):
        return []
    else:
        try:
            rows = source.rows("train", keep_columns)
        except MissingSplitError:
            return []
    return [rows[i] for i in hold_out_rows(rows)[0]] if split == "validation" else rows


def _borrowed_examples(source: DataSource, test_rows: list[Row]) -> list[Row]:
    """Worked examples for data that has no training rows: those of a related task, or else the test rows."""
    if isinstance(source.data, str) and source.data in TASKS and (lender := TASKS[source.data].worked_examples):
        return DataSource(lender, source.data_dir).rows("train")
    warnings.warn("With no --train-data, few-shot takes its worked examples from the other test rows.", stacklevel=3)
    return test_rows


def _check_solutions(model: SoftCoTForCausalLM, examples: list[Row], is_asked_for: bool) -> None:
    """A model that imitated solutions must not win over few-shot because their column was not found."""
    recipes = (model.config.training or {}).get("recipe") or ""
    has_solutions = any(row["rationale"] or row.get("completion") for row in examples)
    if examples and not has_solutions and "gold" in recipes and "grpo" in recipes:
        cause = "The model learned from worked solutions, and few-shot's rows have none, which makes it a weak baseline"
        message = f"{cause}. Give --train-data that has them, and name their column with --rationale-column."
        if not is_asked_for:
            raise ValueError(f"{message} Or name the --methods.")
        warnings.warn(message, stacklevel=3)


def _of_one_kind(examples: list[Row], test_rows: list[Row]) -> list[Row]:
    """The worked examples as the test rows' kind, so that they show the form of reply that is scored."""
    kind, *other_kinds = {row["kind"] for row in test_rows}
    if other_kinds or kind not in _WORDED_KINDS:
        return examples
    return [row | {"kind": kind} if row["kind"] in _WORDED_KINDS else row for row in examples]
