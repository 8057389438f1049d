"""The model card. Its generated parts stand between HTML comments, and text outside them is the user's to keep."""

import html
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard

from ..configuration_softcot import SoftCoTConfig
from ..methods import BUILT_IN_PROJECTORS, method_of
from ..utils.storage import write_atomically

CARD_NAME = "README.md"
TAGS = ("softcot", "chain-of-thought", "reasoning")

_LIMITS = (
    "Only the trained weights are stored here. The frozen models load from their own repos, under their own licences. "
    "Training does not always help: `softcot eval` compares the result with the bare backbone."
)
# Made up, because a row of the training data may be private.
_EXAMPLE_QUESTIONS = {
    "number": "A crate holds 6 jars. How many jars are in 7 crates?",
    "choice": "Which of these is a metal?\nOptions:\n(A) chalk\n(B) copper\n(C) wool",
    "yes_no": "Would a wooden spoon be picked up by a magnet?",
    "math": "What is the length of the diagonal of a square with sides of 3?",
    "label": "YOUR TEXT TO LABEL",
    "labels": "YOUR TEXT TO LABEL",
    "json": "YOUR TEXT TO TURN INTO JSON",
}
_SNIPPET = """\
{imports}

name = {name!r}
model = {loader}.from_pretrained(name, {copies}trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=True)

chat = [{{"role": "user", "content": {question!r}}}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
output = model.generate(**inputs, max_new_tokens=128)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
"""


def markdown_text(value: Any) -> str:
    """`value` as literal text in a Markdown table's cell."""
    text = re.sub(r"([\\`*_\[\]|$~])", r"\\\1", html.escape(str(value), quote=False))
    return " ".join(text.split())


def read_card(folder: Path, name: str = CARD_NAME) -> ModelCard:
    """The folder's card, or an empty one."""
    path = folder / name
    if not path.exists():
        return ModelCard("---\n{}\n---\n")
    try:
        return ModelCard(path.read_text(encoding="utf-8-sig"))
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise ValueError(
            f"{path} cannot take the model card: it must be UTF-8, with valid YAML between its opening `---` lines "
            f"({' '.join(str(error).split())}). Correct it, or move it away."
        ) from error


def updated_card(folder: Path, config: SoftCoTConfig, fingerprint: str, name: str, keep_text: bool = True) -> str:
    """The folder's card, with our part describing the model that loads as `name` and has weights of `fingerprint`."""
    card, sources = read_card(folder), dict.fromkeys([config.backbone_name_or_path, config.assistant_name_or_path])
    on_hub = [source for source in sources if source and not os.path.isabs(source)]  # the Hub rejects a path here
    card.data["base_model"] = on_hub or None
    card.data["base_model_relation"] = ("finetune" if config.lora_rank == 0 else "adapter") if on_hub else None
    card.data["library_name"], card.data["pipeline_tag"] = "transformers", "text-generation"
    card.data["tags"] = list(dict.fromkeys([*(card.data.get("tags") or ()), *TAGS]))
    text = card.text if keep_text else ""
    if fingerprint not in text:  # results that were measured on other weights
        text = _section("results").sub("", text)
    return _content(card, _put(text, "about", _about(config, name), first=True))


def join_cards(folder: Path, other: Path) -> None:
    """Put the card `other` in the folder. It gains the metadata and own paragraphs that only the folder's has."""
    if not other.is_file():
        raise FileNotFoundError(f"There is no card at {other}.")
    old, card = read_card(folder), read_card(other.parent, other.name)
    tags = list(dict.fromkeys([*(old.data.get("tags") or ()), *(card.data.get("tags") or ())]))
    for name, value in (old.data.to_dict() | card.data.to_dict() | {"tags": tags}).items():
        card.data[name] = value
    own_text = _section("about").sub("", old.text)
    if _section("results").search(card.text):
        own_text = _section("results").sub("", own_text)
    present = {paragraph.strip() for paragraph in card.text.split("\n\n")}
    kept = [paragraph for paragraph in own_text.split("\n\n") if paragraph.strip() not in {"", *present}]
    write_atomically(folder / CARD_NAME, _content(card, "\n\n".join([card.text.strip(), *kept])))


