"""Folders that earlier releases wrote, brought up to date as they are opened. No other module knows of them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..configuration_softcot import FORMAT_VERSION, SoftCoTConfig
from ..methods.probes.personal import is_contact, surely_personal

_FIRST_METHOD = "softcot"  # the first release had no other, and did not name it
# Earlier releases left these settings out where they had these values.
_PROMPT_DEFAULTS = {"system_prompt": None, "chat_template_kwargs": None, "examples": None}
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
    "num_examples": 0,
    "least_held_out": 0,
}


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


def upgrade_run(record: dict[str, Any]) -> dict[str, Any]:
    """Give the content of a `training_run.json` today's form. A setting that is still missing is not compared."""
    if "length" in record:
        return record
    stored = record["settings"]
    no_own_chains = {"own_chains": 0} if stored.get("recipe") == "equations" else {}
    # Before version 3 nothing had these, and a recipe that now asks for them must not change a stopped run.
    has_thoughts = stored.get("method") not in ("lora", "coconut")
    no_frame = {"tune_frame": False, "thought_words": None} if has_thoughts else {}
    settings = _RUN_SETTINGS | no_own_chains | no_frame | stored
    settings["data"] = record.get("all_rows", stored["data"])  # the rows before the long ones were left out
    length = {name: settings.pop(name) for name in ("max_steps", "num_train_epochs", "train_minutes")}
    if stored.get("recipe") == "grpo" or stored.get("projector_init") == "probes":
        del length["max_steps"]  # these stored the steps that they had worked out, and not those that were asked for
    return {"settings": settings, "length": length, "identity": record.get("identity")}


def grpo_state_in_optimizer(checkpoint: Path, rows: int) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """What `grpo_state.safetensors` holds, for a checkpoint that has it in its optimizer's state."""
    path = checkpoint / "optimizer.pt"
    groups = torch.load(path, "cpu", weights_only=True)["param_groups"] if path.exists() else [{}]
    if not (old := groups[0].get("grpo")):
        return None
    weights = old["best"].pop("weights") if old["best"] else []
    state = {"turns": [old["turns"].get(row, 0) for row in range(rows)], "rate_multiplier": old["share"]}
    state |= {name: old[name] for name in ("rewards", "best", "seconds_per_question")}
    return {str(number): weight for number, weight in enumerate(weights)}, state | {"idle_rounds": None}


def upgrade_result_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of a result folder, with those that it left out."""
    others = {name: _PROMPT_DEFAULTS | own for name, own in settings.get("rivals", {}).items()}
    upgraded = _RESULT_SETTINGS | settings | {"rivals": others}
    ran_softcot = "projector" in settings or _FIRST_METHOD in set(settings.get("methods", ())) - others.keys()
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
    # Before worked examples, every method was given the one recipe, and kept its last weights.
    options = {"recipe": [plan["settings"]["used_recipe"]], "eval_strategy": "no", "validation_rows": 0}
    prompt = {"instruction": plan["settings"].get("instruction"), "examples": {}}
    return prompt | {"training_options": options} | plan | {"settings": fixed | plan["settings"]}
