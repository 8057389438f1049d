"""All that decides a result folder's samples. A run goes on in a folder only if these agree."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..modeling_softcot import SoftCoTForCausalLM
from ..processing.template import writes_date
from ..solving import Solver
from ..tasks.source import rows_fingerprint
from .baselines import AssistCoT, Contender, FewShot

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
        settings["verbatim_examples"] = first.marking.verbatim_examples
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
