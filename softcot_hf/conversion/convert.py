"""Turning a `projection.bin` from the authors' code into a model."""

import os
import pickle
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.frozen import Source
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.template import chat_text, dated_template
from ..prompting.texts import SEPARATOR, Separators

QUESTION, THOUGHTS = "{question}", "{thoughts}"


def convert_projection(
    path: str | os.PathLike[str],
    backbone: Source,
    assistant: Source,
    *,
    instruction: str,
    assistant_instruction: str,
    placeholder: str,
    assistant_reply: str | None = None,
    num_thoughts: int = 4,
    **kwargs: Any,
) -> SoftCoTForCausalLM:
    """Turn a `projection.bin` from the authors' code into a model that is prompted as the file was trained.

    Args:
        path: The file, a `torch.save` of `weight` and `bias`.
        backbone: The model that it was trained for.
        assistant: The model that it was trained from.
        instruction: The backbone's prompt. `{question}` and `{thoughts}` may show where those go.
        assistant_instruction: The assistant's prompt. `{question}` may show where that goes.
        placeholder: The token that the assistant read, once for each thought.
        assistant_reply: If the assistant read a chat, the text of its own turn before the placeholders.
        num_thoughts: The number of thoughts, for answering.
        **kwargs: As for `from_models`.

    Returns:
        The model, not yet saved.
    """
    weights = _read(Path(path).expanduser())
    lead, between, rest = _split(instruction, "instruction", "")
    if THOUGHTS in lead or rest.count(THOUGHTS) > 1:
        raise ValueError(f"instruction may hold {THOUGHTS} once, after {QUESTION}.")
    before, _, after = rest.partition(THOUGHTS)
    if THOUGHTS in assistant_instruction:
        raise ValueError(f"assistant_instruction takes no {THOUGHTS}: the placeholders come last.")
    own_lead, own_between, own_rest = _split(assistant_instruction, "assistant_instruction", SEPARATOR)

    layout = asdict(Separators(between, before, after, own_between, own_rest))
    kwargs |= {"instruction": lead, "assistant_instruction": own_lead, "placeholder": placeholder, "layout": layout}
    model = SoftCoTForCausalLM.from_models(backbone, assistant, num_thoughts, projector_init="plain", **kwargs)
    if assistant_reply is not None:
        _read_as_chat(model, assistant_instruction, assistant_reply)
    if weights["weight"].shape != model.projector.weight.shape:
        (given_out, given_in), (width_out, width_in) = weights["weight"].shape, model.projector.weight.shape
        raise ValueError(
            f"{path} maps width {given_in} to {given_out}, and this assistant and backbone have {width_in} and "
            f"{width_out}. Give the two models that it was trained between."
        )
    model.load_state_dict({f"projector.{name}": weight for name, weight in weights.items()})
    model.record_training({"converted_from": Path(path).name})
    return model


def _split(text: str, name: str, plain_end: str) -> tuple[str, str, str]:
    """The instruction, what joins it to the question, and what follows the question."""
    if text.count(QUESTION) > 1:
        raise ValueError(f"{name} may hold {QUESTION} only once.")
    start, found, rest = text.partition(QUESTION)
    if not found:
        return text, SEPARATOR, plain_end
    lead = start.rstrip()
    return lead, start[len(lead) :], rest


def _read_as_chat(model: SoftCoTForCausalLM, instruction: str, reply: str) -> None:
    """Store the assistant's chat as text, around the question."""
    tokenizer, config = model.reader.assistant_tokenizer, model.config
    if not tokenizer.chat_template:
        raise ValueError("assistant_reply needs an assistant with a chat template.")
    asked = instruction if QUESTION in instruction else f"{instruction}{SEPARATOR * bool(instruction)}{QUESTION}"
    template = dated_template(tokenizer, config.prompt_date)
    chat = chat_text(tokenizer, [{"role": "user", "content": asked}], chat_template=template)
    config.assistant_instruction, between, rest = _split(chat, "assistant_instruction", "")
    separators = {"assistant_before_question": between, "assistant_before_thoughts": rest + reply}
    config.layout = (config.layout or {}) | separators


def _read(path: Path) -> dict[str, Tensor]:
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, UnicodeDecodeError) as error:
        raise ValueError(
            f"{path} is not a file of plain tensors from torch.save: it is damaged, is a Git LFS pointer, or holds "
            "objects that are unsafe to load."
        ) from error
    found = sorted(map(str, weights)) if isinstance(weights, dict) else type(weights).__name__
    if found != ["bias", "weight"] or not all(isinstance(tensor, Tensor) for tensor in weights.values()):
        raise ValueError(f"{path} must hold the tensors `weight` and `bias` alone, and holds {found[:20]}.")
    if weights["weight"].ndim != 2 or weights["bias"].shape != weights["weight"].shape[:1]:
        raise ValueError(f"The `weight` and `bias` in {path} are not those of one linear layer.")
    return weights
