"""Running an evaluation, or going on with one."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from ..data.rows import Row
from ..data.source import Data, DataSource, as_source, rows_fingerprint
from ..data.splits import hold_out_rows, row_key
from ..data.tasks import TASKS, MissingSplitError
from ..engine.samples import mark_again, process_state, store_samples, wait_for_everyone
from ..engine.solver import Solver
from ..migrations_rows import rows_of_stored_run
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.template import writes_date
from ..prompting.texts import with_instruction
from ..registry import METHODS
from ..results import SUMMARY_NAME, ResultFolder, refuse_other_settings, sole_run, write_json
from ..scoring.marking import Marking, UserScorer, as_labels
from .baselines import ALL_METHODS, AssistCoT, Contender, FewShot, ZeroShot
from .options import DEFAULT_METHODS, EvalOptions
from .preview import show_first_row
from .summary import summarise

_WORDED = {"text", "label", "labels", "json", "math"}  # two files of one task may be taken for different ones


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

    After a kill, the same call goes on where it stopped. Stored replies are marked again, so an edit to the scorer
    reaches all of them. Under a launcher, the processes share out the questions.

    Args:
        model: The trained model.
        data: A task's name, a file, a folder, a Hub data set, rows in memory, or a `DataSource`.
        output_dir: The result folder.
        methods: What to run. Default: `zero-shot`, the model's own method, and for SoftCoT `shuffled` and `mean`.
        rivals: Models of other methods on the same backbone, to score beside `model`.
        scorer: Your own function with trl's reward signature, or `file.py:name`. Default: that of the answers' kind.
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
            `top_p`, `top_k`, `repetition_penalty`, `penalize_prompt`, `constrain_labels`, `batch_size`, `engine` and
            `base_url`.

    Returns:
        What is written to `summary.json`.
    """
    sizes: dict[str, Any] = {"limit": limit, "sample": sample, "num_examples": num_examples, "hint_tokens": hint_tokens}
    options = EvalOptions(methods=methods, seeds=list(seeds), split=split, **sizes, **decoding)  # type: ignore[arg-type]
    source, folder = as_source(data, data_dir=data_dir and os.fspath(data_dir)), ResultFolder(output_dir)
    models = _models(model, rivals, options.methods)
    begun, keep_columns = folder.stored_settings(), scorer is not None
    all_rows = rows_of_stored_run(source, split, begun.get("data"), limit, keep_columns)
    training_rows = _training_rows(source, split, train_data, keep_columns)
    known_labels = model.config.labels or Marking(training_rows).labels or []
    all_rows = _with_labels(all_rows, known_labels, source, limit, begun)
    rows, marking = options.choose(all_rows), Marking(all_rows, known_labels, scorer)
    examples = (training_rows or _borrowed_examples(source, all_rows)) if "few-shot" in models else []
    if len(kinds := {row["kind"] for row in rows}) == 1 and kinds <= _WORDED:
        examples = [row | {"kind": rows[0]["kind"]} if row["kind"] in _WORDED else row for row in examples]

    count = options.num_thoughts or model.config.num_thoughts
    # The assistant reads each question once, however many controls and seeds need its thoughts.
    reads_again = len(options.seeds) > 1 or any(ALL_METHODS[name].needs_assistant for name in models)
    kept: dict[SoftCoTForCausalLM, Any] = {own: {} if reads_again else None for own in models.values()}
    contenders: dict[str, Contender] = {}
    for name, own in models.items():
        thoughts = count if own is model else own.config.num_thoughts
        shared = examples, num_examples, hint_tokens or count, kept[own]
        contenders[name] = ALL_METHODS[name](own.eval(), rows, marking, thoughts, *shared)
        contenders[name].check()
    labels = (marking.labels or []) if options.constrain_labels else None
    solvers = {
        name: Solver(own.model, bare=not own.needs_projector, labels=labels, **options.for_solver())
        for name, own in reversed(contenders.items())  # a method that the engine cannot run fails before any connects
    }
    settings = result_settings(
        source.name, split, options.seeds, model, count, contenders, next(iter(solvers.values()))
    )

    trained_on = set(map(row_key, training_rows)).union(*(own.training_questions for own in (model, *rivals)))
    if leaked := sum(row_key(row) in trained_on for row in rows):
        warnings.warn(f"{leaked} of the {len(rows)} test questions occur in the training data.", stacklevel=2)
    is_main = process_state().is_main_process
    with sole_run(folder.path) if is_main else nullcontext():
        if is_main:
            chats = {name: own.chat(options.seeds[0]) for name, own in contenders.items() if isinstance(own, ZeroShot)}
            about = {"model": model.name_or_path or None, "leaked": leaked, "chats": chats}
            folder.claim(settings, about, IMPLIED_SETTINGS)
            _renew_marks(folder, marking, rows)
            if progress:
                _show_first_row(model, rows[0], marking, count if "projector" in settings else None)
        wait_for_everyone()
        for name, contender in contenders.items():
            bar = name if progress else None
            store_samples(folder, name, contender, solvers[name], marking, rows, options.seeds, bar, on_answer)
        wait_for_everyone()
        summary = summarise(folder)
        if is_main:
            write_json(folder.path / SUMMARY_NAME, summary)
    return summary


