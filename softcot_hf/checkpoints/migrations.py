"""Folders that earlier releases wrote, brought up to date as they are opened. No other module knows of them."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..configuration_softcot import FORMAT_VERSION, SoftCoTConfig
from ..methods.probes.personal import is_contact, surely_personal

Row = dict[str, Any]

_FIRST_METHOD = "softcot"  # the first release had no other, and did not name it
# Earlier releases left these settings out where they had these values.
_PROMPT_DEFAULTS = {"system_prompt": None, "chat_template_kwargs": None}
_RESULT_SETTINGS = {
    **_PROMPT_DEFAULTS,
    "labels": None,
    "scorer": None,
    "constrain_labels": False,
    "penalize_prompt": True,
    "min_confidence": None,
    "verifiers": None,
    "json_schema": None,
    "constraint": None,
}
_RUN_SETTINGS: dict[str, Any] = {
    **_PROMPT_DEFAULTS,
    **dict.fromkeys(("scorer", "quantization", "validation_data", "train_minutes", "repetition_penalty")),
    "method": _FIRST_METHOD,
}
_FIRST_KINDS = ("number", "choice", "yes_no", "text")  # the first release read every other kind as text
_STORED_KINDS = (*_FIRST_KINDS, "math", "label", "json", "labels")
_MOST_ROWS_LEFT_OUT = 200


def upgrade_model(config: SoftCoTConfig, weights: Mapping[str, Sized]) -> None:
    """Give a stored model's config today's form."""
    if config.format_version < 2:
        if config.projector_init == "fitted":
            config.projector_slots = len(weights.get("projector.bias", ())) or None
        config.sketch_fields = config.sketch_fields and _fields_of_version_1(config.sketch_fields)
    config.format_version = FORMAT_VERSION


def _fields_of_version_1(fields: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add what can be told without the rows: the first span of each list's items anchors them, and what is personal."""
    upgraded, anchored = [], set()
    for field in fields:
        path = field["path"]
        items = tuple(path[: path.index(None)]) if path.count(None) == 1 and path[-1] is not None else None
        if is_anchor := field["probe"] == "span" and items is not None and items not in anchored:
            anchored.add(items)
        values = (json.loads(value) for value in field["values"])
        texts = [str(value) for value in values if type(value) in (str, int, float) and value != "..."]
        key = next((key for key in reversed(path) if key is not None), "")  # a label has none
        is_personal = bool(key and surely_personal(key, texts)) or any(is_contact(str(key)) for key in path)
        upgraded.append({"is_anchor": is_anchor, "is_personal": is_personal} | field)
    return upgraded


def upgrade_run_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Give the settings of a stored training run today's form. One that is still missing is not compared."""
    no_own_chains = {"own_chains": 0} if settings.get("recipe") == "equations" else {}
    # Before version 3 nothing had these, and a recipe that now asks for them must not change a stopped run.
    has_thoughts = settings.get("method") not in ("lora", "coconut")
    no_frame = {"tune_frame": False, "thought_words": None} if has_thoughts else {}
    return _RUN_SETTINGS | no_own_chains | no_frame | settings


def upgrade_validation_folders(folder: Path, name_for: Callable[[int, bool], str]) -> None:
    """Version 1 named the folders in a run's `_validation` by a hash. Rename the latest, by `name_for` its settings."""
    for best in sorted(folder.glob(f"{'[0-9a-f]' * 12}/best-*.safetensors"), key=lambda path: -path.stat().st_mtime):
        for path in list(best.parent.glob("*/settings.json"))[:1]:
            settings = json.loads(path.read_bytes())["settings"]
            new = folder / name_for(settings["max_new_tokens"], settings.get("constrain_labels", False))
            if not new.exists():
                best.parent.rename(new)


def upgrade_result_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of a result folder, with those that it left out."""
    rivals = {name: _PROMPT_DEFAULTS | rival for name, rival in settings.get("rivals", {}).items()}
    upgraded = _RESULT_SETTINGS | settings | {"rivals": rivals}
    ran_softcot = "projector" in settings or _FIRST_METHOD in set(settings.get("methods", ())) - rivals.keys()
    upgraded.setdefault("method", _FIRST_METHOD if ran_softcot else None)
    if upgraded.get("verbatim_examples") is False:
        del upgraded["verbatim_examples"]  # `methods_to_answer_again` deals with it, so it is no mismatch
    return upgraded


def upgrade_sample(sample: dict[str, Any]) -> dict[str, Any]:
    """A line of `samples.jsonl`, with a question, a kind and a score. The kind is None where it is not known."""
    return {"question": sample["id"], "kind": None, "score": float(bool(sample["correct"]))} | sample


def with_chain_scores(sample: dict[str, Any], same_answer: Callable[[str, str], bool]) -> dict[str, Any]:
    """The sample with a score for each chain. The first release stored only their answers."""

    def score(answer: str | None) -> float:
        return float(answer is not None and same_answer(answer, sample["gold"]))

    chains = [chain if "score" in chain else chain | {"score": score(chain["answer"])} for chain in sample["chains"]]
    return sample | {"chains": chains}


def methods_to_answer_again(
    stored_settings: dict[str, Any], settings: dict[str, Any], samples: Iterable[dict[str, Any]]
) -> set[str]:
    """The unfinished methods of a result folder whose prompts have changed, so that going on would mix two sorts.

    Few-shot used to put `The answer is` before each worked example whose answer is text.
    """
    if stored_settings.get("verbatim_examples") or not settings.get("verbatim_examples"):
        return set()
    answered = {(sample["seed"], sample["id"]) for sample in samples if sample["method"] == "few-shot"}
    return {"few-shot"} if len(answered) < settings["questions"] * len(settings["seeds"]) else set()


def upgrade_comparison_plan(plan: dict[str, Any]) -> dict[str, Any]:
    """The `plan.json` of `softcot compare`. LoRA's learning rate and the one chain were fixed before they had flags."""
    fixed = {"lora_learning_rate": 5e-4, "num_chains": 1, "min_confidence": None}
    return {"instruction": plan["settings"].get("instruction")} | plan | {"settings": fixed | plan["settings"]}