def write_results(folder: Path, fingerprint: str, markdown: str) -> None:
    card = read_card(folder)
    text = _put(card.text, "results", f"<!-- projector {fingerprint} -->\n## Results\n\n{markdown}")
    write_atomically(folder / CARD_NAME, _content(card, text))


def add_metadata(folder: Path, tags: str | Sequence[str] | None, **fields: Any) -> None:
    card = read_card(folder)
    more = [tags] if isinstance(tags, str) else tags or ()
    card.data["tags"] = list(dict.fromkeys([*(card.data.get("tags") or ()), *more]))
    for name, value in fields.items():
        card.data[name] = value or card.data.get(name)
    write_atomically(folder / CARD_NAME, str(card))


def _about(config: SoftCoTConfig, name: str) -> str:
    method = method_of(config)
    settings: dict[str, Any] = {}
    for role in method.roles:
        source, revision = getattr(config, f"{role}_name_or_path"), getattr(config, f"{role}_revision")
        settings[role] = f"{source or 'not on the Hub'}{f' at {revision[:8]}' if revision else ''}"
    settings |= {"instruction": config.instruction or "(none)", "answer kind": config.kind}
    optional = ("system_prompt", "chat_template_kwargs", *(key for key, own in method.settings.items() if own.help))
    settings |= {key: value for key in optional if (value := getattr(config, key)) is not None}
    if config.labels:
        settings["labels"] = f"{len(config.labels)}, listed in config.json"
    if config.examples:
        settings["worked examples"] = f"{len(config.examples)}, listed in config.json. Replies may repeat them."
    if fields := method.stored_values(config):
        settings["values from the training rows"] = f"of {', '.join(fields)}, listed in config.json"
    training, package = dict(config.training or {}), "'.[lora]'" if config.lora_rank else "."
    verdict = "\n".join(f"- {markdown_text(line)}" for line in training.pop("validation", ()))
    if left_out := training.pop("left_out", None):
        training["recipe"] += f". The run left out {left_out}."
    return "\n\n".join(
        [
            f"{method.description} {_LIMITS}",
            _table(settings),
            *(["## Against the untrained backbone", verdict] if verdict else []),
            "## Use",
            f"This needs the `softcot_hf` library. In a clone of its repository, run `pip install {package}`. Then:",
            f"```python\n{_snippet(config, name)}```",
            "## Training",
            _table(training) if training else "Only `softcot train` and `ProjectorTrainer` record their settings here.",
        ]
    )


def _snippet(config: SoftCoTConfig, name: str) -> str:
    method, question = method_of(config), _EXAMPLE_QUESTIONS.get(config.kind, "YOUR QUESTION")
    unnamed = [role for role in method.roles if not getattr(config, f"{role}_name_or_path")]
    copies = "".join(f'{role}="YOUR COPY OF THE {role.upper()}", ' for role in unnamed)
    loader, imports = method.auto_class, f"from transformers import {method.auto_class}, AutoTokenizer"
    if unnamed:  # an Auto class would hand an adapter to peft, which takes no `backbone`
        loader = "SoftCoTForCausalLM"
        imports = f"from softcot_hf import {loader}\nfrom transformers import AutoTokenizer"
    if "projector_init" in method.settings and config.projector_init not in BUILT_IN_PROJECTORS:
        call = f"register_projector({json.dumps(config.projector_init)}, ...)  # the class that it was trained with"
        imports = f"from softcot_hf import register_projector\n{imports}\n\n{call}"
    return _SNIPPET.format(imports=imports, name=name, loader=loader, copies=copies, question=question)


def _table(rows: dict[str, Any]) -> str:
    cells = (f"| {markdown_text(key.replace('_', ' '))} | {markdown_text(value)} |" for key, value in rows.items())
    return "\n".join(["| Setting | Value |", "|---|---|", *cells])


def _section(name: str) -> re.Pattern[str]:
    return re.compile(f"<!-- softcot:{name} -->.*?<!-- /softcot:{name} -->", re.DOTALL)


def _put(text: str, name: str, body: str, first: bool = False) -> str:
    section = f"<!-- softcot:{name} -->\n{body}\n<!-- /softcot:{name} -->"
    text, found = _section(name).subn(lambda _: section, text)
    return text if found else "\n\n".join([section, text.strip()] if first else [text.strip(), section])


def _content(card: ModelCard, text: str) -> str:
    card.text = f"\n{text.strip()}\n"
    return str(card)