def mark_results_again(
    folder: ResultFolder, source: DataSource, options: EvalOptions, scorer: UserScorer | None
) -> None:
    """What `evaluate_model` does in a finished folder, without the models.

    Args:
        folder: The result folder.
        source: The data that it was measured on.
        options: The options that it was measured with.
        scorer: The user's function, if it has one.
    """
    begun = folder.stored_settings()
    labels = begun.get("labels") or []
    all_rows = rows_of_stored_run(source, options.split, begun["data"], options.limit, scorer is not None)
    all_rows = _with_labels(all_rows, labels, source, options.limit, begun)
    rows, marking = options.choose(all_rows), Marking(all_rows, labels, scorer)
    now = {"data": rows_fingerprint(rows), "scorer": marking.settings()["scorer"]}
    refuse_other_settings(folder.path, {name: begun.get(name) for name in now}, now, "Choose another --output-dir.")
    with sole_run(folder.path):
        _renew_marks(folder, marking, rows)
        write_json(folder.path / SUMMARY_NAME, summarise(folder))


def _renew_marks(folder: ResultFolder, marking: Marking, rows: list[Row]) -> None:
    mark_again(folder, marking, rows)
    folder.update_about(scorer_fingerprint=marking.function and marking.function.fingerprint)


def _with_labels(
    rows: list[Row], labels: Sequence[str], source: DataSource, limit: int | None, begun: dict[str, Any]
) -> list[Row]:
    """As the kind label if their answers are among `labels`, unless a kind was given or the folder began otherwise."""
    is_settled = source.kind is not None or rows_fingerprint(rows[:limit]) == begun.get("data")
    return rows if is_settled else as_labels(rows, labels)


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
    usable = [
        name
        for name, contender in ALL_METHODS.items()
        if (model.assistant is not None or not contender.needs_assistant)
        and (model.method.needs_slots or not contender.needs_slots)
    ]
    names = chosen or [own if name in METHODS else name for name in DEFAULT_METHODS if name in usable]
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
    if isinstance(source.data, str) and source.data in TASKS and (lender := TASKS[source.data].worked_examples):
        return DataSource(lender, source.data_dir).rows("train")
    warnings.warn("With no --train-data, few-shot takes its worked examples from the other test rows.", stacklevel=3)
    return test_rows


def _show_first_row(model: SoftCoTForCausalLM, row: Row, marking: Marking, num_thoughts: int | None) -> None:
    """As the trained method reads it or, if that is not run, as zero-shot does."""
    if num_thoughts is None:
        row = row | {"question": with_instruction(marking.instruction(row), row["question"])}
    show_first_row(model, row, num_thoughts or 0)


