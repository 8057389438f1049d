"""The model card. Its generated parts stand between marks, and text outside them is the user's to keep."""

import html
import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard

from .configuration_softcot import SoftCoTConfig

TAGS = ("softcot", "chain-of-thought", "reasoning")

_PROJECTOR = (
    "A frozen assistant reads the question, this projector turns its hidden states into soft thoughts, and a "
    "frozen backbone reasons from them ([Xu et al., 2025](https://arxiv.org/abs/2502.12134)). Only the "
    "projector is stored here. The two models load from their own repos, under their own licences. "
    "A projector does not always help: `softcot eval` compares it with the bare backbone."
)
_RIVAL = (
    "Only the trained weights are stored here. The backbone loads from its own repo, under its own licence. "
    "Training does not always help: `softcot eval` compares the result with the bare backbone."
)
_INTRODUCTIONS = {
    "softcot": f"# SoftCoT projector\n\n{_PROJECTOR}",
    "softcot++": f"# SoftCoT++ projector\n\n{_PROJECTOR} Learned placeholders give several sets of thoughts, and "
    "`model.solve` spreads its chains over them.",
    "prompt-tuning": f"# Tuned prompt\n\nThe same learned vectors follow every question. {_RIVAL}",
    "lora": f"# LoRA adapter\n\nAdapters on the backbone, which peft loads too. {_RIVAL}",
    "coconut": f"# Coconut model\n\nThe backbone was tuned to read its own hidden states as thoughts. {_RIVAL}",
}

_SNIPPET = """\
from transformers import {loader}, AutoTokenizer

name = {name!r}
model = {loader}.from_pretrained(name, trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=True)

chat = [{{"role": "user", "content": "A crate holds 6 jars. How many jars are in 7 crates?"}}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
output = model.generate(**inputs, max_new_tokens=128)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
"""


def markdown_text(value: Any) -> str:
    """`value` as literal text in a Markdown table's cell."""
    text = re.sub(r"([\\`*_\[\]|$~])", r"\\\1", html.escape(str(value), quote=False))
    return " ".join(text.split())


def write_card(folder: Path, config: SoftCoTConfig, fingerprint: str, repo_id: str | None, keep_text: bool) -> None:
    card = _load(folder)
    names = dict.fromkeys([config.backbone_name_or_path, config.assistant_name_or_path])
    on_hub = [name for name in names if name and not os.path.isabs(name)]  # the Hub rejects a path here
    card.data["base_model"] = on_hub or None
    card.data["base_model_relation"] = ("finetune" if config.lora_rank == 0 else "adapter") if on_hub else None
    card.data["library_name"], card.data["pipeline_tag"] = "transformers", "text-generation"
    card.data["tags"] = list(dict.fromkeys([*(card.data.get("tags") or ()), *TAGS]))
    text = card.text if keep_text else ""
    if fingerprint not in text:  # results that were measured on other weights
        text = _section("results").sub("", text)
    _save(card, folder, _put(text, "about", _about(config, repo_id or str(folder)), first=True))


def write_results(folder: Path, fingerprint: str, markdown: str) -> None:
    card = _load(folder)
    _save(card, folder, _put(card.text, "results", f"<!-- projector {fingerprint} -->\n## Results\n\n{markdown}"))


def _about(config: SoftCoTConfig, name: str) -> str:
    def table(rows: dict[str, Any]) -> str:
        cells = (f"| {markdown_text(key)} | {markdown_text(value)} |" for key, value in rows.items())
        return "\n".join(["| Setting | Value |", "|---|---|", *cells])

    def model(role: str) -> str:
        revision = getattr(config, f"{role}_revision")
        return f"{getattr(config, f'{role}_name_or_path')}{f' at {revision[:8]}' if revision else ''}"

    settings = {
        "backbone": model("backbone"),
        "assistant": model("assistant"),
        "thoughts": config.num_thoughts,
        "instruction": config.instruction or "(none)",
        "assistant instruction": config.assistant_instruction or "(none)",
        "placeholder": config.placeholder,
        "answer kind": config.kind,
        "projector": config.projector_init,
    }
    if not config.assistant_hidden_size:
        settings = {key: settings[key] for key in ("backbone", "thoughts", "instruction", "answer kind")}
    own = {
        "thoughts open the": config.thought_position == "reply" and "reply",
        "sets of thoughts": config.num_sets > 1 and config.num_sets,
        "contrastive weight": config.contrastive_weight,
        "LoRA rank": config.lora_rank,
        "thoughts per step": config.thoughts_per_step,
    }
    settings |= {key: value for key, value in own.items() if value}
    # On the Hub, transformers takes a LoRA repo for a plain peft adapter, and AutoModel would leave out the head.
    loader = "AutoModelForCausalLM" if config.method == "lora" else "AutoModel"
    training = {key.replace("_", " "): value for key, value in (config.training or {}).items()}
    verdict = "\n".join(f"- {markdown_text(line)}" for line in training.pop("validation", ()))
    return "\n\n".join(
        [
            _INTRODUCTIONS.get(config.method, f"# {markdown_text(config.method)}"),
            table(settings),
            *(["## Against zero-shot", verdict] if verdict else []),
            "## Use",
            "With the `softcot_hf` package installed:",
            f"```python\n{_SNIPPET.format(name=name, loader=loader)}```",
            "## Training",
            table(training) if training else "No run of the `Trainer` is recorded.",
        ]
    )


def _section(name: str) -> re.Pattern[str]:
    return re.compile(f"<!-- softcot:{name} -->.*?<!-- /softcot:{name} -->", re.DOTALL)


def _put(text: str, name: str, body: str, first: bool = False) -> str:
    section = f"<!-- softcot:{name} -->\n{body}\n<!-- /softcot:{name} -->"
    text, found = _section(name).subn(lambda _: section, text)
    return text if found else "\n\n".join([section, text.strip()] if first else [text.strip(), section])


def _load(folder: Path) -> ModelCard:
    path = folder / "README.md"
    return ModelCard.load(path) if path.exists() else ModelCard("---\n{}\n---\n")


def _save(card: ModelCard, folder: Path, text: str) -> None:
    card.text = f"\n{text.strip()}\n"
    card.save(folder / "README.md")
