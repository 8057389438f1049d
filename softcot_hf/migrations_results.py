"""Today's form of what earlier releases stored in result folders, sweeps and comparisons."""

from collections.abc import Callable, Iterable
from typing import Any

_FIRST_METHOD = "softcot"  # the first release had no other, and did not name it
_PROMPT_DEFAULTS = {"system_prompt": None, "chat_template_kwargs": None}
# Earlier releases left these settings out where they had these values.
IMPLIED_SETTINGS = {
    **_PROMPT_DEFAULTS,
    "labels": None,
    "scorer": None,
    "constrain_labels": False,
    "penalize_prompt": True,
}


def upgrade_result_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of a result folder, with those that it left out."""
    rivals = {name: _PROMPT_DEFAULTS | rival for name, rival in settings.get("rivals", {}).items()}
    upgraded = IMPLIED_SETTINGS | settings | {"rivals": rivals}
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
    """The `plan.json` of `softcot compare`. LoRA's learning rate was fixed before it had a flag."""
    return plan | {"settings": {"lora_learning_rate": 5e-4} | plan["settings"]}