_BACKBONE = ("backbone_name_or_path", "backbone_revision", "instruction", "layout")
_ASSISTANT = ("assistant_name_or_path", "assistant_revision", "assistant_instruction", "placeholder")
# A folder records these only if they have another value.
IMPLIED_SETTINGS = {
    **dict.fromkeys(("system_prompt", "chat_template_kwargs", "labels", "scorer")),
    **{"constrain_labels": False, "penalize_prompt": True},
}


def result_settings(
    task: str,
    split: str,
    seeds: Sequence[int],
    model: SoftCoTForCausalLM,
    num_thoughts: int,
    contenders: Mapping[str, Contender],
    solver: Solver,
) -> dict[str, Any]:
    """The batch size and the engine are left out, because they change only the rounding."""
    first, decoding = next(iter(contenders.values())), solver.settings
    quantization: Any = model.quantization or getattr(model.backbone.config, "quantization_config", None)
    settings = {
        **{"task": task, "split": split, "questions": len(first.rows), "data": rows_fingerprint(first.rows)},
        **{"methods": list(contenders), "seeds": list(seeds), **_fields(model, _BACKBONE)},
        "backbone_fingerprint": model.frozen["backbone"].fingerprint,
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": quantization.to_dict() if hasattr(quantization, "to_dict") else quantization,
        "num_thoughts": num_thoughts,
        "num_chains": solver.num_chains,
        "max_new_tokens": solver.max_new_tokens,
        "do_sample": decoding.do_sample,
        "repetition_penalty": decoding.repetition_penalty,
    }
    if decoding.do_sample:
        settings |= {"temperature": decoding.temperature, "top_p": decoding.top_p, "top_k": decoding.top_k}
    optional = {"constrain_labels": bool(solver.labels), "penalize_prompt": decoding.penalize_prompt}
    settings |= {name: value for name, value in optional.items() if value != IMPLIED_SETTINGS[name]}
    settings |= {name: value for name, value in first.marking.settings().items() if value} | prompt_settings(model)

    own = [contender for contender in contenders.values() if contender.model is model]
    if any(contender.needs_projector for contender in own):
        settings |= {"method": model.config.method, "projector": model.weights_fingerprint()}
        settings["thought_position"] = model.config.thought_position
    if any(contender.needs_projector or contender.needs_assistant for contender in own):
        settings |= _fields(model, _ASSISTANT)
        if "assistant" in model.frozen:
            settings["assistant_fingerprint"] = model.frozen["assistant"].fingerprint
    if any(isinstance(contender, AssistCoT) for contender in own):
        settings["hint_tokens"] = first.hint_tokens
    if any(isinstance(contender, FewShot) for contender in own):
        settings |= {"num_examples": first.num_examples, "worked_examples": rows_fingerprint(first.worked_examples)}
        settings["verbatim_examples"] = True
    rivals = {name: contender.model for name, contender in contenders.items() if contender.model is not model}
    return settings | {"rivals": {name: _rival_settings(rival) for name, rival in rivals.items()}}


def prompt_settings(model: SoftCoTForCausalLM) -> dict[str, Any]:
    """The chat template's settings that are in use."""
    settings = _fields(
        model, ("system_prompt", "chat_template_kwargs", *["prompt_date"] * writes_date(model.tokenizer))
    )
    return {name: value for name, value in settings.items() if value}


def _rival_settings(rival: SoftCoTForCausalLM) -> dict[str, Any]:
    settings = _fields(rival, ("num_thoughts", "instruction", *_ASSISTANT)) | {"weights": rival.weights_fingerprint()}
    return settings | {name: value for name, value in prompt_settings(rival).items() if name in IMPLIED_SETTINGS}


def _fields(model: SoftCoTForCausalLM, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(model.config, name) for name in names}