def rows_of_stored_run(
    source: Any, split: str, fingerprint: str | None, limit: int | None = None, keep_columns: bool = False
) -> list[Row]:
    """Read a split as the release that began a folder read it, so that the folder can go on.

    Args:
        source: The `DataSource`.
        split: As in `DataSource.rows`.
        fingerprint: The fingerprint of the rows that the folder holds, or None for a new folder.
        limit: How many of the first rows the fingerprint covers. Default: all.
        keep_columns: As in `DataSource.rows`.

    Returns:
        All the split's rows, in the reading that has this fingerprint. If none has it, they are read as today.
    """
    rows = source.rows(split, keep_columns)
    if fingerprint is None or keep_columns or _fingerprint(_encoded(rows[:limit])) == fingerprint:
        return rows
    for difference, reading in _earlier_readings(source, split, rows):
        for kind in [source.kind] if source.kind else _STORED_KINDS:
            if _fingerprint(_encoded(reading[:limit], kind)) == fingerprint:
                if difference:
                    warnings.warn(
                        f"This folder was started with {difference} of {source.name}, as they stand, and goes on so. "
                        "Use a new folder to read the data as it is read today.",
                        stacklevel=1,
                    )
                return [row | {"kind": kind} for row in reading]
    if source.kind is None and any(row["kind"] not in _FIRST_KINDS for row in rows):
        # Training left out the rows that were too long for its models before it took the fingerprint.
        encoded = dict(enumerate(_encoded(rows, "text")))
        for longest in sorted(encoded, key=lambda i: len(encoded[i]), reverse=True)[:_MOST_ROWS_LEFT_OUT]:
            del encoded[longest]
            if _fingerprint(list(encoded.values())) == fingerprint:
                return [row | {"kind": "text"} for row in rows]
    return rows


def _earlier_readings(source: Any, split: str, rows: list[Row]) -> Iterator[tuple[str, list[Row]]]:
    """Each way in which an earlier release may have read the rows, after the words that say how it differs."""

    def read(**options: Any) -> list[Row]:
        return [
            {key: value for key, value in row.items() if key != "columns"}
            for row in replace(source, **options).rows(split, keep_columns=True)
        ]

    yield "", rows
    records = [row["columns"] for row in source.rows(split, keep_columns=True)]
    names = list(dict.fromkeys(name for record in records for name in record))
    # A list of labels kept its order, and a cell of several labels was one text.
    if any(row["kind"] in ("labels", "json") for row in rows):
        for name in names:
            cells = [record.get(name) for record in records]
            if any(isinstance(cell, list) for cell in cells):
                texts = [json.dumps(cell, ensure_ascii=False, separators=(",", ":")) for cell in cells]
                yield "the labels", [row | {"answer": text} for row, text in zip(rows, texts, strict=True)]
        with suppress(ValueError):
            yield "the labels", read(kind="text", label_separator=None)
    # The first release looked for no other columns, and took an option's text or a class's number as the answer.
    named = (source.question_column, source.answer_column, source.rationale_column or "rationale", "id")
    kept = {name.strip().casefold() for name in named}
    if any(
        isinstance(cell, list) and name.casefold() == "options" for record in records for name, cell in record.items()
    ):
        kept.add("options")
    others = [name for name in names if name.strip().casefold() not in kept]
    for kind in ("text", "number"):
        with suppress(ValueError):
            yield "only the named columns", read(kind=kind, ignore_columns=others, label_separator=None)


def _encoded(rows: list[Row], kind: str | None = None) -> list[str]:
    return [json.dumps(row | {"kind": kind or row["kind"]}, sort_keys=True, default=str) for row in rows]


def _fingerprint(encoded_rows: list[str]) -> str:
    """What `rows_fingerprint` gives for the rows, without encoding them again."""
    return hashlib.sha256(f"[{', '.join(encoded_rows)}]".encode()).hexdigest()[:16]
