"""Holding rows out of training."""

import warnings
from dataclasses import replace

from transformers import TrainingArguments

from ..data.rows import Row
from ..data.source import Data, DataSource
from ..data.splits import find_leaks, hold_out_rows, training_hashes
from ..methods.tokenized_rows import Rows, commonest_kind

LEAST_HELD_OUT = 30


def read_validation_rows(
    data: Data | DataSource, like: DataSource, rows: list[Row], keep_columns: bool, size: int | None
) -> list[Row]:
    """The first `size`, read as the training data `like` was, and as the kind of its `rows`, which few may not show."""
    if size is not None and size < 0:
        raise ValueError(f"validation_rows must be at least 0, not {size}.")
    source = data if isinstance(data, DataSource) else replace(like, data=data)
    source = replace(source, kind=source.kind or commonest_kind(rows))
    return source.rows("test" if source.is_single_split else "validation", keep_columns, needs_rationale=False)[:size]


def split_rows(
    data: Rows, given: Rows | None, size: int | None, args: TrainingArguments, in_step: int, least: int
) -> tuple[Rows, Rows]:
    """The rows to train on, and those to validate on: the `given` ones, or else `size` of `data`.

    With none to validate on, `args` stops evaluating. `in_step` is the number of examples in a step, and `least` is
    as for `hold_out_rows`.
    """
    if given:
        return _without_questions_of(given, data), given
    trained, held = hold_out_rows(data.rows, size, least)
    if size is None and args.max_steps > 0:  # a short run must not spend its time validating
        held = held[: max(LEAST_HELD_OUT, args.max_steps * in_step // 8)]
    if not held:
        stop_evaluating(args)
    return data.take(trained), data.take(held)


def stop_evaluating(args: TrainingArguments) -> None:
    if args.load_best_model_at_end:
        raise ValueError("load_best_model_at_end needs held-out rows. Give more rows, or --validation-rows.")
    args.set_evaluate("no", batch_size=args.per_device_eval_batch_size).eval_on_start = False


def _without_questions_of(held: Rows, data: Rows) -> Rows:
    kept = [i for i, is_held in enumerate(find_leaks(data.rows, training_hashes(held.rows))) if not is_held]
    if not kept:
        raise ValueError("Every training question is also in the validation data. Give other questions to validate on.")
    if repeated := len(data.rows) - len(kept):
        warnings.warn(f"{repeated} training rows are also in the validation data, and are left out.", stacklevel=4)
    return data.take(kept)
